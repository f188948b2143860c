"""Parsing a formula into fixed terms and random intercepts. Its text is parsed to a syntax tree, never executed.

A random intercept is written (1 | donor), (1 | donor:condition), (1 | site/donor) or random(donor).
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from perseo_cv.design.terms import INTERCEPT, Term
from perseo_cv.errors import InputError, build_choice_error, format_list

MAX_FORMULA_LENGTH = 10_000
MAX_TERMS = 2_000
MAX_INTERACTION_ORDER = 6  # Factors in one term. The cost of encoding a term doubles with each.
MAX_SYNTAX_NODES = 200  # In one factor, such as I(a + b).

CONTRAST_CODINGS = {
    "Treatment": "treatment",
    "contr.treatment": "treatment",
    "Sum": "sum",
    "contr.sum": "sum",
    "Helmert": "helmert",
    "contr.helmert": "helmert",
}
_BOOLEAN_LITERALS = {"True": True, "TRUE": True, "False": False, "FALSE": False}

# The alternatives: a backticked name, Q("name"), a string, and a word that is not a function or a keyword argument.
_TOKEN_PATTERN = re.compile(
    r"`(?P<quoted>[^`]*)`"
    r"|(?<![\w.])Q\(\s*(?P<q>['\"])(?P<called>.*?)(?P=q)\s*\)"
    r"|(?P<s>['\"])(?P<string>.*?)(?P=s)"
    r"|(?<![\w.])(?P<word>[^\W\d][\w.]*+)(?!\(|\s*=(?!=))",
    re.DOTALL,
)
_PLACEHOLDER_PATTERN = re.compile(r"_piece(\d+)_")
_RANDOM_TERM_PATTERN = re.compile(r"\((?P<effects>[^|]*)\|\|?(?P<groups>[^|]*)\)|random\((?P<factor>.*)\)", re.DOTALL)
_CATEGORICAL_CALL_PATTERN = re.compile(r"(?:C|factor)\((\w+)\)")


@dataclass(frozen=True)
class Factor:
    """A column, or an expression of columns. In `tree`, every name that is not called is a column."""

    label: str
    tree: ast.expr
    variables: tuple[str, ...]

    @property
    def is_smoother(self) -> bool:
        return is_call_to(self.tree, "pb")

    @property
    def is_bare_categorical(self) -> bool:
        """Whether this is C(x) without other arguments, which declares that similarly spelt levels are distinct."""
        return is_call_to(self.tree, "C") and len(list(ast.iter_child_nodes(self.tree))) == 2


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Each of `terms` is a tuple of indices into the distinct `factors`; the intercept is ()."""

    text: str
    factors: tuple[Factor, ...] = ()
    terms: tuple[tuple[int, ...], ...] = ((),)
    groupings: tuple[tuple[str, ...], ...] = ()
    """For each random intercept, the columns whose combinations of values define its groups."""

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.fixed_variables, *(name for names in self.groupings for name in names)]))

    @property
    def fixed_variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.variables))

    def format_term_name(self, term: tuple[int, ...]) -> str:
        return ":".join(self.factors[index].label for index in term) or INTERCEPT

    def build_terms(self, columns_by_term: Iterable[Iterable[int]]) -> tuple[Term, ...]:
        """Return a `Term` for each term, given the indices of its columns in the design matrix."""
        return tuple(
            Term(
                self.format_term_name(term),
                tuple(columns),
                frozenset(name for i in term for name in self.factors[i].variables),
            )
            for term, columns in zip(self.terms, columns_by_term, strict=True)
        )


