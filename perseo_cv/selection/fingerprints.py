"""SHA-256 digests that change whenever the input, a setting or the code behind a score changes."""

import copyreg
import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from perseo_cv.data.alignment import BLOCK_ENTRIES
from perseo_cv.data.chunks import Assay
from perseo_cv.numerics.code_cache import compute_source_digest
from perseo_cv.version import __version__

# Functions of these packages are hashed by name, not by code. `compute_engine_fingerprint` covers this package's code.
_LIBRARIES = {"perseo_cv", "numpy", "scipy", "numba", "llvmlite", "pandas", *sys.stdlib_module_names} - {"__main__"}


def compute_fingerprint(*values: Any) -> str:
    """Return a digest of arrays, containers, dataclasses and functions that is the same in every process.

    Saved results hold digests of arrays, strings and tuples, so the tokens of those types must never change.
    """
    digest = hashlib.sha256()
    for token in _iter_tokens(values, {}):
        digest.update(token.encode(errors="backslashreplace") + b"\0" if isinstance(token, str) else token)
    return digest.hexdigest()


def compute_input_fingerprint(assay: Assay) -> str:
    """Return a digest of the values, their ids and kind, the sample table, the trials and the offsets."""
    dataset = assay.dataset
    ids = [repr(index.tolist()) for index in (dataset.features, dataset.sample_ids)]
    kind = (dataset.kind, dataset.zero_is_missing)
    samples_csv = dataset.samples.to_csv(lineterminator="\n")  # The default is the operating system's line ending.
    return compute_fingerprint(dataset.values, ids, kind, samples_csv, assay.trials, assay.user_offset)


def compute_engine_fingerprint() -> str:
    """Return a digest of the version and the source, since two installations from git can have the same version."""
    return compute_fingerprint(__version__, compute_source_digest())


def _iter_tokens(value: Any, visited: dict[int, tuple[int, Any]]) -> Iterator[Any]:
    """Serialise `value` as strings and bytes. An object whose id is in `visited` becomes a back-reference."""
    yield type(value).__qualname__
    if value is None or isinstance(value, str | bytes | int | float | complex | np.generic):
        yield repr(value)
    elif isinstance(value, tuple | list):
        yield str(len(value))
        for item in value:
            yield from _iter_tokens(item, visited)
    elif id(value) in visited:
        yield f"as number {visited[id(value)][0]}"
    else:
        visited[id(value)] = len(visited), value  # The reference prevents reuse of the id.
        if _is_numeric_array(value):
            yield from _iter_array_tokens(value)
        else:
            yield from _iter_tokens(_decompose_object(value), visited)


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _iter_array_tokens(array: np.ndarray) -> Iterator[Any]:
    """Yield the dtype and shape of `array`, and then its bytes in blocks, which avoids a full copy."""
    yield f"{array.dtype.str} {array.shape}"
    array = np.atleast_1d(array)
    step = max(BLOCK_ENTRIES * len(array) // max(array.size, 1), 1)
    for start in range(0, len(array), step):
        yield array[start : start + step].tobytes()


def _decompose_object(value: Any) -> Any:
    """Return the simpler objects that determine `value`."""
    if sparse.issparse(value):
        return value.shape, value.indptr, value.indices, value.data
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.FunctionType):
        return _decompose_function(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.ModuleType | type | np.ufunc | types.BuiltinFunctionType):
        return value.__name__
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    for attribute in ("py_func", "_loop", "__wrapped__"):  # Compiled functions, kernels and decorated functions.
        if hasattr(value, attribute):
            return getattr(value, attribute)
    return _get_pickle_state(value)


def _get_pickle_state(value: Any) -> Any:
    """Return what pickle stores of `value`, such as the bounds of a slice or the attributes of a user's object."""
    # The state of the global random generator, which SciPy's distributions hold, differs between processes.
    if value is np.random.mtrand._rand or type(value).__module__.startswith(("numba.", "llvmlite.")):
        return None
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        state = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # Locks, open files and C pointers refuse pickling, each with an error type of its own.
        return None
    return state if isinstance(state, str) else [list(item) if isinstance(item, Iterator) else item for item in state]


def _decompose_function(function: types.FunctionType) -> list[Any]:
    """Return a library function's name and closure, or a user function's code and every object that it references."""
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    if _is_library(function.__module__):
        return [function.__module__, function.__qualname__, closure_values]
    names = sorted(_collect_names(function.__code__))
    global_values = [function.__globals__[name] for name in names if name in function.__globals__]
    attributes = _collect_attributes([*global_values, *closure_values], names)
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__code__, *defaults, closure_values, global_values, attributes]


def _collect_attributes(roots: list[Any], names: list[str]) -> list[Any]:
    """Return the attributes `names` of user modules and classes in `roots`, recursively: `package.module.RATE`."""
    queue, visited_ids = list(roots), set()
    for value in queue:  # Breadth-first search: the list grows during iteration.
        if isinstance(value, types.ModuleType | type) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            for owner in value.__mro__ if isinstance(value, type) else [value]:
                if not _is_library(owner.__module__ if isinstance(owner, type) else owner.__name__):
                    queue += [vars(owner)[name] for name in names if name in vars(owner)]
    return queue[len(roots) :]


def _collect_names(code: types.CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested code objects use."""
    nested_code = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_collect_names, nested_code))


def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
