"""The random terms of one regression: their variances as additional parameters, and their sparse design matrix Z."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from perseo_cv.design.terms import ModelMatrix, RandomTerm
from perseo_cv.families.links import LOG
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Parameter, Prior
from perseo_cv.fitting.mixed.laplace import EffectStructure
from perseo_cv.fitting.objective import get_hessian_index
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.sparse_cholesky import INDEX_DTYPE, CholeskyPattern, HybridSparseMatrix

# The default prior of a random intercept's log variance: a standard deviation of about 0.3 between groups.
_INTERCEPT_PRIOR = Prior(-2.5, 2.0)
# The default prior of a smoother's log variance: a standard deviation of about 0.1 for its penalised basis.
_SMOOTHER_PRIOR = Prior(-4.5, 2.5)
_LOG_VARIANCE_BOUNDS = (-40.0, 14.0)
# The log variance of an absorbed factor. It is so large that it only bounds an all-zero level, at a mean near 1e-6.
_ABSORBED_LOG_VARIANCE = math.log(1e6)


def format_variance_name(term: RandomTerm, design_name: str) -> str:
    """Return the name of the variance parameter of `term`, which is its key in fits and in saved priors."""
    return f"variance of {term.name} in {design_name}"


class PredictorTerm(NamedTuple):
    """A random term, with the index and the design name of the predictor that it enters."""

    term: RandomTerm
    predictor_index: int
    design_name: str


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """The effects of all random terms, concatenated.

    A term with many levels comes early, which keeps the Cholesky factor of H (see `laplace.py`) sparse.
    """

    terms: dict[str, PredictorTerm]
    """By the name of the variance."""
    with_priors: bool

    @classmethod
    def from_designs(
        cls, design_names: list[str], designs: Mapping[str, ModelMatrix], with_priors: bool
    ) -> Self | None:
        """Collect the random terms of `design_names`, which has one name per predictor. Return None if it has none."""
        terms = {
            format_variance_name(term, name): PredictorTerm(term, k, name)
            for k, name in enumerate(design_names)
            for term in designs[name].random_terms
        }
        return cls(terms, with_priors) if terms else None

    @property
    def is_integrated(self) -> bool:
        """Whether the effects are integrated out. Those of an absorbed factor without a prior are maximised over."""
        return self.with_priors or next(iter(self.terms.values())).term.role != "fixed"

    def replace_designs(self, designs: Mapping[str, ModelMatrix]) -> Self:
        """Return the same terms, with their levels and columns taken from the `designs` of other samples."""
        new_terms = {
            format_variance_name(term, name): term for name, design in designs.items() for term in design.random_terms
        }
        return replace(self, terms={name: entry._replace(term=new_terms[name]) for name, entry in self.terms.items()})

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The variance of each term, with a log link."""

        def build_parameter(name: str, entry: PredictorTerm) -> Parameter:
            prior = replace(
                _SMOOTHER_PRIOR if entry.term.role == "smoother" else _INTERCEPT_PRIOR,
                widening=0.5 if entry.design_name == "mu" else 0.0,
            )
            bounds = _LOG_VARIANCE_BOUNDS if self.is_integrated else (_ABSORBED_LOG_VARIANCE, _ABSORBED_LOG_VARIANCE)
            return Parameter(name, LOG, bounds, prior if self.is_integrated else None, "variance")

        return tuple(build_parameter(name, entry) for name, entry in self.terms.items())

    @cached_property
    def block_edges(self) -> Ints:
        """The index of each term's first effect, followed by the number of effects."""
        return np.cumsum([0, *(entry.term.n_effects for entry in self.terms.values())])

    @cached_property
    def blocks(self) -> dict[str, slice]:
        """The slice of each term's effects, by the name of its variance."""
        return {name: slice(*ends) for name, ends in zip(self.terms, pairwise(self.block_edges), strict=True)}

    @cached_property
    def predictor_indices(self) -> Ints:
        """By effect, the index of its predictor."""
        return np.repeat([entry.predictor_index for entry in self.terms.values()], np.diff(self.block_edges))

    @cached_property
    def columns(self) -> sparse.csr_array:
        """Z', of shape (n_effects, n_samples)."""
        return _build_sparse_matrix(*self._nonzeros, self.block_edges[-1])

    def compute_column_products(self, triangle: CholeskyPattern) -> sparse.csr_array:
        """Return, for each entry of `triangle`, the elementwise product of its two columns of Z."""
        (effect_indices, values), (left, right) = self._nonzeros, self._nonzero_pairs
        entry_indices = triangle.locate_entries(effect_indices[:, left], effect_indices[:, right])
        return _build_sparse_matrix(entry_indices, values[:, left] * values[:, right], len(triangle.rows))

    @cached_property
    def structure(self) -> EffectStructure:
        """The terms in the form that compiled code reads."""
        effect_indices, (left, right) = self._nonzeros[0], self._nonzero_pairs
        triangle = CholeskyPattern.from_entries(self.block_edges[-1], effect_indices[:, left], effect_indices[:, right])
        other_k, k = np.sort(self.predictor_indices[np.array([triangle.rows, triangle.columns])], axis=0)
        n_samples = len(effect_indices)
        columns = HybridSparseMatrix.from_csr(self.columns, self.predictor_indices * n_samples)
        column_products = HybridSparseMatrix.from_csr(
            self.compute_column_products(triangle), get_hessian_index(k, other_k) * n_samples
        )
        block_edges = self.block_edges.astype(INDEX_DTYPE)
        predictor_indices = self.predictor_indices.astype(INDEX_DTYPE)
        return EffectStructure(block_edges, predictor_indices, columns, triangle, column_products, self.is_integrated)

    def compute_contribution(self, effects: Floats, predictor_index: int) -> Floats:
        """Return Zu, the contribution of `effects` to one predictor, (n_features, n_samples)."""
        return (effects * (self.predictor_indices == predictor_index)) @ self.columns

    def estimate_starting_values(self, pilot: Pilot, weight: Floats) -> tuple[Floats, Floats]:
        """Return starting effects and log variances. A group's effect is its mean pilot residual, slightly shrunk."""
        effects, log_variances = np.zeros((len(pilot.y), self.block_edges[-1])), []
        weight = np.broadcast_to(weight, pilot.y.shape)
        for name, (term, _, design_name) in reversed(self.terms.items()):
            variance = 0.3 * np.square(pilot.spread[:, 0]) if design_name == "mu" else np.full(len(effects), 0.05)
            if term.role != "smoother":
                residuals = pilot.working - pilot.fitted - self.compute_contribution(effects, 0)
                indicators = self.columns[self.blocks[name]].T
                group_sizes = weight @ indicators
                group_effects = np.where(weight, weight * residuals, 0.0) @ indicators / (group_sizes + 0.3)
                effects[:, self.blocks[name]] = group_effects
                n_groups = np.maximum((group_sizes > 0).sum(axis=1), 1)
                variance = np.maximum(np.square(group_effects).sum(axis=1) / n_groups, 0.1 * variance)
            log_variances.append(np.log(variance))
        return effects, np.clip(np.column_stack(log_variances[::-1]), *self.parameters[0].bounds)

    @cached_property
    def _nonzeros(self) -> tuple[Ints, Floats]:
        """The non-zero entries of Z for each sample: the effects' indices in ascending order, and the values."""
        terms = [entry.term for entry in self.terms.values()]
        effect_indices = [start + term.effect_indices for start, term in zip(self.block_edges, terms, strict=False)]
        return np.hstack(effect_indices), np.hstack([term.columns for term in terms])

    @property
    def _nonzero_pairs(self) -> tuple[Ints, ...]:
        """The indices (left >= right) of all pairs of a sample's non-zero entries."""
        return np.tril_indices(self._nonzeros[0].shape[1])


def _build_sparse_matrix(row_indices: Ints, values: Floats, n_rows: int) -> sparse.csr_array:
    """Return the matrix whose column i has `values[i]` at `row_indices[i]`. An index of -1 is skipped."""
    is_present = row_indices >= 0
    coordinates = row_indices[is_present], is_present.nonzero()[0]
    return sparse.csr_array((values[is_present], coordinates), (n_rows, len(row_indices)))
