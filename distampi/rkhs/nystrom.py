"""The Nyström basis: the kernel at M centres, shared by all actions."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from scipy.linalg import lapack, solve_triangular

from distampi.core.batch import Batch, Samples
from distampi.core.errors import DivergenceError
from distampi.core.spaces import Array, Box, Domain
from distampi.core.spec import Spec
from distampi.rkhs import devices
from distampi.rkhs.actions import ActionFeatures
from distampi.rkhs.basis import Coarse, Fit, Precision, inner, statistical_error
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.preconditioner import FLOAT32_FLOOR, JITTER, Preconditioner
from distampi.rkhs.ridge import Inverse, Iterate, Residual, descend

#: The error of a sum of kernels in float32, for each unit of the weights' norm.
_FLOAT32_ERROR = 1e-7
_RESTARTS = 10
#: Up to so many kernel values in a pass, the literal algorithm solves to rounding error.
_SMALL_PASS = 4_000_000
_TOLERANCE, _EXACT = 0.1, 1e-7


def _count_or_states(value: Any) -> Any:
    array = np.asarray(value)
    if array.ndim and (array.ndim != 2 or not array.size):
        raise ValueError(f"give a count or an (M, d) array of states; got the shape {array.shape}.")
    if array.ndim and not np.isfinite(array.astype(float)).all():
        raise ValueError("the states hold NaN or infinity.")
    return array.tolist()


Centers = Annotated[
    PositiveInt | tuple[tuple[float, ...], ...] | None, BeforeValidator(_count_or_states)
]


class Nystrom(Spec):
    """Q is a sum of kernels at `centers`: a count M, or an (M, d) array of states.

    `tolerance` is the solver's error as a share of the statistical error. `precision` fixes the
    arithmetic; left out, it is float32 until rounding would exceed the tolerance.
    `action_centers` is the number of centres on each axis of continuous actions.
    """

    kind: Literal["nystrom"] = "nystrom"
    centers: Centers = None
    action_centers: Annotated[int, Field(ge=2, le=64)] | None = None
    tolerance: PositiveFloat | None = None
    precision: Precision | None = None
    regular: ClassVar[bool] = False

    @property
    def count(self) -> int:
        """M."""
        return len(self.centers) if isinstance(self.centers, tuple) else self.centers or 0

    def narrowed(self) -> Self:
        """In float32, unless its precision was given."""
        return self if self.precision else self.replace(precision="float32")

    def completed(self, domain: Domain, n: int, size: int, *, literal: bool) -> Self:
        """With every setting, for n samples for which `size` centres would do."""
        chosen = self if self.centers else self.replace(centers=size)
        if isinstance(domain.actions, Box) and not chosen.action_centers:
            chosen = chosen.replace(action_centers={1: 12, 2: 7, 3: 5}[domain.actions.quantity.dim])
        small = literal and n * chosen.count <= _SMALL_PASS
        if small and not chosen.precision:
            chosen = chosen.replace(precision="float64")
        exact = small and chosen.precision == "float64"
        return chosen.replace(tolerance=chosen.tolerance or (_EXACT if exact else _TOLERANCE))

    def seconds(self, domain: Domain, n: int) -> float:
        """Roughly one fit's, on one core: four passes, and the head's triangular solves."""
        return 1e-9 * (n * (100 + self.count) + 6 * self.count**2)


class NystromBasis:
    """Weights are the coefficients of k(·, centers), so P is the centres' kernel matrix."""

    kind = "nystrom"
    one_pass, strict = False, True

    def __init__(
        self,
        features: KernelFeatures,
        actions: ActionFeatures,
        ridge: float,
        pilot: Samples,
        *,
        tolerance: float,
        shared: bool,
        may_widen: bool,
        recurs: bool = False,
    ) -> None:
        """`pilot` is a sample of τ. τ never changes, so one factorisation serves the whole run.

        With `recurs`, every fit has the pilot's own pairs.
        """
        self.features, self.actions = features, actions
        self.ridge, self.tolerance = ridge, tolerance
        self._exact = features.widened()
        self._pilot, self._shared, self._may_widen = pilot, shared, may_widen
        self._recurs = recurs
        self._factor(pilot, shared)

    def _factor(self, sample: Samples, shared: bool) -> None:
        self._inverse: Inverse | None = None
        self._preconditioner = Preconditioner(
            self.features, self.actions, self.ridge, sample, shared=shared
        )

    def preconditioner(self, samples: Samples) -> Callable[[Array], Array]:
        return lambda gradient: self._preconditioner(gradient)  # `widen` may replace it

    @property
    def dimension(self) -> float:
        return self._preconditioner.dimension

    @property
    def freedom(self) -> float:
        return self._preconditioner.freedom

    def function(self, weights: Array, offset: float) -> QFunction:
        return QFunction(self.features, self.actions, weights, offset)

    def weights(self, q: QFunction) -> Array:
        shape = (self.actions.size, self.features.size)
        return (
            q.weights
            if q.weights.shape == shape and self.features.spans(q.features)
            else np.zeros(shape)
        )

    def coefficients(self, weights: Array) -> Array:
        return weights

    def regress(self, samples: Samples, start: QFunction, *, centred: bool) -> Fit:
        """The samples stay with the workers, and each step of the solver is one pass over them."""
        n, at = samples.n, Iterate(self.weights(start).copy())
        total, weight = (0.0, n) if self.strict and not centred else samples.sum(_total)
        offset = centred * total / weight

        def sweep(weights: Array, with_targets: bool) -> Residual:
            q = self.function(weights, offset)
            sums = samples.sum(_residual_sums, q, with_targets, weight < n)
            return Residual(*(total / n for total in sums))

        for attempt in range(_RESTARTS):
            if self._recurs and weight == n and not self._inverse:
                self._inverse = Inverse(
                    samples.sum(_feature_sums, self.function(at.weights, 0)) / n
                )
            inverse = self._inverse if weight == n else None  # it knows nothing of weights
            outcome = descend(self, sweep, self._preconditioner, at, n, offset, inverse)
            error = statistical_error(self, at.mean_square, n)
            # A first run from far off leaves its rounding in the weights, and a second removes it.
            coarse = self._may_widen and not self.resolves(at.weights, self.tolerance * error)
            if coarse and (not attempt or self.widen()):
                continue
            # Weights, or the lack of float64, slow the solver only in what hardly counts.
            patient = self.strict or (weight == n and self._may_widen)
            if outcome == "solved" or (outcome == "slow" and not patient):
                q = self.function(at.weights, offset + (at.mean * n / weight if centred else 0.0))
                return Fit(q, math.sqrt(max(at.mean_square, 0.0)), error, at.energy)
            if outcome == "slow" and not self.widen():  # these samples are unlike the pilot
                self._factor(samples.head(32 * at.weights.size), shared=False)
        raise DivergenceError(
            f"The ridge regression with λ = {self.ridge:.3g} could not be solved to its tolerance. "
            "Use a larger ridge, a shorter length scale or a rougher kernel."
        )

    def _at_centers(self, weights: Array) -> Array:
        return np.ascontiguousarray(self._exact.evaluator(weights)(self._exact.centers).T)

    def penalty(self, weights: Array) -> Array:
        if not weights.any():
            return np.zeros_like(weights)
        narrow = self.features.precision == "float32"
        floor = FLOAT32_FLOOR / self.ridge if narrow else JITTER * self.features.size
        return self._at_centers(weights) + floor * weights

    def coarse(self, count: int) -> Coarse:
        """The span of the centres that a pivoted Cholesky factorisation takes first."""
        candidates = replace(self._exact, centers=self._exact.centers[: 4 * count])
        factor, pivots, rank, _ = lapack.dpstrf(candidates.matrix(candidates.centers), tol=1e-10)
        chosen = pivots[: min(count, rank)] - 1
        unwhiten = solve_triangular(factor[: len(chosen), : len(chosen)], np.eye(len(chosen)))
        vectors = np.zeros((len(chosen), self.features.size))
        vectors[:, chosen] = unwhiten.T
        few = replace(self._exact, centers=self._exact.centers[chosen])
        return Coarse(vectors, vectors, lambda states: few.matrix(states) @ unwhiten)

    def resolves(self, weights: Array, error: float) -> bool:
        if self.features.precision == "float64":
            return True
        norm = math.sqrt(self.actions.shares @ np.sum(weights**2, axis=1))
        if (math.sqrt(FLOAT32_FLOOR) + _FLOAT32_ERROR) * norm <= error:  # a bound that is free
            return True
        # What the floor takes away, to first order and doubled, and the rounding of each sum.
        bias = 2 * self._at_centers(FLOAT32_FLOOR * self._preconditioner(weights))
        return (
            self.actions.shares @ np.mean(bias**2, axis=1) + (_FLOAT32_ERROR * norm) ** 2
            <= error**2
        )

    def widen(self) -> bool:
        if self.features.precision == "float64" or not self._may_widen:
            return False
        self.features = self._exact
        self._factor(self._pilot, self._shared)
        return True


