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
from distampi.rkhs.lanes import Lanes, Vectors
from distampi.system.compiling import Compiled, compiled, reads, writes

#: The powers kept per axis for Φᵀy and for ΦᵀΦ. The last axis's 7 are stored in a vector of 8.
FIRST, SECOND = 4, 7
#: The samples that wait for each cell of a large grid, whose moments are then fetched once.
QUEUED = 16
#: The states that are located together, and how many ahead memory is asked for.
_CHUNK, _AHEAD = 256, 12


@register_jitable(forceinline=True, _nrt=False, fastmath={"arcp", "contract"})
def bsplines(t: Any) -> tuple[Any, ...]:
    """The four splines that are not zero in a cell, at its local coordinate."""
    u, v = 0.5 + t, 0.5 - t
    uu, vv = u * u, v * v
    return vv * v / 6, 2 / 3 - uu * (1 - 0.5 * u), 2 / 3 - vv * (1 - 0.5 * v), uu * u / 6


def cell_width(dim: int, powers: int) -> int:
    """The numbers in one cell's moments."""
    return powers ** (dim - 1) * (4 if powers <= 4 else 8)


@register_jitable(forceinline=True, _nrt=False)
def _locate(states: Array, axes: Array, dim: int, extra: int, index: Array, local: Array) -> None:
    """Fill in each state's cell, counted with `extra` more per axis, and its local coordinates."""
    index[:] = 0
    for axis in range(dim):
        low, scale, cells, wraps = axes[axis, 0], axes[axis, 1], axes[axis, 2], axes[axis, 3]
        for i in range(len(states)):
            local[axis, i] = states[i, axis]
        for i in range(len(states)):
            unit = (local[axis, i] - low) * scale
            unit = unit - np.floor(unit) if wraps else min(max(unit, 0.0), 1.0)
            cell = min(np.floor(unit * cells), cells - 1)
            local[axis, i] = unit * cells - cell - 0.5
            index[i] = index[i] * np.int32(cells + extra) + np.int32(cell)


@intrinsic(prefer_literal=True)
def _blend(
    _: Any, table: Any, splines: Any, strides: Any, out: Any, node: Any, row: Any, dim: Any
) -> Any:
    """out[row] = the sum of the 4ᵈ rows of four numbers from `node` on, by the row's splines.

    The four nodes along the last axis lie side by side, and are one wide vector until the end.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, wide = (Vectors(context, builder, signature.args[k], values[k], 16) for k in (0, 1))
        narrow, out = (Vectors(context, builder, signature.args[k], values[k], 4) for k in (1, 3))
        last, row = dim.literal_value - 1, values[5]

        def along(axis: int, node: Any) -> Lanes:
            if axis == last:
                return table[node, 0]
            step = builder.extract_value(values[2], axis)
            nodes = (builder.add(node, builder.mul(step, node.type(k))) for k in range(4))
            terms = [
                wide.broadcast(axis, k, row) * along(axis + 1, at) for k, at in enumerate(nodes)
            ]
            return terms[0] + terms[1] + terms[2] + terms[3]

        line = along(0, values[4])
        parts = [narrow.broadcast(last, k, row) * line.part(4 * k, 4) for k in range(4)]
        out[row, 0] = parts[0] + parts[1] + parts[2] + parts[3]
        return context.get_dummy_value()

    return types.void(table, splines, strides, out, node, row, dim), generate


@intrinsic(prefer_literal=True)
def _deposit(
    _: Any, sums: Any, samples: Any, cell: Any, row: Any, column: Any, each: Any, count: Any
) -> Any:
    """sums[cell] += samples[row, column]·tᵖ, for all powers p below `count` on each axis.

    The row starts with its local coordinates t.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        width = 4 if count.literal_value <= 4 else 8
        sums, local = (
            Vectors(context, builder, signature.args[k], values[k], width) for k in (0, 1)
        )
        *leading, last = (local.broadcast(values[3], axis) for axis in range(each.count))
        row = local.broadcast(values[3], values[4])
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

    return types.void(sums, samples, cell, types.int64, types.int64, each, count), generate


