"""The grid basis: the same kernel ridge problem, at a cost per sample that ignores its size.

The kernel is replaced by its cubic-spline interpolant on a grid, k(s, s′) ≈ φ(s)ᵀ·K·φ(s′). Equation
8 then needs only Σφφᵀ, which is sparse, and Σφy. One pass gathers both. The solver then runs on
the head, and never sees a sample.
"""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy.linalg import cholesky, solve_triangular

from distampi.core.batch import Batch, Samples
from distampi.core.errors import DivergenceError, SettingsError
from distampi.core.spaces import Array, Box, Domain
from distampi.core.spec import FROM_NUMPY, Spec
from distampi.rkhs.actions import OneHot, action_count
from distampi.rkhs.basis import RESOLUTION, Coarse, Fit, inner, statistical_error
from distampi.rkhs.function import QFunction
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.krylov import gmres
from distampi.rkhs.lattice import Lattice, Modes
from distampi.rkhs.splines import Moments, SplineFeatures

MOST_AXES = 3
#: What the grid may add to a fit, as a share of its statistical error.
_GRID_ERROR = 0.014
#: The numbers that GMRES may keep, and how often it starts again.
_KRYLOV_NUMBERS, _RESTARTS = 2**24, 20
#: Its fewest and its most steps before that.
_SHALLOW, _DEEP = 40, 600

Gram = Callable[[Array], Array]


class Grid(Spec):
    """Q is a cubic spline on a regular grid, for up to 3 axes of states and finite actions.

    `cells` is their number per axis; left out, it follows from the kernel, λ and n. `tolerance`
    is the solver's error as a share of the statistical error.
    """

    kind: Literal["grid"] = "grid"
    cells: Annotated[PositiveInt | tuple[PositiveInt, ...] | None, FROM_NUMPY] = None
    tolerance: PositiveFloat | None = None

    #: It is even over the box, and runs on CPUs only. It has no centres, and works in float64.
    regular: ClassVar[bool] = True
    centers: ClassVar[None] = None
    action_centers: ClassVar[None] = None
    count: ClassVar[int] = 0
    precision: ClassVar[str] = "float64"

    @staticmethod
    def obstacle(kernel: Kernel | None, domain: Domain) -> str | None:
        """Why a grid cannot be used, if it cannot."""
        if domain.states.dim > MOST_AXES:
            return f"takes up to {MOST_AXES} axes of states, not {domain.states.dim}"
        if isinstance(domain.actions, Box):
            return "takes finite actions only"
        if domain.states.categories.any():
            return "takes no categorical axis of more than two values"
        if kernel and not kernel.has_spectrum:
            return f"needs {type(kernel).__name__}.spectrum, the Fourier transform of its profile"
        return None

    def narrowed(self) -> Self:
        return self

    def completed(
        self, domain: Domain, kernel: Kernel, ridge: float, n: int, density: float
    ) -> Self:
        """With its cells, for n samples from a τ of this peak density."""
        dim, share = domain.states.dim, density / action_count(domain)
        cells = np.atleast_1d(self.cells or resolution(kernel, dim, ridge / share, n * share))
        if not self.cells:  # with a node at each whole number, the splines are exact
            whole = domain.states.whole
            cells[whole] = np.minimum(cells[whole], domain.states.width[whole])
        if len(cells) not in (1, dim):
            raise SettingsError(
                f"Grid.cells has {len(cells)} entries; give one, or one per axis ({dim})."
            )
        return self.replace(cells=tuple(np.broadcast_to(cells, dim).tolist()))

    def _nodes(self, domain: Domain) -> float:
        return action_count(domain) * math.prod(c + 3.0 for c in np.atleast_1d(self.cells or 0))

    def memory(self, domain: Domain, threads: int = 2) -> float:
        """The bytes of each thread's moments and queues, their sums, and the FFTs."""
        dim = domain.states.dim
        return (
            8
            * self._nodes(domain)
            * ((threads + 3) * 8 * 7 ** (dim - 1) + threads * 16 * (dim + 2) + 8 * 2**dim + 20)
        )

    def seconds(self, domain: Domain, n: int) -> float:
        """Roughly one fit's, on one core."""
        row, node = ((15, 1000), (30, 3000), (200, 6000))[domain.states.dim - 1]
        return 1e-9 * (n * row + self._nodes(domain) * node)


