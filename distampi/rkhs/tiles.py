"""The vector loops on a tile: a few rows of the kernel matrix, small enough to stay in cache.

Each is a numba intrinsic. The Python loops over `ROWS` unroll while code is generated, so the
rows share every load and their long chains of arithmetic overlap.
"""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.extending import intrinsic

from distampi.rkhs import formulas
from distampi.rkhs.lanes import VECTOR_BYTES, Vectors, loop

ROWS = 4
#: The vectors for each row that the registers hold.
GROUP = 4 if VECTOR_BYTES == 64 else 2
#: The bytes of each row that one turn of a loop handles.
STRIDE = VECTOR_BYTES * GROUP


def _generator(emit: Callable[..., None], stride: int = STRIDE) -> Any:
    """numba's code generator for an intrinsic on arrays, which may be followed by a literal."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        width = stride * 8 // signature.args[0].dtype.bitwidth
        pairs = zip(signature.args, values, strict=True)
        arrays = [(kind, value) for kind, value in pairs if isinstance(kind, types.Array)]
        emit(builder, *(Vectors(context, builder, *array, width) for array in arrays))
        return context.get_dummy_value()

    return generate


def _vector_loop(emit: Callable[[Any, Vectors, Vectors, Vectors], None]) -> Any:
    return intrinsic(lambda _, tile, a, b: (types.void(tile, a, b), _generator(emit)))


@intrinsic(prefer_literal=True)
def fill(_: Any, tile: Any, points: Any, centers: Any, profile: Any) -> Any:
    """tile[r, m] = k(points[r], centers[:, m]). `profile` is the kernel's formula."""

    def emit(builder: Any, tile: Vectors, points: Vectors, centers: Vectors) -> None:
        with loop(builder, tile.shape[1], tile.vector.count) as m:
            squares = [tile.accumulator() for _ in range(ROWS)]
            with loop(builder, centers.shape[0]) as axis:
                center = centers[axis, m]
                for r, square in enumerate(squares):
                    gap = center - points.broadcast(r, axis)
                    square.add(gap * gap)
            for r, square in enumerate(squares):
                tile[r, m] = formulas.evaluate(profile.literal_value, square.get())

    return types.void(tile, points, centers, profile), _generator(emit)


@_vector_loop
def dot(builder: Any, tile: Vectors, weights: Vectors, out: Vectors) -> None:
    """out = tile @ weights, in float64."""
    sums = [tile.accumulator() for _ in range(ROWS)]
    with loop(builder, tile.shape[1], tile.vector.count) as m:
        weight = weights[m]
        for r, total in enumerate(sums):
            total.add(tile[r, m] * weight)
    for r, total in enumerate(sums):
        out.put(r, total.get().total())


@intrinsic
def dots(_: Any, tile: Any, weights: Any, out: Any) -> Any:
    """out[j] = tile @ weights[j] for the first `GROUP` weights, which share the tile's loads."""

    def emit(builder: Any, tile: Vectors, weights: Vectors, out: Vectors) -> None:
        sums = {(j, r): tile.accumulator() for j in range(GROUP) for r in range(ROWS)}
        with loop(builder, tile.shape[1], tile.vector.count) as m:
            rows, each = [tile[r, m] for r in range(ROWS)], [weights[j, m] for j in range(GROUP)]
            for (j, r), total in sums.items():
                total.add(rows[r] * each[j])
        for place, total in sums.items():
            out.put(place, total.get().total())

    return types.void(tile, weights, out), _generator(emit, VECTOR_BYTES)


@intrinsic
def mixed_dot(_: Any, tile: Any, mix: Any, weights: Any, out: Any) -> Any:
    """out[r] = tile[r] · Σⱼ mix[j, r]·weights[j], in float64."""

    def emit(builder: Any, tile: Vectors, mix: Vectors, weights: Vectors, out: Vectors) -> None:
        sums = [tile.accumulator() for _ in range(ROWS)]
        with loop(builder, tile.shape[1], tile.vector.count) as m:
            blends = [tile.accumulator() for _ in range(ROWS)]
            with loop(builder, mix.shape[0]) as j:
                weight = weights[j, m]
                for r, blend in enumerate(blends):
                    blend.add(weight * mix.broadcast(j, r))
            for r, (total, blend) in enumerate(zip(sums, blends, strict=True)):
                total.add(tile[r, m] * blend.get())
        for r, total in enumerate(sums):
            out.put(r, total.get().total())

    return types.void(tile, mix, weights, out), _generator(emit)


@_vector_loop
def scatter(builder: Any, tile: Vectors, factors: Vectors, out: Vectors) -> None:
    """out += factors @ tile."""
    with loop(builder, tile.shape[1], tile.vector.count) as m:
        rows = [tile[r, m] for r in range(ROWS)]
        with loop(builder, factors.shape[0]) as j:
            total = out[j, m]
            for r, row in enumerate(rows):
                total = total + row * factors.broadcast(j, r)
            out[j, m] = total
