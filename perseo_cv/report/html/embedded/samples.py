"""The page's per-sample data: the sample table, the principal component scores and the heat maps."""

from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.design.expressions import is_numeric
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.contrasts import ContrastResult
from perseo_cv.report.formatting import build_unique_labels
from perseo_cv.report.html.embedded.encoding import encode_number_column, encode_text_column, to_json_list
from perseo_cv.report.structure import SIZE_FACTOR_COLUMN

_MAX_HEAT_MAP_SAMPLES = 500  # A larger heat map is thinned to about this many samples, evenly within each group.


def build_sample_table(contents: ReportContents) -> dict[str, Any]:
    """Return the samples' ids, labels and columns. The columns are encoded as in `feature_table`."""
    study, components = contents.analysis.study, contents.components
    ids, factors = study.dataset.sample_ids, {name for design in study.designs.values() for name in design.levels}
    columns = [_encode_covariate(str(name), column, name in factors) for name, column in study.dataset.samples.items()]
    if (size_factors := contents.analysis.size_factors) is not None:
        columns.append(encode_number_column(SIZE_FACTOR_COLUMN, size_factors, role="size"))
    if contents.sample_diagnostics is not None:
        diagnostics = contents.sample_diagnostics.reindex(ids)
        outlier_labels = diagnostics["outlier"].map({True: "yes", False: "no"})
        columns.append(encode_number_column("residual size", diagnostics["rms"], role="rms"))
        columns.append(encode_text_column("badly predicted", outlier_labels, role="outlier"))
    if components is not None:
        for name, scores in components.scores.items():
            variance_fraction = components.variance_fractions[name]
            columns.append(encode_number_column(name, scores, role="component", share=variance_fraction))
    return {"ids": ids.tolist(), "labels": build_unique_labels(ids), "columns": columns}


def build_heat_map(contents: ReportContents, contrast: ContrastResult) -> dict[str, Any] | None:
    """Return the z-scores of a contrast's top features, positive effects first, with the samples sorted by group."""
    top_features = contrast.top_features
    if not contents.include_values or contents.stabilised_values is None or top_features.empty:
        return None
    grouping_names = [grouping.name for grouping in contents.groupings]
    variable = contrast.find_variable(contents.analysis.study)
    grouping_index = grouping_names.index(variable) if variable in grouping_names else 0
    grouping, matrix = contents.groupings[grouping_index], contents.stabilised_values.loc[top_features]
    z_scores = matrix.sub(matrix.mean(axis=1), axis=0).div(matrix.std(axis=1).replace(0, 1), axis=0)
    if contrast.has_effect:
        sort_keys = -np.sign(contrast.table["log2FoldChange"][top_features].to_numpy())
    else:  # Sort the features of a joint test by the group with the highest mean.
        sort_keys = z_scores.T.groupby(grouping.codes).mean().fillna(-np.inf).to_numpy().argmax(axis=0)
    z_scores = z_scores.iloc[np.argsort(sort_keys, kind="stable")]
    stride = -(-len(grouping.codes) // _MAX_HEAT_MAP_SAMPLES)
    sample_indices = np.concatenate([indices[::stride] for indices in grouping.group_indices])
    return {
        "rows": contents.analysis.features.get_indexer(z_scores.index).tolist(),
        "samples": sample_indices.tolist(),
        "grouping": grouping_index,
        "z": to_json_list(z_scores.to_numpy()[:, sample_indices].round(2)),
    }


def _encode_covariate(name: str, column: pd.Series, is_factor: bool) -> dict[str, Any]:
    if is_numeric(column) and not is_factor and column.nunique() > 2:
        return encode_number_column(name, column.to_numpy(float, na_value=np.nan))
    return encode_text_column(name, column)
