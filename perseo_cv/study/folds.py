"""Conversion of any form of the `cv` option to validated train/test splits."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.alignment import align_per_sample
from perseo_cv.data.ids import argsort_ids, as_ids
from perseo_cv.data.sample_table import flag_missing_entries
from perseo_cv.design.design import Design
from perseo_cv.design.expressions import as_labels
from perseo_cv.errors import InputError, format_count, format_list, format_option
from perseo_cv.study.splitters import (
    MAX_SPLITS,
    KFold,
    LeaveOneOut,
    LeavePOut,
    MonteCarlo,
    SampleStructure,
    validate_split_count,
)

__all__ = ["KFold", "LeaveOneOut", "LeavePOut", "MonteCarlo", "Resampling", "Split", "as_seed", "build_splits"]

_CV_USAGE = (
    "Use a number of folds, '5x3', 'loo', 'logo', 'lpo:2', 'mc:50:0.2', a column of the sample table, "
    "a label for each sample, (train, test) pairs, or a splitter."
)

Split = tuple[np.ndarray, np.ndarray]
"""The indices of the training samples and of the test samples."""


@dataclass(frozen=True, eq=False)
class Resampling:
    """Splits, as sample indices sorted by id, with a description of the scheme and the ids that no split scores."""

    splits: list[Split]
    description: str
    inestimable_ids: tuple[str, ...] = ()
    never_held_out_ids: tuple[str, ...] = ()


def as_seed(rng: int | np.random.Generator | None) -> int:
    """Return the integer seed that reproduces a run: `rng` itself, one drawn from it, or a fresh one for None."""
    if rng is None or isinstance(rng, np.random.Generator):
        return int(np.random.default_rng(rng).integers(2**32))
    if isinstance(rng, bool) or not isinstance(rng, Integral) or rng < 0:
        raise InputError(f"rng must be an integer >= 0, a NumPy Generator or None, got {rng!r}.")
    return int(rng)


def build_splits(
    cv: Any,
    samples: pd.DataFrame,
    is_usable: np.ndarray,
    designs: list[Design],
    groups: np.ndarray | None,
    seed: int,
    enforce_groups: bool,
) -> Resampling:
    """Split the samples in the mask `is_usable`, to which `designs` (that of mu first) and the labels `groups` refer.

    `samples` includes the dropped samples, because the user's labels and indices count them. The built-in schemes never
    split a group. The user's splits must not either if `enforce_groups` is true.
    """
    if cv is None:
        return Resampling([], "none")
    order = argsort_ids(samples.index[is_usable])
    sample_ids = samples.index[is_usable][order]
    structure = _build_sample_structure(designs, groups, order)
    scheme = _parse_scheme(cv, samples, has_groups=groups is not None)
    if isinstance(scheme, KFold | LeaveOneOut | LeavePOut | MonteCarlo):
        test_sets, description = scheme.draw(structure, np.random.default_rng(seed))
        splits = [(_get_complement(test, len(sample_ids)), test) for test in test_sets]
    else:
        splits, description = _convert_user_splits(scheme, samples, np.flatnonzero(is_usable)[order], structure)
        if groups is not None and enforce_groups:
            _reject_split_groups(splits, structure.units, groups[order])
    is_held_out, is_scored = _validate_splits(splits, structure, sample_ids)
    splits = [(order[train], order[test]) for train, test in splits]
    return Resampling(splits, description, tuple(sample_ids[is_held_out & ~is_scored]), tuple(sample_ids[~is_held_out]))


def _get_complement(indices: np.ndarray, n_samples: int) -> np.ndarray:
    return np.delete(np.arange(n_samples), indices)


def _build_sample_structure(designs: list[Design], groups: np.ndarray | None, order: np.ndarray) -> SampleStructure:
    # Number the levels, and sort the factors, by their samples alone: folds must not depend on names or term order.
    factor_codes = (pd.factorize(codes[order])[0] for design in designs for codes in design.compute_strata())
    unique_codes = {codes.tobytes(): codes for codes in factor_codes}
    strata = [unique_codes[key] for key in sorted(unique_codes, key=lambda key: (-unique_codes[key].max(), key))]
    model_matrices = [design.model_matrix.select_samples(order) for design in designs]
    if groups is None:
        return SampleStructure(np.arange(len(order)), strata, model_matrices, "samples")
    units = pd.factorize(groups[order])[0]
    if not units.any():
        raise InputError(f"All samples are in one group, {groups[0]!r}, so none can be held out. Omit groups.")
    return SampleStructure(units, strata, model_matrices, "groups")


def _parse_scheme(cv: Any, samples: pd.DataFrame, has_groups: bool) -> Any:
    """Return the built-in splitter for a number or a string such as "5x3", and any other `cv` unchanged."""
    if isinstance(cv, int | float | np.number):
        return KFold(cv)  # type: ignore[arg-type]
    if not isinstance(cv, str) or cv in samples.columns:
        return cv
    text = cv.strip().casefold()
    if text == "logo" and not has_groups:
        raise InputError(
            f"{format_option('cv', 'logo')} leaves out one group at a time. Name the column of groups with groups."
        )
    if text in ("loo", "logo"):
        return LeaveOneOut()
    if match := re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", text):
        return KFold(int(match[1]), int(match[2] or 1))
    if match := re.fullmatch(r"lpo:(\d{1,9})", text):
        return LeavePOut(int(match[1]))
    if match := re.fullmatch(r"mc:(\d{1,9})(?::(\d*\.?\d+))?", text):
        return MonteCarlo(int(match[1]), float(match[2] or MonteCarlo.test_share))
    raise InputError(f"Unknown cv {cv!r}. {_CV_USAGE} The columns are: {format_list(samples.columns, 40) or '(none)'}.")


def _convert_user_splits(
    cv: Any, samples: pd.DataFrame, row_indices: np.ndarray, structure: SampleStructure
) -> tuple[list[Split], str]:
    """Return the splits and description for fold labels, (train, test) pairs or a scikit-learn splitter.

    The splits index the samples of `structure`, which are the rows `row_indices` of `samples`.
    """
    if isinstance(cv, type):
        raise InputError(f"cv is the class {cv.__name__}. Pass an instance, as in {cv.__name__}(...).")
    if isinstance(
        cv, str | Mapping | pd.Series | pd.DataFrame | np.ndarray | pd.Index | pd.api.extensions.ExtensionArray
    ):
        return _split_by_labels(align_per_sample(cv, samples, "cv").iloc[row_indices])
    source = type(cv).__name__ if hasattr(cv, "split") else "the given pairs"
    if hasattr(cv, "split"):
        entries = _run_splitter(cv, len(samples), row_indices, structure)
    elif isinstance(cv, Iterable):
        entries = list(itertools.islice(cv, max(MAX_SPLITS, len(samples)) + 1))
        if entries and all(map(pd.api.types.is_scalar, entries)):
            return _split_by_labels(align_per_sample(entries, samples, "cv").iloc[row_indices])
    else:
        raise InputError(f"cv cannot be a {type(cv).__name__}. {_CV_USAGE}")
    validate_split_count(len(entries), len(samples), "This cv")
    masks = [_parse_pair(entry, samples.index, split_number) for split_number, entry in enumerate(entries, start=1)]
    splits = [(np.flatnonzero(train[row_indices]), np.flatnonzero(test[row_indices])) for train, test in masks]
    splits = [(train, test) for train, test in splits if len(test)]  # Skip splits that test only dropped samples.
    if not splits:
        raise InputError(f"cv holds out no sample. {_CV_USAGE}")
    return splits, f"{format_count(len(splits), 'split')} from {source}"


def _split_by_labels(fold_labels: pd.Series) -> tuple[list[Split], str]:
    if (is_unlabelled := flag_missing_entries(fold_labels.to_frame())[:, 0]).any():
        raise InputError(
            f"These samples have no fold label: {format_list(fold_labels.index[is_unlabelled])}. Give each one a label."
        )
    labels = as_labels(fold_labels)
    if len(labels.levels) < 2:
        raise InputError("All samples have the same fold label, which leaves none to train on. Use two or more.")
    validate_split_count(len(labels.levels), len(fold_labels), "A fold for each label")
    test_sets = [np.flatnonzero(labels.values == level) for level in labels.levels]
    splits = [(_get_complement(test, len(fold_labels)), test) for test in test_sets]
    return splits, f"{len(splits)} folds from the given labels"


def _run_splitter(splitter: Any, n_samples: int, row_indices: np.ndarray, structure: SampleStructure) -> list[Any]:
    """Run a scikit-learn `splitter` on the samples in matrix order, with their combination of factor levels as y."""
    y, units = np.zeros((2, n_samples), dtype=np.intp)
    y[row_indices], units[row_indices] = structure.level_combinations, structure.units
    has_groups = structure.unit_name == "groups"
    try:
        pairs = splitter.split(np.zeros((n_samples, 1)), y, units if has_groups else None)
        return list(itertools.islice(pairs, MAX_SPLITS + 1))
    except (TypeError, ValueError) as error:
        hint = "" if has_groups else f"If it needs groups, name their column with {format_option('groups')}. "
        raise InputError(f"The splitter given as cv cannot split these samples: {error} {hint}{_CV_USAGE}") from error


def _parse_pair(pair: Any, sample_ids: pd.Index, split_number: int) -> Split:
    """Return the user's (train, test) `pair` as two disjoint masks over `sample_ids`."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"Entry {split_number} of cv is not a (train, test) pair. {_CV_USAGE}")
    train, test = (_as_sample_mask(subset, sample_ids, split_number) for subset in pair)
    if (train & test).any():
        raise InputError(
            f"Split {split_number} of cv has samples in both training and test: "
            f"{format_list(sample_ids[train & test])}. A held-out sample must not be used for fitting: put each in "
            "only one of the two sets."
        )
    return train, test


