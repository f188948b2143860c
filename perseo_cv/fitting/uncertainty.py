"""Propagation of a fit's posterior covariance to the linear predictors of other samples.

With random terms, a sample's predictor has the variance m = c'Vc + z'H^-1 z. V is the covariance of the coefficients,
c the gradient of the predictor in them, which includes the change in the effects' modes, and z and H are as in
`mixed/laplace.py`. The effect of a group without training values keeps its prior, and so is integrated out.
"""

import math
from typing import NamedTuple

import numpy as np

from perseo_cv.design.terms import ModelMatrix
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.mixed.random_effects import RandomEffects
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.posterior import invert_information
from perseo_cv.fitting.posterior_quadrature import ScaleNode, build_normal_scale_nodes, build_skewed_scale_nodes
from perseo_cv.fitting.regression import Regression
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.compile import jit_no_alloc

# From this many residual degrees of freedom, the posterior is close enough to normal for 2 x 2 Gauss-Hermite nodes.
MIN_NORMAL_DF = 30
# Up to this ratio of the variance of a new group's effect to that of one value, a few Gauss-Hermite nodes integrate it.
_MAX_NARROW_VARIANCE_RATIO = 0.06


class PredictorUncertainty(NamedTuple):
    """The posterior of the predictors about their means, by feature and sample, in standardised variables a and b.

    The scale's predictor deviates by scale_sd a, and mu's by mu_slope a + mu_sd exp(log_mu_sd_slope a) b.
    """

    mu_sd: Floats
    mu_slope: Floats
    log_mu_sd_slope: Floats
    scale_sd: Floats
    log_se_slope: Floats  # (n_features, 1): the slope of one sample's log standard deviation in the scale's predictor.
    mu_information: Floats  # (n_features, 1): the mean information of one training sample about mu's predictor.
    scale_nodes: list[ScaleNode]
    has_wide_mu: Bools | None = None
    """True where a new group's effect, or unknown hidden factors, make `mu_sd` too large for a few nodes in b."""


@np.errstate(all="ignore")
def compute_fixed_model_uncertainty(
    regression: Regression, fit: Fit, data: Observations, residual_df: int, information: Floats | None = None
) -> PredictorUncertainty:
    """Propagate the covariance of a `fit` without random terms to the samples of `data`.

    `residual_df` is the number of training samples minus the number of mu's coefficients.
    """
    theta_covariance, information = _compute_posterior_covariance(regression, fit, information)
    mu_basis = regression.bases["mu"]
    mu_columns, p, pattern = mu_basis.evaluate_columns(data.designs["mu"]), mu_basis.n_columns, mu_basis.pattern_indices
    mu_variance = _compute_bilinear_form(mu_columns, theta_covariance[:, :p, :p], mu_columns, pattern)
    mu_start = regression.blocks["mu"].start
    mu_information = np.maximum(information[:, mu_start], 0.0) / regression.response.weight.sum(axis=1)
    scale_sd = mu_slope = np.zeros((1, 1))
    scale_nodes = build_normal_scale_nodes(1, 2 if residual_df >= MIN_NORMAL_DF else 3)
    log_se_slope = fit.log_se_slope[:, None]
    if scale := regression.likelihood.scale:
        scale_columns = regression.bases[scale.name].evaluate_columns(data.designs[scale.name])
        is_constant = (scale_columns == scale_columns[:, :, :1]).all()
        distinct_columns = scale_columns[:, :, :1] if is_constant else scale_columns
        scale_sd = np.sqrt(
            _compute_bilinear_form(distinct_columns, theta_covariance[:, p:, p:], distinct_columns, pattern)
        )
        cross_covariance = _compute_bilinear_form(mu_columns, theta_covariance[:, :p, p:], scale_columns, pattern)
        mu_slope = cross_covariance / np.where(scale_sd > 0, scale_sd, 1.0)
        scale_nodes = _build_scale_nodes(residual_df, np.abs(log_se_slope) * scale_sd, math.copysign(1, scale.widening))
    mu_sd = np.sqrt(np.maximum(mu_variance - np.square(mu_slope), 0.0))
    return PredictorUncertainty(
        mu_sd, mu_slope, log_se_slope * scale_sd, scale_sd, log_se_slope, mu_information[:, None], scale_nodes
    )


