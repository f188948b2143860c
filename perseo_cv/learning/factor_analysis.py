"""Standardised quantile residuals after the design, and their singular value decomposition across features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from perseo_cv.data.alignment import iter_row_blocks
from perseo_cv.design.basis import Basis, MissingnessPatterns
from perseo_cv.fitting.candidate import Candidate, parse_candidate
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.predictive import Predictive
from perseo_cv.fitting.priors import FIXED_PRIORS
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.study.study import Study

# Standardised residuals are clipped to this absolute value, so that no single value creates a factor.
_MAX_ABS_RESIDUAL = 4.0


def get_conventional_candidate(study: Study) -> Candidate:
    """Return the conventional candidate for the study's kind of data, such as NBI for counts."""
    return parse_candidate(study.conventional_candidate, study.kind)


def select_informative_features(
    study: Study, feature_order: Ints, training_sets: list[Ints], max_features: int
) -> list[Ints]:
    """Return, for each of `training_sets`, the indices of the `max_features` features with most informative values.

    A value is informative unless it is missing or at a boundary: zero, a point mass or the number of trials. Ties are
    broken by the random `feature_order`. Features with fewer than three informative training values are excluded.
    """
    membership = np.zeros((len(study.dataset.sample_ids), len(training_sets)), np.float32)
    for index, train in enumerate(training_sets):
        membership[train, index] = 1.0
    n_informative = np.vstack([mask @ membership for mask in _iter_informative_masks(study)])
    rankings = [
        (counts, np.argsort(-counts, kind="stable")[:max_features]) for counts in n_informative[feature_order].T
    ]
    return [feature_order[ranking[counts[ranking] >= 3]] for counts, ranking in rankings]


def _iter_informative_masks(study: Study) -> Iterator[Any]:
    """Yield a dense or sparse mask of the informative values for each chunk of features."""
    if study.strata is not None:
        n_non_zero = study.count_summary[0]
        yield from (study.get_sparse_counts(block) > 0 for block in iter_row_blocks(len(n_non_zero), n_non_zero.mean()))
        return
    for chunk in study.iter_chunks():
        equals_trials = False if chunk.trials is None else chunk.y == chunk.trials
        is_at_boundary = np.isin(chunk.y, (0.0, *study.mass_points)) | equals_trials
        yield ~np.isnan(chunk.y) & ~is_at_boundary


@np.errstate(all="ignore")
def compute_normal_scores(fit: Fit, data: Observations) -> Floats:
    """Return the expectation of each value's randomised quantile residual under `fit`, or NaN if it has none."""
    predictive = Predictive(fit, data)
    lower_tail, upper_tail = predictive.compute_randomised_tails(np.full(data.y.shape, 0.5))
    tail = np.maximum(np.minimum(lower_tail, upper_tail), 1e-15)
    is_atom = fit.candidate.transform.data_support.discrete | np.isin(data.y, fit.candidate.mass_points)
    mass = np.where(is_atom, np.exp(predictive.compute_log_probability()), 0.0) if is_atom.any() else np.zeros(1)
    # The mean of a standard normal that is truncated to the value's interval of cumulative probability.
    outer_density, inner_density = (
        np.exp(-np.square(special.ndtri(np.clip(tail + sign * mass / 2, 0, 1))) / 2) for sign in (-1, 1)
    )
    magnitude = np.where(
        mass > 1e-3 * tail, (inner_density - outer_density) / np.sqrt(2 * np.pi) / mass, -special.ndtri(tail)
    )
    return np.where(fit.converged[:, None], np.sign(lower_tail - upper_tail) * magnitude, np.nan)


