"""Products with the n × M kernel matrix that never store it: each tile is used as it is made."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from distampi.core.spaces import Array
from distampi.rkhs import formulas, lanes, tiles
from distampi.rkhs.tiles import GROUP, ROWS, STRIDE, dot, dots, fill, mixed_dot, scatter
from distampi.system.compiling import Compiled, compiled, reads, writes

#: Rows summed in the working precision before their sum moves into float64.
_FLUSH = 128


def padded(array: Array, dtype: Any, *, staggered: bool = False) -> Array:
    """A copy on a cache line, its last axis filled up with zeros to whole turns of a loop.

    `staggered` makes their number odd, or rows that are read together may evict each other.
    """
    itemsize = np.dtype(dtype).itemsize
    turns = -(-array.shape[-1] * itemsize // STRIDE)
    length = (turns | staggered) * STRIDE // itemsize
    count = math.prod(array.shape[:-1]) * length
    raw = np.zeros(count + 64 // itemsize, dtype)
    start = -raw.ctypes.data % 64 // itemsize
    out = raw[start : start + count].reshape(*array.shape[:-1], length)
    out[..., : array.shape[-1]] = array
    return out


@register_jitable
def _scratch(centers: Array) -> tuple[Array, Array]:
    """Room for a tile, on a cache line, and for its points."""
    count = ROWS * centers.shape[1]
    raw = np.empty(count + 16, centers.dtype)
    start = (64 - np.int64(raw.ctypes.data) % 64) % 64 // raw.itemsize
    tile = raw[start : start + count].reshape(ROWS, centers.shape[1])
    return tile, np.zeros((ROWS, len(centers)), centers.dtype)


class Loops(NamedTuple):
    """The loops for one kernel and precision.

    `points` is (n, D). `centers`, which is (D, M), and all weights and sums are `padded`.
    """

    matrix: Compiled
    evaluate: Compiled
    sweep: Compiled


@cache
def loops(profile: formulas.Formula, dtype: str) -> Loops:
    return Loops(*(build(profile, dtype) for build in (_matrix, _evaluate, _sweep)))


def _loop(profile: str, dtype: str, *rest: Any) -> Any:
    shared = (reads(dtype, 2), reads(dtype, 2))
    return compiled(*shared, *rest, variant=(profile, dtype), uses=(formulas, lanes, tiles))


def _matrix(profile: str, dtype: str) -> Compiled:
    @_loop(profile, dtype, writes("f8", 2))
    def kernel_matrix(points: Array, centers: Array, out: Array) -> None:
        tile, rows = _scratch(centers)
        for start in range(0, len(points), ROWS):
            count = min(ROWS, len(points) - start)
            for r in range(count):
                for axis in range(points.shape[1]):
                    rows[r, axis] = points[start + r, axis]
            fill(tile, rows, centers, profile)
            for r in range(count):
                for m in range(out.shape[1]):
                    out[start + r, m] = tile[r, m]

    return kernel_matrix


def _evaluate(profile: str, dtype: str) -> Compiled:
    @_loop(profile, dtype, reads(dtype, 2), writes("f8", 2))
    def kernel_values(points: Array, centers: Array, weights: Array, out: Array) -> None:
        """out = K @ weights.T"""
        tile, rows = _scratch(centers)
        found = np.empty((len(weights), ROWS))
        grouped = len(weights) // GROUP * GROUP
        for start in range(0, len(points), ROWS):
            count = min(ROWS, len(points) - start)
            for r in range(count):
                for axis in range(points.shape[1]):
                    rows[r, axis] = points[start + r, axis]
            fill(tile, rows, centers, profile)
            for j in range(0, grouped, GROUP):
                dots(tile, weights[j:], found[j:])
            for j in range(grouped, len(weights)):
                dot(tile, weights[j], found[j])
            for r in range(count):
                for j in range(len(weights)):
                    out[start + r, j] = found[j, r]

    return kernel_values


def _sweep(profile: str, dtype: str) -> Compiled:
    mix_types = (reads("i8", 1), reads("i8", 1), reads("f8", 2))
    outputs = (writes("f8", 2), writes(dtype, 3), writes("f8", 3))

    @_loop(profile, dtype, *mix_types, reads(dtype, 3), *outputs)
    def kernel_sweep(
        points: Array,
        centers: Array,
        order: Array,
        first: Array,
        mix: Array,
        weights: Array,
        residuals: Array,
        partial: Array,
        sums: Array,
    ) -> None:
        """For each column c: residuals[c] −= Φ·weights[c], then sums[c] += Φᵀ·residuals[c].

        Row i of Φ is k(points[i], centers) · mix[i, j] in the block first[i] + j. `order` sorts
        the rows by `first`, so that those of a tile share their blocks. Columns past
        len(weights) only take the second step. `partial` is zero before and after.
        """
        tile, rows = _scratch(centers)
        width = mix.shape[1]
        fitted, factors = np.empty(ROWS), np.zeros((width, ROWS), points.dtype)
        start = pending = 0
        while start < len(order):
            block, count = first[order[start]], 0
            while count < min(ROWS, len(order) - start) and first[order[start + count]] == block:
                for axis in range(points.shape[1]):
                    rows[count, axis] = points[order[start + count], axis]
                count += 1
            fill(tile, rows, centers, profile)
            for c in range(len(weights)):
                if width == 1:
                    dot(tile, weights[c, block], fitted)
                    for r in range(count):
                        fitted[r] *= mix[order[start + r], 0]
                else:
                    for r in range(count):
                        for j in range(width):
                            factors[j, r] = mix[order[start + r], j]
                    mixed_dot(tile, factors, weights[c, block:], fitted)
                for r in range(count):
                    residuals[c, order[start + r]] -= fitted[r]
            for c in range(len(residuals)):
                for r in range(ROWS):
                    i = order[start + min(r, count - 1)]
                    residual = residuals[c, i] if r < count else 0.0
                    for j in range(width):
                        factors[j, r] = residual * mix[i, j]
                scatter(tile, factors, partial[c, block:])
            start += count
            pending += count
            if pending >= _FLUSH or start == len(order) or first[order[start]] != block:
                pending = 0
                for c in range(len(residuals)):
                    for j in range(block, block + width):
                        source, target = partial[c, j], sums[c, j]
                        for m in range(len(target)):
                            target[m] += source[m]
                            source[m] = 0

    return kernel_sweep
