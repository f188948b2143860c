"""Alignment of per-sample and per-entry arguments (labels, trials, offsets) to a `Dataset`, and their validation.

Also has the blockwise row access that the checks use.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from perseo_cv.data.arrays import validate_array
from perseo_cv.data.coercion import extract_values
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.ids import as_ids, locate_ids, make_unique
from perseo_cv.data.kinds import KINDS, MIN_FEATURES_FOR_SIZE_FACTORS
from perseo_cv.data.layers import is_anndata
from perseo_cv.data.orientation import has_samples_in_rows, index_by_first_column
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.data.sample_table import select_variables
from perseo_cv.data.values import compute_sample_totals
from perseo_cv.errors import InputError, build_choice_error, format_count, format_list, inflect
from perseo_cv.numerics.arrays import Floats

BLOCK_ENTRIES = 1 << 18  # Temporaries with this many entries use negligible memory.
MAX_ABS_OFFSET = 50  # exp(50) exceeds any library size, so a larger offset is not on the log scale.
NEGLIGIBLE_OFFSET_SD = 0.1  # An offset is always accepted if the SD of (offset - log totals) is below this.
MAX_OFFSET_SD = 1.25  # This SD of (offset - log totals) corresponds to a 100-fold range.
MIN_SAMPLES_FOR_SCALE_CHECK = 6  # With fewer, an offset can match the totals by coincidence.
_UNLOGGED_SCALE = "a size that was not logged"


def iter_row_blocks(n_features: int, entries_per_feature: float) -> Iterator[slice]:
    """Yield slices of consecutive features with about `BLOCK_ENTRIES` entries each."""
    step = max(1, int(BLOCK_ENTRIES / max(entries_per_feature, 1)))
    return (slice(start, start + step) for start in range(0, n_features, step))


def copy_dense_rows(values: Any, feature_indices: np.ndarray | slice) -> np.ndarray:
    """Return a float64, C-contiguous copy of the rows `feature_indices` of a dense or CSR matrix."""
    if sparse.issparse(values):
        return values[feature_indices].astype(np.float64, copy=False).toarray()
    return np.array(values[feature_indices], dtype=np.float64, order="C")


def copy_broadcastable_rows(values: Any, feature_indices: np.ndarray | slice) -> np.ndarray:
    """Copy rows as `copy_dense_rows` does, but copy a (1, n_samples) matrix whole, as it applies to every feature."""
    return copy_dense_rows(values, slice(None) if values.shape[0] == 1 else feature_indices)


def align_per_sample(argument: Any, samples: pd.DataFrame, option: str) -> pd.Series:
    """Return `argument` as a Series in the order of `samples`. `option` is its name in error messages.

    `argument` is a column name, a Series or mapping keyed by sample id, or a sequence that is already in that order.
    """
    if isinstance(argument, str):
        if argument not in samples.columns:
            raise build_choice_error(f"column for {option}:", argument, samples.columns)
        return select_variables(samples, (argument,))[argument]
    if isinstance(argument, Mapping):
        argument = pd.Series(argument)
    if isinstance(argument, pd.DataFrame) and argument.shape[1] == 1:
        argument = argument.iloc[:, 0]
    if isinstance(argument, pd.Series):
        indices = locate_ids(samples.index, as_ids(argument.index), f"the {option} Series")
        return argument.iloc[indices].set_axis(samples.index)
    shape, n_samples = np.asarray(argument, dtype=object).shape, len(samples)
    if shape != (n_samples,):
        problem = (
            f"has shape {shape}, but there {inflect(n_samples, 'is', 'are')} {format_count(n_samples, 'sample')}"
            if shape
            else f"cannot be {argument!r}"
        )
        raise InputError(
            f"{option} {problem}. Pass a column of the sample table, a Series indexed by sample id, or None."
        )
    return pd.Series(argument, index=samples.index)


def align_per_entry(argument: Any, dataset: Dataset, option: str) -> Any:
    """Return `argument` in the order of `dataset`, as (1, n_samples) or (n_features, n_samples), dense or CSR.

    `argument` is a scalar, or has one value per sample or per matrix entry. `option` is its name in error messages.
    """
    source, shape = f"the {option} table", dataset.values.shape
    if isinstance(argument, pd.DataFrame):
        return _align_frame(argument, dataset, source)
    if isinstance(argument, Dataset):
        return _align_dataset(argument, dataset, source)
    if is_anndata(argument):
        return _align_dataset(as_dataset(argument, kind="real"), dataset, source)
    if isinstance(argument, int | float | np.number) and not isinstance(argument, bool):
        return np.full((1, shape[1]), float(argument))
    if not sparse.issparse(argument) and np.ndim(argument) < 2:
        column = align_per_sample(argument, dataset.samples, option)
        return validate_array(column.astype(object).where(column.notna(), np.nan).to_numpy()[None], option)
    values = validate_array(argument, option)
    if values.shape[::-1] in (shape, (1, shape[1])) and (dataset.transposed or values.shape != shape):
        values = validate_array(values.T, option)
    if values.shape not in (shape, (1, shape[1])):
        raise InputError(
            f"{option} has shape {values.shape}, but the matrix has {format_count(shape[0], 'feature')} and "
            f"{format_count(shape[1], 'sample')}. Pass one value per sample or per matrix entry; a DataFrame is joined "
            "by its ids."
        )
    return values


def reject_ambiguous_order(dataset: Dataset, designs: dict[str, Any], labels: dict[str, Any]) -> None:
    """Reject per-sample arguments without ids if the matrix and the sample table order the samples differently.

    `designs` (matrices) and `labels` (vectors) map option names to their arguments.
    """
    if not dataset.reordered:
        return
    options_without_ids = [
        option for option, argument in designs.items() if isinstance(argument, np.ndarray) or sparse.issparse(argument)
    ]
    options_without_ids += [
        option
        for option, argument in labels.items()
        if isinstance(argument, list | tuple | np.ndarray | pd.Index | pd.api.extensions.ExtensionArray)
        and getattr(argument, "ndim", 1) == 1
        and all(map(pd.api.types.is_scalar, argument))
    ]
    if options_without_ids:
        raise InputError(
            "The matrix and the sample table list the samples in different orders, and "
            f"{format_list(options_without_ids)} came without ids, so the order is ambiguous. Pass a Series or a "
            "DataFrame indexed by sample id."
        )


def validate_trials(trials: Any, dataset: Dataset) -> None:
    """Reject `trials` that are not integers >= 0, or are below the successes. NaN or 0 marks a missing value."""
    invalid_message = "trials must be whole numbers >= 0, but are not for {}. Correct them."
    exceeded_message = "Some values exceed their trials, such as {}. Pass the sum of successes and failures as trials."
    for feature_slice in iter_row_blocks(*dataset.values.shape):
        y, n = copy_dense_rows(dataset.values, feature_slice), copy_broadcastable_rows(trials, feature_slice)
        _reject_entries((n < 0) | np.isinf(n) | (np.floor(n) < n), dataset, feature_slice, invalid_message)
        _reject_entries(y > n, dataset, feature_slice, exceeded_message)


def validate_offset(offset: Any, dataset: Dataset) -> None:
    """Reject a user's `offset` unless it is finite and on the natural log scale. A missing value needs no offset."""
    if not KINDS[dataset.kind].accepts_offset:
        raise InputError(f"An offset rescales values, which has no meaning for kind {dataset.kind!r}. Omit offset.")
    sample_offsets = copy_dense_rows(offset, slice(None))[0] if offset.shape[0] == 1 else None
    if sample_offsets is not None and (np.abs(sample_offsets) <= MAX_ABS_OFFSET).all():
        if KINDS[dataset.kind].has_size_factors and len(dataset.features) >= MIN_FEATURES_FOR_SIZE_FACTORS:
            _validate_offset_scale(sample_offsets, compute_sample_totals(dataset.values))
        return
    message = (
        f"The offset is missing, infinite or beyond +-{MAX_ABS_OFFSET} for some values, such as {{}}. "
        "Offsets are on the log scale: pass the log of positive size factors."
    )
    for feature_slice in iter_row_blocks(*dataset.values.shape):
        is_valid = np.abs(copy_broadcastable_rows(offset, feature_slice)) <= MAX_ABS_OFFSET
        is_observed = ~np.isnan(copy_dense_rows(dataset.values, feature_slice))
        _reject_entries(~is_valid & is_observed, dataset, feature_slice, message)