def parse_formula(text: str, columns: Sequence[str]) -> Formula:
    """Parse the one-sided formula `text`, whose variables must be among the sample table's `columns`."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(
            f"The formula has {len(text)} characters; the limit is {MAX_FORMULA_LENGTH}. Pass a design matrix."
        )
    if "".join(text.split()) in ("~1", "1"):  # The most common formula needs no parser.
        return Formula(text)
    unquoted = _find_unquoted_columns(text, columns)
    if any("-" in name for name in unquoted):  # The hyphen would be parsed as the removal of a term.
        raise _build_quoting_error(text, unquoted)
    try:
        return _parse_terms(text, columns)
    except InputError as error:
        if unquoted:
            raise _build_quoting_error(text, unquoted) from error
        raise


def find_variable_names(text: str) -> list[str]:
    """Return the names in the formula `text` that may refer to columns."""
    names = map(_get_token_name, _TOKEN_PATTERN.finditer(text[:MAX_FORMULA_LENGTH]))
    return [
        name for name in names if name is not None and name not in _BOOLEAN_LITERALS and name not in CONTRAST_CODINGS
    ]


def quote_name(name: str) -> str:
    """Return the column `name` as a formula must write it."""
    return name if name.isidentifier() else f"`{name}`"


def is_call_to(node: ast.AST, *names: str) -> bool:
    """Return whether `node` is a call to one of the functions `names`."""
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def _find_unquoted_columns(text: str, columns: Sequence[str]) -> list[str]:
    """Return the `columns` that need backticks and appear in `text` without them."""
    bare_text = _TOKEN_PATTERN.sub(lambda match: match["word"] or " ", text)
    needing_quotes = (
        name for name in columns if name in bare_text and not re.fullmatch(r"[^\W\d][\w.]*|[\d\W]*", name)
    )
    return [name for name in needing_quotes if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", bare_text)]


def _build_quoting_error(text: str, names: list[str]) -> InputError:
    return InputError(
        f"The formula {text!r} names a column that has spaces or symbols. "
        f"Quote it with backticks: {format_list(f'`{name}`' for name in names)}."
    )


def _parse_terms(text: str, columns: Sequence[str]) -> Formula:
    from formulaic.errors import FormulaicError

    left_side, tilde, _ = text.partition("~")
    if tilde and left_side.strip() and "`" not in left_side:
        raise InputError(f"The formula {text!r} has a left side. Every feature is a response: start it with ~.")
    placeholders = _PlaceholderTable(columns)
    masked = _TOKEN_PATTERN.sub(placeholders.mask_token, text).strip().removeprefix("~")
    masked = masked.replace("as.factor(", "factor(").replace("^", "**")  # Accept R's syntax.
    masked, groupings = _extract_random_intercepts(masked, placeholders.get_column, placeholders.unmask_text)
    try:
        terms = _expand_terms(masked)
        sources = list(dict.fromkeys(source for term in terms for source in term))
        factors = tuple(placeholders.parse_factor(source) for source in sources)
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The formula {text[:200]!r} cannot be parsed. Join columns with +, * or :, as in '~ group + log(age)', "
            "and check its brackets and quotes."
        ) from error
    if not terms:
        raise InputError(f"The formula {text!r} has no terms. Use '~ 1' for an intercept alone.")
    if max(map(len, terms)) > MAX_INTERACTION_ORDER:
        raise InputError(
            f"The formula has an interaction of more than {MAX_INTERACTION_ORDER} factors. Use a lower-order one."
        )
    indexed_terms = tuple(tuple(sources.index(source) for source in term) for term in terms)
    if any(sum(factors[index].is_smoother for index in term) > 1 for term in indexed_terms):
        raise InputError("Two smoothers cannot interact. Join them with +, or write ns() for one of them.")
    return Formula(text, factors, indexed_terms, tuple(groupings))


class _PlaceholderTable(ast.NodeTransformer):
    """Replaces the user's names and strings with placeholders before parsing, and restores them in the syntax tree."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns
        self.token_indices: dict[tuple[bool, Any], int] = {}  # (is_column, value) -> placeholder index
        self.token_texts: list[str] = []

    def mask_token(self, match: re.Match[str]) -> str:
        """Return the placeholder for a `match` of `_TOKEN_PATTERN`. An unknown name raises an InputError."""
        name = _get_token_name(match)
        if name is None or name in self.columns:
            token = (name is not None, match["string"] if name is None else name)
        elif name in _BOOLEAN_LITERALS or name in CONTRAST_CODINGS:
            token = (False, _BOOLEAN_LITERALS.get(name, name))
        elif not self.columns:
            raise InputError(f"The formula uses {name!r}, but there is no sample table. Pass one as samples.")
        else:
            raise build_choice_error("column", name, self.columns)
        if token not in self.token_indices:
            self.token_indices[token] = len(self.token_texts)
            self.token_texts.append(match[0])
        return f"_piece{self.token_indices[token]}_"

    def unmask_text(self, text: str) -> str:
        return _PLACEHOLDER_PATTERN.sub(lambda match: self.token_texts[int(match[1])], text)

    def get_column(self, text: str) -> str | None:
        """Return the name of the column whose placeholder is `text`, or None."""
        match = _PLACEHOLDER_PATTERN.fullmatch(text)
        is_column, value = list(self.token_indices)[int(match[1])] if match else (False, None)
        return value if is_column else None

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not (match := _PLACEHOLDER_PATTERN.fullmatch(node.id)):
            return node
        is_column, value = list(self.token_indices)[int(match[1])]
        return ast.Name(value, ast.Load()) if is_column else ast.Constant(value)

    def parse_factor(self, source: str) -> Factor:
        tree = ast.parse(source, mode="eval").body
        if sum(1 for _ in ast.walk(tree)) > MAX_SYNTAX_NODES:
            raise InputError("A term of the formula is too complex. Compute it as a column of the sample table.")
        tokens = [list(self.token_indices)[int(index)] for index in _PLACEHOLDER_PATTERN.findall(source)]
        variables = tuple(dict.fromkeys(value for is_column, value in tokens if is_column))
        if not variables:
            raise InputError(f"The term {self.unmask_text(source)} uses no column. Write column names without quotes.")
        if any(is_call_to(node, "pb") for node in ast.walk(tree) if node is not tree):
            raise InputError(
                f"In {self.unmask_text(source)}, pb is inside another function. Put it outside, as in pb(log(x))."
            )
        tree = self.visit(tree)
        return Factor(tree.id if isinstance(tree, ast.Name) else self.unmask_text(source), tree, variables)


