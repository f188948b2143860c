"""The interface through which the solver evaluates a family's log density and its derivatives.

A kernel is a loop over a block of observations. The block is one flat array of fixed-length rows, so the compiler can
prove that inputs and outputs do not overlap, and vectorises the loop. Observation `i` is read from `block[Y + i]`,
`block[MU + i]` and so on. `MU` to `TAU` hold linear predictors, not parameters. `store` writes the kernel outputs:

    the log density; its derivative in each predictor; the second derivatives, as (mu mu), (mu sigma),
    (sigma sigma), (mu nu), (sigma nu), (nu nu), (mu tau), ...

An interval kernel computes the log probability of `(block[Y + i] - block[WIDTH + i], block[Y + i]]` instead. The width
is infinite where the interval extends to the lower end of the support.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import ArrayLike

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import compile_c_function, intrinsic, jit_cached, jit_inline
from perseo_cv.numerics.simd import allocate_aligned_zeros

Block = Any  # A pointer to float64.

# The row length. A block fits in the L1 cache, and rows of this length map to different cache sets.
ROW = 144
# The offset of each input row, and of the first output row.
Y, TRIALS, MU, SIGMA, NU, TAU, OUT = range(0, 7 * ROW, ROW)
WIDTH = TRIALS
# The block length. Four parameters need 15 output rows: the log density, 4 first and 10 second derivatives.
BLOCK = OUT + 15 * ROW


class Kernel:
    """A decorator for `loop(block, n)`, which is compiled on first use."""

    def __init__(self, loop: Callable[[Block, int], None]) -> None:
        self.__module__ = loop.__module__
        self._loop = loop
        self._compiled: Any = None
        self._compile_lock = threading.Lock()

    @property
    def address(self) -> int:
        """The address of the compiled C function. The first access compiles it."""
        with self._compile_lock:
            if self._compiled is None:
                self._compiled = compile_c_function(types.void(types.CPointer(types.float64), types.intp), self._loop)
        return self._compiled.address

    def __call__(
        self, y: ArrayLike, trials_or_width: ArrayLike, etas: Sequence[ArrayLike] = (), n_outputs: int = 1
    ) -> Floats:
        """Return the first `n_outputs` kernel outputs, stacked on a new first axis. The inputs broadcast."""
        arguments = [y, trials_or_width, *etas]
        shape = np.broadcast_shapes(*(np.shape(argument) for argument in arguments))
        inputs = np.empty((len(arguments), *shape))
        for row, argument in enumerate(arguments):
            inputs[row] = argument
        outputs = np.empty((n_outputs, *shape))
        _evaluate_in_blocks(
            self.address,
            inputs.reshape(len(arguments), -1),
            outputs.reshape(n_outputs, -1),
            allocate_aligned_zeros(BLOCK),
        )
        return outputs

    def __reduce__(self) -> str | tuple[Any, ...]:
        # An address is invalid in another process. A worker imports the kernel, or recompiles one from a script.
        name = self._loop.__qualname__
        is_importable = self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_importable else (Kernel, (self._loop,))


@jit_inline
def store(block: Block, i: int, outputs: tuple[float, ...]) -> None:
    """Write `outputs`, the log density and derivatives of observation `i`, to the output rows of `block`."""
    for row in range(len(outputs)):
        block[OUT + row * ROW + i] = outputs[row]


@intrinsic
def call_kernel(typing_context: Any, address: Any, block: Any, n: Any) -> Any:
    """Call the kernel at `address` on the first `n` observations of the array `block`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(block)(context, builder, arguments[1]).data
        function_type = ir.FunctionType(ir.VoidType(), [data.type, arguments[2].type])
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), [data, arguments[2]])
        return context.get_dummy_value()

    return types.void(types.intp, block, types.intp), generate


@jit_cached
def _evaluate_in_blocks(address: int, inputs: Floats, outputs: Floats, block: Floats) -> None:
    for start in range(0, inputs.shape[1], ROW):
        n = min(ROW, inputs.shape[1] - start)
        for row in range(len(inputs)):
            source, target = inputs[row, start:], block[row * ROW :]
            for i in range(n):
                target[i] = source[i]
        call_kernel(address, block, n)
        for row in range(len(outputs)):
            source, target = block[OUT + row * ROW :], outputs[row, start:]
            for i in range(n):
                target[i] = source[i]
