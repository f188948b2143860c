"""Resolve the option `families` to candidates: the defaults for the kind of data, "all", or a list of names."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from perseo_cv.errors import InputError, format_list
from perseo_cv.families.record import Family, Inflated
from perseo_cv.families.registry import get_families
from perseo_cv.fitting.candidate import Bounds, Candidate, parse_candidate
from perseo_cv.study.study import Study


def resolve_candidates(
    study: Study, names: str | Sequence[str] | None, bounds: Bounds | None = None
) -> tuple[Candidate, ...]:
    """Return the candidates for `names`. None and "all" add point masses for the matrix's exact zeros and ones."""
    kind, bounds = study.kind, None if bounds is None else _validate_bounds(bounds)
    if names is None:
        names = [name + study.mass_suffix for name in kind.default_candidates]
    elif isinstance(names, str):
        names = _list_all_candidates(study) if names == "all" else [names]
    candidates = tuple(parse_candidate(name, kind, bounds) for name in names)
    if not candidates:
        raise InputError("families is empty. Name at least one candidate, or pass None for the defaults.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"families names {format_list(duplicates)} more than once.")
    if study.detection_limits is not None:
        unsupported_names = [candidate.name for candidate in candidates if candidate.family.interval is None]
        if unsupported_names:
            raise InputError(
                f"{format_list(unsupported_names)} cannot fit values below a limit of detection, which requires an "
                "interval kernel. Choose other families."
            )
    if bounds and not any(candidate.transform.bounds for candidate in candidates):
        raise InputError("bounds applies to candidates such as minmaxBE or shiftGA, and families has none. Name one.")
    return candidates


def _validate_bounds(bounds: Bounds) -> Bounds:
    values = np.asarray(bounds)
    if values.shape != (2,) or values.dtype.kind not in "iuf" or not -np.inf < values[0] < values[1]:
        raise InputError(f"bounds must be two numbers (lower, upper) with a finite lower < upper, got {bounds!r}.")
    return float(values[0]), float(values[1])


def _list_all_candidates(study: Study) -> list[str]:
    """Return the names for `families="all"`. Of two candidates that are the same distribution, only one is listed."""
    registered, kind, points = get_families(), study.kind, study.mass_points
    base_families = [
        record for record in registered.values() if isinstance(record, Family) and record.twin not in registered
    ]
    eligible = [record for record in base_families if not kind.discrete or record.domain.discrete or record.interval]
    untransformed = [record for record in eligible if record.domain in kind.candidate_supports]
    transformed_names = [
        kind.transform_prefix + record.code for record in eligible if kind.transform_prefix and record.support == "real"
    ]
    equivalent_names = {record.twin for record in untransformed}
    inflated_codes = {
        record.base.code: record.code
        for record in registered.values()
        if isinstance(record, Inflated) and record.points == points and not record.twin
    }
    names = [record.code for record in untransformed]
    names += [name for name in transformed_names if name not in equivalent_names]
    if kind.discrete:
        names = [name for name in names if _is_fast_on_counts(parse_candidate(name, kind))]
    return [inflated_codes.get(name, name + study.mass_suffix) for name in names]


def _is_fast_on_counts(candidate: Candidate) -> bool:
    """Return False for a rounded family with a shape, whose likelihood ridges take hundreds of passes on small counts.

    logTF is kept, because it often wins.
    """
    return not candidate.transform.rounded or len(candidate.family.parameters) <= 2 or candidate.name == "logTF"
