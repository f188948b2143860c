"""The columns of the page's table of all features.

A column has a `name` for display and a `key` for the CSV download, which is its name in the result's tables. A `hidden`
column appears only in the download and the feature dialog. The scripts look a column up by its `role` and `contrast`.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.names import normalise_name
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.contrasts import ContrastResult
from perseo_cv.report.formatting import build_unique_labels
from perseo_cv.report.groupings import MIN_DISCLOSURE_COUNT
from perseo_cv.report.html.embedded.encoding import (
    encode_number_column,
    encode_text_column,
    round_significant,
    to_json_list,
)
from perseo_cv.report.input_checks import get_effect_label
from perseo_cv.selection.analysis import Analysis
from perseo_cv.status import Status

Column = dict[str, Any]

_MAX_ANNOTATION_COLUMNS = 2
# Patterns for the name of a column of gene symbols, the most likely first.
_SYMBOL_PATTERNS = (r"symbols?$", r"genenames?$|^(pg)?genes?$", r"names?$")
# If n_features * n_contrasts exceeds this, the hidden columns, which cannot be filtered, get `_REDUCED_DIGITS` digits.
_MAX_FULL_PRECISION_TESTS = 100_000
_REDUCED_DIGITS = 4
_TEXT_TEST_COLUMNS = ("status", "family", "scale", "outlier")
_VISIBLE_TEST_COLUMNS = ("log2FoldChange", "padj", "status")


def build_columns(contents: ReportContents) -> list[Column]:
    """Return the columns in display order: feature id, annotation, each contrast's test, and the selection."""
    analysis = contents.analysis
    columns = [encode_text_column("Feature", analysis.features, key="feature", role="id")]
    for contrast_index, contrast in enumerate(contents.displayed_contrasts):
        columns += [column | {"contrast": contrast_index} for column in _build_test_columns(contents, contrast)]
    columns += _build_selection_columns(contents)
    used_keys = {column["key"] for column in columns}
    annotation_columns = [
        encode_text_column(
            str(name), column, key=f"{name}_annotation" if name in used_keys else str(name), role="annotation"
        )
        for name, column in _select_text_annotation(analysis).iloc[:, :_MAX_ANNOTATION_COLUMNS].items()
    ]
    return [columns[0], *annotation_columns, *columns[1:]]


def build_feature_labels(analysis: Analysis) -> list[str]:
    """Return each feature's label in plots: its gene symbol if it has one, and otherwise its id."""
    ids, annotation = analysis.features.to_series(), _select_text_annotation(analysis)
    if not len(annotation.columns) or _rank_symbol_column(annotation.columns[0]) == len(_SYMBOL_PATTERNS):
        return build_unique_labels(ids)
    symbols = annotation.iloc[:, 0].astype("string").set_axis(ids.index).str.strip().replace("", pd.NA)
    return build_unique_labels(symbols.fillna(ids))


def _select_text_annotation(analysis: Analysis) -> pd.DataFrame:
    """Return the text columns of the feature annotation, with the most likely column of gene symbols first."""
    annotation = analysis.study.dataset.annotation.select_dtypes(exclude=["number", "bool"])
    return annotation.iloc[:, np.argsort([_rank_symbol_column(name) for name in annotation.columns], kind="stable")]


def _rank_symbol_column(name: object) -> int:
    """Return the index of the first of `_SYMBOL_PATTERNS` that matches `name`, or their number if none does."""
    matching_ranks = (
        rank for rank, pattern in enumerate(_SYMBOL_PATTERNS) if re.search(pattern, normalise_name(str(name)))
    )
    return next(matching_ranks, len(_SYMBOL_PATTERNS))