def _align_frame(frame: pd.DataFrame, dataset: Dataset, source: str) -> Any:
    frame = index_by_first_column(frame)
    if has_samples_in_rows(as_ids(frame.index), as_ids(frame.columns), dataset.sample_ids):
        frame = frame.T
    sample_indices = locate_ids(dataset.sample_ids, as_ids(frame.columns), source)
    values = validate_array(extract_values(frame.iloc[:, sample_indices]), source)
    feature_indices = _locate_features(dataset, as_ids(frame.index), source)
    return _select_submatrix(values, feature_indices, np.arange(len(sample_indices)))


def _align_dataset(argument: Dataset, dataset: Dataset, source: str) -> Any:
    values, row_ids, column_ids = argument.values, argument.features, argument.sample_ids
    if has_samples_in_rows(row_ids, column_ids, dataset.sample_ids):
        values, row_ids, column_ids = validate_array(values.T), column_ids, row_ids
    sample_indices = locate_ids(dataset.sample_ids, column_ids, source)
    return _select_submatrix(values, _locate_features(dataset, row_ids, source), sample_indices)


def _locate_features(dataset: Dataset, source_ids: pd.Index, source: str) -> np.ndarray:
    if len(source_ids) == 1 and source_ids[0] not in dataset.features:  # One value per sample, for every feature.
        return np.arange(1)
    # Duplicate ids can be matched only by index, which requires the same ids in the same order in both tables.
    if make_unique(source_ids).equals(dataset.features):
        return np.arange(len(source_ids))
    return locate_ids(dataset.features, source_ids, source, "features")


