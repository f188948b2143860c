"""The kinds of data, each with one record of the settings that depend on it."""

from dataclasses import dataclass

from perseo_cv.families import supports
from perseo_cv.families.supports import Support
from perseo_cv.numerics.pickling import PickledByReference

MIN_FEATURES_FOR_SIZE_FACTORS = 10  # With fewer, size factors are confounded with changes in the features.


@dataclass(frozen=True, kw_only=True)
class Kind(PickledByReference):
    """A kind of data: its support, candidate families and normalisation."""

    support: Support
    description: str
    value_label: str
    """The axis label for a value in plots."""
    default_candidates: tuple[str, ...]
    """The default candidates, the conventional one first. docs/benchmarks-prediction.md evaluates these lists."""
    candidate_supports: tuple[Support, ...]
    """With families="all", the supports whose families are candidates without a transform."""
    transform_prefix: str | None = None
    """With families="all", the transform under which families on the real line are also candidates."""
    atoms: tuple[float, ...] = ()
    """The values at which continuous data of this kind can have a point mass."""
    accepts_offset: bool = True
    has_size_factors: bool = False
    """Whether sequencing depth or loading scales all values of a sample, so size factors are estimated by default."""
    has_arbitrary_unit: bool = False
    """Whether the values have an arbitrary unit of measurement, to which results must be invariant."""

    @property
    def name(self) -> str:
        return self.support.name

    @property
    def discrete(self) -> bool:
        return self.support.discrete


COUNT = Kind(
    support=supports.COUNT,
    description="counts",
    value_label="Count",
    default_candidates=("NBI", "PO", "PIG", "ZINBI", "LOGNO", "logLO"),
    candidate_supports=(supports.COUNT, supports.POSITIVE, supports.REAL),
    transform_prefix="log",
    has_size_factors=True,
)
BINOMIAL = Kind(
    support=supports.BINOMIAL,
    description="successes out of trials",
    value_label="Share of trials",
    default_candidates=("BB", "BI"),
    candidate_supports=(supports.BINOMIAL,),
    accepts_offset=False,
)
POSITIVE = Kind(
    support=supports.POSITIVE,
    description="measurements from 0 up",
    value_label="Value",
    default_candidates=("LOGNO", "logLO", "logTF", "GA"),
    candidate_supports=(supports.POSITIVE, supports.REAL),
    transform_prefix="log",
    atoms=(0.0,),
    has_size_factors=True,
    has_arbitrary_unit=True,
)
UNIT = Kind(
    support=supports.UNIT,
    description="proportions from 0 to 1",
    value_label="Proportion",
    default_candidates=("BE", "logitNO", "logitLO", "logitTF"),
    candidate_supports=(supports.UNIT, supports.REAL),
    transform_prefix="logit",
    atoms=(0.0, 1.0),
    accepts_offset=False,
)
REAL = Kind(
    support=supports.REAL,
    description="measurements on the whole real line, such as logged values",
    value_label="Value",
    default_candidates=("NO", "LO", "TF"),
    candidate_supports=(supports.REAL, supports.POSITIVE),
    has_arbitrary_unit=True,
)

KINDS = {kind.name: kind for kind in (COUNT, BINOMIAL, UNIT, POSITIVE, REAL)}
