"""The registry of families by code: the `FAMILY` of every module in this package, and those that users register."""

import functools
import importlib
import pkgutil
import re

import perseo_cv.families
from perseo_cv.errors import InputError, build_choice_error
from perseo_cv.families import PARAMETER_NAMES
from perseo_cv.families.record import Family, Inflated
from perseo_cv.families.supports import SUPPORTS

_registered: dict[str, Family | Inflated] = {}


@functools.cache
def _load_builtin_families() -> dict[str, Family | Inflated]:
    module_infos = pkgutil.walk_packages(perseo_cv.families.__path__, "perseo_cv.families.")
    modules = [importlib.import_module(module.name) for module in module_infos]
    return {module.FAMILY.code: module.FAMILY for module in modules if hasattr(module, "FAMILY")}


def get_families() -> dict[str, Family | Inflated]:
    """Return all built-in and registered families, sorted by code."""
    return dict(sorted((_load_builtin_families() | _registered).items()))


def get_family(code: str) -> Family | Inflated:
    """Return the family with this `code`, or raise an InputError that lists the valid codes."""
    families_by_code = get_families()
    if code not in families_by_code:
        raise build_choice_error("family", code, families_by_code)
    return families_by_code[code]


def register_family(family: Family | Inflated) -> None:
    """Make a family available by its code, alone or after a transform. Registering a code again replaces it."""
    if not isinstance(family, Family | Inflated):
        raise InputError(f"family must be a Family or Inflated record, got {type(family).__name__}.")
    if family.code in _load_builtin_families():
        raise InputError(f"family.code {family.code!r} belongs to a built-in family. Choose another code.")
    if not re.fullmatch(r"[A-Z][A-Za-z0-9_]*", family.code):
        raise InputError(
            f"family.code must be a capital letter followed by letters, digits or underscores, got {family.code!r}."
        )
    if family.support not in SUPPORTS:
        raise build_choice_error(f"support of {family.code}:", family.support, SUPPORTS)
    names = tuple(parameter.name for parameter in family.parameters)
    if not names or names != PARAMETER_NAMES[: len(names)]:
        raise InputError(
            f"The parameters of {family.code} must be named {', '.join(PARAMETER_NAMES)}, in that order, "
            f"got {list(names)}."
        )
    _registered[family.code] = family