@np.errstate(all="ignore")
def compute_mixed_model_uncertainty(
    regression: Regression,
    fit: Fit,
    training_data: Observations,
    data: Observations,
    residual_df: int,
    information: Floats | None,
) -> PredictorUncertainty:
    """Propagate the covariance of a `fit` with random terms to the samples of `data`.

    The variable a follows the one direction in the scale and the log variances that changes a value's total variance,
    m + 1 / mu_information. `residual_df` is the number of independent units minus the number of mu's coefficients.
    """
    assert regression.random_effects is not None
    target_effects = regression.random_effects.replace_designs(data.designs)
    mu_information, log_se_slope = regression.compute_mu_information(fit.compute_predictors(training_data))
    new_group_variance = _compute_new_group_variance(regression, target_effects, fit)
    theta_covariance = _compute_posterior_covariance(regression, fit, information)[0]
    feature_indices = np.arange(len(new_group_variance))
    scale, n_terms = regression.likelihood.scale, len(target_effects.terms)
    mu_gradient, mu_effect_variance = _decompose_predictor_error(regression, target_effects, fit, data, "mu")
    if scale:
        scale_gradient, scale_effect_variance = _decompose_predictor_error(
            regression, target_effects, fit, data, scale.name
        )
    else:
        scale_gradient, scale_effect_variance = 0 * mu_gradient, np.zeros((1, 1))
    mu_variance = (
        _compute_bilinear_form(mu_gradient, theta_covariance, mu_gradient, feature_indices) + mu_effect_variance
    )

    # The derivatives of m and of the total variance, in the log variances and in the scale's predictor.
    m_by_log_variances = _compute_variance_elasticities(regression, target_effects, fit) * mu_variance[:, None]
    m_by_scale = 2 * log_se_slope * (mu_variance - m_by_log_variances.sum(axis=1))
    total_by_scale = m_by_scale + 2 * log_se_slope / mu_information
    total_gradient = total_by_scale[:, None] * scale_gradient
    total_gradient[:, -n_terms:] += m_by_log_variances

    # The standard error of the total variance, by the delta method, and the derivatives in a.
    total_se = np.sqrt(
        _compute_bilinear_form(total_gradient, theta_covariance, total_gradient, feature_indices)
        + np.square(total_by_scale) * scale_effect_variance
    )
    inverse_se = np.where(total_se > 0, 1 / total_se, 0.0)
    theta_slopes = theta_covariance @ total_gradient * inverse_se[:, None]
    mu_slope = (mu_gradient * theta_slopes).sum(axis=1)
    scale_sd = (scale_gradient * theta_slopes).sum(axis=1) + total_by_scale * scale_effect_variance * inverse_se
    m_slope = m_by_scale * scale_sd + (m_by_log_variances * theta_slopes[:, -n_terms:]).sum(axis=1)
    return PredictorUncertainty(
        mu_sd=np.sqrt(np.maximum(mu_variance - np.square(mu_slope), 0.0)),
        mu_slope=mu_slope,
        log_mu_sd_slope=m_slope / (2 * mu_variance),
        scale_sd=scale_sd,
        log_se_slope=log_se_slope,
        mu_information=mu_information,
        scale_nodes=_build_scale_nodes(residual_df, total_se / (2 * (mu_variance + 1 / mu_information)), 1.0),
        has_wide_mu=new_group_variance * mu_information > _MAX_NARROW_VARIANCE_RATIO,
    )


@np.errstate(all="ignore")
def compute_point_estimate_uncertainty(
    regression: Regression, fit: Fit, training_data: Observations, data: Observations
) -> PredictorUncertainty:
    """Return the uncertainty of a point estimate, which comes only from the random intercepts of new groups."""
    mu_information, log_se_slope = regression.compute_mu_information(fit.compute_predictors(training_data))
    variance = zero = np.zeros((1, 1))
    if regression.random_effects:
        variance = _compute_new_group_variance(regression, regression.random_effects.replace_designs(data.designs), fit)
    return PredictorUncertainty(
        np.sqrt(variance), zero, zero, zero, log_se_slope, mu_information, build_normal_scale_nodes(1, 1), variance > 0
    )


def add_unknown_factor_variance(
    uncertainty: PredictorUncertainty, fit: Fit, design: ModelMatrix
) -> PredictorUncertainty:
    """Add the variance of the hidden factors of samples without values. They are independent standard normals."""
    if design.hidden_factors is None or design.hidden_factors.is_estimated:
        return uncertainty
    variance = np.square(fit.coefficients["mu"][:, design.values.shape[1] :]).sum(axis=1, keepdims=True)
    mu_sd = np.sqrt(np.square(uncertainty.mu_sd) + variance)
    return uncertainty._replace(mu_sd=mu_sd, has_wide_mu=np.ones((1, 1), bool))


def _build_scale_nodes(residual_df: int, log_sd_error: Floats, direction: float) -> list[ScaleNode]:
    if residual_df >= MIN_NORMAL_DF:
        return build_normal_scale_nodes(2, 2)
    return build_skewed_scale_nodes(log_sd_error, direction)