def _select_submatrix(values: Any, feature_indices: np.ndarray, sample_indices: np.ndarray) -> Any:
    """Index `values` on both axes, without a copy along an axis whose indices are the identity."""
    if not np.array_equal(feature_indices, np.arange(values.shape[0])):
        values = values[feature_indices]
    return values if np.array_equal(sample_indices, np.arange(values.shape[1])) else values[:, sample_indices]


def _reject_entries(is_invalid: np.ndarray, dataset: Dataset, feature_slice: slice, message: str) -> None:
    """Raise InputError if any entry of the block `feature_slice` is invalid, with examples at the {} of `message`."""
    if is_invalid.any():
        feature_indices, sample_indices = (indices[:3] for indices in np.nonzero(is_invalid))
        feature_ids = dataset.features[feature_slice][feature_indices]
        id_pairs = zip(feature_ids, dataset.sample_ids[sample_indices], strict=True)
        raise InputError(message.format(format_list(f"{feature} in {sample}" for feature, sample in id_pairs)))


def _validate_offset_scale(offset: Floats, totals: Floats) -> None:
    """Reject an `offset` that contradicts the sample `totals`, but matches them if interpreted on another scale.

    A mismatch alone is not an error: size factors from spike-ins are expected to differ from the totals.
    """
    offset, log_totals = offset[totals > 0], np.log(totals[totals > 0])
    if len(offset) < 2 or (residual_sd := np.std(offset - log_totals)) < NEGLIGIBLE_OFFSET_SD:
        return
    converted_offsets = {_UNLOGGED_SCALE: np.log(offset)} if offset.min() > 0 else {}
    for base in (2, 10):
        # Another base can be identified reliably only if the offset is the log of the totals themselves.
        if abs(np.mean(offset * np.log(base) - log_totals)) < 1:
            converted_offsets[f"a logarithm to base {base}"] = offset * np.log(base)
    for scale, converted_offset in converted_offsets.items():
        converted_sd = np.std(converted_offset - log_totals)
        max_converted_sd = min(residual_sd / 3, np.std(log_totals) * 2 / 3)
        explains_totals = len(offset) >= MIN_SAMPLES_FOR_SCALE_CHECK and converted_sd < max_converted_sd
        if explains_totals or (scale == _UNLOGGED_SCALE and residual_sd > max(MAX_OFFSET_SD, 1.5 * converted_sd)):
            raise InputError(
                "The offset contradicts the samples' totals: the ratio of the largest sample to the smallest is "
                f"{np.exp(np.ptp(offset)):.3g} by the offset, and {np.exp(np.ptp(log_totals)):.3g} by the totals. It "
                f"fits them better as {scale}. Pass the natural log of the size factors; or, if the offset is correct, "
                "a table with one value per matrix entry."
            )
