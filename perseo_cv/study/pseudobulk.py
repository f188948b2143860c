"""Pseudobulk aggregation: single-cell counts summed into samples."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from perseo_cv.data.dataset import Dataset
from perseo_cv.data.ids import make_unique
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.data.sample_table import describe_missing_entries, flag_missing_entries, select_variables
from perseo_cv.design.expressions import as_labels
from perseo_cv.errors import InputError, InputWarning, build_choice_error, format_count, format_option, inflect

_CELL_COUNT_COLUMN = "n_cells"


def pseudobulk(
    matrix: Any,
    samples: pd.DataFrame | None = None,
    *,
    by: str | Sequence[str],
    kind: str = "auto",
    layer: str | None = None,
) -> Dataset:
    """Sum the counts of the cells that have the same values in the columns `by`, such as `["donor", "cell_type"]`.

    The other arguments are those of `select_families`. The new sample table has the columns that are constant within
    every pseudobulk sample, and `n_cells`. A sum that includes a missing value is missing.
    """
    dataset = as_dataset(matrix, samples, kind=kind, layer=layer)
    key_columns = (by,) if isinstance(by, str) else tuple(by)
    if dataset.kind != "count":
        raise InputError(
            f"A pseudobulk is a sum of raw counts, but these values are of kind {dataset.kind!r}. Name the layer of "
            f"counts, as in {format_option('layer', 'counts')}, or pass {format_option('kind', 'count')} if they are "
            "counts."
        )
    for name in key_columns or (None,):
        if name not in dataset.samples.columns:
            raise build_choice_error("column of the sample table", name, dataset.samples.columns)
    keys = select_variables(dataset.samples, key_columns)
    missing_mask = flag_missing_entries(keys)
    cell_indices, notes = np.flatnonzero(~missing_mask.any(axis=1)), []
    if not len(cell_indices):
        raise InputError(f"Every cell lacks a value: {describe_missing_entries(keys, missing_mask)}.")
    if n_dropped := len(keys) - len(cell_indices):
        notes.append(
            f"{format_count(n_dropped, 'cell')} {inflect(n_dropped, 'is', 'are')} in no sum, as "
            f"{inflect(n_dropped, 'it lacks', 'they lack')} {describe_missing_entries(keys, missing_mask)}."
        )
        warnings.warn(notes[0], InputWarning, stacklevel=2)

    key_labels = [as_labels(keys[name].iloc[cell_indices]).values for name in key_columns]
    codes, unique_keys = pd.MultiIndex.from_arrays(key_labels).factorize(sort=True)
    membership = sparse.csr_array((np.ones(len(cell_indices)), (cell_indices, codes)), (len(keys), len(unique_keys)))
    sums = dataset.values @ membership

    cell_table = dataset.samples.iloc[cell_indices]
    sample_ids = make_unique(pd.Index(["_".join(key) for key in unique_keys], dtype=object))
    is_constant = (cell_table.astype(str).groupby(codes).nunique() == 1).all().to_numpy()
    is_retained = is_constant | cell_table.columns.isin(key_columns)
    sample_table = cell_table.iloc[np.unique(codes, return_index=True)[1], is_retained].set_axis(sample_ids)
    count_column = _CELL_COUNT_COLUMN if _CELL_COUNT_COLUMN not in sample_table else f"{_CELL_COUNT_COLUMN}_summed"
    sample_table[count_column] = np.bincount(codes)
    notes.append(
        f"The {format_count(len(sample_ids), 'sample')} {inflect(len(sample_ids), 'is a sum', 'are sums')} of "
        f"{format_count(len(cell_indices), 'cell')}, by {' and '.join(key_columns)}."
    )
    return replace(
        dataset,
        values=np.ascontiguousarray(sums.toarray() if sparse.issparse(sums) else sums),
        sample_ids=sample_ids,
        samples=sample_table,
        notes=(*dataset.notes, *notes),
        transposed=False,
    )