def _total(batches: Iterable[Batch]) -> tuple[float, float]:
    """The targets' weighted sum, and that of the weights."""
    total = weight = 0.0
    for batch in batches:
        total += inner(batch.targets, batch.weights) if len(batch.weights) else batch.targets.sum()
        weight += batch.total_weight
    return float(total), weight


def _feature_sums(batches: Iterable[Batch], q: QFunction) -> Array:
    """Φᵀ1."""
    sweep = q.features.sweep(q.weights[None][:0], 1)
    for batch in batches:
        sweep.add(batch.states, q.actions.mix(batch.actions), np.ones((1, batch.n)))
    return sweep.sums()[0]


def _residual_sums(
    batches: Iterable[Batch], q: QFunction, with_targets: bool, weighted: bool = False
) -> tuple[Array, float, float]:
    """ΦᵀWe, ΣWe and ΣWe², where W holds the rows' weights, and e = targets − Q, or −Q."""
    if not weighted and (gpu := devices.gpu()):
        return gpu.residual_sums(batches, q, with_targets)
    sweep = q.features.sweep(q.weights[None], 1)
    total = squares = 0.0
    for batch in batches:
        mix = q.actions.mix(batch.actions)
        targets = batch.targets - q.offset if with_targets else np.zeros(batch.n)
        if weighted:
            roots = np.sqrt(batch.weights)
            mix, targets = mix._replace(weights=mix.weights * roots[:, None]), targets * roots
        residuals = sweep.add(batch.states, mix, targets[None])
        total += inner(residuals, roots) if weighted else residuals.sum()
        squares += inner(residuals, residuals)
    return sweep.sums()[0], total, squares
