"""The grid basis: the same kernel ridge problem, at a cost per sample that ignores its size.

The kernel is replaced by its cubic-spline interpolant on a grid, k(s, s′) ≈ B(s)ᵀ·K·B(s′). Then
φ = K·B and P = K, just as with Nyström centres at the nodes. But C = K·(ΣBBᵀ/n)·K has a sparse
middle, which one pass gathers. The solver then runs on the head, and never sees a sample.
"""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy.linalg import cholesky, solve_triangular

from distampi.batch import Batch, Samples
from distampi.compiling import compiled, reads, writes
from distampi.rkhs.actions import OneHot
from distampi.rkhs.basis import Coarse, Equations, Residual
from distampi.rkhs.function import QFunction
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.lattice import Lattice, Modes
from distampi.rkhs.ridge import inner
from distampi.rkhs.splines import FIRST, SECOND, SplineFeatures
from distampi.spaces import Array
from distampi.spec import FROM_NUMPY, Spec

MOST_AXES = 3
#: What the grid may add to a fit, as a share of its statistical error.
_GRID_ERROR = 0.008
#: Below this share of the largest, a mode's variance is lost in the FFT's rounding.
_FLOOR = 1e-14


class Grid(Spec):
    """Q is a cubic spline on a regular grid, for up to 3 axes of states and finite actions.

    `cells` is their number per axis; left out, it follows from the kernel, λ and n. `tolerance`
    is the solver's error as a share of the statistical error.
    """

    kind: Literal["grid"] = "grid"
    cells: Annotated[PositiveInt | tuple[PositiveInt, ...] | None, FROM_NUMPY] = None
    tolerance: PositiveFloat | None = None


def resolution(kernel: Kernel, dim: int, ridge: float, n: float) -> tuple[int, ...]:
    """The cells per axis that make the grid's error negligible. `ridge` and `n` are per action.

    A fit keeps the share θ = S/(S + λ) of each frequency, where S is the kernel's spectrum. Noise
    arrives there with the variance θ²/n, and a signal that the kernel expects with θ²·S. Splines
    miss a known share of each frequency, and all of those past their Nyquist frequency.
    """
    scales = kernel.scales(dim)
    frequency = np.geomspace(1e-2, 1e6, 1600)
    spectrum = kernel.spectrum(frequency**2, dim) / np.prod(np.maximum(scales, 1.0))
    noise = (spectrum / (spectrum + ridge)) ** 2 * frequency**dim
    both = noise * (1 + spectrum * max(1 / ridge, n))
    for nyquist in frequency[400::4]:
        missed = np.minimum(frequency / np.maximum(2 * nyquist - frequency, nyquist), 1) ** 4
        if 2 * both @ missed**2 <= _GRID_ERROR**2 * noise.sum():
            break
    return tuple(math.ceil(nyquist * scale / math.pi) + 2 for scale in scales)


def _marginals(features: SplineFeatures, pilot: Batch) -> list[Array]:
    """τ's density along each axis, in a few bins, and kept off zero."""
    unit = (pilot.states - features.box.low) / features.box.width
    unit = np.where(features.box.wraps, unit % 1, np.clip(unit, 0, 1))
    return [np.histogram(axis, 16, (0, 1), density=True)[0] + 1e-3 for axis in unit.T]


