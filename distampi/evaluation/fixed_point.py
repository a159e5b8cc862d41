"""Policy evaluation for m = ∞ (Algorithm 2): regularised LSTD and BRM, from one-step transitions.

Their closed forms square the condition number and need (M·A)² moments. Here each is a larger but
plain linear system in three functions: Q itself (w), the regression ĥ of its backup (h), and a
multiplier (u). With D = Σ g·φφ′ᵀ/n, and x = (w, h, u), row i reads

    Σⱼ gram[i, j]·C·xⱼ + λP·xᵢ = backed[i]·(b + D·w) + [i = 0]·Dᵀ·Σⱼ pulled[j]·xⱼ.

One fused pass over the samples applies it, so it is solved by a Krylov method, like equation 8.
"""

import math
from collections.abc import Callable, Iterable
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve, lu_factor, lu_solve

from distampi import machine
from distampi.batch import Batch, Samples
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import with_next_policy
from distampi.data.source import Labelling
from distampi.errors import DivergenceError
from distampi.rkhs.actions import ActionFeatures, OneHot
from distampi.rkhs.basis import RESOLUTION, Basis, Fit, inner
from distampi.rkhs.features import Features, Mix
from distampi.rkhs.function import QFunction
from distampi.rkhs.krylov import TRUSTED_DROP, minimal_residual
from distampi.spaces import Array
from distampi.spec import Spec

#: The Krylov vectors kept before a restart, and the restarts allowed.
DEPTH, _RESTARTS = 80, 12
#: In float32, so many steps without progress mean that rounding has taken over.
_FLOAT32_PATIENCE = 6
#: The most functions in the preconditioner's dense system, and the samples for each of them.
_COARSE, _SAMPLES_EACH = 1200, 24
#: float64's error for each unit of the coefficients' norm, and the most of it, as a share of Q,
#: that an answer may carry.
_ROUNDING, _MOST_LOST = 2e-15, 1e-4


class System(NamedTuple):
    gram: Array
    backed: Array
    pulled: Array


class FixedPoint(Spec):
    """What LSTD and BRM share: all but the coefficients of their system."""

    system: ClassVar[System]
    one_pass: ClassVar[bool] = False

    @property
    def horizon(self) -> float:
        return math.inf

    def labelling(self, policy: Policy) -> Labelling:
        columns = ("states", "actions", "targets", "discounts", "next_states", "next_policy")
        return Labelling(policy, 1, with_next_policy, columns)

    def fit(
        self, basis: Basis, samples: Samples, start: QFunction, probes: Batch, *, centred: bool
    ) -> Fit:
        """Evaluate the policy that labelled `samples`. Errors are measured at `probes`."""
        offset = 0.0
        if centred:  # shrink towards the level that the policy is heading for, not towards zero
            level, errors, leaks, count = samples.head(20_000).sum(_level_sums, start)
            offset = level / count + errors / leaks
        coupling = _Coupling(self.system, basis, samples)
        mix = basis.actions.mix(probes.actions)

        def values(x: Array) -> Array:
            flat = basis.coefficients(x.reshape(-1, x.shape[-1]))
            rows = basis.features.evaluator(flat)(probes.states).reshape(probes.n, 3, -1)
            own = sum(mix.column(j)[:, None] * rows[..., j] for j in range(basis.actions.size))
            return np.transpose(own) / math.sqrt(probes.n)

        def correction(x: Array, offset: float | None) -> tuple[Array, float]:
            coefficients = np.stack([basis.coefficients(part) for part in x])
            sums, squares = samples.sum(
                _residual_sums, self.system, basis.features, basis.actions, coefficients, offset
            )
            if not (math.isfinite(squares) and np.isfinite(sums).all()):
                raise DivergenceError("The targets overflowed. Scale the rewards down.")
            residual = np.stack(
                [
                    total / samples.n - basis.ridge * basis.penalty(part)
                    for total, part in zip(sums, x, strict=True)
                ]
            )
            return coupling.precondition(residual), math.sqrt(squares / samples.n)

        weights = basis.weights(start)
        x = np.stack([weights, weights, np.zeros_like(weights)])
        spread = math.sqrt(min(max(basis.dimension, coupling.dimension) / samples.n, 1.0))
        for _ in range(_RESTARTS):
            wanted, noise = correction(x, offset)
            # A tiny λ makes the coefficients huge, and their sums lose digits even in float64.
            scale = abs(offset) + float(np.linalg.norm(values(x)))
            lost = _ROUNDING * math.hypot(*(np.linalg.norm(basis.coefficients(part)) for part in x))
            floor = max(100 * RESOLUTION * scale, min(lost, _MOST_LOST * scale))
            goal = max(basis.tolerance * noise * spread, floor)
            patience = _FLOAT32_PATIENCE if basis.features.precision == "float32" else None
            change, solved = minimal_residual(
                lambda step: -correction(step, None)[0], wanted, values, goal, DEPTH, patience
            )
            x += change
            if not (solved and basis.resolves(x[0], goal)) and basis.widen():
                continue
            # After a large change, neither `noise` nor the recurrence's own residual holds.
            small = min(max(noise / 2, 2 * goal), goal / TRUSTED_DROP)
            if solved and np.linalg.norm(values(change)[0]) <= small:
                return Fit(
                    basis.function(x[0], offset),
                    noise,
                    noise * spread,
                    inner(basis.coefficients(x[0]), basis.penalty(x[0])),
                )
        raise DivergenceError(
            f"{type(self).__name__}'s linear system with λ = {basis.ridge:.3g} is too close to "
            "singular to solve. Use a larger ridge or n, or Rollout."
        )