@dataclass(frozen=True, eq=False)
class ResidualModel:
    """Maps values to standardised residuals, with all estimates taken from the training samples.

    A residual is the normal score under the conventional family, minus its least-squares fit to the design, over `sd`.
    """

    training: TrainingSet
    fit: Fit
    coefficients: Floats
    sd: Floats
    with_random_intercepts: bool

    @classmethod
    def train(
        cls, conventional: Candidate, data: Observations, train: Ints, with_random_intercepts: bool = False
    ) -> tuple[Self, Floats]:
        """Fit the model to the samples `train`, and return it with the residuals of all samples of `data`."""
        data = drop_latent_terms(data, with_random_intercepts)
        training = TrainingSet(data, train)
        fit = training.fit(conventional, FIXED_PRIORS)[0]
        scores = compute_normal_scores(fit, data)
        basis = Basis.from_model_matrix(
            data.designs["mu"].select_samples(train), MissingnessPatterns.create_complete(len(train), len(data.y))
        )
        training_scores = np.clip(np.nan_to_num(scores[:, train]), -2 * _MAX_ABS_RESIDUAL, 2 * _MAX_ABS_RESIDUAL)
        n_scores = np.maximum(np.isfinite(scores[:, train]).sum(axis=1), 1)
        sd = np.sqrt(np.square(basis.compute_residuals(training_scores)).sum(axis=1) / n_scores)
        coefficients = basis.to_design_coefficients(basis.project_predictor(training_scores))
        model = cls(training, fit, coefficients, np.where(sd > 1e-6, sd, np.inf), with_random_intercepts)
        return model, model._standardise_scores(scores, data)

    def compute_residuals(self, data: Observations) -> Floats:
        """Return the residuals of the samples in `data`, NaN where a value is missing or not estimable."""
        data = drop_latent_terms(data, self.with_random_intercepts)
        return self._standardise_scores(compute_normal_scores(self.fit, data), data)

    @property
    def df(self) -> int:
        """The residual degrees of freedom: the number of training samples minus the number of effects in the design."""
        random_terms = self.training.data.designs["mu"].random_terms
        n_levels = (len(np.unique(term.level_indices)) for term in random_terms if term.role == "intercept")
        return int(self.training.is_sample.sum() - max(int(self.training.get_basis("mu").rank.max()), *n_levels, 0))

    def _standardise_scores(self, scores: Floats, data: Observations) -> Floats:
        residuals = (scores - self.coefficients @ data.designs["mu"].values.T) / self.sd[:, None]
        clipped = np.clip(residuals, -_MAX_ABS_RESIDUAL, _MAX_ABS_RESIDUAL)
        return np.where(self.training.is_estimable(data), clipped, np.nan)


def drop_latent_terms(data: Observations, with_random_intercepts: bool = False) -> Observations:
    """Return `data` without hidden factors and, unless `with_random_intercepts`, without random intercepts."""
    design = data.designs["mu"]
    random_terms = tuple(term for term in design.random_terms if with_random_intercepts or term.role != "intercept")
    return replace(
        data, designs={**data.designs, "mu": replace(design, random_terms=random_terms, hidden_factors=None)}
    )


def compute_spectrum(residuals: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues (squared singular values), descending, and right singular vectors of `residuals`.

    `residuals` is (n_features, n_samples). The vectors are columns, each with its largest absolute entry positive.
    """
    if len(residuals) >= residuals.shape[1]:
        eigenvalues, vectors = np.linalg.eigh(residuals.T @ residuals)
    else:
        eigenvalues, loadings = np.linalg.eigh(residuals @ residuals.T)
        vectors = residuals.T @ loadings / np.sqrt(np.maximum(eigenvalues, 1e-12))
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(eigenvalues))])
    return np.maximum(eigenvalues[::-1], 0.0), vectors[:, ::-1]


def count_factors(eigenvalues: Floats, n_features: int, df: int) -> int:
    """Count the singular values above the threshold of Gavish and Donoho (2014, IEEE Trans Inf Theory 60:5040)."""
    if (rank := min(n_features, df)) < 3:
        return 0
    singular_values = np.sqrt(eigenvalues[:rank])
    threshold = np.polyval([0.56, -0.95, 1.82, 1.43], rank / max(n_features, df)) * np.median(singular_values)
    return int(np.count_nonzero(singular_values > threshold))
