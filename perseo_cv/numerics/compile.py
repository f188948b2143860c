"""Numba decorators with the project's compile options.

Under all of them, division by zero gives inf or NaN instead of raising an exception.
"""

from collections.abc import Callable
from typing import Any

import numba
import numba.extending
from numba.core.ccallback import CFunc

from perseo_cv.numerics.code_cache import create_function_cache

# Fused multiply-add is the only fast-math flag, so NaN, infinity and the order of operations follow IEEE 754.
_FLOAT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
# Functions that only compiled code calls need no wrappers.
_INTERNAL_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_ENTRY_POINT_OPTIONS: dict[str, Any] = {"nogil": True, "no_cfunc_wrapper": True}
# Turns off Numba's runtime (NRT), which allocates arrays and counts references.
_NO_ALLOCATION_OPTIONS: dict[str, Any] = {"_nrt": False}


def intrinsic(function: Callable[..., Any]) -> Any:
    """Define a Numba intrinsic: `function` generates its LLVM IR. Callers omit the typing context argument."""
    return numba.extending.intrinsic(function)


def jit_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a scalar function for inlining, so that the loops of its callers can be vectorised.

    The result can be called from compiled code only.
    """
    return numba.njit(forceinline=True, **_FLOAT_OPTIONS, **_INTERNAL_OPTIONS)(function)


def jit_inline_no_fma(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile like `jit_inline`, but without fused multiply-add (FMA) instructions.

    LLVM may fuse a vectorised loop and its scalar remainder differently. The last bits of a feature's result would then
    depend on its index in the chunk.
    """
    return numba.njit(forceinline=True, error_model="numpy", fastmath=False, **_INTERNAL_OPTIONS)(function)


def jit_subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a long function with several compiled callers once, without forced inlining.

    `numba.njit` would compile another specialisation for every literal constant that a caller passes.
    """
    return numba.extending.register_jitable(**_FLOAT_OPTIONS, **_INTERNAL_OPTIONS)(function)


def jit_inline_ir(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inline a function in Numba's IR, before type inference, so that it can return a slice or take a function."""
    return numba.njit(inline="always", **_FLOAT_OPTIONS)(function)


def jit_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile like `jit_inline`, and allow floating-point reassociation, without which a sum is not vectorised."""
    fastmath = {"contract", "reassoc"}
    return numba.njit(forceinline=True, error_model="numpy", fastmath=fastmath, **_INTERNAL_OPTIONS)(function)


def jit_cached(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls. It releases the GIL, and its machine code is cached on disk."""
    return _attach_cache(numba.njit(**_FLOAT_OPTIONS, **_ENTRY_POINT_OPTIONS)(function), function)


def jit_no_alloc(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile like `jit_cached` a function that allocates no arrays. Its slices then need no reference counting."""
    dispatcher = numba.njit(**_FLOAT_OPTIONS, **_ENTRY_POINT_OPTIONS, **_NO_ALLOCATION_OPTIONS)(function)
    return _attach_cache(dispatcher, function)


def compile_c_function(signature: Any, function: Callable[..., None]) -> Any:
    """Compile `function` immediately to a C callback, which is called by address and cached on disk."""
    callback = CFunc(function, (signature.args, signature.return_type), {}, dict(_FLOAT_OPTIONS))
    _attach_cache(callback, function)
    callback.compile()
    return callback


def _attach_cache(dispatcher: Any, function: Callable[..., Any]) -> Any:
    dispatcher._cache = create_function_cache(function)  # Numba has no public API to replace a function's cache.
    return dispatcher
