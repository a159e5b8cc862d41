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
from distampi.rkhs.spline_loops import FIRST, cell_width, first_columns, moments_loop, values_loop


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
        self,
        states: Array,
        blocks: Array,
        y: Array,
        shift: float,
        first: Array,
        second: Array,
        weights: Array = ABSENT,
    ) -> float:
        """Add samples to `first`, and to `second` unless it is empty. Return Σ w·(y − shift)²."""
        loop = moments_loop(self.box.dim)
        return loop(states, self._axes, blocks, y, weights, shift, first, second)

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
