"""Selection of the usable samples of a study or a new cohort, with their trials and offsets."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.alignment import align_per_entry, reject_ambiguous_order, validate_offset, validate_trials
from perseo_cv.data.chunks import Assay
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.sample_table import describe_missing_entries, flag_missing_entries
from perseo_cv.data.values import compute_sample_totals
from perseo_cv.errors import InputError, InputWarning, format_list, inflect


def align_option(argument: Any, option: str, dataset: Dataset, matrix: Any) -> Any:
    """Align trials or offsets to `dataset`. A string names a sample-table column, or a layer of an AnnData `matrix`."""
    if (
        isinstance(argument, str)
        and argument not in dataset.samples.columns
        and argument in getattr(matrix, "layers", ())
    ):
        argument = matrix.layers[argument]
    reject_ambiguous_order(dataset, {}, {option: argument})
    return None if argument is None else align_per_entry(argument, dataset, option)


def select_usable_samples(assay: Assay, tables: list[pd.DataFrame], has_size_factors: bool) -> tuple[Assay, np.ndarray]:
    """Drop samples with a missing value in `tables` or, if `has_size_factors`, a total of 0, with an InputWarning.

    Return the remaining assay, with its trials and offsets validated, and the mask of its samples.
    """
    dataset, reasons = assay.dataset, []
    covariates = pd.concat(tables, axis=1)
    missing_mask = flag_missing_entries(covariates)
    is_usable = missing_mask.sum(axis=1) == 0
    if not is_usable.all():
        is_first = ~covariates.columns.duplicated()
        reasons.append(
            f"a missing covariate ({describe_missing_entries(covariates.loc[:, is_first], missing_mask[:, is_first])})"
        )
    if has_size_factors:
        is_empty = compute_sample_totals(dataset.values, np.rint if assay.kind.discrete else None) == 0
        if is_empty.any():
            is_usable &= ~is_empty
            requirement = "counts" if assay.kind.discrete else "value above zero"
            reasons.append(f"no {requirement}, and so no size ({format_list(dataset.sample_ids[is_empty])})")
    if not is_usable.any():
        raise InputError(f"No sample is left: each has {' or '.join(reasons)}. Correct the input.")
    if reasons:
        n_dropped = np.count_nonzero(~is_usable)
        note = (
            f"{n_dropped} of {len(is_usable)} samples {inflect(n_dropped, 'was', 'were')} left out for having "
            f"{' or '.join(reasons)}."
        )
        warnings.warn(note, InputWarning, stacklevel=4)
        usable_indices = np.flatnonzero(is_usable)
        trials, offset = (
            None if values is None else values[:, usable_indices] for values in (assay.trials, assay.user_offset)
        )
        assay = Assay(dataset.select_samples(is_usable, note), trials, offset)
    if assay.trials is not None:
        validate_trials(assay.trials, assay.dataset)
    if assay.user_offset is not None:
        validate_offset(assay.user_offset, assay.dataset)
    return assay, is_usable