@intrinsic(prefer_literal=True)
def _prefetch(_: Any, sums: Any, cell: Any, numbers: Any) -> Any:
    """Start to fetch the cache lines of sums[cell], which holds so many numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = Vectors(context, builder, signature.args[0], values[0], 8)
        for start in range(0, numbers.literal_value, 8):
            sums.prefetch(values[1], start)
        return context.get_dummy_value()

    return types.void(sums, cell, numbers), generate


@cache
def values_loop(dim: int) -> Compiled:
    @compiled(*[reads("f8", 2)] * 2, reads("f8", 3), writes("f8", 2), variant=dim, uses=(lanes,))
    def spline_values(states: Array, axes: Array, tables: Array, out: Array) -> None:
        """Each table has a row for each node, with four of the columns of `out`."""
        last, middle = int(axes[dim - 1, 2]) + 3, int(axes[max(dim - 2, 0), 2]) + 3
        strides = (middle * last, last) if dim == 3 else (last, 0)
        nodes, local = np.empty(_CHUNK, np.int32), np.empty((dim, _CHUNK))
        splines, found = np.empty((dim, 4, _CHUNK)), np.empty((_CHUNK, 4))
        for start in range(0, len(states), _CHUNK):
            count = min(_CHUNK, len(states) - start)
            _locate(states[start : start + count], axes, dim, 3, nodes, local)
            for axis in range(dim):
                for i in range(count):
                    a, b, c, d = bsplines(local[axis, i])
                    splines[axis, 0, i], splines[axis, 1, i] = a, b
                    splines[axis, 2, i], splines[axis, 3, i] = c, d
            for group in range(len(tables)):
                table = tables[group]
                for i in range(count):
                    _blend(table, splines, strides, found, np.int64(nodes[i]), i, dim)
                for j in range(min(4, out.shape[1] - 4 * group)):
                    for i in range(count):
                        out[start + i, 4 * group + j] = found[i, j]

    return spline_values


@register_jitable(forceinline=True, _nrt=False)
def _add(
    samples: Array, start: int, count: int, cell: int, each: Any, first: Array, second: Array
) -> None:
    """Add rows of local coordinates, w·y and w to one cell's moments. `each` lists the axes."""
    for row in range(start, start + count):
        _deposit(first, samples, cell, row, len(each), each, FIRST)
        if len(second):
            _deposit(second, samples, cell, row, len(each) + 1, each, SECOND)


@cache
def moments_loop(dim: int) -> Compiled:
    inputs = reads("f8", 2), reads("f8", 2), reads("i8", 1), *[reads("f8", 1)] * 2, types.float64
    outputs = *[writes("f8", 2)] * 3, writes("u1", 1)
    each, queue_size = tuple(range(dim)), QUEUED * (dim + 2)
    first_size, second_size = cell_width(dim, FIRST), cell_width(dim, SECOND)

    @compiled(*inputs, *outputs, variant=dim, uses=(lanes,))
    def spline_moments(
        states: Array,
        axes: Array,
        blocks: Array,
        y: Array,
        weights: Array,
        shift: float,
        first: Array,
        second: Array,
        queues: Array,
        lengths: Array,
    ) -> float:
        """Add to the moments of each sample's cell, in its block. Return Σ w·(y − shift)².

        If there are `lengths`, samples wait in their cell's queue until it is full. With no states,
        the queues are emptied.
        """
        cells, depth, squares = int(np.prod(axes[:, 2])), len(queues) // max(len(lengths), 1), 0.0
        index, local = np.empty(_CHUNK, np.int32), np.empty((dim, _CHUNK))
        for start in range(0, len(states), _CHUNK):
            count = min(_CHUNK, len(states) - start)
            _locate(states[start : start + count], axes, dim, 0, index, local)
            for i in range(count):
                index[i] += blocks[start + i] * cells
            for i in range(count):
                cell = np.int64(index[i])
                if len(lengths):  # samples fall at random, into sums that outgrow the cache
                    later = np.int64(index[min(i + _AHEAD, count - 1)])
                    _prefetch(queues, later * depth + lengths[later], 1)
                    if lengths[later] == depth - 1:
                        _prefetch(first, later, first_size)
                        _prefetch(second, later, second_size)
                        _prefetch(queues, later * depth, queue_size)
                row = cell * depth + lengths[cell] if len(lengths) else 0
                value, weight = y[start + i] - shift, weights[start + i] if len(weights) else 1.0
                squares += weight * value * value
                for axis in range(dim):
                    queues[row, axis] = local[axis, i]
                queues[row, dim], queues[row, dim + 1] = weight * value, weight
                if not len(lengths):
                    _add(queues, row, 1, cell, each, first, second)
                elif lengths[cell] == depth - 1:
                    _add(queues, cell * depth, depth, cell, each, first, second)
                    lengths[cell] = 0
                else:
                    lengths[cell] += 1
        for k in range(0 if len(states) else len(lengths)):
            _add(queues, k * depth, lengths[k], k, each, first, second)
            lengths[k] = 0
        return squares

    return spline_moments
