"""Cubic B-splines on a regular grid: their values, and per-cell moments of samples.

Inside a cell, each spline is a cubic in the local coordinates t ∈ [−½, ½]ᵈ. So Φᵀy needs only the
cell's sums of y·tᵖ up to degree 3, and ΦᵀΦ its sums of tᵖ up to degree 6. A sample adds to a few
vectors of one cell, however fine the grid is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from distampi.core.batch import ABSENT
from distampi.core.spaces import Array, Box
from distampi.rkhs.cell_loops import adjoint_loop, gram_loop
from distampi.rkhs.features import Features, Mix, Sweep
from distampi.rkhs.fused import padded
from distampi.rkhs.spline_loops import FIRST, QUEUED, SECOND, cell_width, moments_loop, values_loop

#: By the axes, the bytes of moments beyond which queueing the samples saves more than it costs.
_CACHED = {1: 2**24, 2: 2**24, 3: 2**20}


def _zeros(*shape: int) -> Array:
    """On a cache line."""
    return padded(np.broadcast_to(0.0, count := math.prod(shape)), "f8")[:count].reshape(shape)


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
        count, values = len(weights), values_loop(self.box.dim)
        tables = _zeros(-(-count // 4), self.size, 4)
        for table, start in zip(tables, range(0, count, 4), strict=True):
            table[:, : count - start] = weights[start : start + 4].T

        def evaluate(states: Array) -> Array:
            values(states, self._axes, tables, out := np.empty((len(states), count)))
            return out

        return evaluate

    def _shape(self, moments: Array) -> Array:
        """The number of blocks, then of cells on each of three axes."""
        blocks = len(moments) // math.prod(self.cells)
        return np.array([blocks, *[1] * (3 - self.box.dim), *self.cells])

    def adjoint(self, first: Array) -> Array:
        """(J, M): Φᵀy, from the first moments."""
        shape = self._shape(first)
        out = np.zeros((shape[0], self.size))
        adjoint_loop(self.box.dim)(first.ravel(), shape, out.ravel())
        return out

    def gram(self, second: Array, n: int) -> Callable[[Array], Array]:
        """G = ΦᵀΦ/n as an operator on (J, M) arrays, from the second moments."""
        shape, product = self._shape(second), gram_loop(self.box.dim)

        def apply(coefficients: Array) -> Array:
            out = np.zeros(coefficients.shape)
            product(second, shape, coefficients.ravel() / n, out.ravel())
            return out

        return apply

    def sweep(self, weights: Array, columns: int) -> Sweep:
        return _SplineSweep(self, weights, columns)


class Moments:
    """The sums over each cell's samples, in `blocks` copies of the grid. Φᵀy needs the first."""

    def __init__(self, features: SplineFeatures, blocks: int, *, second: bool) -> None:
        cells, dim = blocks * math.prod(features.cells), features.box.dim
        self._loop, self._axes = moments_loop(dim), features._axes
        self._sums = (
            _zeros(cells, cell_width(dim, FIRST)),
            _zeros(cells * second, cell_width(dim, SECOND)),
        )
        queued = cells * (self._sums[1].nbytes > _CACHED[dim])
        self._queues = np.empty((max(QUEUED * queued, 1), dim + 2)), np.zeros(queued, np.uint8)

    def add(
        self, states: Array, blocks: Array, y: Array, shift: float = 0.0, weights: Array = ABSENT
    ) -> float:
        """Return Σ w·(y − shift)²."""
        return self._loop(states, self._axes, blocks, y, weights, shift, *self._sums, *self._queues)

    def sums(self) -> tuple[Array, Array]:
        self.add(np.empty((0, len(self._axes))), np.empty(0, np.int64), ABSENT)
        return self._sums


class _SplineSweep:
    def __init__(self, features: SplineFeatures, weights: Array, columns: int) -> None:
        self._features, self._evaluators = features, [features.evaluator(w) for w in weights]
        self._moments = [Moments(features, weights.shape[1], second=False) for _ in range(columns)]

    def add(self, states: Array, mix: Mix, targets: Array) -> Array:
        residuals = np.array(targets, dtype=np.float64)
        columns = mix.first[:, None] + np.arange(mix.weights.shape[1])
        for row, evaluate in zip(residuals, self._evaluators, strict=False):
            row -= np.einsum(
                "nk,nk->n", np.take_along_axis(evaluate(states), columns, 1), mix.weights
            )
        for row, moments in zip(residuals, self._moments, strict=True):
            for k, weights in enumerate(mix.weights.T):
                moments.add(states, mix.first + k, row * weights)
        return residuals

    def sums(self) -> Array:
        return np.stack([self._features.adjoint(each.sums()[0]) for each in self._moments])
