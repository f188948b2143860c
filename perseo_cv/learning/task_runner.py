"""The interface through which the learning steps run one task per training set, sequentially or in parallel."""

from collections.abc import Callable, Iterable
from typing import Any

TaskRunner = Callable[[Iterable[Callable[[], Any]], int], Iterable[Any]]
"""A function of `(tasks, n_tasks)` that returns the results of `tasks` in order."""


def run_sequentially(tasks: Iterable[Callable[[], Any]], n_tasks: int) -> list[Any]:
    """Run `tasks` one after another in the calling thread."""
    return [task() for task in tasks]