def _as_sample_mask(subset: Any, sample_ids: pd.Index, split_number: int) -> np.ndarray:
    """Return a training or test `subset`, given as indices, ids or a mask, as a mask over `sample_ids`."""
    entries = np.asarray(subset)
    if entries.dtype.kind == "b" and entries.shape == (len(sample_ids),):
        entries = np.flatnonzero(align_per_sample(subset, pd.DataFrame(index=sample_ids), "cv"))
    if entries.ndim != 1 or not len(entries):
        raise InputError(f"Split {split_number} of cv needs a list of training samples and a list of test samples.")
    indices = entries if entries.dtype.kind in "iu" else sample_ids.get_indexer(as_ids(pd.Index(entries)))
    if (is_unknown := (indices < 0) | (indices >= len(sample_ids))).any():
        raise InputError(
            f"Split {split_number} of cv has unknown samples: {format_list(entries[is_unknown])}. "
            f"Use sample ids, or indices from 0 to {len(sample_ids) - 1}."
        )
    occurrences = np.bincount(indices.astype(np.intp), minlength=len(sample_ids))
    if occurrences.max() > 1:
        raise InputError(
            f"Split {split_number} of cv lists samples twice: {format_list(sample_ids[occurrences > 1])}. List each "
            "once."
        )
    return occurrences > 0