def _build_test_columns(contents: ReportContents, contrast: ContrastResult) -> Iterator[Column]:
    table = contrast.table.reindex(contents.analysis.features)
    key_suffix = f" ({contrast.name})" if len(contents.contrasts) > 1 else ""
    limit_label = f"{100 * contrast.confidence_level:g}% limit" if contrast.confidence_level else "confidence limit"
    effect_names = {
        "log2FoldChange": get_effect_label(table),
        "lfcSE": "Standard error",
        "lfcLow": f"Lower {limit_label}",
        "lfcHigh": f"Upper {limit_label}",
        "lfcShrunk": "Shrunken effect",
        "difference": "Difference in proportions",
        "scale": "Scale of the effect",
    }
    display_names = (effect_names if contrast.has_effect else {}) | {
        "stat": "Statistic",
        "df": "Degrees of freedom",
        "pvalue": "p-value",
        "padj": "padj" if contrast.adjustment else "p, unadjusted",
        "family": "Tested under",
        "status": "Test status",
    }
    if contents.include_values:
        display_names["outlier"] = "Sample left out"
    for role, name in display_names.items():
        if role in table:
            key = {"family": "test_family", "status": "test_status"}.get(role, role)
            if role == "padj" and not contrast.adjustment:
                key = "p_unadjusted"  # The download must not label unadjusted p-values as padj.
            metadata = {"role": role, "key": key + key_suffix, "hidden": role not in _VISIBLE_TEST_COLUMNS}
            if role in _TEXT_TEST_COLUMNS:
                yield encode_text_column(name, table[role], **metadata)
            elif metadata["hidden"] and len(table) * len(contents.displayed_contrasts) > _MAX_FULL_PRECISION_TESTS:
                values = to_json_list(round_significant(table[role], _REDUCED_DIGITS))
                yield {"name": name, "values": values, **metadata}
            else:
                yield encode_number_column(name, table[role], **metadata)


def _build_selection_columns(contents: ReportContents) -> Iterator[Column]:
    analysis, best, statistics = contents.analysis, contents.analysis.best, contents.feature_statistics

    def encode_text(name: str, key: str, values: pd.Series | None = None) -> Column:
        return encode_text_column(name, best[key] if values is None else values, key=key, role=key)

    def encode_numbers(name: str, key: str, hint: str, values: pd.Series | None = None) -> Column:
        return encode_number_column(name, best[key] if values is None else values, key=key, role=key, hint=hint)

    yield encode_text("Family", "family")
    decisive_labels = best["decisive"].map({True: "yes", False: "no"}).where(best["family"].notna())
    yield encode_text("Decisive", "decisive", decisive_labels)
    yield encode_text("Runner-up", "runner_up")
    if "criterion" in best:
        yield encode_text("Chosen by", "criterion")
    # The mean of a constant feature, or of one with very few non-zero values, discloses individual values.
    is_disclosive = statistics["n_non_zero"].between(1, MIN_DISCLOSURE_COUNT - 1) | (analysis.status == Status.CONSTANT)
    means = statistics["mean"] if contents.include_values else statistics["mean"].mask(is_disclosive)
    yield encode_numbers("Mean", "baseMean", "The mean over samples, at the average size factor", means)
    yield encode_numbers("Margin", "margin", "The winner's lead over the runner-up, in the criterion's units")
    yield encode_numbers("SE", "margin_se", "The standard error of the margin")
    yield encode_numbers("Weight", "weight", "The winner's weight in the mixture of all candidates")
    if contents.held_out:
        hint = f"Held-out log-score per sample, less that of {analysis.study.conventional_candidate}"
        yield encode_numbers("Gain (optimistic)", "gain", hint, contents.held_out.gains)
    if contents.validation is not None:
        table, hint = contents.validation.reindex(analysis.features), "The winner's log-score per sample"
        yield encode_numbers("CV score (optimistic)", "cv_mean_log_score", hint, table["cv_log_score"] / table["cv_n"])
        yield encode_numbers("New samples' score", "new_mean_log_score", hint, table["log_score"] / table["n"])
    yield encode_numbers("n", "n", "The samples that the criterion scored")
    yield encode_text("Selection status", "status")
