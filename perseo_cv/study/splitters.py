"""The built-in cross-validation schemes. Each holds out whole units: groups if there are any, else samples."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral, Real

import numpy as np

from perseo_cv.design.absorbed import build_basis
from perseo_cv.design.basis import MissingnessPatterns
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.errors import InputError, format_count, format_option, inflect

MAX_SPLITS = 5_000
MAX_SPLIT_INDICES = 50_000_000  # n_splits * n_samples, as every split stores the indices of its samples.
MIN_RESIDUAL_DF = 2  # Training samples minus the rank of the design of mu. With 1, the scale is barely estimable.
MAX_SHUFFLES = 10  # Random assignments to try before the number of folds is increased.
MAX_EXTRA_FOLDS = 10


@dataclass(frozen=True, eq=False)
class SampleStructure:
    """The groups, factors and designs that a splitter uses. All arrays are sorted by sample id."""

    units: np.ndarray  # Each sample's group code, or its index if there are no groups.
    strata: list[np.ndarray]  # The level codes of each factor, by decreasing number of levels.
    designs: list[ModelMatrix]  # The distinct designs, that of mu first.
    unit_name: str  # "samples" or "groups"

    @cached_property
    def n_units(self) -> int:
        return int(self.units.max()) + 1

    @cached_property
    def unit_samples(self) -> list[np.ndarray]:
        """The sample indices of each unit."""
        return np.split(np.argsort(self.units, kind="stable"), np.cumsum(np.bincount(self.units))[:-1])

    @cached_property
    def level_combinations(self) -> np.ndarray:
        """The code of each sample's combination of factor levels."""
        combinations = np.zeros(len(self.units), dtype=np.intp)
        for codes in self.strata:
            combinations = np.unique(combinations * (codes.max() + 1) + codes, return_inverse=True)[1]
        return combinations

    def find_samples(self, units: np.ndarray) -> np.ndarray:
        """Return the indices of the samples that belong to `units`."""
        return np.flatnonzero(np.isin(self.units, units))

    def shuffle_units(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random permutation of the units in which those with the same factor levels are adjacent."""
        first_samples = np.unique(self.units, return_index=True)[1]
        sort_keys = [rng.permutation(codes.max() + 1)[codes[first_samples]] for codes in reversed(self.strata)]
        return np.lexsort([rng.permutation(self.n_units), *sort_keys])

    def assess_split(self, test: np.ndarray, train: np.ndarray | None = None) -> tuple[np.ndarray, int]:
        """Return the `test` samples that are inestimable from `train`, and the residual df of the design of mu.

        `train` defaults to the complement of `test`.
        """
        train = np.delete(np.arange(len(self.units)), test) if train is None else train
        if not len(train):
            return test, 0
        patterns = MissingnessPatterns.create_complete(len(train))
        bases = [build_basis(design.select_samples(train), patterns) for design in self.designs]
        estimable = [
            basis.is_estimable(design.select_samples(test))[0]
            for basis, design in zip(bases, self.designs, strict=True)
        ]
        return test[~np.all(estimable, axis=0)], len(train) - int(bases[0].rank[0])

    def compute_deficit(self, test_sets: list[np.ndarray]) -> tuple[int, int]:
        """Return the number of avoidably inestimable samples, and the residual df that the worst fold avoidably lacks.

        No split is better than holding out a single unit, so leave-one-out defines what is avoidable.
        """
        inestimable, residual_dfs = zip(*map(self.assess_split, test_sets), strict=True)
        n_avoidable = sum(
            sample not in self._leave_one_out_assessor(self.units[sample])[0] for sample in np.concatenate(inestimable)
        )
        if min(residual_dfs) >= MIN_RESIDUAL_DF:
            return n_avoidable, 0
        attainable_df = min(self._leave_one_out_assessor(unit)[1] for unit in range(self.n_units))
        return n_avoidable, max(min(MIN_RESIDUAL_DF, attainable_df) - min(residual_dfs), 0)

    @cached_property
    def _leave_one_out_assessor(self) -> Callable[[int], tuple[np.ndarray, int]]:
        """A memoised function that applies `assess_split` to the split that holds out one unit."""
        return cache(lambda unit: self.assess_split(self.unit_samples[unit]))


@dataclass(frozen=True)
class LeaveOneOut:
    """Hold out each sample in turn; with groups, each group."""

    def draw(self, structure: SampleStructure, rng: np.random.Generator) -> tuple[list[np.ndarray], str]:
        """Return the test sample indices of each split, and a description of the scheme."""
        validate_split_count(structure.n_units, len(structure.units), "Leave-one-out")
        name = "leave-one-out" if structure.unit_name == "samples" else "leave-one-group-out"
        return structure.unit_samples, f"{name} ({structure.n_units} folds)"


@dataclass(frozen=True)
class KFold:
    """`k` folds, stratified by the design's factors, drawn `repeats` times. `k` is adjusted if a study is too small."""

    k: int = 5
    repeats: int = 1

    def __post_init__(self) -> None:
        _require_integer("The number of folds", self.k, 2)
        _require_integer("The number of repeats", self.repeats, 1)

    def draw(self, structure: SampleStructure, rng: np.random.Generator) -> tuple[list[np.ndarray], str]:
        """Return the test sample indices of each split, and a description of the scheme."""
        validate_split_count(min(self.k, structure.n_units) * self.repeats, len(structure.units), "This K-fold")
        k, test_sets = self._choose_fold_count(structure, rng)
        if k == structure.n_units:
            test_sets, description = LeaveOneOut().draw(structure, rng)
            description += ", which repeats would not change" if self.repeats > 1 else ""
        else:
            for _ in range(self.repeats - 1):
                test_sets += self._find_best_assignment(structure, k, rng)[1]
            description = f"{k}-fold" + (f", repeated {self.repeats} times" if self.repeats > 1 else "")
            description += ", stratified by the design's factors" if structure.strata else ""
        if k < self.k:
            description += f", as {structure.n_units} {structure.unit_name} cannot fill {self.k} folds"
        elif k > self.k:
            description += f", as {self.k} folds would leave too little to fit the design"
        return test_sets, description

    def _choose_fold_count(self, structure: SampleStructure, rng: np.random.Generator) -> tuple[int, list[np.ndarray]]:
        """Return the first fold count from `k` upwards without a deficit, or else the best, and its test sets."""
        attempts = []
        for k in range(min(self.k, structure.n_units), self.k + MAX_EXTRA_FOLDS + 1):
            if k == structure.n_units:
                return k, structure.unit_samples
            deficit, test_sets = self._find_best_assignment(structure, k, rng)
            attempts.append((deficit, k, test_sets))
            if not any(deficit):
                break
        return min(attempts)[1:]

    @staticmethod
    def _find_best_assignment(
        structure: SampleStructure, k: int, rng: np.random.Generator
    ) -> tuple[tuple[int, int], list[np.ndarray]]:
        """Return the smallest deficit among up to `MAX_SHUFFLES` random assignments to `k` folds, and its test sets."""
        attempts = []
        for _ in range(MAX_SHUFFLES):
            test_sets = _assign_folds(structure, k, rng)
            attempts.append((structure.compute_deficit(test_sets), test_sets))
            if not any(attempts[-1][0]):
                break
        return min(attempts, key=lambda attempt: attempt[0])


@dataclass(frozen=True)
class LeavePOut:
    """Hold out every set of `p` samples; with groups, of `p` groups."""

    p: int

    def __post_init__(self) -> None:
        _require_integer("p", self.p, 1)

    def draw(self, structure: SampleStructure, rng: np.random.Generator) -> tuple[list[np.ndarray], str]:
        """Return the test sample indices of each split, and a description of the scheme."""
        n_units, name = structure.n_units, f"leave-{self.p}-out"
        if self.p >= n_units:
            raise InputError(
                f"Leaving out {self.p} of {n_units} {structure.unit_name} leaves none to train on. Use a smaller p."
            )
        # Above 20 the number of splits exceeds the limit anyway, and computing it exactly could take minutes.
        n_splits = math.comb(n_units, min(self.p, n_units - self.p, 20))
        validate_split_count(n_splits, len(structure.units), f"{name.capitalize()} on {n_units} {structure.unit_name}")
        combinations = itertools.combinations(range(n_units), self.p)
        return [structure.find_samples(np.array(units)) for units in combinations], f"{name} ({n_splits} splits)"


@dataclass(frozen=True)
class MonteCarlo:
    """Hold out a random, stratified fraction `test_share` of the samples (or of the groups), `splits` times."""

    splits: int = 50
    test_share: float = 0.2

    def __post_init__(self) -> None:
        _require_integer("The number of splits", self.splits, 1)
        if not isinstance(self.test_share, Real) or not 0 < self.test_share < 1:
            raise InputError(f"test_share must be strictly between 0 and 1, got {self.test_share!r}.")

    def draw(self, structure: SampleStructure, rng: np.random.Generator) -> tuple[list[np.ndarray], str]:
        """Return the test sample indices of each split, and a description of the scheme."""
        validate_split_count(self.splits, len(structure.units), "This Monte Carlo scheme")
        n_test_units = min(max(round(self.test_share * structure.n_units), 1), structure.n_units - 1)
        test_sets = [self._draw_test_set(structure, n_test_units, rng) for _ in range(self.splits)]
        return test_sets, (
            f"Monte Carlo, {format_count(self.splits, 'split')} that {inflect(self.splits, 'holds', 'each hold')} out "
            f"{n_test_units} of {structure.n_units} {structure.unit_name}"
        )

    @staticmethod
    def _draw_test_set(structure: SampleStructure, n_test_units: int, rng: np.random.Generator) -> np.ndarray:
        for _ in range(MAX_SHUFFLES):
            # Systematic sampling represents each level proportionally, and selects every unit with equal probability.
            indices = (rng.integers(structure.n_units) + np.arange(n_test_units) * structure.n_units) // n_test_units
            test = structure.find_samples(structure.shuffle_units(rng)[indices])
            if not any(structure.compute_deficit([test])):
                break
        return test


def validate_split_count(n_splits: int, n_samples: int, scheme_name: str) -> None:
    """Raise InputError if `n_splits` exceeds the limit for `n_samples` samples."""
    limit = min(MAX_SPLITS, MAX_SPLIT_INDICES // n_samples)
    if n_splits > limit:
        raise InputError(
            f"{scheme_name} needs more than {limit:,} splits, the limit for {n_samples:,} samples. Use K-fold, or "
            f"Monte Carlo subsampling with fewer splits, such as {format_option('cv', 'mc:50:0.2')}."
        )


def _require_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer >= {minimum}, got {value!r}.")


def _assign_folds(structure: SampleStructure, k: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `k` test sets, by greedily assigning each unit to the fold with the smallest fraction of its levels."""
    unit_order = structure.shuffle_units(rng)
    unit_sizes = np.bincount(structure.units)
    fold_by_unit = np.empty(structure.n_units, dtype=np.intp)
    if unit_sizes.max() == 1 and len(structure.strata) <= 1:
        fold_by_unit[unit_order] = np.arange(len(unit_order)) % k
        return [np.flatnonzero(fold_by_unit[structure.units] == fold) for fold in range(k)]
    has_equal_sizes = unit_sizes.min() == unit_sizes.max()
    if not has_equal_sizes:  # Assigning large groups first balances best. The jitter makes repeats differ.
        unit_order = np.argsort(-unit_sizes * rng.uniform(0.5, 1.5, len(unit_sizes)))
    factors = [np.zeros_like(structure.level_combinations), structure.level_combinations, *structure.strata]
    level_offsets = np.cumsum([0, *(codes.max() + 1 for codes in factors)])
    levels = np.column_stack(factors) + level_offsets[:-1]
    fraction_per_sample = 1 / np.bincount(levels.ravel())
    level_fractions, units_per_fold = np.zeros((level_offsets[-1], k)), np.zeros(k)
    for unit in unit_order:
        unit_levels = levels[structure.unit_samples[unit]].ravel()
        cost = level_fractions[unit_levels].sum(axis=0)
        if has_equal_sizes:
            cost = np.where(units_per_fold > units_per_fold.min(), np.inf, cost)
        fold = fold_by_unit[unit] = np.argmin(cost)
        np.add.at(level_fractions[:, fold], unit_levels, fraction_per_sample[unit_levels])
        units_per_fold[fold] += 1
    return [np.flatnonzero(fold_by_unit[structure.units] == fold) for fold in range(k)]