def _reject_split_groups(splits: list[Split], units: np.ndarray, groups: np.ndarray) -> None:
    for split_number, (train, test) in enumerate(splits, start=1):
        if (is_shared := np.isin(units[test], units[train])).any():
            raise InputError(
                f"Split {split_number} of cv has groups in both training and test: "
                f"{format_list(pd.unique(groups[test][is_shared]))}. A group must not be split: put each in only one "
                "of the two sets, or pass a number as cv."
            )


def _validate_splits(
    splits: list[Split], structure: SampleStructure, sample_ids: pd.Index
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the samples that some split holds out, and of those that are also estimable in such a split.

    Raise InputError if a training set is too small, or if no held-out sample is estimable.
    """
    is_held_out, is_scored = np.zeros((2, len(sample_ids)), dtype=bool)
    for train, test in splits:
        inestimable, residual_df = structure.assess_split(test, train)
        # With three or more training samples, as with two pairs, the priors can determine the scale.
        if residual_df < 1 and len(train) < 3:
            raise InputError(
                f"Holding out {format_list(sample_ids[test])} leaves {format_count(len(train), 'sample')} to train on, "
                f"too few for a design of {format_count(structure.designs[0].n_columns, 'column')} and a scale "
                "parameter. Use more samples, fewer terms or smaller test sets."
            )
        is_held_out[test] = True
        is_scored[test[~np.isin(test, inestimable)]] = True
    if not is_scored.any():
        raise InputError(
            "No held-out sample can be predicted: each has a level of the design that its training samples lack. "
            "The folds or groups coincide with a term: remove that term from the design, or use other splits."
        )
    return is_held_out, is_scored
