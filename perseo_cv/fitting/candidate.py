"""Candidate models: a family, a transform and optional point masses, for one kind of data."""

import difflib
import math
import re
from dataclasses import dataclass, replace

from perseo_cv.data.kinds import BINOMIAL, Kind
from perseo_cv.errors import InputError, build_choice_error, format_option
from perseo_cv.families import links
from perseo_cv.families.record import Family, Inflated, Likelihood, Parameter
from perseo_cv.families.registry import get_families
from perseo_cv.families.shared.point_masses import ONE_MASS, TWO_MASSES
from perseo_cv.families.supports import Support

Bounds = tuple[float, float]

INTERCEPT_DESIGN = "intercept"
"""The name of the intercept-only design, used by a point mass that is not a parameter of a named family."""
SUPPORT_BY_PREFIX = {"log": "real", "logit": "real", "minmax": "unit", "shift": "positive"}
"""The support onto which each transform prefix maps the values. The family after the prefix must have that support."""
_LINK_BY_PREFIX = {"log": links.LOG, "logit": links.LOGIT}
_NAME_PATTERN = re.compile(rf"(?P<prefix>{'|'.join(SUPPORT_BY_PREFIX)})?(?P<code>[A-Z]\w*)(?:\+(?P<points>01|0|1))?")


@dataclass(frozen=True)
class Transform:
    """The map from the data to a family's response. Candidates with equal transforms share the prepared response."""

    data_support: Support
    """The support of the data."""
    family_support: Support
    """The support of the family."""
    name: str
    """One of identity, zscore, log, logit, minmax or shift."""
    rounded: bool
    """Whether a continuous family models counts, by the probability of the interval around each count."""
    divides_by_size_factor: bool
    """Whether size factors divide the values, because mu's predictor is not on a log scale that takes an offset."""
    atoms: tuple[float, ...]
    """Values that need a point mass, and that the family's density must not score."""
    bounds: Bounds | None
    """The user's bounds for minmax or shift. If None, they are estimated from the training values."""

    @property
    def link(self) -> links.Link:
        return _LINK_BY_PREFIX.get(self.name, links.IDENTITY)

    @property
    def needs_bounds(self) -> bool:
        """Whether the transform needs the lower bound of the values (shift) or both bounds (minmax)."""
        return self.name in ("minmax", "shift")

    @property
    def learned_df(self) -> int:
        """The number of estimated bounds. A z-score or a change of unit adds none to a location-scale family."""
        return 0 if self.bounds else {"minmax": 2, "shift": 1}.get(self.name, 0)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model that competes for each feature, such as NBI, logTF or logitNO+01."""

    name: str
    family: Family
    transform: Transform
    mass_points: tuple[float, ...]
    """The values that have a point mass."""
    mass_design_names: dict[str, str]
    """The design name of each point mass's parameter: nu or tau in a named family, and otherwise INTERCEPT_DESIGN."""

    @property
    def mass_likelihood(self) -> Likelihood | None:
        """The likelihood of the point masses. It shares no parameter with the family's, so it is fitted separately."""
        return (None, ONE_MASS, TWO_MASSES)[len(self.mass_points)]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The family's parameters, followed by those of the point masses."""
        mass_parameters = zip(
            self.mass_likelihood.parameters if self.mass_likelihood else (), self.mass_design_names, strict=True
        )
        return (*self.family.parameters, *(replace(parameter, name=name) for parameter, name in mass_parameters))

    @property
    def design_names(self) -> dict[str, str]:
        """The design name of each parameter, by parameter name."""
        return {parameter.name: parameter.name for parameter in self.family.parameters} | self.mass_design_names

    @property
    def prior_keys(self) -> tuple[str, ...]:
        """The keys in `Priors.learned` of the family and then of any point masses. They are saved with a result.

        Candidates with the same mass points and designs share the second key.
        """
        mass_description = ", ".join(
            f"{point:g} by {design}"
            for point, design in zip(self.mass_points, self.mass_design_names.values(), strict=True)
        )
        return (self.name, f"point masses at {mass_description}") if mass_description else (self.name,)

    def contains_submodel(self, other: Candidate) -> bool:
        """Return whether `other` is nested in this candidate, as a special case or a limit."""
        return self.mass_points == other.mass_points and any(
            (family is other.family and self.transform == other.transform)
            or (
                family.on_log_scale is other.family
                and (self.transform.name, other.transform.name) == ("identity", "log")
            )
            for family in _list_nested_families(self.family)
        )


