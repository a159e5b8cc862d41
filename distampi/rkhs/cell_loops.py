"""The compiled loops that take the moments of cells to the nodes of the grid.

In a cell, a spline function is a polynomial, and the moments of its values at the samples follow
from those of the samples. So ΦᵀΦ is applied straight from them. Its rows would take more memory,
and forming them would take longer than a whole solve.
"""

import itertools
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, register_jitable

from distampi.core.spaces import Array
from distampi.rkhs import lanes, spline_loops
from distampi.rkhs.lanes import Lanes, Vectors
from distampi.rkhs.spline_loops import SECOND, bsplines, cell_width
from distampi.system.compiling import Compiled, compiled, reads, writes

#: Row k holds the coefficients of a cell's k-th spline, by rising powers.
_POWERS = np.array([spline.coef for spline in bsplines(np.polynomial.Polynomial([0, 1]))])


def _rows(dim: int) -> list[tuple[int, ...]]:
    """A block of 4ᵈ numbers is one vector for each of these indices on the leading axes."""
    return list(itertools.product(range(4), repeat=dim - 1))


def _dot(numbers: Any, vectors: list[Lanes]) -> Lanes:
    first, *others = (vector * number for number, vector in zip(numbers, vectors, strict=True))
    return sum(others, first)


def _adding(matrix: Array) -> Any:
    @intrinsic(prefer_literal=True)
    def add(_: Any, source: Any, block: Any, target: Any, place: Any, dim: Any) -> Any:
        """Add a block of `source`, with the matrix applied along each axis, to one of `target`.

        Both are flat. `block` and `place` hold the start, then the strides of the leading axes.
        """

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            source, target = (
                Vectors(context, builder, signature.args[k], values[k], 4) for k in (0, 2)
            )

            def at(block: Any, row: tuple[int, ...], column: int) -> Any:
                start = builder.extract_value(block, 0)
                for axis, k in enumerate(row, 4 - dim.literal_value):
                    stride = builder.extract_value(block, axis)
                    start = builder.add(start, builder.mul(stride, stride.type(k)))
                return builder.add(start, start.type(column))

            columns = [Lanes(builder, ir.Constant(source.vector, c)) for c in matrix.T.tolist()]
            rows = {
                row: _dot([source.broadcast(at(values[1], row, k)) for k in range(4)], columns)
                for row in _rows(dim.literal_value)
            }
            for _ in range(dim.literal_value - 1):  # each turn moves the first axis to the end
                rows = {
                    row: _dot(matrix[row[-1]], [rows[(k, *row[:-1])] for k in range(4)])
                    for row in rows
                }
            for row, vector in rows.items():
                target[at(values[3], row, 0)] = target[at(values[3], row, 0)] + vector
            return context.get_dummy_value()

        return types.void(source, block, target, place, dim), generate

    return add


_to_powers, _to_splines = _adding(_POWERS.T), _adding(_POWERS)


@intrinsic(prefer_literal=True)
def _weigh(_: Any, second: Any, cell: Any, polynomial: Any, first: Any, dim: Any) -> Any:
    """first[p] = Σ polynomial[q]·second[cell, p + q], over the powers q."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        second, polynomial, first = (
            Vectors(context, builder, signature.args[k], values[k], 4) for k in (0, 2, 3)
        )
        strides = [8 * SECOND**axis for axis in reversed(range(dim.literal_value - 1))]
        starts = [int(np.dot(row, strides)) for row in _rows(dim.literal_value)]
        sums = [first.accumulator() for _ in starts]
        width = cell_width(dim.literal_value, SECOND)
        for (k, shift), q in itertools.product(enumerate(starts), range(4)):
            if (line := 8 * (4 * k + q)) < width:  # a later cell's, one at a time to overlap
                second.prefetch(values[1], 2 * width + line)
            factor = polynomial.broadcast(4 * k + q)
            for total, start in zip(sums, starts, strict=True):
                total.add(factor * second[values[1], start + shift + q])
        for k, total in enumerate(sums):
            first[4 * k] = total.get()
        return context.get_dummy_value()

    return types.void(second, cell, polynomial, first, dim), generate


@register_jitable(forceinline=True, _nrt=False)
def _nodes(cells: Array, dim: int, block: int, x: int, y: int, z: int) -> tuple[int, int, int]:
    """The start and the strides of a cell's nodes. Axes that the grid lacks come first."""
    nx, ny, nz = cells[0] + 3 * (dim > 2), cells[1] + 3 * (dim > 1), cells[2] + 3
    return ((block * nx + x) * ny + y) * nz + z, ny * nz, nz


@cache
def adjoint_loop(dim: int) -> Compiled:
    size = cell_width(dim, 4)

    @compiled(
        reads("f8", 1), reads("i8", 1), writes("f8", 1), variant=dim, uses=(lanes, spline_loops)
    )
    def spline_adjoint(first: Array, shape: Array, out: Array) -> None:
        """Add Φᵀy to `out`. `shape` is the number of blocks, then of cells on three axes."""
        cells, cell = shape[1:], 0
        for block, x, y in np.ndindex(shape[0], shape[1], shape[2]):
            for z in range(shape[3]):
                nodes = _nodes(cells, dim, block, x, y, z)
                _to_splines(first, (cell * size, 16, 4), out, nodes, dim)
                cell += 1

    return spline_adjoint


@cache
def gram_loop(dim: int) -> Compiled:
    inputs, size = (reads("f8", 2), reads("i8", 1), reads("f8", 1)), cell_width(dim, 4)

    @compiled(*inputs, writes("f8", 1), variant=dim, uses=(lanes, spline_loops))
    def spline_gram(second: Array, shape: Array, coefficients: Array, out: Array) -> None:
        """Add ΦᵀΦ·coefficients to `out`."""
        cells, cell, polynomial, first = shape[1:], 0, np.empty(size), np.empty(size)
        for block, x, y in np.ndindex(shape[0], shape[1], shape[2]):
            for z in range(shape[3]):
                if second[cell, 0]:  # its count of samples
                    nodes = _nodes(cells, dim, block, x, y, z)
                    for k in range(size):
                        polynomial[k] = 0
                    _to_powers(coefficients, nodes, polynomial, (0, 16, 4), dim)
                    _weigh(second, cell, polynomial, first, dim)
                    _to_splines(first, (0, 16, 4), out, nodes, dim)
                cell += 1

    return spline_gram
