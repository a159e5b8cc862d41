"""Functions of the state that Q is built from, and their products with blocks of samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from distampi.core.spaces import Array, Box
from distampi.rkhs import devices, fused
from distampi.rkhs.kernels import Kernel
from distampi.system.compiling import Compiled, compiled, reads, writes


class Mix(NamedTuple):
    """Action features, sparse by rows: row i has `weights[i]` in the columns from `first[i]` on."""

    first: Array
    weights: Array

    @staticmethod
    def dense(weights: Array) -> "Mix":
        return Mix(np.zeros(len(weights), np.int64), np.ascontiguousarray(weights))

    @staticmethod
    def of(weights: Array) -> "Mix":
        """The sparsest form of (n, J) weights: a deterministic policy has one per row."""
        if np.count_nonzero(weights, axis=1).max() > 1:
            return Mix.dense(weights)
        return Mix(np.abs(weights).argmax(axis=1), weights.sum(axis=1, keepdims=True))

    def order(self) -> Array:
        """The rows, sorted by `first`."""
        return np.argsort(self.first.astype(np.uint16), kind="stable")  # a radix sort

    def column(self, j: int) -> Array:
        """Feature j of every row."""
        if self.weights.shape[1] == 1:
            return np.where(self.first == j, self.weights[:, 0], 0.0)
        return self.weights[:, j]


class Sweep(Protocol):
    """One pass over samples with c weight vectors, where row i of Φ is mix[i] ⊗ φ(states[i])."""

    def add(self, states: Array, mix: Mix, targets: Array) -> Array:
        """Return the (c, n) residuals targets − Φw, and add Φᵀ·residuals to the sums.

        With zero targets that is the normal product. Rows of `targets` beyond the weights' are
        their own residuals, which gives the adjoint.
        """

    def sums(self) -> Array:
        """(c, J, M), in float64."""


class Features(Protocol):
    """The M functions φ of a basis. This part of it travels to the workers and into files."""

    @property
    def box(self) -> Box: ...

    @property
    def size(self) -> int: ...

    @property
    def precision(self) -> str: ...

    def spans(self, other: "Features") -> bool:
        """Whether these are the same functions, precision aside."""

    def widened(self) -> "Features":
        """The same functions, computed in float64."""

    def evaluator(self, weights: Array) -> Callable[[Array], Array]:
        """The function from (n, d) states to the (n, J) values φ(states)·weightsᵀ."""

    def sweep(self, weights: Array, columns: int) -> Sweep:
        """Start a pass with `weights` of shape (at most `columns`, J, M)."""


@cache
def _embedding(dtype: str) -> Compiled:
    @compiled(reads("f8", 2), reads("f8", 2), writes(dtype, 2), variant=dtype)
    def embed(states: Array, axes: Array, out: Array) -> None:
        for i in range(len(states)):
            column = 0
            for axis in range(states.shape[1]):
                unit = (states[i, axis] - axes[axis, 0]) * axes[axis, 1]
                scale = axes[axis, 2]
                if axes[axis, 3]:
                    out[i, column] = scale / (2 * math.pi) * math.cos(2 * math.pi * unit)
                    out[i, column + 1] = scale / (2 * math.pi) * math.sin(2 * math.pi * unit)
                    column += 2
                elif axes[axis, 4]:
                    for k in range(int(axes[axis, 4])):
                        off = unit * (axes[axis, 4] - 1) - k
                        out[i, column] = scale * math.sqrt(0.5) if -0.5 < off < 0.5 else 0.0
                        column += 1
                else:
                    out[i, column] = scale * (min(max(unit, 0.0), 1.0) - 0.5)
                    column += 1

    return embed


@dataclass(frozen=True, eq=False)
class KernelFeatures:
    """φ(s) = k(s, centers), computed in `precision`. States and centres are in the box's units."""

    box: Box
    kernel: Kernel
    centers: Array
    precision: str = "float64"

    def __reduce__(self) -> Any:  # leave the cached layouts behind
        return type(self), (self.box, self.kernel, self.centers, self.precision)

    @property
    def size(self) -> int:
        return len(self.centers)

    def spans(self, other: Features) -> bool:
        same_kernel = isinstance(other, KernelFeatures) and other.kernel == self.kernel
        return same_kernel and np.array_equal(self.centers, getattr(other, "centers", ()))

    def widened(self) -> "KernelFeatures":
        return self if self.precision == "float64" else replace(self, precision="float64")

    @cached_property
    def _axes(self) -> Array:
        box = self.box
        scales = self.kernel.scales(box.dim)
        return np.column_stack([box.low, 1 / box.width, scales, box.wraps, box.categories])

    @cached_property
    def _width(self) -> int:
        return int(np.maximum(self.box.categories, 1).sum()) + len(self.box.periodic)

    def embed(self, states: Array) -> Array:
        """Points whose squared Euclidean distance is the argument of the kernel's profile.

        A periodic axis becomes a circle in the plane, which keeps every kernel positive definite.
        Categories become the corners of a simplex, as far apart as the ends of another axis.
        """
        out = np.empty((len(states), self._width), self.precision)
        _embedding(self.precision)(states, self._axes, out)
        return out

    @cached_property
    def _points(self) -> Array:
        return self.embed(self.centers)

    @cached_property
    def _columns(self) -> Array:
        return fused.padded(self._points.T, self.precision)

    @cached_property
    def _loops(self) -> fused.Loops:
        return fused.loops(self.kernel.formula, self.precision)

    def matrix(self, states: Array) -> Array:
        """The (n, M) kernel matrix itself, for a few states, on the CPU."""
        out = np.empty((len(states), self.size))
        self._loops.matrix(self.embed(states), self._columns, out)
        return out

    def transposed(self, states: Array) -> Array:
        """The (M, n) transpose of `matrix`. Its vectors run along states, for very few centres."""
        out, columns = np.empty((self.size, len(states))), self.embed(states).T
        self._loops.matrix(self._points, fused.padded(columns, self.precision), out)
        return out

    def evaluator(self, weights: Array) -> Callable[[Array], Array]:
        if gpu := devices.gpu():
            return gpu.evaluator(self, weights)
        laid_out = fused.padded(weights, self.precision, staggered=True)

        def evaluate(states: Array) -> Array:
            out = np.empty((len(states), len(weights)))
            self._loops.evaluate(self.embed(states), self._columns, laid_out, out)
            return out

        return evaluate

    def sweep(self, weights: Array, columns: int) -> Sweep:
        if gpu := devices.gpu():
            return gpu.sweep(self, weights, columns)
        return _KernelSweep(self, weights, columns)


class _KernelSweep:
    def __init__(self, features: KernelFeatures, weights: Array, columns: int) -> None:
        self._features = features
        self._weights, self._partial = (
            fused.padded(array, features.precision, staggered=True)
            for array in (weights, np.zeros((columns, *weights.shape[1:])))
        )
        self._sums = np.zeros(self._partial.shape)

    def add(self, states: Array, mix: Mix, targets: Array) -> Array:
        features = self._features
        residuals = np.array(targets, dtype=np.float64, order="C")
        features._loops.sweep(
            features.embed(states),
            features._columns,
            mix.order(),
            *mix,
            self._weights,
            residuals,
            self._partial,
            self._sums,
        )
        return residuals

    def sums(self) -> Array:
        return self._sums[..., : self._features.size]
