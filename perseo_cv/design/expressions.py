"""Evaluating the factors of a formula, and converting values to categorical labels.

The syntax trees are interpreted, never executed, so only the functions and operators listed here can run.
"""

import ast
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.design.dates import convert_to_days, is_date_column, suggest_date_trend
from perseo_cv.design.formulas import CONTRAST_CODINGS, Factor
from perseo_cv.design.psplines import build_penalised_basis
from perseo_cv.errors import InputError, build_choice_error, format_count, format_list

MAX_BASIS_COLUMNS = 50  # In one spline or polynomial.
MAX_DISCRETE_VALUES = 6  # A numeric covariate with at most this many distinct integer values may be a grouping.

TransformState = dict[str, dict[str, Any]]
"""The learned knots, centres and scales of each stateful call, such as bs(age, df=4), keyed by its `ast.dump`."""
Comparator = Callable[..., Any]
"""Evaluates a comparison, given its relation, such as `operator.lt`, and its two operands."""


@dataclass(frozen=True)
class Labels:
    """A categorical factor: each sample's level as text, the ordered levels, and their contrast coding."""

    values: np.ndarray
    levels: tuple[str, ...]
    coding: str = "treatment"


class InterceptSpanningBasis(np.ndarray):
    """Spline columns that sum to one. As with a factor's indicators, one is dropped if the design has an intercept."""


def format_level(value: Any) -> str:
    """Format a level as text, with 1.0 as "1": a missing value converts an integer column to floats."""
    if isinstance(value, pd.Timestamp):  # Match the same date as it is written in a file.
        return str(value).removesuffix(" 00:00:00")
    return str(int(value)) if isinstance(value, float | np.floating) and float(value).is_integer() else str(value)


def as_labels(values: Any) -> Labels:
    """Convert `values` to a factor. The levels that occur keep a Categorical's order, and are otherwise sorted."""
    column = pd.Series(values).infer_objects()
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        column = column.map(format_level)  # In a column of mixed types, 3.0 is still the level "3".
    codes, distinct = pd.factorize(column.astype(str) if column.dtype == object else column, sort=True)
    texts = [format_level(value) for value in distinct]
    return Labels(np.array(texts, dtype=object)[codes], tuple(dict.fromkeys(texts)))


def is_numeric(column: pd.Series) -> bool:
    return column.infer_objects().dtype.kind in "iuf"


def reject_misspelt_levels(column: pd.Series, advice: str) -> None:
    """Reject levels that differ only in case or spaces. Merging them is unsafe: Aa and aa are different genotypes."""
    if is_numeric(column):
        return
    spellings = defaultdict(list)
    for level in as_labels(column.dropna()).levels:
        spellings[" ".join(level.casefold().split())].append(repr(level))
    if conflicts := [" and ".join(variants) for variants in spellings.values() if len(variants) > 1]:
        raise InputError(
            f"{column.name!r} has levels that differ only in case or spaces: {format_list(conflicts)}. {advice}"
        )


def evaluate_factor(
    factor: Factor, table: pd.DataFrame, state: TransformState, compare: Comparator
) -> Labels | np.ndarray:
    """Return the labels of `factor`, or its numeric values as (n_samples, n_columns).

    Entries that `state` lacks are learned from `table`, and added to `state`.
    """
    try:
        with np.errstate(all="ignore"):
            value = _evaluate_node(factor.tree, table, state, compare)
            if not isinstance(value, Labels | pd.Series | np.ndarray) or (
                isinstance(value, np.ndarray) and value.shape[:1] != (len(table),)
            ):
                raise ValueError("it does not evaluate to one value per sample")
            if isinstance(value, Labels):
                return value
            if value.dtype.kind == "b" or (isinstance(value, pd.Series) and not is_numeric(value)):
                return as_labels(value)
            numbers = as_floats(value).reshape(len(table), -1)
    except InputError:
        raise
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise InputError(f"The term {factor.label} cannot be computed: {error}. Correct the formula.") from error
    if not (is_finite := np.isfinite(numbers).all(axis=1)).all():
        raise InputError(
            f"The term {factor.label} is not finite for these samples: {format_list(table.index[~is_finite])}. "
            "Correct their values, or change the term (log1p allows zeros)."
        )
    return numbers.view(InterceptSpanningBasis) if isinstance(value, InterceptSpanningBasis) else numbers