class GridBasis:
    """Weights are those of the interpolated kernel at the nodes; K turns them into coefficients."""

    kind = "grid"
    one_pass = True
    patience = 2000

    def __init__(
        self,
        features: SplineFeatures,
        actions: OneHot,
        kernel: Kernel,
        ridge: float,
        pilot: Batch,
        tolerance: float,
    ) -> None:
        self.features, self.actions = features, actions
        self.ridge, self.tolerance = ridge, tolerance
        self._lattice = Lattice(features, kernel)
        self._modes = Modes(features, kernel, self._lattice, _marginals(features, pilot))
        shares = np.bincount(actions.space.index(pilot.actions), minlength=actions.size) / pilot.n
        variances = self._modes.variances + _FLOOR * self._modes.variances.max()
        seen = shares[:, None] * variances
        self._diagonal = (seen + ridge) * variances
        self._kept = seen / (seen + ridge)
        self._last = np.zeros((actions.size, features.size))
        self._shift = 0.0

    @property
    def dimension(self) -> float:
        return float(np.sum(self._kept**2))

    @property
    def freedom(self) -> float:
        return float(np.sum(self._kept))

    def function(self, weights: Array, offset: float) -> QFunction:
        self._last, self._shift = weights, offset
        return QFunction(self.features, self.actions, self._lattice(weights), offset)

    def weights(self, q: QFunction) -> Array:
        """Those of the last fit: a function holds only coefficients, and K cannot be inverted."""
        return self._last

    def coefficients(self, weights: Array) -> Array:
        return self._lattice(weights)

    penalty = coefficients

    def equations(self, samples: Samples, *, centred: bool) -> Equations:
        # Targets are summed about the last offset, so that a large one cannot swamp their spread.
        first, second, squares = samples.sum(_moment_sums, self.features, self.actions, self._shift)
        stencils, moment = self.features.stencils(second), self.features.adjoint(first)
        stencils /= samples.n
        return _Moments(
            self._lattice, stencils, moment / samples.n, squares / samples.n, self._shift, centred
        )

    def precondition(self, gradient: Array) -> Array:
        return self._modes.backward(self._modes.forward(gradient) / self._diagonal)

    def coarse(self, count: int) -> Coarse:
        """The span of the modes of the largest variance."""
        variances = self._modes.variances
        top = np.argsort(-variances, kind="stable")[:count]
        top = top[variances[top] > 1e-11 * variances.max()]
        vectors = np.zeros((len(top), self.features.size))
        vectors[np.arange(len(top)), top] = variances[top] ** -0.5
        vectors = self._modes.backward(vectors)
        images = np.vstack(
            [self._lattice(part) for part in np.array_split(vectors, len(top) // 16 + 1)]
        )
        root = cholesky(vectors @ images.T + 1e-4 * np.eye(len(top)), lower=True)
        vectors, images = (solve_triangular(root, part, lower=True) for part in (vectors, images))
        return Coarse(vectors, self.features.evaluator(images))

    def rounding(self, weights: Array) -> float:
        return 0.0

    def widen(self) -> bool:
        return False

    def sharpen(self, samples: Samples) -> None:
        pass


def _moment_sums(
    batches: Iterable[Batch], features: SplineFeatures, actions: OneHot, shift: float
) -> tuple[Array, Array, float]:
    first, second = (features.moments(actions.size, powers) for powers in (FIRST, SECOND))
    squares = 0.0
    for batch in batches:
        blocks = actions.space.index(batch.actions)
        squares += features.deposit(batch.states, blocks, batch.targets, shift, first, second)
    return first, second, squares


@compiled(reads("f8", 7), reads("f8", 4), writes("f8", 4))
def _apply_stencils(stencils: Array, padded: Array, out: Array) -> None:
    for j, x, y in np.ndindex(out.shape[:3]):
        for z in range(out.shape[3]):
            total = 0.0
            for a in range(stencils.shape[4]):
                for b in range(stencils.shape[5]):
                    row = 0.0
                    for c in range(7):
                        row += stencils[j, x, y, z, a, b, c] * padded[j, x + a, y + b, z + c]
                    total += row
            out[j, x, y, z] = total


class _Moments:
    """The normal equations from one pass's sums, which were taken of the targets less `shift`."""

    def __init__(
        self,
        lattice: Lattice,
        stencils: Array,
        moment: Array,
        mean_square: float,
        shift: float,
        centred: bool,
    ) -> None:
        self._lattice = lattice
        ones = [1] * (MOST_AXES - len(lattice.nodes))  # the compiled loop always has three axes
        self._shape = (len(stencils), *ones, *lattice.nodes)
        self._stencils = stencils.reshape(*self._shape, *ones, *[7] * len(lattice.nodes))
        self._margins = [(0, 0)] * (1 + len(ones)) + [(3, 3)] * len(lattice.nodes)
        self._density = self._gram(np.ones_like(moment))  # the splines add up to one
        mean = float(moment.sum())
        move = mean if centred else -shift
        self.offset = shift + move
        self._moment = moment - move * self._density
        self._mean_square = mean_square - 2 * move * mean + move**2
        self._least = 1e-15 * mean_square

    def _gram(self, coefficients: Array) -> Array:
        out = np.empty(self._shape)
        _apply_stencils(
            self._stencils, np.pad(coefficients.reshape(self._shape), self._margins), out
        )
        return out.reshape(coefficients.shape)

    def residual(self, weights: Array) -> Residual:
        coefficients = self._lattice(weights)
        left = self._moment - self._gram(coefficients)
        mean_square = self._mean_square - inner(coefficients, self._moment + left)
        return Residual(self._lattice(left), float(left.sum()), max(mean_square, self._least))

    def product(self, direction: Array) -> tuple[Array, float, Array]:
        coefficients = self._lattice(direction)
        mean = inner(self._density, coefficients)
        return self._lattice(self._gram(coefficients)), mean, coefficients
