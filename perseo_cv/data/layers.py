"""Conversion of an AnnData to a `Dataset`: the choice of layer and of feature type.

Cell Ranger stores genes, antibodies and peaks in one matrix, but an assay has features of one type only.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from perseo_cv.data.arrays import validate_array, validate_matrix_size
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.kind_evidence import is_log_transformed
from perseo_cv.data.sparse_transpose import read_transposed, validate_sparse_format
from perseo_cv.data.validation import label_array
from perseo_cv.data.values import summarise_values
from perseo_cv.errors import InputError, build_choice_error, format_count, format_list, format_option, inflect

_GENE_TYPE = "Gene Expression"
_OTHER_TYPES = (
    "Antibody Capture",
    "Antigen Capture",
    "CRISPR Guide Capture",
    "Multiplexing Capture",
    "Peaks",
    "Custom",
)


def is_anndata(matrix: Any) -> bool:
    """Return whether `matrix` has the attributes of an AnnData, without importing that optional package."""
    return not isinstance(matrix, pd.DataFrame) and all(hasattr(matrix, name) for name in ("obs", "var", "layers"))


def convert_anndata(adata: Any, layer: str | None, kind: str) -> Dataset:
    """Build the Dataset of `adata`. `layer` is the name of a layer or of a 10x feature type, or None for X."""
    validate_matrix_size(adata.shape[::-1])
    feature_type, layer = (layer, None) if layer in set(_get_feature_types(adata.var)) else (None, layer)
    values, annotation, notes = select_feature_type(*_read_layer(adata, layer), feature_type)
    dataset = label_array(values, annotation.index, adata.obs, annotation, notes, transposed=True)
    return replace(dataset, kind=_read_declared_kind(adata, values)) if layer is None and kind == "auto" else dataset


def select_feature_type(
    values: Any, annotation: pd.DataFrame, feature_type: str | None
) -> tuple[Any, pd.DataFrame, list[str]]:
    """Return `values` and `annotation` restricted to `feature_type` (by default genes), and a note on other types."""
    feature_types = _get_feature_types(annotation)
    choices = list(feature_types.unique())
    if feature_type is not None and feature_type not in choices:
        raise build_choice_error("layer", feature_type, choices)
    feature_type = feature_type or next((name for name in (_GENE_TYPE, "GEX") if name in choices), choices[0])
    is_selected = (feature_types == feature_type).to_numpy()
    if is_selected.all():
        return values, annotation, []
    n_excluded = (~is_selected).sum()
    note = (
        f"Read layer {feature_type!r}; {format_count(n_excluded, 'feature')} of "
        f"{inflect(n_excluded, 'another type', 'other types')} set aside: "
        f"{format_list(choice for choice in choices if choice != feature_type)}."
    )
    values = sparse.csr_array(values) if sparse.issparse(values) else values
    return values[np.flatnonzero(is_selected)], annotation[is_selected], [note]


def _get_feature_types(annotation: pd.DataFrame) -> pd.Series:
    """Return each feature's 10x type. In other data a column of the same name has biotypes, which form one assay."""
    for name in ("feature_types", "feature_type"):
        if name in annotation and annotation[name].isin((_GENE_TYPE, *_OTHER_TYPES, "GEX", "ADT", "ATAC")).any():
            return annotation[name].astype(str)
    return pd.Series(_GENE_TYPE, index=annotation.index)


def _read_layer(adata: Any, layer: str | None) -> tuple[Any, pd.DataFrame]:
    """Return X or `layer` as a validated (n_features, n_samples) array, and its `var`. Layer "raw" is `adata.raw`."""
    layer_names = _list_layers(adata)
    if layer is not None and layer not in layer_names:
        raise build_choice_error("layer", layer, layer_names)
    source = adata.raw if layer is not None and layer not in adata.layers else adata
    values = source.X if layer is None or source is not adata else adata.layers[layer]
    if values is None:
        raise InputError(f"The AnnData has no X. Choose a layer: {format_list(layer_names) or '(there are none)'}.")
    if tuple(values.shape) != (len(adata.obs), len(source.var)):
        raise InputError(
            f"The AnnData's matrix is {' by '.join(map(str, values.shape))}, but it lists "
            f"{format_count(len(adata.obs), 'cell')} and {format_count(len(source.var), 'feature')}. "
            "The file is damaged: write it again."
        )
    if hasattr(values, "compute"):  # A Dask array, whose chunks may be sparse.
        values = values.compute()
    if hasattr(values, "to_memory"):
        if values.format == "csr":
            return validate_array(read_transposed(values)), source.var
        values = validate_sparse_format(values.to_memory())
    return validate_array(values.T if sparse.issparse(values) else np.asarray(values).T), source.var


def _read_declared_kind(adata: Any, x_values: Any) -> str:
    """Return "real" if scanpy recorded a log1p transform of X, else "auto". Raise if a layer has the raw counts."""
    # uns["log1p"] remains when X is reset to the counts.
    if "log1p" not in getattr(adata, "uns", ()) or _is_count_matrix(x_values):
        return "auto"
    layer_names = sorted(_list_layers(adata), key=lambda name: "count" not in name.casefold())
    if count_layer := next((name for name in layer_names if _is_count_matrix(_read_layer(adata, name)[0])), None):
        raise InputError(
            "X is log-transformed, according to uns['log1p'], and a layer has the counts. Pass "
            f"{format_option('layer', count_layer)} to fit the counts, or {format_option('kind', 'real')} to fit the "
            "logged values."
        )
    return "real"


def _list_layers(adata: Any) -> list[str]:
    layer_names = [name for name in adata.layers if name is not None]  # `layers[None]` is X.
    if getattr(adata, "raw", None) is not None and "raw" not in layer_names:
        layer_names.append("raw")
    return layer_names


def _is_count_matrix(values: Any) -> bool:
    summary = summarise_values(values)
    return (
        summary.minimum >= 0
        and summary.is_count_like
        and not (summary.is_proportion or is_log_transformed(values, summary))
    )
