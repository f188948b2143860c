"""Numba's on-disk cache of machine code, keyed by a digest of the package's source.

The digest prevents code or results from another version of the source from being reused. Processes on different
machines can share the cache, a read-only cache is still read, and a failure to write is not an error.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

from perseo_cv.numerics.atomic_write import write_atomically

_PACKAGE = Path(__file__).parents[1]

# The subpackages that compiled code calls into, lowest first. A function can call its own layer and lower ones.
_COMPILED_LAYERS = ("numerics", "families", "distributions", "fitting")

_miss_callbacks: list[Callable[[], object]] = []


@functools.cache
def compute_source_digest(*subpackages: str) -> str:
    """Return the SHA-256 of all modules in `subpackages`, at any depth. The default is the whole package."""
    digest = hashlib.sha256()
    for subpackage in subpackages or (".",):
        if not (paths := sorted((_PACKAGE / subpackage).rglob("*.py"))):
            raise FileNotFoundError(f"Cannot compute a source digest: no .py files in {_PACKAGE / subpackage}.")
        for path in paths:
            digest.update(path.relative_to(_PACKAGE).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def is_in_package(function: Callable[..., Any]) -> bool:
    """Return whether `function` is defined in the package's source."""
    return Path(inspect.getfile(function)).is_relative_to(_PACKAGE)


def create_function_cache(function: Callable[..., Any]) -> Any:
    """Return the cache for the machine code of `function`, or a null cache if it is defined outside the package.

    Constants and callees are compiled into that code. Those of a user's function can come from any module, so the
    source digest cannot detect that they have changed.
    """
    return _SourceDigestCache(function) if is_in_package(function) else caching.NullCache()


def find_writable_directory() -> Path | None:
    """Return the directory to which this subpackage's machine code is saved, or None if there is no writable one."""
    for directory in _list_cache_directories(find_writable_directory):
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    return None


@contextlib.contextmanager
def observe_cache_misses(callback: Callable[[], object]) -> Iterator[None]:
    """Within this block, call `callback` whenever a function of the package is about to be compiled, in any thread."""
    _miss_callbacks.append(callback)
    try:
        yield
    finally:
        _miss_callbacks.remove(callback)


def _list_cache_directories(function: Callable[..., Any]) -> list[Path]:
    """Return Numba's cache directories for `function`, in order of preference, whether or not they are writable."""
    is_configured = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    first = caching.UserProvidedCacheLocator if is_configured else caching.InTreeCacheLocator
    locators = (locator(function, inspect.getfile(function)) for locator in (first, caching.UserWideCacheLocator))
    return [Path(locator.get_cache_path()) for locator in locators]


class _SourceLocator(caching.InTreeCacheLocator):
    """Provides the file names and the source stamp. Unlike Numba's locators, it needs no writable directory."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [_SourceLocator]  # noqa: RUF012


class _SourceDigestCache(caching.FunctionCache):
    """A function cache that is invalidated by a change to any module that the function can call."""

    _impl_class = _CacheImplementation

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba checks only the file that defines the function, and not the files of its callees.
        layer = function.__module__.split(".")[1]
        reachable_layers = (
            _COMPILED_LAYERS[: _COMPILED_LAYERS.index(layer) + 1] if layer in _COMPILED_LAYERS else _COMPILED_LAYERS
        )
        source_stamps = self._impl.locator.get_source_stamp(), compute_source_digest(*reachable_layers)
        stamp = source_stamps, numba.__version__
        self._cache_file = _CacheFiles(_list_cache_directories(function), self._impl.filename_base, stamp)


class _CacheFiles:
    """Stores one file per Numba cache key. A key holds the signature, the CPU model and the CPU's features.

    Numba's default numbers its files in an index. Two processes can then take the same number, and load the wrong code.
    It also ignores a read-only directory, and so the code that was compiled into a container image.
    """

    def __init__(self, directories: list[Path], name: str, stamp: object) -> None:
        self.directories, self.name, self.stamp = directories, name, stamp

    def load(self, key: object) -> Any:
        for path in self._list_paths(key):
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                return pickle.loads(path.read_bytes())
        for callback in _miss_callbacks.copy():
            callback()
        return None

    def save(self, key: object, code: object) -> None:
        """Write `code` to the first directory that accepts it. If none does, the next process compiles again."""
        for path in self._list_paths(key):
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(path) as file:
                    file.write(serialize.dumps(code))
                return

    def _list_paths(self, key: object) -> list[Path]:
        digest = hashlib.sha256(repr((self.stamp, key)).encode()).hexdigest()
        return [directory / f"{self.name}.{digest[:20]}.nbc" for directory in self.directories]
