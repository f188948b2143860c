"""Split the features into chunks, and run tasks in parallel with a progress bar."""

import functools
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import cloudpickle
import joblib
import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from perseo_cv.errors import InputError
from perseo_cv.numerics.arrays import Ints
from perseo_cv.numerics.code_cache import observe_cache_misses
from perseo_cv.selection.checkpoints import Checkpoints

# Enough entries per chunk to amortise Python's overhead per call, and few enough to stay in the CPU caches.
_CHUNK_ENTRIES = 200_000
_MIN_CHUNK_FEATURES = 16
_TASKS_PER_WORKER = 4  # In each batch, for a backend that cannot stream results.


@dataclass(frozen=True)
class Workers:
    """The execution settings of a run. None of them changes a result."""

    n_jobs: int = -1
    progress: bool = True
    chunk_size: int | None = None
    checkpoints: Checkpoints | None = None
    """Where `score_features` saves finished chunks. Its key identifies the study."""

    def __post_init__(self) -> None:
        if not isinstance(self.n_jobs, Integral) or self.n_jobs == 0:
            raise InputError(
                f"n_jobs must be an integer number of workers, or -1 for all allowed cores, got {self.n_jobs!r}."
            )
        if self.chunk_size is not None and not (isinstance(self.chunk_size, Integral) and self.chunk_size > 0):
            raise InputError(f"chunk_size must be an integer number of features >= 1, got {self.chunk_size!r}.")

    def split_features(
        self, feature_indices: Ints, n_samples: int, cost: int = 1, min_size: int | None = None
    ) -> list[Ints]:
        """Split `feature_indices` into chunks of equal size.

        `cost` is the work per entry, in fits of a simple candidate; a larger one gives smaller chunks. Unless
        `chunk_size` is set, a chunk count above one is rounded up to an even number, which keeps two cores busy.
        """
        if min_size is None:
            min_size = int(np.clip(4 * _CHUNK_ENTRIES // n_samples, 1, _MIN_CHUNK_FEATURES))
        default_size = max(_CHUNK_ENTRIES // (n_samples * -(-cost // 6)), min_size)
        n_chunks = -(-len(feature_indices) // (self.chunk_size or default_size))
        n_chunks += n_chunks % 2 if n_chunks > 1 and not self.chunk_size else 0
        return np.array_split(feature_indices, n_chunks) if n_chunks else []

    def split_by_row_count(self, feature_indices: Ints, row_counts: Ints, cost: int = 1) -> list[Ints]:
        """Split `feature_indices` into chunks whose `row_counts` are within a factor of two, the largest first."""
        exponents = np.ceil(np.log2(row_counts)).astype(int)
        chunks = []
        for exponent in np.unique(exponents)[::-1].tolist():
            chunks += self.split_features(feature_indices[exponents == exponent], 2**exponent, cost, min_size=2)
        return chunks

    def map_chunks[T](
        self,
        task: Callable[..., T],
        build_arguments: Callable[[Ints], tuple[Any, ...]],
        chunks: Sequence[Ints],
        label: str,
    ) -> Generator[tuple[Ints, T]]:
        """Yield `(indices, task(*build_arguments(indices)))` for each of `chunks`. Arguments are built lazily."""
        # Arguments are bound to the task: Dask would scatter large ones, and lose them if their worker died.
        tasks = (functools.partial(task, *build_arguments(feature_indices)) for feature_indices in chunks)
        with closing(self.run_tasks(tasks, list(map(len, chunks)), label, "features")) as results:
            for index, result in enumerate(results):
                yield chunks[index], result

    def run_learning_tasks[T](self, tasks: Iterable[Callable[[], T]], n_tasks: int) -> list[T]:
        """Run one task per training set on the active backend. This is a `TaskRunner`."""
        return list(self.run_tasks(tasks, [1] * n_tasks, "Learning", "training sets"))

    def run_in_threads[T](self, tasks: Iterable[Callable[[], T]], n_tasks: int) -> list[T]:
        """Run `tasks` in threads of this process, on any backend. This is a `TaskRunner` for whole-matrix tasks."""
        n_threads = min(joblib.cpu_count(), n_tasks, self.n_jobs if self.n_jobs > 0 else n_tasks)
        with self._announce_compilation(), limit_blas_threads(), ThreadPoolExecutor(n_threads) as pool:
            return list(pool.map(operator.call, tasks))

    def run_tasks[T](
        self, tasks: Iterable[Callable[[], T]], task_sizes: Sequence[int], label: str, unit: str
    ) -> Generator[T]:
        """Yield the results of `tasks` in order. Each advances the progress bar by its entry in `task_sizes`.

        The workers are threads, unless a `joblib.parallel_config` around the call names another backend.
        """
        progress_bar = tqdm(total=sum(task_sizes), desc=label, unit=f" {unit}", disable=not self.progress, leave=False)
        with progress_bar, self._announce_compilation(), limit_blas_threads():
            results = _dispatch_tasks(tasks, self.n_jobs)
            try:
                for index, result in enumerate(results):
                    progress_bar.update(task_sizes[index])
                    yield result
            finally:
                with warnings.catch_warnings(action="ignore"):  # joblib warns of the tasks that an error cancels.
                    results.close()

    def _announce_compilation(self) -> AbstractContextManager[None]:
        return observe_cache_misses(_print_compilation_notice) if self.progress else nullcontext()


@functools.cache  # Once per process.
def _print_compilation_notice() -> None:
    tqdm.write("Compiling for this machine. Later runs reuse the compiled code.", sys.stderr)


def _dispatch_tasks[T](tasks: Iterable[Callable[[], T]], n_jobs: int) -> Generator[T]:
    """Yield the results of `tasks` in order, from the active joblib backend."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    if backend.supports_return_generator:
        parallel = joblib.Parallel(n_jobs, prefer="threads", return_as="generator", batch_size=1)
        yield from parallel(joblib.delayed(task)() for task in tasks)
        return
    # The multiprocessing backend returns only complete lists, so batches bound the memory and the work lost on an
    # interrupt. It also uses plain pickle, which rejects the lambdas of a user's family.
    with joblib.Parallel(n_jobs, batch_size=1) as parallel:
        for batch in itertools.batched(tasks, _TASKS_PER_WORKER * joblib.effective_n_jobs(n_jobs), strict=False):
            results = parallel(joblib.delayed(_run_pickled_task)(cloudpickle.dumps(task)) for task in batch)
            yield from map(cloudpickle.loads, results)


def _run_pickled_task(task: bytes) -> bytes:
    function = cloudpickle.loads(task)
    with limit_blas_threads():  # A process from the fork server does not inherit its parent's limit.
        return cloudpickle.dumps(function())


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread. It counts the host's cores, not a container's quota, and would oversubscribe them."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


@functools.cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
