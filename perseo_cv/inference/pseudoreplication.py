"""Detect pseudoreplication: a test that would treat repeated samples of one donor as independent."""

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.sample_table import flag_missing_entries
from perseo_cv.design.associations import compare_nested_models, encode_levels
from perseo_cv.design.expressions import as_labels
from perseo_cv.errors import InputError, format_option
from perseo_cv.learning.residual_structure import ResidualStructure, iter_unused_columns
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.selection.analysis import Analysis

_MIN_GROUPS = 4
# The samples of a group count as correlated if the pooled F statistic of the groups exceeds this ratio, at this alpha.
_MIN_VARIANCE_RATIO = 1.25
_ALPHA = 0.001


def reject_pseudoreplication(analysis: Analysis, tested_columns: Floats, label: str) -> None:
    """Raise `InputError` if an unused column defines groups of correlated samples with constant `tested_columns`.

    `tested_columns` is (n_samples, n_columns), and `label` names the test in the message.
    """
    study, design = analysis.study, analysis.study.designs["mu"]
    random_groupings = [term.level_indices for term in design.model_matrix.random_terms if term.role == "intercept"]
    declared_groupings = random_groupings if study.groups is None else [*random_groupings, study.clusters]
    if any(_is_constant_within(tested_columns, groups) for groups in declared_groupings):
        return
    if not (unused_columns := list(iter_unused_columns(study))):
        return
    violations, n_tested_values = [], len(np.unique(tested_columns, axis=0))
    for name, column in unused_columns:
        groups = _assign_group_codes(column)
        n_groups = groups.max() + 1
        has_replicates = max(_MIN_GROUPS, n_tested_values) <= n_groups <= len(groups) - 2
        if study.has_unmodelled_groups and _is_constant_within(study.clusters, groups):
            continue  # The cluster-robust test allows for any correlation within its clusters.
        if (
            has_replicates
            and _is_constant_within(tested_columns, groups)
            and (structure := analysis.residual_structure)
        ):
            sample_indices = structure.sample_indices
            random_indicators = (encode_levels(codes[sample_indices]) for codes in random_groupings)
            modelled_columns = np.hstack([design.matrix[sample_indices], *random_indicators])
            ratio, pvalue = _compute_pooled_f_test(structure, modelled_columns, groups[sample_indices])
            # The excess over 1 grows with the group size, and the residuals may cover only a subsample of each group.
            ratio = 1 + (ratio - 1) * len(groups) / len(sample_indices)
            if ratio > _MIN_VARIANCE_RATIO and pvalue < _ALPHA:
                violations.append((ratio, name, n_groups))
    if violations:
        ratio, name, n_groups = max(violations)
        formula_name = name if name.isidentifier() else f"`{name}`"
        message = (
            f"The test of {label} would treat repeated samples as independent (pseudoreplication). The column {name!r} "
            f"has {n_groups} groups, which vary {ratio:.1f} times as much as independent samples would, and the tested "
            f"term is constant within each. Run the selection again with (1 | {formula_name}) in the design, or with "
            f"{format_option('groups', name)}. If the samples are independent, test with "
            f"{format_option('independent', True)}."
        )
        if n_groups == n_tested_values:
            message += (
                " The column has one group for each tested value, so this may only be a linear term's lack of fit."
            )
        raise InputError(message)


def _assign_group_codes(column: pd.Series) -> Ints:
    """Return each sample's group code, from 0. A sample whose value is missing or blank forms a group by itself."""
    has_value = ~flag_missing_entries(column.to_frame())[:, 0]
    codes = np.full(len(column), -1)
    codes[has_value] = pd.factorize(as_labels(column[has_value]).values)[0]
    codes[codes < 0] = codes.max() + 1 + np.arange(np.count_nonzero(codes < 0))
    return codes


def _is_constant_within(values: Floats, groups: Ints) -> bool:
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    return bool(np.allclose(values, values[first_indices][group_indices], rtol=1e-9, atol=0.0))


def _compute_pooled_f_test(structure: ResidualStructure, modelled_columns: Floats, groups: Ints) -> tuple[float, float]:
    """Return the F statistic of `groups` given `modelled_columns`, pooled over features, and its p-value.

    Correlated features count as fewer, by the correction of Huynh and Feldt (1976, J Educ Stat 1:69).
    """
    # Scaling makes the rank independent of the covariates' units.
    scaled_columns = modelled_columns / np.maximum(np.abs(modelled_columns).max(axis=0), 1e-300)
    reduced_residuals, full_residuals, added_df, residual_df = compare_nested_models(
        structure.residuals.T, scaled_columns, encode_levels(groups), rcond=1e-9
    )
    if residual_df < 2 or added_df == 0:
        return 1.0, 1.0
    rss, gram_squares = np.square(full_residuals).sum(), np.square(full_residuals @ full_residuals.T).sum()
    ratio = (np.square(reduced_residuals).sum() - rss) / added_df / (rss / residual_df)
    n_effective = ((residual_df + 1) * rss**2 - 2 * gram_squares) / (residual_df * gram_squares - rss**2)
    n_effective = np.clip(n_effective, 1, full_residuals.shape[1])
    return float(ratio), float(special.fdtrc(n_effective * added_df, n_effective * residual_df, ratio))
