"""Cubic B-splines on a regular grid: their values, and per-cell moments of samples.

Inside a cell, each spline is a cubic in the local coordinates t ∈ [−½, ½]ᵈ. So Φᵀy needs only the
cell's sums of y·tᵖ up to degree 3, and ΦᵀΦ its sums of tᵖ up to degree 6. A sample adds to a few
vectors of one cell, however fine the grid is.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, register_jitable

from distampi.compiling import Compiled, compiled, reads, writes
from distampi.rkhs import lanes
from distampi.rkhs.features import Features, Mix, Sweep
from distampi.rkhs.fused import padded
from distampi.rkhs.lanes import Lanes, Memory, loop
from distampi.spaces import Array, Box

#: The powers kept per axis for Φᵀy and for ΦᵀΦ. The last axis's 7 are stored in a vector of 8.
FIRST, SECOND = 4, 7


def bsplines(t: Any) -> list[Any]:
    """The four splines that are not zero in a cell, at its local coordinate."""
    u, v = 0.5 + t, 0.5 - t
    uu, vv = u * u, v * v
    return [vv * v / 6, 2 / 3 - uu * (1 - 0.5 * u), 2 / 3 - vv * (1 - 0.5 * v), uu * u / 6]


def _width(dim: int, powers: int) -> int:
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
def _values_loop(dim: int) -> Compiled:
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
def _moments_loop(dim: int) -> Compiled:
    inputs = reads("f8", 2), reads("f8", 2), reads("i8", 1), reads("f8", 1)
    first_size, second_size, ahead = _width(dim, FIRST), _width(dim, SECOND), 8 if dim < 3 else 2

    @compiled(*inputs, types.float64, *[writes("f8", 2)] * 2, variant=dim, uses=(lanes,))
    def spline_moments(
        states: Array,
        axes: Array,
        blocks: Array,
        y: Array,
        shift: float,
        first: Array,
        second: Array,
    ) -> float:
        """Add to the moments of each sample's cell, in its block. Return Σ(y − shift)²."""
        local, cells, squares = np.empty(dim), int(np.prod(axes[:, 2])), 0.0
        for i in range(len(states)):
            if dim > 1:  # samples fall at random, into sums that outgrow the cache
                k = min(i + ahead, len(states) - 1)
                cell = blocks[k] * cells + _locate(states, k, axes, dim, local, 0)
                _prefetch(first, cell, first_size)
                if len(second):
                    _prefetch(second, cell, second_size)
            cell = blocks[i] * cells + _locate(states, i, axes, dim, local, 0)
            value = y[i] - shift
            squares += value * value
            _deposit(first, local, cell, value, dim, FIRST)
            if len(second):
                _deposit(second, local, cell, 1.0, dim, SECOND)
        return squares

    return spline_moments


@cache
def _from_moments() -> tuple[Array, Array]:
    """For the k-th spline of a cell: the map from powers to its value, and to its 7 products."""
    splines = bsplines(np.polynomial.Polynomial([0, 1]))
    products = np.zeros((4, SECOND, 7))
    for k, other in itertools.product(range(4), repeat=2):
        products[k, :, other - k + 3] = (splines[k] * splines[other]).coef
    return np.array([spline.coef for spline in splines])[:, :, None], products


def _to_nodes(moments: Array, maps: Array, dim: int) -> Array:
    """From (J, *cells, *powers) to (J, *nodes, *outputs), an axis at a time."""
    for axis in range(1, dim + 1):
        moments = np.moveaxis(moments, dim + 1, -1)  # after d turns, the order is as it was
        shape, cells = [*moments.shape[:-1], maps.shape[2]], moments.shape[axis]
        shape[axis] += 3
        flat, nodes = moments.reshape(-1, maps.shape[1]), np.zeros(shape)
        for k, matrix in enumerate(maps):
            target = nodes[(slice(None),) * axis + (slice(k, k + cells),)]
            target += (flat @ matrix).reshape(target.shape)
        moments = nodes
    return moments


