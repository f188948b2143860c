"""The data of a report, collected once and shared by its text, figures and tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pandas as pd

from perseo_cv.errors import InputError
from perseo_cv.numerics.arrays import Floats
from perseo_cv.prediction.components import PrincipalComponents
from perseo_cv.prediction.summaries import HeldOutTables, Shrinkage, residuals_by_sample
from perseo_cv.report.contrasts import ContrastResult, parse_contrasts
from perseo_cv.report.groupings import Grouping, build_groupings
from perseo_cv.report.input_checks import validate_table
from perseo_cv.report.measures import compute_feature_statistics
from perseo_cv.report.structure import ComponentCovariate, find_component_covariates
from perseo_cv.selection.analysis import Analysis

# Further contrasts are counted in the findings, but get no plots and no columns.
MAX_DISPLAYED_CONTRASTS = 6


@dataclass(frozen=True, eq=False)
class ReportContents:
    """The inputs of a report. The fields with a default need further fits, and are filled in by `report.build`."""

    analysis: Analysis
    contrasts: list[ContrastResult]
    validation: pd.DataFrame | None
    include_values: bool
    """Whether the page may contain the ids and data of individual samples."""
    feature_statistics: pd.DataFrame
    """The table from `compute_feature_statistics`."""
    groupings: list[Grouping]
    held_out: HeldOutTables | None = None  # None without folds or winners.
    shrinkage: Shrinkage | None = None
    variance_fractions: pd.DataFrame | None = None  # None without a random intercept, a smoother or hidden factors.
    fitted_quantiles: Floats | None = None  # The array from `compute_fitted_quantiles`.
    components: PrincipalComponents | None = None
    stabilised_values: pd.DataFrame | None = None  # The contrasts' top features x samples.

    @classmethod
    def from_analysis(
        cls,
        analysis: Analysis,
        tests: pd.DataFrame | Sequence[pd.DataFrame] | None,
        validation: pd.DataFrame | None,
        include_values: bool,
    ) -> Self:
        """Validate the user's `tests` and `validation` tables, and compute the fields that need no further fit."""
        contrasts = [] if tests is None else parse_contrasts(tests, analysis.features)
        if validation is not None:
            families = validate_table(validation, "validate", analysis.features)["family"].dropna()
            if (families != analysis.best["family"].reindex(families.index)).any():
                raise InputError(
                    "The validation table scores other winners than this result's. "
                    "Pass the table that this result's validate() returns."
                )
        tested_variables = [name for contrast in contrasts if (name := contrast.find_variable(analysis.study))]
        groupings = build_groupings(analysis.study, tested_variables, include_values)
        return cls(
            analysis, contrasts, validation, bool(include_values), compute_feature_statistics(analysis), groupings
        )

    @property
    def n_winners(self) -> int:
        """The number of features for which a family was selected."""
        return self.analysis.best["family"].count()

    @property
    def displayed_contrasts(self) -> list[ContrastResult]:
        return self.contrasts[:MAX_DISPLAYED_CONTRASTS]

    @cached_property
    def sample_diagnostics(self) -> pd.DataFrame | None:
        """Residual statistics by sample, the worst predicted first, or None if no value has a held-out prediction."""
        if self.held_out is None or not self.held_out.residuals.count().sum():
            return None
        return residuals_by_sample(self.held_out.residuals)

    @cached_property
    def covariate_associations(self) -> dict[str, list[ComponentCovariate]]:
        """By principal component, the columns of the sample table that are associated with it."""
        return {} if self.components is None else find_component_covariates(self.analysis, self.components.scores)
