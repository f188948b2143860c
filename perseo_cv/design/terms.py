"""The model matrix: the columns of a design in named blocks, with its random terms and hidden factors."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

import numpy as np

from perseo_cv.numerics.arrays import Floats, Ints

INTERCEPT = "Intercept"
HIDDEN = "hidden"


@dataclass(frozen=True)
class Term:
    """The block of columns that encodes one term of a formula, such as a factor or an interaction."""

    name: str
    columns: tuple[int, ...]
    variables: frozenset[str] = frozenset()
    """The sample table columns that it uses. Empty for the intercept, and for a column of a user-supplied matrix."""


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """Random effects with a common variance: a random intercept, or the penalised basis of a smoother.

    There is one effect for each combination of level and column. A sample uses the effects of its level.
    """

    name: str
    variables: frozenset[str]
    role: Literal["intercept", "smoother", "fixed"]
    """A fixed factor with many levels is absorbed in this form too, so that fitting time is linear in its levels."""
    level_indices: Ints  # (n_samples,)
    n_levels: int
    """A random intercept has one extra level, the last, for groups that are absent from the training samples."""
    columns: Floats  # (n_samples, n_columns)
    smoothed_variables: frozenset[str] = frozenset()
    """The variables of which a smoother is a function."""

    @property
    def n_effects(self) -> int:
        return self.n_levels * self.columns.shape[1]

    @property
    def effect_indices(self) -> Ints:
        """For each entry of `columns`, the index of its effect within the term."""
        return self.level_indices[:, None] * self.columns.shape[1] + np.arange(self.columns.shape[1])

    def compute_predictor(self, effects: Floats) -> Floats:
        """Return the term's contribution to the linear predictor, (n_features, n_samples)."""
        pairs = zip(self.effect_indices.T, self.columns.T, strict=True)
        return sum((effects[:, indices] * column for indices, column in pairs), np.zeros(1))

    def select_samples(self, sample_indices: Ints) -> Self:
        return replace(self, level_indices=self.level_indices[sample_indices], columns=self.columns[sample_indices])


@dataclass(frozen=True, eq=False)
class HiddenFactors:
    """Cross-fitted hidden factors: each half of the features uses the estimate from the other half."""

    values: Floats  # (2, n_samples, n_factors)
    half_indices: Ints  # (n_features,)
    is_estimated: bool = True
    """False for samples without measurements. Their factors are zero, and predictions integrate over them."""

    def build_prior_blocks(self, first_column: int) -> list[Term]:
        """Return the blocks that share a prior: the first factor, the second, the next two, the next four and so on."""
        n_factors = self.values.shape[2]
        edges = sorted({0, *(min(2**power, n_factors) for power in range(n_factors.bit_length() + 1))})
        blocks = [range(first_column + start, first_column + stop) for start, stop in pairwise(edges)]
        return [
            Term(f"{HIDDEN} from {block[0] - first_column + 1}", tuple(block), frozenset([HIDDEN])) for block in blocks
        ]


@dataclass(frozen=True, eq=False)
class ModelMatrix:
    """The terms of a design, evaluated at a set of samples."""

    values: Floats  # (n_samples, n_columns)
    terms: tuple[Term, ...] = ()
    """Empty for derived columns, such as those of a null design."""
    random_terms: tuple[RandomTerm, ...] = ()
    hidden_factors: HiddenFactors | None = None
    """Their columns follow those of `values`."""

    @classmethod
    def create_intercept_only(cls, n_samples: int) -> Self:
        return cls(np.ones((n_samples, 1)), (Term(INTERCEPT, (0,)),))

    @property
    def n_columns(self) -> int:
        return self.values.shape[1] + (self.hidden_factors.values.shape[2] if self.hidden_factors else 0)

    @property
    def values_by_half(self) -> Floats:
        """All columns, (n_halves, n_samples, n_columns), where n_halves is 2 with hidden factors and otherwise 1."""
        if not self.hidden_factors:
            return self.values[None]
        return np.concatenate([[self.values] * 2, self.hidden_factors.values], axis=2)

    def get_half_values(self, half_indices: Ints) -> Floats:
        """Return `values_by_half[half_indices]`. Without hidden factors the first axis has length 1, and broadcasts."""
        return self.values_by_half[half_indices] if self.hidden_factors else self.values_by_half

    @property
    def absorbed_factor(self) -> RandomTerm | None:
        """The fixed factor that is stored as level indices instead of columns, if there is one."""
        return next((term for term in self.random_terms if term.role == "fixed"), None)

    @property
    def n_effects(self) -> int:
        """The number of columns, plus the levels of all random intercepts and of an absorbed factor."""
        return self.n_columns + sum(term.n_levels for term in self.random_terms if term.role != "smoother")

    def build_prior_blocks(self) -> list[Term]:
        """Return the blocks of columns that each have one prior, in an order independent of the formula's term order.

        Terms in the same variables, such as age and its square, form one block. So does a matrix without a formula.
        """
        hidden_blocks = self.hidden_factors.build_prior_blocks(self.values.shape[1]) if self.hidden_factors else []
        return self._group_fixed_terms() + hidden_blocks

    def _group_fixed_terms(self) -> list[Term]:
        if self.values.shape[1] == 1:
            return []
        groups: dict[frozenset[str], list[Term]] = {}
        for term in self.terms:
            if term.variables:
                groups.setdefault(term.variables, []).append(term)
        if not groups:
            return [Term("design", tuple(range(self.values.shape[1])))]
        return [
            Term(" + ".join(term.name for term in groups[key]), sum((term.columns for term in groups[key]), ()), key)
            for key in sorted(groups, key=lambda variables: (len(variables), sorted(variables)))
        ]

    def select_samples(self, sample_indices: Ints) -> Self:
        if hidden_factors := self.hidden_factors:
            hidden_factors = replace(hidden_factors, values=hidden_factors.values[:, sample_indices])
        random_terms = tuple(term.select_samples(sample_indices) for term in self.random_terms)
        return replace(
            self, values=self.values[sample_indices], random_terms=random_terms, hidden_factors=hidden_factors
        )

    def select_features(self, feature_indices: Ints) -> Self:
        if not self.hidden_factors:
            return self
        half_indices = self.hidden_factors.half_indices[feature_indices]
        return replace(self, hidden_factors=replace(self.hidden_factors, half_indices=half_indices))