def _list_nested_families(family: Family) -> list[Family]:
    """Return the families that are nested in `family`, at any depth."""
    return [submodel for nested in family.nests for submodel in (nested.family, *_list_nested_families(nested.family))]


def parse_candidate(name: str, kind: Kind, bounds: Bounds | None = None) -> Candidate:
    """Parse a candidate's `name`, such as NBI, logTF or logitNO+01.

    Raise InputError if it is unknown, or if its scores on data of this `kind` are not comparable with others'.
    """
    name_match = _NAME_PATTERN.fullmatch(name) if isinstance(name, str) else None
    registry = get_families()
    if name_match is None or name_match["code"] not in registry:
        raise _build_unknown_family_error(name)
    record, prefix = registry[name_match["code"]], name_match["prefix"]
    mass_points = tuple(map(float, name_match["points"] or ""))
    mass_design_names = {f"mass at {point:g}": INTERCEPT_DESIGN for point in mass_points}
    if isinstance(record, Inflated):
        if mass_points or prefix:
            raise InputError(f"{record.code} has point masses of its own, so it takes no transform and no +0 or +1.")
        mass_points = record.points
        mass_design_names = {
            parameter.name: parameter.name for parameter in record.parameters if parameter not in record.base.parameters
        }
        record = record.base
    if prefix and SUPPORT_BY_PREFIX[prefix] != record.support:
        choices = ", ".join(
            code
            for code, family in registry.items()
            if isinstance(family, Family) and family.support == SUPPORT_BY_PREFIX[prefix]
        )
        raise InputError(f"{name} is not a candidate: after {prefix} the family must be one of {choices}.")
    if record.on_log_scale and not prefix:
        record, prefix = record.on_log_scale, "log"
    if reason := _describe_incompatibility(record, prefix, mass_points, kind):
        raise InputError(f"{name} cannot score data of kind {kind.name!r}: {reason}.")

    if prefix == "minmax" and bounds and math.isinf(bounds[1]):
        raise InputError(f"{name} needs a finite upper bound, got {format_option('bounds', bounds)}.")

    transform_name = prefix or ("zscore" if record.support == "real" else "identity")
    is_on_log_scale = record.get_parameter("mu").link is not links.IDENTITY or transform_name in _LINK_BY_PREFIX
    needs_bounds = transform_name in ("minmax", "shift")
    transform = Transform(
        data_support=kind.support,
        family_support=record.domain,
        name=transform_name,
        rounded=kind.discrete and not record.domain.discrete,
        divides_by_size_factor=needs_bounds or not is_on_log_scale,
        atoms=kind.atoms,
        bounds=bounds if needs_bounds else None,
    )
    return Candidate(name, record, transform, mass_points, mass_design_names)


def _build_unknown_family_error(name: object) -> InputError:
    """Build an error that suggests the closest code, or the family with the closest title: NO for "normal"."""
    registry = get_families()
    code_by_title = {record.title.casefold(): code for code, record in reversed(registry.items())}
    query = str(name).casefold()
    matching_titles = (
        difflib.get_close_matches(query, code_by_title, n=1, cutoff=0.75)
        or [title for title in code_by_title if query in title][::-1]
    )
    prefixed_names = [
        prefix + code for prefix in _LINK_BY_PREFIX for code in registry if registry[code].support == "real"
    ]
    suggestion = code_by_title[matching_titles[0]] if matching_titles else None
    return build_choice_error("family", name, [*registry, *prefixed_names], suggestion=suggestion)


def _describe_incompatibility(
    family: Family, prefix: str | None, mass_points: tuple[float, ...], kind: Kind
) -> str | None:
    """Return the reason why the candidate cannot score data of this `kind`, or None if it can."""
    if family.support == "binomial" and kind is not BINOMIAL:
        return f"it needs the number of trials. Pass {format_option('trials')}"
    if family.support == "count" and not kind.discrete:
        return f"its probabilities cannot be compared with densities. For counts, pass {format_option('kind', 'count')}"
    if not set(mass_points) <= set(kind.atoms):
        return "a point mass at 0 is for positive or unit data, and one at 1 for unit data"
    if kind.discrete and not family.domain.discrete:
        if prefix == "logit" or (family.support == "unit" and not prefix):
            return "counts do not lie between 0 and 1"
        if family.interval is None:
            return "the family has no interval kernel"
    return None
