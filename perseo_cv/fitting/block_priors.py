"""The priors of one regression, assigned to blocks of its coefficients."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.fitting.objective import PenaltyArrays
from perseo_cv.fitting.priors import (
    DEFAULT_EFFECT_WEIGHTS,
    EFFECT_SDS,
    T_PRECISIONS,
    T_WEIGHTS,
    LearnedPriors,
    PredictorPrior,
    build_default_penalties,
    is_in_data_units,
)
from perseo_cv.fitting.regression import Regression
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.reductions import compute_mean_and_sd


class PriorBlock(NamedTuple):
    """Coefficients that share a normal mixture prior: those of one term, or the one that is a predictor's mean."""

    parameter: str
    term: str | None
    """None for the predictor's mean."""
    columns: slice
    rank: Ints
    """By feature, the number of non-zero columns."""
    precisions: Floats  # (n_components, 1) or (n_components, n_features)
    mixture_weights: Floats  # (n_components,)


@dataclass(frozen=True, eq=False)
class BlockPriors:
    """A normal mixture prior for each of `blocks`, and a normal prior for every other coefficient."""

    normal_penalty: PenaltyArrays
    """The prior centre of every coefficient, and the precision of those in no block."""
    blocks: tuple[PriorBlock, ...]
    shrinkage: float
    variance_component_columns: dict[str, int]
    """For the scale and the variances of mu's random terms: the index of its mean's coefficient, if it has a prior."""

    @classmethod
    def from_regression(
        cls,
        regression: Regression,
        learned: LearnedPriors,
        mean_abundance: Floats,
        shrinkage: float = 1.0,
        default_penalty: PenaltyArrays | None = None,
    ) -> Self:
        """Combine the `learned` priors with the family's defaults, evaluating each trend at `mean_abundance`.

        A caller that has already expanded the default penalties can pass them as `default_penalty`.
        """
        precision, centre = default_penalty or regression.expand_penalties(build_default_penalties(regression))
        centre, blocks, variance_component_columns = centre.copy(), [], {}
        for parameter in regression.parameters:
            name, learned_prior = parameter.name, learned.get(parameter.name, PredictorPrior())
            basis, start = regression.bases[name], regression.blocks[name].start
            if parameter.role != "location" and parameter.prior and basis.has_constant:
                trend = learned_prior.trend
                if trend:
                    centre[:, start] += trend.compute_shift(mean_abundance, regression.response.unit[:, 0])
                sd = trend.scale if trend else parameter.prior.sd
                rank = np.ones(len(centre), int)
                precisions = shrinkage * T_PRECISIONS[:, None] / sd**2
                blocks.append(PriorBlock(name, None, slice(start, start + 1), rank, precisions, T_WEIGHTS))
                if parameter in regression.variance_components:
                    variance_component_columns[name] = start
            unit = _compute_effect_unit(regression) if is_in_data_units(parameter, regression.transform) else 1.0
            for term, columns in basis.term_slices.items():
                precisions = shrinkage / (EFFECT_SDS[:, None] * unit) ** 2
                mixture_weights = learned_prior.effect_weights.get(term, DEFAULT_EFFECT_WEIGHTS)
                columns = slice(start + columns.start, start + columns.stop)
                blocks.append(PriorBlock(name, term, columns, basis.term_ranks[term], precisions, mixture_weights))
        return cls(PenaltyArrays(shrinkage * precision, centre), tuple(blocks), shrinkage, variance_component_columns)

    def expand_precisions(self, block_precisions: list[Floats]) -> Floats:
        """Return the precision of every coefficient, from `block_precisions`: one array by feature for each block."""
        precision = self.normal_penalty.precision.copy()
        for block, block_precision in zip(self.blocks, block_precisions, strict=True):
            precision[:, block.columns] = block_precision[:, None]
        return precision


def _compute_effect_unit(regression: Regression) -> Floats:
    """Return two standard deviations of each feature's values, which is the unit of the z-score transform."""
    response = regression.response
    sd = compute_mean_and_sd(response.pilot.y, response.weight)[1][:, 0]
    return np.where(sd > 1e-9, 2 * sd, 1.0)
