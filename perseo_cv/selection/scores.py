"""The scores, statuses and fits of every candidate for many features, as arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from perseo_cv.fitting.fit import Fit
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.status import Status

# A difference in BIC below this is not "strong" evidence (Kass and Raftery 1995, JASA 90:773, section 3.2).
MIN_BIC_MARGIN = 6.0


@dataclass(frozen=True, eq=False)
class Scores:
    """Scores by feature and candidate. One that was not computed is NaN, and `status` gives the reason."""

    n_observed: Ints  # (n_features,): the number of samples with a value.
    n_scored: Ints  # (n_features,): the number of those with a held-out score.
    n_clusters: Ints  # (n_features,): the number of independent units among the samples with a value.
    status: Ints  # (n_features, n_candidates), as are the next six.
    df: Ints
    random_df: Floats  # The effective degrees of freedom that random intercepts and smoothers add to `df`.
    loglik: Floats
    log_score: Floats
    crps: Floats
    log_marginal: Floats
    paired_se: dict[str, np.ndarray]
    """By score name, (n_features, n_candidates, n_candidates): the standard error of the summed paired differences."""
    max_paired_difference: dict[str, np.ndarray]
    """With the same layout: the largest difference in favour of the first candidate, in one sample or cluster."""
    fits: tuple[Fit, ...]
    """By candidate: the fit to all samples that is used for prediction, NaN where there is none."""

    @classmethod
    def allocate(cls, plan: EvaluationPlan, n_features: int) -> Self:
        """Return empty scores for `n_features` features, with the status `SCREENED_OUT` throughout."""
        shape = (n_features, len(plan.candidates))
        score_names = ("loglik", "log_score", "crps") if plan.crps else ("loglik", "log_score")
        # Single precision, since these grow with the square of the number of candidates.
        paired_se, max_paired_difference = (
            {name: np.full((*shape, shape[1]), np.nan, np.float32) for name in score_names} for _ in range(2)
        )
        n_observed, n_scored, n_clusters = np.zeros((3, n_features), np.int64)
        loglik, log_score, crps, log_marginal = np.full((4, *shape), np.nan)
        status, df = np.full(shape, Status.SCREENED_OUT, np.int8), np.zeros(shape, np.int64)
        fits = tuple(plan.allocate_fit(candidate, n_features) for candidate in plan.candidates)
        return cls(
            n_observed,
            n_scored,
            n_clusters,
            status,
            df,
            np.zeros(shape),
            loglik,
            log_score,
            crps,
            log_marginal,
            paired_se,
            max_paired_difference,
            fits,
        )

    def assign_features(
        self, source: Scores, feature_indices: Ints, candidate_indices: Sequence[int] | None = None
    ) -> None:
        """Copy `source` into the features `feature_indices`, for all candidates or for `candidate_indices`."""
        columns = np.arange(len(self.fits)) if candidate_indices is None else np.asarray(candidate_indices)
        entries = feature_indices if candidate_indices is None else np.ix_(feature_indices, columns)
        pairs = feature_indices if candidate_indices is None else np.ix_(feature_indices, columns, columns)
        self.n_observed[feature_indices] = source.n_observed
        self.n_scored[feature_indices] = source.n_scored
        self.n_clusters[feature_indices] = source.n_clusters
        self.status[entries] = source.status
        self.df[entries] = source.df
        self.random_df[entries] = source.random_df
        self.loglik[entries] = source.loglik
        self.log_score[entries] = source.log_score
        self.crps[entries] = source.crps
        self.log_marginal[entries] = source.log_marginal
        for name in source.paired_se:
            self.paired_se[name][pairs] = source.paired_se[name]
            self.max_paired_difference[name][pairs] = source.max_paired_difference[name]
        for column, fit in zip(columns, source.fits, strict=True):
            self.fits[column].assign_features(fit, feature_indices)

    def iter_arrays(self) -> Iterator[np.ndarray]:
        """Yield every array, including those of `fits`, in the fixed order that checkpoints rely on."""
        yield from (value for value in vars(self).values() if isinstance(value, np.ndarray))
        yield from (*self.paired_se.values(), *self.max_paired_difference.values())
        yield from (array for fit in self.fits for array in fit.list_arrays())

    @property
    def effective_df(self) -> Floats | Ints:
        return self.df + self.random_df if self.random_df.any() else self.df

    def compute_information_criterion(self, penalty_per_df: float | Floats) -> Floats:
        """Return the generalised AIC, in which lower is better."""
        return penalty_per_df * self.effective_df - 2 * self.loglik

    @property
    def bic(self) -> Floats:
        return self.compute_information_criterion(np.log(np.maximum(self.n_observed, 1))[:, None])

    @property
    def is_bic_ambiguous(self) -> Bools:
        """By feature: whether the two best BICs are within `MIN_BIC_MARGIN`. The manual's term is a close call."""
        bic = self.bic
        return (bic < np.fmin.reduce(bic, axis=1)[:, None] + MIN_BIC_MARGIN).sum(axis=1) > 1
