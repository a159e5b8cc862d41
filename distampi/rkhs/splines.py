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
from typing import ClassVar

import numpy as np

from distampi.rkhs.features import Features, Mix, Sweep
from distampi.rkhs.fused import padded
from distampi.rkhs.spline_loops import (
    FIRST,
    SECOND,
    bsplines,
    cell_width,
    first_columns,
    moments_loop,
    values_loop,
)
from distampi.spaces import Array, Box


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
        values = values_loop(self.box.dim)

        def evaluate(states: Array) -> Array:
            out = np.empty((len(states), table.shape[1]))
            values(states, self._axes, table, out)
            return first_columns(out, count) if count % 4 else out

        return evaluate

    def moments(self, blocks: int, powers: int) -> Array:
        """Zeroed sums for `blocks` copies of the grid."""
        shape = blocks * math.prod(self.cells), cell_width(self.box.dim, powers)
        count = math.prod(shape)
        return padded(np.broadcast_to(0.0, count), "f8")[:count].reshape(shape)

    def deposit(
        self, states: Array, blocks: Array, y: Array, shift: float, first: Array, second: Array
    ) -> float:
        """Add samples to `first`, and to `second` unless it is empty. Return Σ(y − shift)²."""
        return moments_loop(self.box.dim)(states, self._axes, blocks, y, shift, first, second)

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