class LSTD(FixedPoint):
    """Equation 9: minimise ‖Q − ĥ‖²ₙ + λ‖Q‖², where ĥ is the ridge regression of Q's backup."""

    kind: Literal["lstd"] = "lstd"
    system = System(
        gram=np.array([[1.0, -1, 0], [0, 1, 0], [-1, 1, 1]]),
        backed=np.array([0.0, 1, 0]),
        pulled=np.array([0.0, 0, 1]),
    )


class BRM(FixedPoint):
    """Minimise ‖Q − T̂Q‖²ₙ − ‖ĥ − T̂Q‖²ₙ + λ‖Q‖². The second term cancels the transitions' noise."""

    kind: Literal["brm"] = "brm"
    system = System(
        gram=np.array([[1.0, 0, 0], [0, 1, 0], [0, -1, 1]]),
        backed=np.array([1.0, 1, 0]),
        pulled=np.array([1.0, -2, 1]),
    )


def _expected(batch: Batch, rows: Array) -> Array:
    """The discounted mean, under the policy, of a function's rows at the next states."""
    return batch.discounts * np.einsum("nj,nj->n", rows, batch.next_policy)


def _level_sums(batches: Iterable[Batch], q: QFunction) -> tuple[float, ...]:
    sums = np.zeros(4)
    for batch in batches:
        here = q(batch.states, batch.actions)
        there = _expected(batch, q.rows(batch.next_states)) + batch.discounts * q.offset
        errors = batch.targets + there - here
        sums += here.sum(), errors.sum(), (1 - batch.discounts).sum(), batch.n
    return tuple(sums)


def _residual_sums(
    batches: Iterable[Batch],
    system: System,
    features: Features,
    actions: ActionFeatures,
    x: Array,
    offset: float | None,
) -> tuple[Array, float]:
    """The rows' right sides less their C terms, and Σ(T̂Q − ĥ)². With no offset, b is left out."""
    following = features.evaluator(x[0])
    here = features.sweep(np.tensordot(system.gram, x, 1), 3)
    there = features.sweep(x[:0], 1)
    unmix = np.linalg.solve(system.gram.T, system.pulled)
    squares = 0.0
    for batch in batches:
        backup = _expected(batch, following(batch.next_states))
        if offset is not None:
            backup += batch.targets - (1 - batch.discounts) * offset
        targets = system.backed[:, None] * backup
        residuals = here.add(batch.states, actions.mix(batch.actions), targets)
        pulled = batch.discounts * (unmix @ (targets - residuals))
        there.add(batch.next_states, Mix.of(batch.next_policy), pulled[None])
        squares += inner(residuals[1], residuals[1])
    sums = here.sums().copy()
    sums[0] += there.sums()[0]
    return sums, squares