def _evaluate_node(node: ast.expr, table: pd.DataFrame, state: TransformState, compare: Comparator) -> Any:
    evaluate = partial(_evaluate_node, table=table, state=state, compare=compare)
    match node:
        case ast.Name(id=name):
            return table[name]
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [evaluate(item) for item in items]
        case ast.Call():
            return _evaluate_call(node, state, evaluate)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _ARITHMETIC_OPERATORS:
            return _ARITHMETIC_OPERATORS[type(op)](as_floats(evaluate(operand)))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC_OPERATORS:
            return _ARITHMETIC_OPERATORS[type(op)](as_floats(evaluate(left)), as_floats(evaluate(right)))
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISON_OPERATORS:
            return compare(_COMPARISON_OPERATORS[type(op)], evaluate(left), evaluate(right))
    raise ValueError("a formula may use only columns, arithmetic (** for powers), comparisons and listed functions")


def _evaluate_call(node: ast.Call, state: TransformState, evaluate: Callable[[ast.expr], Any]) -> Any:
    name = ast.unparse(node.func).removeprefix("np.")
    if name == "offset":
        raise InputError("An offset is not part of the formula. Pass its log-scale values, or their column, as offset.")
    if name not in _STATELESS_FUNCTIONS and name not in _STATEFUL_FUNCTIONS:
        raise build_choice_error("function", name, [*_STATELESS_FUNCTIONS, *_STATEFUL_FUNCTIONS])
    arguments = [evaluate(argument) for argument in node.args]
    options = {str(option.arg): evaluate(option.value) for option in node.keywords}
    if name in _STATELESS_FUNCTIONS:
        function = _STATELESS_FUNCTIONS[name]
    else:
        function = partial(_STATEFUL_FUNCTIONS[name], state.setdefault(ast.dump(node), {}))
    # Bind first, because a TypeError from the call itself would name a private function.
    inspect.signature(function).bind(*arguments, **options)
    return function(*arguments, **options)


def as_floats(value: Any) -> Any:
    """Convert a column, an array or a constant to floats."""
    if not isinstance(value, pd.Series):
        return np.asarray(value, dtype=np.float64)
    try:
        return value.to_numpy(dtype=np.float64)
    except (TypeError, ValueError) as error:
        if is_date_column(value):
            raise InputError(
                f"The column {value.name!r} must be numeric here, but has dates: {suggest_date_trend(str(value.name))}."
            ) from error
        non_numeric = format_list(value[pd.to_numeric(value.astype(str), errors="coerce").isna()].unique(), 3)
        raise InputError(f"The column {value.name!r} must be numeric here, but contains {non_numeric}.") from error


def _validate_basis_input(x: Any, n_columns: float, state: dict[str, Any]) -> np.ndarray:
    """Return `x` as floats, after checking that a basis of `n_columns` is allowed and can be learned from it."""
    x = as_floats(x)
    if not 1 <= n_columns <= MAX_BASIS_COLUMNS or n_columns != int(n_columns):
        raise ValueError(f"its number of columns must be an integer from 1 to {MAX_BASIS_COLUMNS}, got {n_columns}")
    if not state and len(np.unique(x)) <= n_columns:
        raise ValueError(
            f"a basis of {format_count(n_columns, 'column')} needs at least {int(n_columns) + 1} distinct values, "
            f"got {len(np.unique(x))}"
        )
    return x


def _resolve_knots(x: np.ndarray, knots: Any, lower: float | None, upper: float | None) -> dict[str, Any]:
    """Return formulaic's options for the interior `knots` and the bounds, which default to the range of `x`."""
    if lower is None:
        lower = x.min()
    if upper is None:
        upper = x.max()
    return {"lower_bound": lower, "upper_bound": upper, "knots": None if knots is None else sorted(as_floats(knots))}


def _evaluate_b_spline(
    state: dict[str, Any],
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "clip",
) -> np.ndarray:
    """Evaluate bs(). By default it is constant beyond the training range, where a cubic would diverge."""
    from formulaic.transforms import basis_spline

    if extrapolation not in ("clip", "extend"):
        raise ValueError(
            f"extrapolation must be 'clip' or 'extend', got {extrapolation!r}, because held-out samples can lie "
            "beyond the training range"
        )
    x = _validate_basis_input(x, max(df or 0, degree + (0 if knots is None else len(knots))), state)
    knot_options = _resolve_knots(x, knots, lower_bound, upper_bound)
    lower, upper = knot_options["lower_bound"], knot_options["upper_bound"]
    if not state and any(not lower < knot < upper for knot in knot_options["knots"] or ()):
        raise ValueError("its knots must lie inside the range of the values")
    options = {"df": df, "degree": degree, "include_intercept": include_intercept, "extrapolation": extrapolation}
    basis = basis_spline(x, **options, **knot_options, _state=state)
    columns = np.column_stack([basis[key] for key in basis if include_intercept or key != 0])
    return columns.view(InterceptSpanningBasis) if include_intercept else columns


