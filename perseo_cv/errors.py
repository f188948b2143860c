"""The user-facing exception and warning, and helpers that format their messages."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import SupportsInt

# In a command-line run, the flag of each Python keyword argument.
_cli_flags: ContextVar[Mapping[str, str] | None] = ContextVar("flags", default=None)


class InputError(ValueError):
    """The data or the options are invalid. The message names the cause and the next step."""


class InputWarning(UserWarning):
    """Part of the input was excluded, and the run continued."""


def format_option(name: str, value: object = ...) -> str:
    """Format the option `name`, and any `value`, as the user would type it: `header_line=` or `--header-line`."""
    if (flag := (_cli_flags.get() or {}).get(name)) is None:
        return f"{name}=" if value is ... else f"{name}={value!r}"
    return flag if value is ... or value is True else f"{flag} {'none' if value is None else repr(value)}"


@contextmanager
def use_cli_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make `format_option` use command-line `flags`, keyed by option name, within this context."""
    token = _cli_flags.set(flags)
    try:
        yield
    finally:
        _cli_flags.reset(token)


def use_sample_table_flags() -> AbstractContextManager[None]:
    """Make `format_option` use the sample table's flags, such as `--samples-sheet`, instead of the matrix's."""
    flags = _cli_flags.get() or {}
    return use_cli_flags({name: flags.get(f"samples_{name}", flag) for name, flag in flags.items()})


def inflect(count: SupportsInt, singular: str, plural: str) -> str:
    """Return `singular` if `count` is 1, and otherwise `plural`: `inflect(n, "is", "are")`."""
    return singular if int(count) == 1 else plural


def format_count(count: SupportsInt, noun: str) -> str:
    """Return `count` followed by `noun`, with an s unless `count` is 1: "1 feature", "2,000 features"."""
    return f"{int(count):,} {inflect(count, noun, noun + 's')}"


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `items` with commas, and count the remainder: "a, b and 3 more"."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def build_choice_error(
    category: str, name: object, choices: Iterable[object], suggestion: str | None = None
) -> InputError:
    """Return the error for a `name` that is not among `choices`. `category` describes it, as in "family" or "column".

    The message proposes `suggestion` or, by default, the closest match among `choices`.
    """
    texts = [str(choice) for choice in choices]
    choices_by_casefold = {text.casefold(): text for text in texts}
    matches = difflib.get_close_matches(str(name).casefold(), choices_by_casefold, n=1)
    suggestion = suggestion or (choices_by_casefold[matches[0]] if matches else None)
    hint = f" Did you mean {suggestion!r}?" if suggestion else ""
    return InputError(
        f"Unknown {category} {name!r}.{hint} Choose from: {format_list(texts, 50) or '(there are none)'}."
    )
