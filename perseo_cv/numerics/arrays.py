"""Array type aliases, and adapters from arrays of any shape to the flat arrays that compiled loops take."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy.typing import ArrayLike, NDArray

from perseo_cv.numerics.compile import intrinsic

Floats = NDArray[np.float64]
Ints = NDArray[np.integer]
Bools = NDArray[np.bool_]


def apply_elementwise(loop: Callable[..., Floats], *arguments: ArrayLike) -> Floats:
    """Broadcast `arguments`, apply `loop` to them, and return its result in the broadcast shape.

    `loop` receives flat, contiguous float64 copies, so that Numba compiles it for one signature only.
    """
    arrays = np.broadcast_arrays(*arguments)
    return loop(*(np.array(array, dtype=float, order="C").reshape(-1) for array in arrays)).reshape(arrays[0].shape)


@intrinsic
def as_flat_view(typing_context: Any, array: Any) -> Any:
    """Return a flat view of a contiguous `array`. Numba's `ravel` is unavailable under `jit_no_alloc`."""
    flat_type = types.Array(array.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(flat_type)(context, builder)
        item_size = source.itemsize
        context.populate_array(
            view, data=source.data, shape=[source.nitems], strides=[item_size], itemsize=item_size, meminfo=None
        )
        return view._getvalue()

    return flat_type(array), generate
