"""The component of the hidden factors along the tested term (RUV-4; CATE of Wang et al. 2017, Ann Stat 45:1863).

The factors are estimated from residuals, so they are orthogonal to the design, although the true factors are correlated
with it by chance. That overlap adds to each feature's effect a bias in proportion to its loadings. If most features
have no true effect, a robust regression of the effects on the loadings estimates the overlap.
"""

from dataclasses import replace

import numpy as np

from perseo_cv.design.absorbed import build_basis
from perseo_cv.design.basis import MissingnessPatterns
from perseo_cv.design.contrasts import Hypothesis
from perseo_cv.fitting.priors import FIXED_PRIORS
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.inference.nested import isolate_tested_columns
from perseo_cv.learning.factor_analysis import compute_normal_scores, drop_latent_terms, get_conventional_candidate
from perseo_cv.numerics.arrays import Floats
from perseo_cv.selection.analysis import Analysis

_BISQUARE_TUNING = 4.685  # Tukey's constant, for 95% efficiency under normal errors.
_IRLS_ITERATIONS = 30
_VARIANCE_PRIOR_DF = 4.0  # The weight with which each residual variance is shrunk towards the median.
_NORMAL_MAD = 0.6745  # The median absolute deviation of a standard normal.


def add_factor_overlap(analysis: Analysis, hypothesis: Hypothesis) -> Hypothesis:
    """Add the run's hidden factors, including their overlap, to the full design of a `hypothesis` about mu."""
    state = analysis.plan.full_state
    if (factors := state.designs["mu"].hidden_factors) is None or state.loadings is None:
        return hypothesis
    feature_indices, sample_indices, n_samples = state.loadings.feature_indices, state.train, len(state.train)
    data = analysis.build_observations(feature_indices)
    data = drop_latent_terms(replace(data, designs={**data.designs, "mu": hypothesis.null_design}))
    fit = TrainingSet(data, sample_indices).fit(get_conventional_candidate(analysis.study), FIXED_PRIORS)[0]
    scores = compute_normal_scores(fit, data)[:, sample_indices]
    full_basis, null_basis = (
        build_basis(design.select_samples(sample_indices), MissingnessPatterns.create_complete(n_samples))
        for design in (hypothesis.full_design, hypothesis.null_design)
    )
    basis, is_tested = isolate_tested_columns(full_basis, null_basis)
    tested_directions, factor_values = basis.columns[0, is_tested[0]] / np.sqrt(n_samples), factors.values.copy()

    def remove_design(values: Floats) -> Floats:
        return replace(basis, pattern_indices=np.zeros(len(values), np.int64)).compute_residuals(values)

    for half in (0, 1):
        half_scores = np.nan_to_num(scores[(factors.half_indices[feature_indices] == half) & fit.converged])
        factor_basis = np.linalg.qr(remove_design(factors.values[half, sample_indices].T).T)[0]
        residuals = remove_design(half_scores)
        loadings, df = residuals @ factor_basis, max(n_samples - int(basis.rank[0]) - factor_basis.shape[1], 1)
        sum_of_squares = np.square(residuals - loadings @ factor_basis.T).sum(axis=1, keepdims=True)
        sd = np.sqrt((sum_of_squares + _VARIANCE_PRIOR_DF * np.median(sum_of_squares) / df) / (df + _VARIANCE_PRIOR_DF))
        effects_by_direction = (half_scores @ tested_directions.T / sd).T
        overlap = np.array([_fit_bisquare_regression(loadings / sd, effects) for effects in effects_by_direction])
        factor_values[half, sample_indices] = np.sqrt(n_samples) * (factor_basis + tested_directions.T @ overlap)
    full_design = replace(hypothesis.full_design, hidden_factors=replace(factors, values=factor_values))
    return replace(hypothesis, full_design=full_design)


def _fit_bisquare_regression(loadings: Floats, effects: Floats) -> Floats:
    """Regress `effects` on `loadings` under Tukey's bisquare loss, by iteratively reweighted least squares.

    The loadings have measurement error of variance one, which is subtracted from their cross-products.
    """
    slopes = np.zeros(loadings.shape[1])
    for _ in range(_IRLS_ITERATIONS):
        residuals = effects - loadings @ slopes
        scale = max(np.median(np.abs(residuals)) / _NORMAL_MAD, 1e-6)
        squares = np.minimum(np.square(residuals / (_BISQUARE_TUNING * scale)), 1.0)
        weights, noise = np.square(1 - squares), np.sum((1 - squares) * (1 - 5 * squares))
        eigenvalues, eigenvectors = np.linalg.eigh((loadings.T * weights) @ loadings)
        corrected_eigenvalues = np.maximum(eigenvalues - noise, eigenvalues / 2 + 1e-9)
        slopes = eigenvectors @ (eigenvectors.T @ (loadings.T @ (weights * effects)) / corrected_eigenvalues)
    return slopes
