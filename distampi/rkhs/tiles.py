"""The three vector loops on a tile: a few rows of the kernel matrix, small enough to stay in cache.

Each is a numba intrinsic. The Python loops over `ROWS` unroll while code is generated, so the
rows share every load and their long chains of arithmetic overlap.
"""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.extending import intrinsic

from distampi.rkhs import kernels
from distampi.rkhs.lanes import VECTOR_BYTES, Memory, loop

ROWS = 4
#: The bytes of each row that one turn of a loop handles: as many vectors as the registers hold.
STRIDE = VECTOR_BYTES * (4 if VECTOR_BYTES == 64 else 2)


def _generator(emit: Callable[..., None]) -> Any:
    """numba's code generator for an intrinsic whose first three arguments are arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        width = STRIDE * 8 // signature.args[0].dtype.bitwidth
        pairs = zip(signature.args[:3], values[:3], strict=True)
        emit(builder, *(Memory(context, builder, kind, value, width) for kind, value in pairs))
        return context.get_dummy_value()

    return generate


def _vector_loop(emit: Callable[[Any, Memory, Memory, Memory], None]) -> Any:
    return intrinsic(lambda _, tile, a, b: (types.void(tile, a, b), _generator(emit)))


@intrinsic(prefer_literal=True)
def fill(_: Any, tile: Any, points: Any, centers: Any, profile: Any) -> Any:
    """tile[r, m] = k(points[r], centers[:, m]). `profile` names a function of `kernels`."""
    formula = getattr(kernels, profile.literal_value)

    def emit(builder: Any, tile: Memory, points: Memory, centers: Memory) -> None:
        with loop(builder, tile.shape[1], tile.vector.count) as m:
            squares = [tile.accumulator() for _ in range(ROWS)]
            with loop(builder, centers.shape[0]) as axis:
                center = centers[axis, m]
                for r, square in enumerate(squares):
                    gap = center - points.broadcast(r, axis)
                    square.add(gap * gap)
            for r, square in enumerate(squares):
                tile[r, m] = formula(square.get())

    return types.void(tile, points, centers, profile), _generator(emit)


@_vector_loop
def dot(builder: Any, tile: Memory, weights: Memory, out: Memory) -> None:
    """out = tile @ weights, in float64."""
    sums = [tile.accumulator() for _ in range(ROWS)]
    with loop(builder, tile.shape[1], tile.vector.count) as m:
        weight = weights[m]
        for r, total in enumerate(sums):
            total.add(tile[r, m] * weight)
    for r, total in enumerate(sums):
        out.put(r, total.get().total())


@_vector_loop
def scatter(builder: Any, tile: Memory, factors: Memory, out: Memory) -> None:
    """out += factors @ tile."""
    each = [factors.broadcast(r) for r in range(ROWS)]
    with loop(builder, tile.shape[1], tile.vector.count) as m:
        total = out[m]
        for r, factor in enumerate(each):
            total = total + tile[r, m] * factor
        out[m] = total
