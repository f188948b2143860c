"""The detection curve of one training set, fitted by maximum marginal likelihood over its features.

Each feature's values are modelled as normal, with a mean and a standard deviation that are integrated out. Its number
of undetected values is beta-binomial about the probability that the curve implies, conditional on at least one
detection. The density of its detected values is proportional to the normal density times the curve.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.reductions import compute_mean_and_sd

# Missingness depends on abundance if their Spearman correlation over features is this many standard errors below zero.
_MIN_CORRELATION_Z = 3.0
# With fewer features, not even a correlation of -1 passes that test.
MIN_CURVE_FEATURES = int(_MIN_CORRELATION_Z**2) + 2
# The fit uses up to this many features with undetected values and half as many without, weighted to represent all.
_MAX_INCOMPLETE_FEATURES = 300
# Quadrature nodes for a feature's mean and log standard deviation, in standard errors from their estimates.
_MEAN_NODES = np.array([-2.6, -1.3, 0.0, 1.3, 2.6])
_LOG_SD_NODES = np.array([-1.4, 0.0, 1.4])
# The degrees of freedom of the prior on the features' variances.
_PRIOR_DF = 4.0
# Bounds on the midpoint and log(width) of standardised values, on log(1 - max_probability) and on log(correlation).
_PARAMETER_BOUNDS = [(-20.0, 20.0), (-6.0, 3.0), (-11.0, -0.1), (-9.0, -0.1)]
# The detected values are summarised in at most this many bins.
_MAX_BINS = 400


@np.errstate(all="ignore")
def fit_detection_curve(x: Floats, is_undetected: Bools) -> DetectionCurve | None:
    """Fit the detection curve, or return None if detection does not depend on abundance.

    `x` is (n_features, n_samples), on the link scale, with its features in random order.
    """
    has_values = np.isfinite(x).any(axis=1)
    x, is_undetected, is_detected = x[has_values], is_undetected[has_values], np.isfinite(x[has_values])
    is_measured = is_undetected | is_detected
    mean_abundance = compute_mean_and_sd(x, is_detected)[0][:, 0]
    if not _depends_on_abundance(mean_abundance, is_undetected.sum(axis=1) / is_measured.sum(axis=1)):
        return None
    centre, scale = float(np.median(mean_abundance)), float(x[is_detected].std())
    likelihood = _CurveLikelihood.from_values((x - centre) / scale, is_undetected)
    midpoint = (np.quantile(mean_abundance, min(is_undetected.mean(), 0.5)) - centre) / scale
    loss, curve = likelihood.fit_curve(np.array([midpoint, -0.7, -4.0, -3.0]))
    undetected_fraction = is_undetected.sum() / is_measured.sum()
    if 2 * (1 - curve.max_probability) > undetected_fraction:
        # `max_probability` explains most undetected values. That holds for any curve below all values, where the
        # optimiser may have stalled, so restart from a wide curve.
        wide_start = np.array([2 * special.ndtri(undetected_fraction), np.log(2), -4.0, -3.0])
        loss, curve = min((loss, curve), likelihood.fit_curve(wide_start), key=lambda result: result[0])
    return DetectionCurve(
        centre + scale * curve.midpoint, scale * curve.width, curve.max_probability, curve.correlation
    )


def _depends_on_abundance(mean_abundance: Floats, undetected_fraction: Floats) -> bool:
    from scipy.stats import rankdata

    if len(mean_abundance) < MIN_CURVE_FEATURES:
        return False
    correlation = np.corrcoef(rankdata(mean_abundance), rankdata(undetected_fraction))[0, 1]
    return bool(correlation * np.sqrt(len(mean_abundance) - 1) < -_MIN_CORRELATION_Z)


def _build_curve(parameters: Floats) -> DetectionCurve:
    """Convert the optimiser's `parameters`, in the order of `_PARAMETER_BOUNDS`, to a curve."""
    width, dropout_probability, correlation = np.exp(parameters[1:]).tolist()
    return DetectionCurve(float(parameters[0]), width, 1 - dropout_probability, correlation)


