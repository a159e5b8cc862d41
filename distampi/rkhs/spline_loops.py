"""The compiled loops of `splines`: values at states, and the moments of samples in their cells."""

import itertools
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, register_jitable

from distampi.core.spaces import Array
from distampi.rkhs import lanes
from distampi.rkhs.lanes import Lanes, Memory, loop
from distampi.system.compiling import Compiled, compiled, reads, writes

#: The powers kept per axis for Φᵀy and for ΦᵀΦ. The last axis's 7 are stored in a vector of 8.
FIRST, SECOND = 4, 7


def bsplines(t: Any) -> list[Any]:
    """The four splines that are not zero in a cell, at its local coordinate."""
    u, v = 0.5 + t, 0.5 - t
    uu, vv = u * u, v * v
    return [vv * v / 6, 2 / 3 - uu * (1 - 0.5 * u), 2 / 3 - vv * (1 - 0.5 * v), uu * u / 6]


def cell_width(dim: int, powers: int) -> int:
    """The numbers in one cell's moments."""
    return powers ** (dim - 1) * (4 if powers <= 4 else 8)


@register_jitable(forceinline=True, _nrt=False)
def _locate(states: Array, i: int, axes: Array, dim: int, local: Array, extra: int) -> int:
    """Fill in a state's local coordinates. Return its cell's index, with `extra` more per axis."""
    index = 0
    for axis in range(dim):
        unit, cells = (states[i, axis] - axes[axis, 0]) * axes[axis, 1], axes[axis, 2]
        unit = unit - np.floor(unit) if axes[axis, 3] else min(max(unit, 0.0), 1.0)
        cell = min(np.floor(unit * cells), cells - 1)
        local[axis] = unit * cells - cell - 0.5
        index = index * (int(cells) + extra) + int(cell)
    return index


@intrinsic(prefer_literal=True)
def _blend(
    _: Any, table: Any, local: Any, strides: Any, out: Any, node: Any, row: Any, dim: Any
) -> Any:
    """out[row] = the splines' weighted sum of the 4ᵈ rows of `table` from `node` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, local, out = (
            Memory(context, builder, signature.args[k], values[k], 4) for k in (0, 1, 3)
        )
        steps = [builder.extract_value(values[2], axis) for axis in range(dim.literal_value)]
        weights = [bsplines(local.broadcast(axis)) for axis in range(len(steps))]

        def along(axis: int, node: Any, j: Any) -> Lanes:
            if axis == len(steps):
                return table[node, j]
            nodes = (builder.add(node, builder.mul(steps[axis], node.type(k))) for k in range(4))
            terms = [w * along(axis + 1, at, j) for w, at in zip(weights[axis], nodes, strict=True)]
            return (terms[0] + terms[1]) + (terms[2] + terms[3])

        with loop(builder, table.shape[1], 4) as j:
            out[values[5], j] = along(0, values[4], j)
        return context.get_dummy_value()

    return types.void(table, local, strides, out, node, row, dim), generate


@intrinsic(prefer_literal=True)
def _deposit(_: Any, sums: Any, local: Any, cell: Any, weight: Any, dim: Any, count: Any) -> Any:
    """sums[cell] += weight·tᵖ, for all powers p below `count` on each axis."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        width = 4 if count.literal_value <= 4 else 8
        sums, local = (
            Memory(context, builder, signature.args[k], values[k], width) for k in (0, 1)
        )
        *leading, last = (local.broadcast(axis) for axis in range(dim.literal_value))
        row = last.like(values[3])
        for bit in range(width.bit_length() - 1):  # lane p gets tᵖ, from the binary digits of p
            digits = [float(p >> bit & 1) for p in range(width)]
            mask = Lanes(builder, ir.Constant(sums.vector, digits))
            row, last = row * (last * mask + (1 - mask)), last * last
        rows = [row]
        for t in leading:
            powers = list(itertools.accumulate([t] * (count.literal_value - 1), Lanes.__mul__))
            rows = [term for row in rows for term in (row, *(row * power for power in powers))]
        for k, term in enumerate(rows):
            sums[values[2], k * width] = sums[values[2], k * width] + term
        return context.get_dummy_value()

    return types.void(sums, local, cell, types.float64, dim, count), generate


@intrinsic(prefer_literal=True)
def _prefetch(_: Any, sums: Any, cell: Any, numbers: Any) -> Any:
    """Start to fetch the cache lines of sums[cell], which holds so many numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = Memory(context, builder, signature.args[0], values[0], 8)
        for start in range(0, numbers.literal_value, 8):
            sums.prefetch(values[1], start)
        return context.get_dummy_value()

    return types.void(sums, cell, numbers), generate


@cache
def values_loop(dim: int) -> Compiled:
    @compiled(*[reads("f8", 2)] * 3, writes("f8", 2), variant=dim, uses=(lanes,))
    def spline_values(states: Array, axes: Array, table: Array, out: Array) -> None:
        """Rows of `table` are padded to whole vectors, and so are those of `out`."""
        local, last = np.empty(dim), int(axes[dim - 1, 2]) + 3
        middle = int(axes[max(dim - 2, 0), 2]) + 3
        strides = (middle * last, last, 1) if dim == 3 else (last if dim == 2 else 1, 1, 1)
        for i in range(len(states)):
            node = _locate(states, i, axes, dim, local, 3)
            _blend(table, local, strides, out, node, i, dim)

    return spline_values


@cache
def moments_loop(dim: int) -> Compiled:
    inputs = reads("f8", 2), reads("f8", 2), reads("i8", 1), *[reads("f8", 1)] * 2
    first_size, second_size = cell_width(dim, FIRST), cell_width(dim, SECOND)
    ahead = 8 if dim < 3 else 2

    @compiled(*inputs, types.float64, *[writes("f8", 2)] * 2, variant=dim, uses=(lanes,))
    def spline_moments(
        states: Array,
        axes: Array,
        blocks: Array,
        y: Array,
        weights: Array,
        shift: float,
        first: Array,
        second: Array,
    ) -> float:
        """Add to the moments of each sample's cell, in its block. Return Σ w·(y − shift)²."""
        local, cells, squares = np.empty(dim), int(np.prod(axes[:, 2])), 0.0
        for i in range(len(states)):
            if dim > 1:  # samples fall at random, into sums that outgrow the cache
                k = min(i + ahead, len(states) - 1)
                cell = blocks[k] * cells + _locate(states, k, axes, dim, local, 0)
                _prefetch(first, cell, first_size)
                if len(second):
                    _prefetch(second, cell, second_size)
            cell = blocks[i] * cells + _locate(states, i, axes, dim, local, 0)
            value, weight = y[i] - shift, weights[i] if len(weights) else 1.0
            squares += weight * value * value
            _deposit(first, local, cell, weight * value, dim, FIRST)
            if len(second):
                _deposit(second, local, cell, weight, dim, SECOND)
        return squares

    return spline_moments


@compiled(reads("f8", 2), types.int64)
def first_columns(array: Array, count: int) -> Array:
    """array[:, :count].copy(), which NumPy does slowly when rows are short."""
    out = np.empty((len(array), count))
    for j in range(count):
        for i in range(len(array)):
            out[i, j] = array[i, j]
    return out