@dataclass(frozen=True)
class SplineFeatures:
    """Products of cubic B-splines on `cells` equal cells per axis: cells + 3 of them on each."""

    box: Box
    cells: tuple[int, ...]
    precision: ClassVar[str] = "float64"

    @property
    def nodes(self) -> tuple[int, ...]:
        return tuple(count + 3 for count in self.cells)

    @property
    def size(self) -> int:
        return math.prod(self.nodes)

    def spans(self, other: Features) -> bool:
        return other == self

    def widened(self) -> "SplineFeatures":
        return self

    @cached_property
    def _axes(self) -> Array:
        return np.column_stack([self.box.low, 1 / self.box.width, self.cells, self.box.wraps])

    def evaluator(self, weights: Array) -> Callable[[Array], Array]:
        count = len(weights)
        table = np.zeros((self.size, -(-count // 4) * 4))
        table[:, :count] = weights.T
        values = _values_loop(self.box.dim)

        def evaluate(states: Array) -> Array:
            out = np.empty((len(states), table.shape[1]))
            values(states, self._axes, table, out)
            return _first_columns(out, count) if count % 4 else out

        return evaluate

    def moments(self, blocks: int, powers: int) -> Array:
        """Zeroed sums for `blocks` copies of the grid."""
        shape = blocks * math.prod(self.cells), _width(self.box.dim, powers)
        count = math.prod(shape)
        return padded(np.broadcast_to(0.0, count), "f8")[:count].reshape(shape)

    def deposit(
        self, states: Array, blocks: Array, y: Array, shift: float, first: Array, second: Array
    ) -> float:
        """Add samples to `first`, and to `second` unless it is empty. Return Σ(y − shift)²."""
        return _moments_loop(self.box.dim)(states, self._axes, blocks, y, shift, first, second)

    def adjoint(self, first: Array) -> Array:
        """(J, M): Φᵀy, from the first moments."""
        dim = self.box.dim
        moments = first.reshape(-1, *self.cells, *[FIRST] * dim)
        return _to_nodes(moments, _from_moments()[0], dim).reshape(-1, self.size)

    def stencils(self, second: Array) -> Array:
        """(J, *nodes, 7, …, 7): each node's row of ΦᵀΦ, at the nodes within 3 of it."""
        dim = self.box.dim
        moments = second.reshape(-1, *self.cells, *[SECOND] * (dim - 1), 8)[..., :SECOND]
        return np.concatenate([_to_nodes(one[None], _from_moments()[1], dim) for one in moments])

    def sweep(self, weights: Array, columns: int) -> Sweep:
        return _SplineSweep(self, weights, columns)


@compiled(reads("f8", 2), types.int64)
def _first_columns(array: Array, count: int) -> Array:
    """array[:, :count].copy(), which NumPy does slowly when rows are short."""
    out = np.empty((len(array), count))
    for j in range(count):
        for i in range(len(array)):
            out[i, j] = array[i, j]
    return out


class _SplineSweep:
    def __init__(self, features: SplineFeatures, weights: Array, columns: int) -> None:
        self._features, self._evaluators = features, [features.evaluator(w) for w in weights]
        self._moments = [features.moments(weights.shape[1], FIRST) for _ in range(columns)]

    def add(self, states: Array, mix: Mix, targets: Array) -> Array:
        residuals, none = np.array(targets, dtype=np.float64), np.empty((0, 0))
        columns = mix.first[:, None] + np.arange(mix.weights.shape[1])
        for row, evaluate in zip(residuals, self._evaluators, strict=False):
            row -= np.einsum(
                "nk,nk->n", np.take_along_axis(evaluate(states), columns, 1), mix.weights
            )
        for row, moments in zip(residuals, self._moments, strict=True):
            for k, weights in enumerate(mix.weights.T):
                self._features.deposit(states, mix.first + k, row * weights, 0.0, moments, none)
        return residuals

    def sums(self) -> Array:
        return np.stack([self._features.adjoint(moments) for moments in self._moments])