def _get_token_name(match: re.Match[str]) -> str | None:
    """Return the name in a `match` of `_TOKEN_PATTERN`, or None for a string literal."""
    return next((match[group] for group in ("quoted", "called", "word") if match[group] is not None), None)


def _extract_random_intercepts(
    text: str, get_column: Callable[[str], str | None], unmask_text: Callable[[str], str]
) -> tuple[str, list[tuple[str, ...]]]:
    """Return the formula `text` without its random intercepts, and the grouping columns of each of them.

    Names in `text` are placeholders. `get_column` maps one to its column, and `unmask_text` restores the user's text.
    """
    fixed_text, groupings = "", []
    for sign, summand in _split_summands(text):
        if not (match := _RANDOM_TERM_PATTERN.fullmatch(summand.strip())) or sign == "-":
            fixed_text += sign + summand
            continue
        if (match["effects"] or "1").strip() != "1":
            raise InputError(
                f"{unmask_text(match[0])} has a random slope, and only random intercepts can be fitted. For an effect "
                "that differs between groups, add the groups within each level of a factor, as in "
                "(1 | donor:condition)."
            )
        columns: list[str] = []
        for nested in _CATEGORICAL_CALL_PATTERN.sub(r"\1", match["groups"] or match["factor"] or "").split("/"):
            for name in map(get_column, map(str.strip, nested.split(":"))):
                if name is None:
                    raise InputError(
                        f"The groups of {unmask_text(match[0])} must be a column, or columns joined by : or /."
                    )
                columns.append(name)
            groupings.append(tuple(dict.fromkeys(columns)))
    if re.search(r"\||(?<![\w.])random\(", re.sub(r"I\(.*\)", "", fixed_text)):
        raise InputError("A random intercept must be a separate term in brackets, as in '~ condition + (1 | donor)'.")
    return (fixed_text.strip().removeprefix("+") or "1") if groupings else text, list(dict.fromkeys(groupings))


def _split_summands(text: str) -> Iterator[tuple[str, str]]:
    """Split `text` at the plus and minus signs outside all brackets, and yield each (preceding sign, summand)."""
    depth, sign, start = 0, "", 0
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0 and character in "+-":
            yield sign, text[start:index]
            sign, start = character, index + 1
    yield sign, text[start:]


def _expand_terms(masked_text: str) -> list[list[str]]:
    """Expand a one-sided formula, and return for each term the source code of its factors."""
    from formulaic import Formula as FormulaicFormula
    from formulaic.parser import DefaultFormulaParser

    _validate_term_count(DefaultFormulaParser().get_ast(masked_text))
    terms: Any = FormulaicFormula(masked_text)
    return [[factor.expr for factor in term.factors if factor.expr != "1"] for term in terms]


def _validate_term_count(node: Any) -> int:
    """Return an upper bound on the number of terms of `node`, without expanding it. Reject one above `MAX_TERMS`."""
    if not hasattr(node, "operator"):
        return 1
    operand_counts = [_validate_term_count(argument) for argument in node.args]
    symbol = node.operator.symbol
    if symbol == "**":
        if operand_counts[0] == 1:  # x^2 would silently mean x.
            raise InputError("In a formula, a power means interactions. For a square, write I(x**2) or poly(x, 2).")
        power = str(node.args[1])
        n_terms = max(operand_counts[0], 2) ** int(power) if power.isdigit() and int(power) < 10 else MAX_TERMS + 1
    elif symbol in ("*", ":"):
        n_terms = operand_counts[0] * operand_counts[1] + (sum(operand_counts) if symbol == "*" else 0)
    else:
        n_terms = sum(operand_counts)
    if n_terms > MAX_TERMS:
        raise InputError(
            f"The formula expands to more than {MAX_TERMS} terms, or has a power that is not a small integer. "
            "Use fewer interactions; for arithmetic, write I(x**2)."
        )
    return n_terms