def _evaluate_cubic_spline(
    state: dict[str, Any],
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: str | None = None,
    *,
    cyclic: bool = False,
) -> np.ndarray:
    """Evaluate a natural cubic spline, which is linear beyond the training range, or a `cyclic` one."""
    from formulaic.transforms import cyclic_cubic_spline, natural_cubic_spline

    if constraints not in (None, "center") or (df is None and knots is None):
        raise ValueError("it requires df or knots, and constraints can only be 'center'")
    x = _validate_basis_input(x, max(df or 0, 0 if knots is None else len(knots) + 1), state)
    knot_options = _resolve_knots(x, knots, lower_bound, upper_bound)
    spline = cyclic_cubic_spline if cyclic else natural_cubic_spline
    columns = np.column_stack(list(spline(x, df=df, **knot_options, constraints=constraints, _state=state).values()))
    return columns if constraints else columns.view(InterceptSpanningBasis)


def _evaluate_polynomial(state: dict[str, Any], x: Any, degree: int = 1, raw: bool = False) -> np.ndarray:
    from formulaic.transforms import poly

    return np.asarray(poly(_validate_basis_input(x, degree, state), degree=degree, raw=raw, _state=state))


def _evaluate_p_spline(state: dict[str, Any], x: Any, inter: int = 10) -> np.ndarray:
    """Evaluate pb(): store its penalised basis in `state`, and return `x`, which is its linear term."""
    x = as_floats(x)
    if inter not in range(2, MAX_BASIS_COLUMNS + 1):
        raise ValueError(
            f"inter, the number of intervals, must be an integer from 2 to {MAX_BASIS_COLUMNS}, got {inter!r}"
        )
    if not state and np.isfinite(x).all():
        if x.ndim > 1 or len(np.unique(x)) < 3:
            raise ValueError("a smoother needs one column with at least three distinct values")
        state.update(build_penalised_basis(x, int(inter)))
    return x


def _centre_values(state: dict[str, Any], x: Any) -> np.ndarray:
    return as_floats(x) - state.setdefault("mean", as_floats(x).mean())


def _standardise_values(state: dict[str, Any], x: Any) -> np.ndarray:
    if "sd" not in state:
        state["sd"] = as_floats(x).std(ddof=1)
    return _centre_values(state, x) / state["sd"]


def _evaluate_categorical(x: Any, contrasts: Any = "Treatment", levels: Any = None) -> Labels:
    """Evaluate C(). `contrasts` is the name of a coding, or a tuple of that name and the reference level."""
    coding, reference = contrasts if isinstance(contrasts, tuple) else (contrasts, None)
    if coding not in CONTRAST_CODINGS:
        raise build_choice_error("coding", coding, CONTRAST_CODINGS)
    labels = as_labels(x)
    if unlisted := levels and [level for level in labels.levels if level not in map(format_level, levels)]:
        raise ValueError(f"its levels leave out {format_list(unlisted)}")
    reference_levels = [] if reference is None else [format_level(reference)]
    order = dict.fromkeys([*reference_levels, *map(format_level, levels or ()), *labels.levels])
    # Keep the reference level even if it does not occur, so that `build_design` can reject it.
    ordered_levels = tuple(level for level in order if level in {*labels.levels, *reference_levels})
    return Labels(labels.values, ordered_levels, CONTRAST_CODINGS[coding])


def _set_reference_level(x: Any, ref: Any) -> Labels:
    return _evaluate_categorical(x.values if isinstance(x, Labels) else x, ("Treatment", ref))


def _make_coding_function(name: str) -> Callable[..., tuple[str, Any]]:
    return lambda reference=None, base=None: (name, base if reference is None else reference)


def _wrap_ufunc(function: np.ufunc) -> Callable[[Any], np.ndarray]:
    return lambda x: function(as_floats(x))


# The functions and operators that a formula may use. A stateful function takes its state as the first argument.
_STATEFUL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "center": _centre_values,
    "scale": _standardise_values,
    "standardize": _standardise_values,
    "poly": _evaluate_polynomial,
    "pb": _evaluate_p_spline,
    "bs": _evaluate_b_spline,
    "ns": partial(_evaluate_cubic_spline, constraints="center"),
    "cr": _evaluate_cubic_spline,
    "cs": _evaluate_cubic_spline,
    "cc": partial(_evaluate_cubic_spline, cyclic=True),
}
_UFUNC_NAMES = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")
_STATELESS_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "C": _evaluate_categorical,
    "factor": _evaluate_categorical,
    "relevel": _set_reference_level,
    "I": lambda x: x,
    "days": convert_to_days,
    "c": lambda *items: list(items),
    **{name: _wrap_ufunc(getattr(np, name)) for name in _UFUNC_NAMES},
    **{name: _make_coding_function(name) for name in CONTRAST_CODINGS},
}
_ARITHMETIC_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,  # On floats, so 9**9**9 overflows immediately instead of building a huge integer.
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
}
_COMPARISON_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
