"""The steps that convert any supported matrix type to a validated `Dataset`."""

import os
from dataclasses import replace
from typing import Any

import pandas as pd

from perseo_cv.data.annotation import split_annotation
from perseo_cv.data.coercion import coerce_to_numbers
from perseo_cv.data.cycle_thresholds import CT_KIND, negate_cycle_thresholds, reject_undeclared_cycle_thresholds
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.kind_inference import assign_kind
from perseo_cv.data.layers import convert_anndata, is_anndata
from perseo_cv.data.orientation import orient_frame
from perseo_cv.data.sample_table import as_sample_table
from perseo_cv.data.validation import convert_array, join_sample_table, validate_frame, validate_values
from perseo_cv.errors import InputError, format_option


def as_dataset(
    matrix: Any, samples: pd.DataFrame | None = None, *, kind: str = "auto", layer: str | None = None
) -> Dataset:
    """Validate `matrix`, join it to the sample table `samples` by id, and infer its kind.

    `matrix` is a Dataset, a DataFrame, an array, a sparse matrix or an AnnData (with `layer`). Only a DataFrame has an
    unknown orientation and mixes annotation with values, so the other types skip the first steps. Arrays have no ids:
    they must be (n_features, n_samples), in the order of `samples`. A Dataset, as the file readers pass, keeps its
    kind if `kind` is "auto".
    """
    sample_table = as_sample_table(samples)
    _validate_matrix_type(matrix, layer)

    if isinstance(matrix, pd.DataFrame):
        oriented = orient_frame(matrix, sample_table)
        split = split_annotation(oriented)
        values, undetected = coerce_to_numbers(oriented, split)
        dataset, sample_table = validate_frame(oriented, split, values, undetected), oriented.sample_table
    elif isinstance(matrix, Dataset):
        dataset = replace(matrix, reordered=False)
    elif is_anndata(matrix):
        dataset = convert_anndata(matrix, layer, kind)
    else:  # An array is matched to the sample table by index, which leaves nothing to join.
        dataset, sample_table = convert_array(matrix, sample_table), None

    if sample_table is not None:
        dataset = join_sample_table(dataset, sample_table)
    summary = validate_values(dataset)
    if kind == CT_KIND:
        return negate_cycle_thresholds(dataset, summary)
    if kind == dataset.kind == "auto":
        reject_undeclared_cycle_thresholds(dataset, summary)
    return assign_kind(dataset, summary, kind)


def _validate_matrix_type(matrix: Any, layer: str | None) -> None:
    if layer is not None and not is_anndata(matrix):
        raise InputError(f"{format_option('layer', layer)} was given, but only AnnData has layers. Omit it.")
    if isinstance(matrix, str | os.PathLike):
        raise InputError(f"The matrix is a file name, {str(matrix)!r}. Pass perseo_cv.read(path) instead.")
