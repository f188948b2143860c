"""The columns of the sample table that are associated with each principal component, and their role in the design."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from perseo_cv.design.associations import (
    MAX_LEVELS_PER_SAMPLE,
    compute_added_r_squared,
    encode_column,
    find_associations,
)
from perseo_cv.selection.analysis import Analysis
from perseo_cv.study.study import Study

SIZE_FACTOR_COLUMN = "size factor"
# The family-wise error rate of the F-tests of all pairs of a column and a component, by the Bonferroni correction.
ALPHA = 0.05
# With many samples, a column that explains almost nothing would be significant, so it must also reach this R squared.
MIN_R_SQUARED = 0.1


class CovariateRole(StrEnum):
    """How a run accounts for a column. The report shows the value, and uses the lower-case name as a CSS class."""

    DESIGN = "in the design"
    GROUPS = "covered by the run's groups"
    OFFSET = "an offset"
    COVERED = "not in the design, but adds little to it"
    LEFT_OUT = "not in the design"
    REPEATS = "not in the design, and marks repeated samples"


class ComponentCovariate(NamedTuple):
    """A column of the sample table that is associated with a principal component."""

    column: str
    r_squared: float
    """The fraction of the component's variance that the column explains alone."""
    role: CovariateRole


def find_component_covariates(analysis: Analysis, scores: pd.DataFrame) -> dict[str, list[ComponentCovariate]]:
    """Return, by component, the associated columns by descending R squared. `scores` is samples x components."""
    study, design, y = analysis.study, analysis.study.designs["mu"], scores.to_numpy()
    columns = {str(name): column for name, column in study.dataset.samples.items()}
    roles = dict.fromkeys(study.source_columns.values(), CovariateRole.OFFSET)
    roles |= dict.fromkeys(design.variables, CovariateRole.DESIGN)
    if analysis.size_factors is not None and SIZE_FACTOR_COLUMN not in columns:
        columns[SIZE_FACTOR_COLUMN], roles[SIZE_FACTOR_COLUMN] = np.log(analysis.size_factors), CovariateRole.OFFSET
    regressors = {name: encode_column(column, name in design.levels) for name, column in columns.items()}
    design_matrix = np.hstack([np.ones((len(y), 1)), design.matrix])

    covariates: dict[str, list[ComponentCovariate]] = {component: [] for component in scores.columns}
    associations = find_associations(y, regressors, alpha=ALPHA, min_r_squared=MIN_R_SQUARED)
    for name, index, r_squared in sorted(associations, key=lambda association: -association.r_squared):
        if (role := roles.get(name)) is None:
            matrix = regressors[name]
            assert matrix is not None
            added_r_squared, pvalues = compute_added_r_squared(y, design_matrix, matrix)
            adds_to_design = pvalues[index] < ALPHA and added_r_squared[index] >= MIN_R_SQUARED
            role = _classify_unused_column(columns[name], study, adds_to_design)
        covariates[scores.columns[index]].append(ComponentCovariate(name, r_squared, role))
    return covariates


def _classify_unused_column(column: pd.Series, study: Study, adds_to_design: bool) -> CovariateRole:
    """Return the role of a `column` that is not in the design.

    A column that is nested in a design variable, as donors are in treatments, cannot be added as a fixed effect.
    """

    def is_nested_in(values: ArrayLike) -> bool:
        return column.nunique() <= column.count() * MAX_LEVELS_PER_SAMPLE and (
            pd.Series(np.asarray(values)).groupby(column.to_numpy()).nunique().max() == 1
        )

    if study.groups is not None and is_nested_in(study.clusters):
        return CovariateRole.GROUPS
    if not adds_to_design:
        return CovariateRole.COVERED
    is_nested = any(
        variable.nunique() > 1 and is_nested_in(variable) for _, variable in study.designs["mu"].table.items()
    )
    return CovariateRole.REPEATS if is_nested else CovariateRole.LEFT_OUT
