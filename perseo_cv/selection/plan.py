"""The evaluation plan: the candidates, folds and scores to compute. A worker needs only this and a chunk of values."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Self

import numpy as np

from perseo_cv.design.terms import ModelMatrix
from perseo_cv.errors import InputError, build_choice_error, format_count, format_list, format_option
from perseo_cv.fitting import PRIOR_CHOICES
from perseo_cv.fitting.candidate import INTERCEPT_DESIGN, Candidate
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.priors import Priors
from perseo_cv.learning.hidden_factors import validate_hidden
from perseo_cv.learning.state import FoldState, add_hidden_factors, add_learned_priors, learn_fold_states
from perseo_cv.learning.task_runner import TaskRunner, run_sequentially
from perseo_cv.numerics.arrays import Ints
from perseo_cv.study.study import Study


@dataclass(frozen=True, eq=False)
class EvaluationPlan:
    """What to compute for each feature, with the estimates that each training set shares across features."""

    candidates: tuple[Candidate, ...]
    full_state: FoldState
    """The state that is trained on all samples."""
    fold_states: tuple[FoldState, ...]
    clusters: Ints
    """Each sample's cluster. Clusters are the independent units in standard errors."""
    crps: bool
    only_bic_ambiguous: bool
    """Whether to cross-validate only the features whose two best BICs are within `MIN_BIC_MARGIN`."""
    hidden: int | str = 0
    """The requested number of hidden factors, or "auto"."""

    @classmethod
    def from_study(
        cls,
        study: Study,
        candidates: tuple[Candidate, ...],
        *,
        run_tasks: TaskRunner,
        run_locally: TaskRunner = run_sequentially,
        priors: str = "learned",
        shrinkage: float = 1.0,
        crps: bool = False,
        only_bic_ambiguous: bool = False,
        hidden: int | str = 0,
    ) -> Self:
        """Validate the options against `study`, and learn the state of each of its training sets.

        `run_locally` runs the tasks that read the whole matrix, and `run_tasks` the others.
        """
        if not (isinstance(shrinkage, Real) and 0 <= shrinkage < math.inf):
            raise InputError(
                f"shrinkage, which scales the precision of the priors, must be a finite number >= 0, got {shrinkage!r}."
            )
        if priors not in PRIOR_CHOICES:
            raise build_choice_error("priors", priors, PRIOR_CHOICES)
        if crps and not study.splits:
            raise InputError(
                f"CRPS is scored on held-out samples, and {format_option('cv', None)} makes no folds. "
                "Pass a number of folds."
            )
        matrix = study.designs["mu"].matrix
        if not shrinkage and any(len(train) <= np.linalg.matrix_rank(matrix[train]) for train, _ in study.splits):
            raise InputError(
                f"A fold has too few samples for a design of {format_count(matrix.shape[1], 'column')} and a scale "
                f"parameter without priors. Remove {format_option('shrinkage', 0)}, or use more samples, fewer terms "
                "or smaller test sets."
            )
        used_designs = {name for candidate in candidates for name in candidate.design_names.values()}
        for name, design in study.designs.items():
            if name not in used_designs and not np.array_equal(design.matrix, np.ones((len(design.matrix), 1))):
                candidate_names = format_list(candidate.name for candidate in candidates)
                raise InputError(
                    f"{name}_design would go unused: none of {candidate_names} has {name}. Add a family that has it."
                )
        hidden = validate_hidden(hidden, study)
        states = learn_fold_states(study, Priors(float(shrinkage)), run_locally)
        if hidden:
            states = add_hidden_factors(study, states, hidden, run_tasks)
        if priors == "learned" and shrinkage:
            states = add_learned_priors(study, states, candidates, run_tasks)
        full_state, *fold_states = states
        return cls(candidates, full_state, tuple(fold_states), study.clusters, bool(crps), only_bic_ambiguous, hidden)

    def can_compress(self, study: Study) -> bool:
        """Return whether the samples can be compressed. That rules out averaging a sample's scores over repeats."""
        test_indices = np.concatenate([np.empty(0, int), *(fold.test for fold in self.fold_states)])
        has_repeats = np.bincount(test_indices).max(initial=0) > 1
        return not has_repeats and all(
            state.can_compress(study, self.candidates) for state in (self.full_state, *self.fold_states)
        )

    def get_clusters(self, sample_indices: Ints) -> Ints | None:
        """Return the clusters of `sample_indices`, or None if all samples of the study are independent."""
        return self.clusters[sample_indices] if self._has_clusters else None

    @cached_property
    def _has_clusters(self) -> bool:
        return len(np.unique(self.clusters)) < len(self.clusters)

    def strip_for_workers(self) -> Self:
        """Return a copy without the size factor reference and loadings, which are large and only for new samples."""
        return replace(self, full_state=replace(self.full_state, size_factor_reference=None, loadings=None))

    def allocate_fit(self, candidate: Candidate, n_features: int) -> Fit:
        """Return an empty fit of `candidate`, with arrays for `n_features` features."""
        designs = {**self.full_state.designs, INTERCEPT_DESIGN: ModelMatrix.create_intercept_only(1)}
        return Fit.create_empty(candidate, designs, n_features)