@dataclass(frozen=True, eq=False)
class _CurveLikelihood:
    """The marginal likelihood of a curve, from a stratified subsample. Arrays by feature are (n_features, 1)."""

    feature_weight: Floats
    n_detected: Ints
    n_undetected: Ints
    mean: Floats
    variance: Floats
    bin_means: Floats
    """All detected values, sorted and averaged in bins. The lowest bins hold the fewest values."""
    bin_weights: Floats

    @classmethod
    def from_values(cls, x: Floats, is_undetected: Bools) -> Self:
        strata = np.flatnonzero(is_undetected.any(axis=1)), np.flatnonzero(~is_undetected.any(axis=1))
        subsamples = strata[0][:_MAX_INCOMPLETE_FEATURES], strata[1][: _MAX_INCOMPLETE_FEATURES // 2]
        stratum_weights = [len(stratum) / max(len(drawn), 1) for stratum, drawn in zip(strata, subsamples, strict=True)]
        feature_weight = np.repeat(stratum_weights, list(map(len, subsamples)))
        feature_weight = feature_weight[:, None] / feature_weight.sum()
        feature_indices = np.concatenate(subsamples)
        x, is_undetected = x[feature_indices], is_undetected[feature_indices]
        is_detected = np.isfinite(x)
        mean, sd = compute_mean_and_sd(x, is_detected)
        order = np.argsort(x[is_detected])
        values, weights = x[is_detected][order], np.broadcast_to(feature_weight, x.shape)[is_detected][order]
        bin_starts = np.unique((np.linspace(0, 1, _MAX_BINS, endpoint=False) ** 2 * len(values)).astype(int))
        bin_weights = np.add.reduceat(weights, bin_starts)
        bin_means = np.add.reduceat(values * weights, bin_starts) / bin_weights
        counts = is_detected.sum(axis=1, keepdims=True), is_undetected.sum(axis=1, keepdims=True)
        return cls(feature_weight, *counts, mean, np.square(sd), bin_means, bin_weights)

    def fit_curve(self, parameters: Floats) -> tuple[float, DetectionCurve]:
        """Minimise the loss from the starting values `parameters`, and return the local minimum and its curve."""
        from scipy import optimize

        for tolerance in (2e-3, 1e-4):
            nodes = self.build_quadrature(_build_curve(parameters))
            result = optimize.minimize(
                self.compute_loss, parameters, nodes, "SLSQP", bounds=_PARAMETER_BOUNDS, options={"ftol": tolerance}
            )
            parameters = result.x
        return result.fun, _build_curve(parameters)

    def build_quadrature(self, curve: DetectionCurve) -> tuple[Floats, Floats, Floats]:
        """Return nodes in each feature's mean and standard deviation, and their log weights given its detected values.

        The nodes are centred on the estimates of Cohen (1959, Technometrics 1:217) for a truncated normal, to the
        extent that `curve` truncates. The variances have a scaled inverse chi-squared prior about their median.
        """
        n_measured, sum_of_squares = self.n_detected + self.n_undetected, self.n_detected * self.variance
        cutoff = special.ndtri(np.clip(1 - self.n_detected / n_measured / curve.max_probability, 1e-12, None))
        hazard = np.exp(-np.square(cutoff) / 2 - special.log_ndtr(-cutoff)) / np.sqrt(2 * np.pi)
        chi_squared_median = special.chdtri(self.n_detected - 1, 0.5)
        prior_variance = _compute_median_variance(sum_of_squares / chi_squared_median)
        truncation_strength = prior_variance / (prior_variance + curve.width**2)
        untruncated_squares = sum_of_squares / (1 - truncation_strength * hazard * (hazard - cutoff))
        prior_variance = _compute_median_variance(untruncated_squares / chi_squared_median)
        df = self.n_detected - 1 + _PRIOR_DF
        variance = (untruncated_squares + _PRIOR_DF * prior_variance) / df
        sd = np.sqrt(variance) * np.exp(np.repeat(_LOG_SD_NODES, len(_MEAN_NODES)) / np.sqrt(2 * df))
        truncation_bias = hazard * sd * np.sqrt(variance / (variance + curve.width**2))
        mean = self.mean - truncation_bias + sd * np.tile(_MEAN_NODES, len(_LOG_SD_NODES)) / np.sqrt(self.n_detected)
        total_squares = sum_of_squares + _PRIOR_DF * prior_variance + self.n_detected * np.square(self.mean - mean)
        return mean, sd, -df * np.log(sd) - total_squares / (2 * np.square(sd))

    def compute_loss(self, parameters: Floats, mean: Floats, sd: Floats, log_weight: Floats) -> float:
        """Return the mean negative log-likelihood per feature. The last three arguments are from `build_quadrature`."""
        curve = _build_curve(parameters)
        p_detected = np.maximum(curve.compute_detection_probability(mean, sd), 1e-12)
        log_terms = (
            log_weight
            + curve.compute_log_run_probability(p_detected, self.n_detected)
            + curve.compute_log_run_probability(1 - p_detected, self.n_undetected, self.n_detected)
        )
        log_terms -= self.n_detected * np.log(p_detected / curve.max_probability)
        log_none_detected = curve.compute_log_run_probability(1 - p_detected, self.n_detected + self.n_undetected)
        log_terms -= np.log(np.maximum(-np.expm1(log_none_detected), 1e-12))
        max_log_term = log_terms.max(axis=1, keepdims=True)
        feature_loglik = max_log_term + np.log(np.exp(log_terms - max_log_term).sum(axis=1, keepdims=True))
        detection_loglik = self.bin_weights @ special.log_ndtr((self.bin_means - curve.midpoint) / curve.width)
        return float(-(self.feature_weight * feature_loglik).sum() - detection_loglik)


def _compute_median_variance(variances: Floats) -> float:
    """Return the median of the positive `variances`, or 1e-4 if there is none."""
    positive_variances = variances[variances > 0]
    return float(np.median(positive_variances)) if len(positive_variances) else 1e-4
