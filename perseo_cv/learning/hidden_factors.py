"""The hidden factors of one training set, cross-fitted so that no value contributes to its own prediction.

Each half of the features gets the leading singular vectors of the other half's residuals. Samples outside the training
set are projected on the training loadings.
"""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from perseo_cv.design.terms import HIDDEN, HiddenFactors, ModelMatrix
from perseo_cv.errors import InputError, format_count, format_option
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.learning.factor_analysis import ResidualModel, compute_spectrum, count_factors
from perseo_cv.learning.subsampling import FeatureBudget
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.study.study import Study

FACTOR_BUDGET = FeatureBudget(min_features=400, max_features=4000, max_entries=4_000_000)
# Each half of the features needs this many features per factor.
_MIN_FEATURES_PER_FACTOR = 5
# hidden="auto" requires this many residual degrees of freedom per factor, and takes at most `_MAX_AUTO_FACTORS`.
_MIN_DF_PER_FACTOR = 3
_MAX_AUTO_FACTORS = 50


@dataclass(frozen=True, eq=False)
class Loadings:
    """The linear map from a new sample's residuals to its hidden factors."""

    feature_indices: Ints
    weights: Floats  # (n_features, n_factors). A feature contributes to the factors of the half that it is not in.
    coverage: Floats  # (n_features,): the fraction of the training samples that have a residual.

    def project(self, residuals: Floats, half_indices: Ints) -> Floats:
        """Return the factors, (2, n_samples, n_factors), scaled up for samples with fewer residuals than usual."""
        factors = []
        for is_source in (half_indices[self.feature_indices] != half for half in (0, 1)):
            weights, source_residuals = self.weights[is_source], residuals[is_source].T
            expected_weight = self.coverage[is_source] @ np.square(weights)
            observed_weight = np.isfinite(source_residuals) @ np.square(weights)
            projection = np.nan_to_num(source_residuals) @ weights
            factors.append(projection * expected_weight / np.maximum(observed_weight, 0.2 * expected_weight))
        return np.array(factors)


def validate_hidden(hidden: Any, study: Study) -> int | str:
    """Return the option `hidden` as "auto" or an int, or raise `InputError`."""
    is_auto = isinstance(hidden, str) and hidden == "auto"
    is_count = isinstance(hidden, Integral) and hidden is not True and int(hidden) >= 0
    if not (is_auto or is_count):
        raise InputError(f"hidden must be 'auto' or an integer number of factors >= 0, got {hidden!r}.")
    if hidden and HIDDEN in study.designs["mu"].variables:
        raise InputError(
            f"The design has a variable named {HIDDEN!r}, which is reserved for the hidden factors. Rename it."
        )
    return hidden if isinstance(hidden, str) else int(hidden)


def learn_hidden_factors(
    conventional: Candidate,
    data: Observations,
    feature_indices: Ints,
    train: Ints,
    half_indices: Ints,
    hidden: int | str,
) -> tuple[HiddenFactors, Loadings] | None:
    """Return the factors of all samples and their loadings, or None if there is no factor.

    `data` holds the features `feature_indices`. `half_indices`, from `assign_halves`, covers all features.
    """
    max_factors = int(np.bincount(half_indices[feature_indices], minlength=2).min()) // _MIN_FEATURES_PER_FACTOR
    if hidden != "auto" and int(hidden) > max_factors:
        raise InputError(
            f"{format_option('hidden', hidden)} is too large: hidden factors need {2 * _MIN_FEATURES_PER_FACTOR} "
            f"features each that vary, and a training set has enough for {max_factors}. Request fewer factors."
        )
    if not max_factors:
        return None
    model, residuals = ResidualModel.train(conventional, data, train)
    training_residuals, df = np.nan_to_num(residuals[:, train]), model.df
    eigenvalues, joint_vectors = compute_spectrum(training_residuals)
    if hidden != "auto" and int(hidden) > df - 2:
        raise InputError(
            f"{format_option('hidden', hidden)} is too large: a training set of {format_count(len(train), 'sample')} "
            f"has residual degrees of freedom for {format_count(max(df - 2, 0), 'hidden factor')}. "
            "Request fewer factors."
        )
    if hidden == "auto":
        n_above_noise = count_factors(eigenvalues, len(training_residuals), df)
        n_factors = min(n_above_noise, max_factors, df // _MIN_DF_PER_FACTOR, _MAX_AUTO_FACTORS)
    else:
        n_factors = int(hidden)
    if not n_factors:
        return None
    weights, training_factors = np.empty((len(feature_indices), n_factors)), []
    for is_source in (half_indices[feature_indices] != half for half in (0, 1)):
        eigenvalues, vectors = compute_spectrum(training_residuals[is_source])
        leading_values, leading_vectors = eigenvalues[:n_factors], vectors[:, :n_factors]
        # Noise inflates the factor scores of training samples but not those of other samples, so the projection
        # weights use the eigenvalues net of noise.
        noise = eigenvalues[n_factors:].sum() / (df - n_factors)
        signal = np.maximum(leading_values - noise, leading_values / 4 + 1e-12)
        # An orthogonal Procrustes rotation onto the joint factors aligns the factors of the two halves.
        left, _, right = np.linalg.svd(leading_vectors.T @ joint_vectors[:, :n_factors])
        rotation = np.sqrt(len(train)) * left @ right
        weights[is_source] = training_residuals[is_source] @ leading_vectors / signal @ rotation
        training_factors.append(leading_vectors @ rotation)
    loadings = Loadings(feature_indices, weights, np.isfinite(residuals[:, train]).mean(axis=1))
    factor_values = loadings.project(residuals, half_indices)
    factor_values[:, train] = training_factors
    return HiddenFactors(factor_values, half_indices), loadings


def assign_halves(feature_order: Ints) -> Ints:
    """Return each feature's half, 0 or 1, alternating along the random `feature_order`."""
    return np.argsort(feature_order) % 2


def attach_hidden_factors(designs: dict[str, ModelMatrix], factors: HiddenFactors) -> dict[str, ModelMatrix]:
    """Return a copy of `designs` with `factors` as the hidden factors of mu."""
    return designs | {"mu": replace(designs["mu"], hidden_factors=factors)}