def _spectrum(kernel: Kernel, dim: int) -> tuple[Array, Array]:
    """Frequencies in the kernel's own scale, and the variance of a mode of the cube at each."""
    frequency = np.geomspace(1e-2, 1e6, 1600)
    return frequency, kernel.spectrum(frequency**2, dim) / np.maximum(kernel.scales(dim), 1).prod()


def ridge_for(kernel: Kernel, dim: int, freedom: float) -> float:
    """The λ that leaves a fit on the unit cube about so many degrees of freedom."""
    frequency, spectrum = _spectrum(kernel, dim)
    ball = math.pi ** (dim / 2) / math.gamma(dim / 2 + 1) * (frequency / (2 * math.pi)) ** dim
    return float(np.interp(freedom, ball * np.maximum(kernel.scales(dim), 1).prod(), spectrum))


def resolution(kernel: Kernel, dim: int, ridge: float, n: float) -> tuple[int, ...]:
    """The cells per axis that make the grid's error negligible. `ridge` and `n` are per action.

    A fit keeps the share θ = S/(S + λ) of each frequency, where S is the kernel's spectrum. Noise
    arrives there with the variance θ²/n, and a signal that the kernel expects with θ²·S. Splines
    miss a known share of each frequency, and all of those past their Nyquist frequency.
    """
    scales, (frequency, spectrum) = kernel.scales(dim), _spectrum(kernel, dim)
    noise = (spectrum / (spectrum + ridge)) ** 2 * frequency**dim
    both = noise * (1 + spectrum * max(1 / ridge, n))
    for nyquist in frequency[400::4]:
        missed = np.minimum(frequency / np.maximum(2 * nyquist - frequency, nyquist), 1) ** 4
        if 2 * both @ missed**2 <= _GRID_ERROR**2 * noise.sum():
            break
    return tuple(math.ceil(nyquist * scale / math.pi) + 2 for scale in scales)


def _marginals(features: SplineFeatures, pilot: Batch) -> list[Array]:
    """τ's density along each axis, in a few bins, and kept off zero."""
    unit = features.box.to_unit(pilot.states)
    return [np.histogram(axis, 16, (0, 1), density=True)[0] + 1e-3 for axis in unit.T]