def _compute_posterior_covariance(
    regression: Regression, fit: Fit, information: Floats | None
) -> tuple[Floats, Floats]:
    """Return the covariance of mu, the scale and the variances, and the diagonal of the likelihood's information.

    Shape parameters are fixed at their modes. If `information` is None, it is recomputed from `fit`.
    """
    precision = np.zeros((len(fit.origin), regression.block_edges[-1]))
    for name, term_precisions in fit.prior_precisions.items():
        widths = [1, *(block.stop - block.start for block in regression.bases[name].term_slices.values())]
        precision[:, regression.blocks[name]] = term_precisions.repeat(widths, axis=1)
    if information is None:
        theta = np.hstack(
            [basis.to_basis_coefficients(fit.expansion_point[name]) for name, basis in regression.bases.items()]
        )
        if regression.random_effects:
            regression.effect_modes.effects[:] = np.hstack(
                [fit.random_effects[name] for name in regression.random_effects.terms]
            )
        information = regression.compute_information(theta, precision, np.flatnonzero(fit.converged))
    indices = np.r_[tuple(regression.blocks[name] for name in fit.prior_precisions)]
    submatrix = information if len(indices) == precision.shape[1] else information[:, indices[:, None], indices]
    theta_covariance = invert_information(submatrix, precision.take(indices, axis=1))[0]
    return theta_covariance, np.einsum("fii->fi", information) - precision


def _compute_new_group_variance(regression: Regression, target_effects: RandomEffects, fit: Fit) -> Floats:
    """Return, by feature and sample, the summed variance of the random intercepts without any training value."""
    assert regression.random_effects is not None
    is_new_group = regression.response.weight @ regression.random_effects.columns.T == 0
    total = np.zeros((len(fit.origin), 1))
    for name, (term, _, _) in target_effects.terms.items():
        if term.role == "intercept":
            indicator = term.compute_predictor(is_new_group[:, target_effects.blocks[name]])
            total = total + np.exp(fit.coefficients[name]) * indicator
    return total


def _decompose_predictor_error(
    regression: Regression, target_effects: RandomEffects, fit: Fit, data: Observations, name: str
) -> tuple[Floats, Floats]:
    """Return the gradient c, (n_features, n_coefficients, n_samples), and z'H^-1 z for the predictor `name`."""
    assert regression.random_effects is not None
    k = list(regression.bases).index(name)
    modes, triangle = regression.effect_modes, regression.random_effects.structure.triangle
    indices = np.r_[tuple(regression.blocks[parameter_name] for parameter_name in fit.prior_precisions)]
    slopes = modes.slopes[:, indices]
    contributions = target_effects.compute_contribution(slopes.reshape(-1, slopes.shape[2]), k)
    gradient = -contributions.reshape(*slopes.shape[:2], -1)
    start = list(indices).index(regression.blocks[name].start)
    basis = regression.bases[name]
    gradient[:, start : start + basis.n_columns] += basis.evaluate_columns(data.designs[name])[basis.pattern_indices]
    # An off-diagonal entry of the triangle occurs twice in the quadratic form.
    multiplicity = 2.0 * (target_effects.predictor_indices[triangle.rows] == k)
    multiplicity[triangle.column_starts[:-1]] /= 2
    effect_variance = (modes.covariances * multiplicity) @ target_effects.compute_column_products(triangle)
    return gradient, np.maximum(effect_variance, 0.0)


def _compute_variance_elasticities(regression: Regression, target_effects: RandomEffects, fit: Fit) -> Floats:
    """Return the slope of log z'H^-1 z in each log variance, (n_features, n_terms, n_samples), with H as diagonal."""
    assert regression.random_effects is not None
    diagonal_indices = regression.random_effects.structure.triangle.column_starts[:-1]
    variances = regression.effect_modes.covariances[:, diagonal_indices] * (target_effects.predictor_indices == 0)
    squared_columns = target_effects.columns.power(2)
    slopes = [
        np.square(variances[:, block]) * np.exp(-fit.coefficients[name]) @ squared_columns[block]
        for name, block in target_effects.blocks.items()
    ]
    return np.nan_to_num(np.stack(slopes, axis=1) / (variances @ squared_columns)[:, None])


def _compute_bilinear_form(left: Floats, matrices: Floats, right: Floats, pattern: Ints) -> Floats:
    """Return left' matrix right for each feature and sample.

    `left` and `right` are (n_patterns, n_columns, n_samples), and `pattern` gives each feature's index into them.
    """
    result = np.zeros((len(matrices), left.shape[2]))
    _add_bilinear_form(*map(np.ascontiguousarray, (left, matrices, right)), pattern, result)
    return result


@jit_no_alloc
def _add_bilinear_form(left: Floats, matrices: Floats, right: Floats, pattern: Ints, result: Floats) -> None:
    for feature_index in range(len(result)):
        row = result[feature_index]
        for j in range(matrices.shape[1]):
            for k in range(matrices.shape[2]):
                entry = matrices[feature_index, j, k]
                left_column, right_column = left[pattern[feature_index], j], right[pattern[feature_index], k]
                for i in range(len(row)):
                    row[i] += entry * left_column[i] * right_column[i]
