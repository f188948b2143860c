"""Entry point of the HTML report. It computes the tables that need further fits, so that rendering fits nothing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from perseo_cv.prediction import shrinkage
from perseo_cv.prediction.diagnostics import build_held_out_tables
from perseo_cv.prediction.variance import partition_variance
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.html import page
from perseo_cv.report.tables.fitted_values import compute_fitted_quantiles, compute_stabilised_tables
from perseo_cv.report.tables.provenance import reject_tests_of_another_run
from perseo_cv.selection.analysis import Analysis


def build_report(
    analysis: Analysis,
    path: str | os.PathLike[str],
    tests: pd.DataFrame | Sequence[pd.DataFrame] | None,
    validation: pd.DataFrame | None,
    include_values: bool,
) -> Path:
    """Implement `Result.report`. `path`, `tests` and `validation` are validated before anything is fitted."""
    output_path = page.validate_report_path(path)
    contents = ReportContents.from_analysis(analysis, tests, validation, include_values)
    reject_tests_of_another_run(contents)
    components, stabilised_values = compute_stabilised_tables(contents)
    design = analysis.plan.full_state.designs["mu"]
    contents = replace(
        contents,
        held_out=build_held_out_tables(analysis),
        shrinkage=shrinkage.tabulate_shrinkage(analysis) if shrinkage.choose_default_family(analysis) else None,
        variance_fractions=partition_variance(analysis) if design.random_terms or design.hidden_factors else None,
        fitted_quantiles=compute_fitted_quantiles(analysis, contents.groupings),
        components=components,
        stabilised_values=stabilised_values,
    )
    page.write_report(contents, output_path)
    return output_path