class GridBasis:
    """Weights are those of the interpolated kernel at the nodes; K turns them into coefficients."""

    kind = "grid"
    one_pass = strict = True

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
        counts = np.bincount(actions.space.index(pilot.actions), minlength=actions.size)
        self._shares = np.maximum(counts, 1)[:, None] / pilot.n
        seen = self._shares * self._modes.variances
        self._diagonal = seen + ridge
        self.freedom = float(np.sum(seen / self._diagonal))
        self.dimension = float(np.sum((seen / self._diagonal) ** 2))
        self._last = np.zeros((actions.size, features.size))

    def function(self, weights: Array, offset: float) -> QFunction:
        self._last = weights
        return QFunction(self.features, self.actions, self._lattice(weights), offset)

    def weights(self, q: QFunction) -> Array:
        """Those of the last fit: a function holds only coefficients, and K cannot be inverted."""
        return self._last

    def coefficients(self, weights: Array) -> Array:
        return self._lattice(weights)

    def penalty(self, weights: Array) -> Array:
        return weights

    def _moments(self, samples: Samples, shift: float = 0.0) -> tuple[Gram, Array, float]:
        """G, Φᵀy/n and the mean y², for y = targets − shift."""
        features, n = self.features, samples.n
        first, second, squares = samples.sum(_moment_sums, features, self.actions, shift)
        return features.gram(second, n), features.adjoint(first) / n, squares / n

    def regress(self, samples: Samples, start: QFunction, *, centred: bool) -> Fit:
        # The targets are summed about the last offset, so that it cannot swamp their spread.
        gram, moment, square = self._moments(samples, start.offset)
        mean, least = float(moment.sum()), 1e-15 * square  # the splines add up to one
        ones = gram(np.ones_like(moment))
        weight = float(ones.sum())
        move = mean / weight if centred else -start.offset
        moment -= move * ones
        square += move * (move * weight - 2 * mean)
        offset, weights = start.offset + move, self._last * (square > least)
        # Rows' weights slow the solver only where they are slight, and the next fit goes on there.
        weighted = weight < 1 - 1e-9 and not self.strict
        for attempt in range(_RESTARTS):  # the goal depends on the noise, which the fit reveals
            coefficients = self._lattice(weights)
            left = moment - gram(coefficients)
            variance = max(square - inner(coefficients, moment + left), least)
            error = statistical_error(self, variance, samples.n)
            goal = max(self.tolerance * error, 10 * RESOLUTION * math.sqrt(max(square, least)))
            change = np.zeros_like(left)
            if not (weighted and attempt):
                depth = _SHALLOW if weighted else _DEEP
                change = self._solve(gram, left - self.ridge * weights, goal, depth=depth)
            if not change.any():
                q = self.function(
                    weights, offset + (float(left.sum()) / weight if centred else 0.0)
                )
                return Fit(q, math.sqrt(variance), error, inner(coefficients, weights))
            weights = weights + change
        raise DivergenceError(
            f"The grid's regression with λ = {self.ridge:.3g} could not be solved to its "
            "tolerance. Use a larger ridge, or Nystrom."
        )

    def _solve(
        self, gram: Gram, side: Array, goal: float = 0.0, drop: float = 1e-9, depth: int = _DEEP
    ) -> Array:
        """(G·K + λ)⁻¹·side, or zero if `side` is within `goal` already.

        Made symmetric for conjugate gradients, the system would square the modes' misfit to K.
        GMRES takes it as it is. Its residual is a function's norm, and bounds the error in Q.
        """
        modes, root = self._modes, np.sqrt(self._shares)

        def weights(y: Array) -> Array:
            return modes.backward(y.reshape(side.shape) * root / self._diagonal)

        def apply(y: Array) -> Array:
            x = weights(y)
            return (modes.measure(gram(self._lattice(x)) + self.ridge * x) / root).ravel()

        target = (modes.measure(side) / root).ravel()
        if (norm := float(np.linalg.norm(target))) <= goal:
            return np.zeros_like(side)
        depth = int(np.clip(_KRYLOV_NUMBERS // side.size, _SHALLOW, depth))
        return weights(gmres(apply, target, max(drop * norm, goal / 2), depth, restarts=1))

    def preconditioner(self, samples: Samples) -> Callable[[Array], Array]:
        """The inverse itself: a solve on the head costs less than a pass.

        A fit is accepted only after a change below the noise, so this share of it is negligible.
        """
        gram = self._moments(samples)[0]
        drop = np.clip(0.1 * self.tolerance * statistical_error(self, 1.0, samples.n), 1e-6, 1e-3)
        return lambda side: self._solve(gram, side, drop=drop)

    def coarse(self, count: int) -> Coarse:
        """The span of the modes of the largest variance."""
        variances = self._modes.variances
        top = np.argsort(-variances, kind="stable")[:count]
        top = top[variances[top] > 1e-11 * variances.max()]
        vectors = np.zeros((len(top), self.features.size))
        vectors[np.arange(len(top)), top] = variances[top] ** -0.5
        vectors = self._modes.backward(vectors)
        parts = np.array_split(vectors, len(top) // 16 + 1)
        images = np.vstack([self._lattice(part) for part in parts])
        root = cholesky(vectors @ images.T + 1e-4 * np.eye(len(top)), lower=True)
        vectors, images = (solve_triangular(root, part, lower=True) for part in (vectors, images))
        return Coarse(vectors, images, self.features.evaluator(images))

    def resolves(self, weights: Array, error: float) -> bool:
        return True

    def widen(self) -> bool:
        return False


def _moment_sums(
    batches: Iterable[Batch], features: SplineFeatures, actions: OneHot, shift: float
) -> tuple[Array, Array, float]:
    moments, squares = Moments(features, actions.size, second=True), 0.0
    for batch in batches:
        blocks = actions.space.index(batch.actions)
        squares += moments.add(batch.states, blocks, batch.targets, shift, batch.weights)
    return *moments.sums(), squares
