"""Writing results back to an AnnData."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.ids import as_ids, find_duplicates, make_unique
from perseo_cv.errors import InputError, format_list
from perseo_cv.selection.analysis import Analysis


def annotate_anndata(
    analysis: Analysis, adata: Any, table: pd.DataFrame | None, prefix: str, layers: Mapping[str, pd.DataFrame] | None
) -> None:
    """Add the columns of `table` to `adata.var`, and `layers` to `adata.layers`. This implements `Result.annotate`."""
    if not hasattr(adata, "var_names"):
        raise InputError(f"annotate takes an AnnData, got {type(adata).__name__}. For a DataFrame, join result.best.")
    table = analysis.best if table is None else table
    if "contrast" in table and "outlier" in table:  # In a test's table, the columns after "outlier" are annotation.
        table = _pivot_contrasts(table.loc[:, :"outlier"])
    if duplicate_ids := find_duplicates(table.index):
        raise InputError(
            f"The table has several rows for {format_list(duplicate_ids)}. Pass one with a row per feature."
        )
    feature_ids = _resolve_feature_ids(as_ids(adata.var_names), analysis.features)
    if not feature_ids.isin(table.index).any():
        raise InputError(
            f"The AnnData has none of the table's features. It has {format_list(feature_ids)}; the table has "
            f"{format_list(table.index)}. Give both the same ids."
        )
    if not isinstance(layers, Mapping | None):
        raise InputError('layers must map names to matrices, as in layers={"normalised": result.normalise()}.')
    aligned_layers = {
        name: _align_layer(name, matrix, feature_ids, as_ids(adata.obs_names))
        for name, matrix in (layers or {}).items()
    }
    for name, values in aligned_layers.items():
        adata.layers[f"{prefix}{name}"] = values
    has_all_features = feature_ids.isin(table.index).all()
    for name, column in table.items():
        adata.var[f"{prefix}{name}"] = _cast_for_h5ad(column, has_all_features).reindex(feature_ids).array


def _align_layer(name: str, matrix: pd.DataFrame, features: pd.Index, samples: pd.Index) -> np.ndarray:
    """Return `matrix` as (n_samples, n_features), in the order of `samples` and `features`, with NaN for absent ids."""
    if not isinstance(matrix, pd.DataFrame) or any(dtype.kind not in "fiu" for dtype in matrix.dtypes):
        raise InputError(f"The layer {name!r} must be a table of numbers, features x samples, as normalise() returns.")
    if duplicate_ids := find_duplicates(samples) or find_duplicates(matrix.columns) or find_duplicates(matrix.index):
        raise InputError(
            f"The layer {name!r} is joined by id, but these are repeated: {format_list(duplicate_ids)}. Make them "
            "unique."
        )
    for axis_name, layer_ids, adata_ids in (("features", matrix.index, features), ("samples", matrix.columns, samples)):
        if not adata_ids.isin(layer_ids).any():
            raise InputError(
                f"The AnnData has none of the {axis_name} of the layer {name!r}. It has {format_list(adata_ids)}; the "
                f"layer has {format_list(layer_ids)}. Pass features x samples, with the same ids."
            )
    return np.ascontiguousarray(matrix.reindex(index=features, columns=samples).to_numpy().T)


def _pivot_contrasts(tests: pd.DataFrame) -> pd.DataFrame:
    """Return one row per feature. With several contrasts, each column name gets its contrast as a suffix."""
    tables_by_contrast = dict(list(tests.groupby("contrast", sort=False)))
    if len(tables_by_contrast) == 1 or any(find_duplicates(table.index) for table in tables_by_contrast.values()):
        return tests
    # HDF5 would treat a slash as a group separator.
    suffixed_tables = (
        table.drop(columns="contrast").add_suffix(f" ({label})".replace("/", "|"))
        for label, table in tables_by_contrast.items()
    )
    return pd.concat(suffixed_tables, axis=1)


def _resolve_feature_ids(var_names: pd.Index, features: pd.Index) -> pd.Index:
    """Return `var_names`, made unique in the same way as the analysed `features`.

    Duplicate ids were numbered in order of appearance, so they can be matched only if the two lists are identical.
    """
    unique_ids = make_unique(var_names)
    numbered_ids = features[features.str.contains(r"#\d+$") & ~features.isin(var_names)]
    base_ids = numbered_ids.str.replace(r"#\d+$", "", regex=True)
    ambiguous_ids = var_names[(var_names.duplicated() & var_names.isin(features)) | var_names.isin(base_ids)].unique()
    if len(ambiguous_ids) and not unique_ids.equals(features):
        raise InputError(
            "Feature ids are repeated, and the AnnData's list is not the one that was analysed: "
            f"{format_list(ambiguous_ids)}. Annotate the original, or call var_names_make_unique() before the analysis."
        )
    return unique_ids


def _cast_for_h5ad(column: pd.Series, has_all_features: bool) -> pd.Series:
    """Cast `column` to a dtype that h5ad can store, and that is nullable unless `has_all_features`."""
    if column.dtype.kind == "O":
        return column.astype(object).astype(pd.CategoricalDtype(pd.Index(column.dropna().unique(), dtype=object)))
    return column if has_all_features or column.dtype.kind == "f" else column.convert_dtypes()