def _coarse_moments(
    batches: Iterable[Batch], values: Callable[[Array], Array], actions: ActionFeatures
) -> tuple[Array, Array]:
    """n·C and n·D in the coarse functions, as dense matrices."""
    gram: Array | float = 0.0
    coupling: Array | float = 0.0
    for batch in batches:
        mix = actions.mix(batch.actions)
        here, there = values(batch.states), values(batch.next_states) * batch.discounts[:, None]
        if isinstance(actions, OneHot):  # most blocks of each row are zero, and are skipped
            own = [np.flatnonzero(mix.first == j) for j in range(actions.size)]
            gram += block_diag(*(here[rows].T @ here[rows] for rows in own))
            coupling += np.vstack(
                [_blocks(here[rows].T, there[rows], batch.next_policy[rows].T) for rows in own]
            )
        else:
            left = np.einsum("nj,nr->njr", mix.weights, here).reshape(batch.n, -1)
            right = np.einsum("nj,nr->njr", batch.next_policy, there).reshape(batch.n, -1)
            gram += left.T @ left
            coupling += left.T @ right
    return np.asarray(gram), np.asarray(coupling)


def _blocks(left: Array, right: Array, weights: Iterable[Array]) -> Array:
    """left·diag(weight)·right for each weight, side by side, skipping the rows of weight zero."""
    kept = ((np.flatnonzero(weight), weight) for weight in weights)
    return np.hstack([left[:, rows] @ (right[rows] * weight[rows, None]) for rows, weight in kept])


class _Coupling:
    """A two-level preconditioner for the system.

    The discount slows only the smooth functions down. For a few of those, the whole system is
    built densely from a subsample, whitened so that P = I. For the rest, D is left out.
    """

    def __init__(self, system: System, basis: Basis, samples: Samples) -> None:
        self._system, self._basis = system, basis
        budget = np.clip(round((samples.n * basis.features.size) ** (1 / 3)), 400, _COARSE)
        coarse = basis.coarse(max(1, budget // basis.actions.size))
        size = len(coarse.vectors) * basis.actions.size
        some = samples.head(_SAMPLES_EACH * size)
        gram, coupling = (
            m / some.n for m in some.sum(_coarse_moments, coarse.values, basis.actions)
        )
        dense = np.kron(system.gram, gram)
        dense[np.diag_indices(3 * size)] += basis.ridge
        dense[:, :size] -= np.kron(system.backed[:, None], coupling)
        dense[:size] -= np.kron(system.pulled, coupling.T)
        floor = max(basis.ridge, 1e-14)
        with machine.blas_threads(machine.cores()):
            self._coupled = lu_factor(dense, overwrite_a=True, check_finite=False)
            self._plain = cho_factor(gram + floor * np.eye(size), lower=True, check_finite=False)
        self._vectors, self._images = coarse.vectors, coarse.images
        self._fine = basis.preconditioner(samples)
        # How noise in b spreads into Q, by Hutchinson's estimate.
        noise = np.tril(self._plain[0]) @ np.random.default_rng(0).normal(size=(size, 8))
        noise = gram @ cho_solve(self._plain, noise)
        spread = lu_solve(self._coupled, np.kron(system.backed[:, None], noise))[:size]
        self.dimension = inner(spread, gram @ spread) / 8

    def _uncoupled(
        self, residual: Array, solve: Callable[[Array], Array], penalty: Callable[[Array], Array]
    ) -> Array:
        """Solve the system with D = 0, where it is triangular in the order h, w, u."""
        x, products = np.zeros_like(residual), np.zeros_like(residual)
        for i in (1, 0, 2):
            side = residual[i] - np.tensordot(self._system.gram[i], products, 1)
            x[i] = solve(side)
            if i != 2:
                products[i] = side - self._basis.ridge * penalty(x[i])  # C·xᵢ
        return x

    def precondition(self, residual: Array) -> Array:
        fine = self._uncoupled(residual, self._fine, self._basis.penalty)
        coarse = (residual @ self._images.T).reshape(3, -1)
        coupled = lu_solve(self._coupled, coarse.ravel(), check_finite=False).reshape(3, -1)
        plain = self._uncoupled(coarse, lambda side: cho_solve(self._plain, side), lambda x: x)
        return fine + (coupled - plain).reshape(3, -1, len(self._vectors)) @ self._vectors
