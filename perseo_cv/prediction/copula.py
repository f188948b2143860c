"""The residual correlation between features, modelled as a low-rank Gaussian copula."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy import linalg, special

from perseo_cv.data.ids import argsort_ids
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.prediction.frozen import FrozenModel, map_frozen_models
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.workers import limit_blas_threads

# Additional samples hardly change an estimated correlation.
_MAX_SAMPLES = 3000
_MAX_FACTORS = 50
# Normal scores are clipped at this tail probability (|z| of about 5.2), so that one outlier cannot create a factor.
_MIN_TAIL_PROBABILITY = 1e-7
# On a narrower interval of scores the density is nearly constant, and the truncated normal moments lose precision.
_MIN_INTERVAL_WIDTH = 1e-2


@dataclass(frozen=True, eq=False)
class Copula:
    """A feature's latent score is loadings @ factors + sqrt(uniqueness) noise. All three are standard normal."""

    loadings: Floats  # (n_features, n_factors)

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self:
        """Estimate the loadings from the normal scores of the training values under each feature's winner.

        A count is interval-censored on the latent scale, and its score is the conditional mean on that interval. If
        these means explain the fraction v of the latent variance (the reliability), their correlations are attenuated
        by the factor sqrt(v). The loadings are corrected for that.
        """
        study, order = analysis.study, argsort_ids(analysis.features)
        task = partial(_compute_normal_scores, sample_stride=-(-len(study.sample_indices) // _MAX_SAMPLES))
        results = [result for _, result in map_frozen_models(task, analysis, None, order, "Correlations")]
        scores, reliability = (np.concatenate(arrays) for arrays in zip(*results, strict=True))
        residual_df = max(scores.shape[1] - analysis.plan.full_state.designs["mu"].n_effects, 1)
        with limit_blas_threads():
            covariances = scores @ _estimate_factors(scores, residual_df)
        norms = np.sqrt(np.maximum(np.square(scores).sum(axis=1) * reliability, np.finfo(float).tiny))
        loadings = covariances / norms[:, None]
        loadings /= np.maximum(np.linalg.norm(loadings, axis=1, keepdims=True), 1.0)
        return cls(loadings[np.argsort(order)])

    @property
    def uniqueness(self) -> Floats:
        """The fraction of each feature's latent variance that no factor explains."""
        return np.maximum(1 - np.square(self.loadings).sum(axis=1), 0.0)

    def select_features(self, feature_indices: Ints) -> Self:
        return type(self)(self.loadings[feature_indices])

    def compute_latent_scores(self, factors: Floats, noise: Floats) -> Floats:
        """Return the latent scores from `factors` (n_factors, n_samples) and `noise` (n_features, n_samples)."""
        scores = np.sqrt(self.uniqueness)[:, None] * noise
        # The rounding of a BLAS matrix product would depend on the chunk size.
        for loadings, factor in zip(self.loadings.T, factors, strict=True):
            scores += loadings[:, None] * factor
        return scores


@np.errstate(all="ignore")
def _compute_normal_scores(model: FrozenModel, sample_stride: int) -> tuple[Floats, Floats]:
    """Return the centred normal scores, with zero for missing values, and each feature's reliability."""
    data = model.get_training_observations()
    data = data.select_samples(np.arange(0, data.y.shape[1], sample_stride))
    cdf_limits = np.full((2, *data.y.shape), np.nan)
    for feature_indices, fit in model.iter_winning_fits():
        distribution = model.build_plug_in_distribution(fit, data.select_features(feature_indices))
        cdf_limits[:, feature_indices] = distribution.compute_cdf_limits(data.y[feature_indices])
    cdf_limits = np.clip(cdf_limits, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
    low, high = special.ndtri(cdf_limits)
    # The mean and the variance of a standard normal variable truncated to [low, high].
    interval_probability = cdf_limits[1] - cdf_limits[0]
    low_density, high_density = np.exp(-0.5 * np.square([low, high])) / (np.sqrt(2 * np.pi) * interval_probability)
    is_wide, n_values = high - low > _MIN_INTERVAL_WIDTH, np.maximum((~np.isnan(low)).sum(axis=1), 1)
    means = np.where(is_wide, low_density - high_density, (low + high) / 2)
    variances = np.where(is_wide, 1 + low * low_density - high * high_density - np.square(means), 0.0)
    scores = np.nan_to_num(means - (np.nansum(means, axis=1) / n_values)[:, None])
    sum_of_squares = np.square(scores).sum(axis=1)
    return scores, np.nan_to_num(sum_of_squares / (sum_of_squares + variances.sum(axis=1)))


def _estimate_factors(scores: Floats, df: int) -> Floats:
    """Return the right singular vectors above the noise edge, shrunk for noise, with shape (n_samples, n_factors).

    Independent features would give squared singular values up to the upper edge of the Marchenko-Pastur distribution.
    """
    variances, (n_features, n_samples) = np.square(scores).sum(axis=1) / df, scores.shape
    if n_features < 2 or not variances.any():
        return np.zeros((n_samples, 0))
    if n_features < n_samples:
        _, singular_values, right_vectors = np.linalg.svd(scores, full_matrices=False)
        eigenvalues, vectors = np.square(singular_values[:_MAX_FACTORS]), right_vectors[:_MAX_FACTORS].T
    else:
        eigenvalues, vectors = linalg.eigh(
            scores.T @ scores, subset_by_index=(max(n_samples - _MAX_FACTORS, 0), n_samples - 1)
        )
    # With unit variances, these are the two dimensions of the noise matrix: n_features and df.
    total_variance, weighted_df = variances.sum(), df * np.square(variances).sum() / variances.sum()
    is_signal = eigenvalues > (np.sqrt(total_variance) + np.sqrt(weighted_df)) ** 2
    eigenvalues, vectors = eigenvalues[is_signal], vectors[:, is_signal]
    noise = (total_variance + weighted_df) * max(1 - eigenvalues.sum() / (df * total_variance), 0.0)
    return vectors * np.sign(vectors[:1]) * np.sqrt(1 - noise / eigenvalues)
