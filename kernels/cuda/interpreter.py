"""Gives Triton's interpreter the property of a GPU's matrix units that the batch-invariant kernels rest on.

Those units compute every output of a tile in the same way. NumPy's float32 product sums an output in an order that
depends on its place and on the tile's shape. In float64, the order doesn't show in a float32 result.
"""

from typing import Any

import numpy as np
import triton


def make_dot_invariant() -> None:
    """Does nothing where kernels are compiled."""
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(_: object, left: Any, right: Any, sums: Any, *_precision: object) -> Any:
        exact = np.matmul(left.data, right.data, dtype=np.float64) + sums.data
        return TensorHandle(exact.astype(sums.data.dtype), sums.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot
