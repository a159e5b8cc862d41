"""Policy evaluation for m = ∞ (Algorithm 2): regularised LSTD and BRM, from one-step transitions.

Their closed forms square the condition number and need (M·A)² moments. Here each is a larger but
plain linear system in three functions: Q itself (w), the regression ĥ of its backup (h), and a
multiplier (u). With D = Σ g·φφ′ᵀ/n, and x = (w, h, u), row i reads

    Σⱼ gram[i, j]·C·xⱼ + λP·xᵢ = backed[i]·(b + D·w) + [i = 0]·Dᵀ·Σⱼ pulled[j]·xⱼ.

One fused pass over the samples applies it, so it is solved by a Krylov method, like equation 8.
"""

import math
from collections.abc import Iterable
from typing import ClassVar, Literal

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import with_next_policy
from distampi.core.batch import Batch, Samples
from distampi.core.errors import DivergenceError
from distampi.core.spaces import Array
from distampi.core.spec import Spec
from distampi.data.source import Labelling
from distampi.evaluation.coupling import Coupling, System
from distampi.rkhs.actions import ActionFeatures
from distampi.rkhs.basis import RESOLUTION, Basis, Fit, inner
from distampi.rkhs.features import Features, Mix
from distampi.rkhs.function import QFunction
from distampi.rkhs.krylov import TRUSTED_DROP, minimal_residual

#: The Krylov vectors kept before a restart, and the restarts allowed.
DEPTH, _RESTARTS = 80, 12
#: In float32, so many steps without progress mean that rounding has taken over.
_FLOAT32_PATIENCE = 6
#: float64's error for each unit of the coefficients' norm, and the most of it, as a share of Q,
#: that an answer may carry.
_ROUNDING, _MOST_LOST = 2e-15, 1e-4


class FixedPoint(Spec):
    """What LSTD and BRM share: all but the coefficients of their system."""

    system: ClassVar[System]
    one_pass: ClassVar[bool] = False
    rollout_steps: ClassVar[int] = 1

    @property
    def horizon(self) -> float:
        return math.inf

    def labelling(self, policy: Policy) -> Labelling:
        columns = (
            "states",
            "actions",
            "targets",
            "discounts",
            "next_states",
            "next_policy",
            "next_points",
        )
        return Labelling(policy, with_next_policy, columns)

    def fit(
        self, basis: Basis, samples: Samples, start: QFunction, probes: Batch, *, centred: bool
    ) -> Fit:
        """Evaluate the policy that labelled `samples`. Errors are measured at `probes`."""
        offset = 0.0
        if centred:  # shrink towards the offset that the policy is heading for, not towards zero
            total, errors, leaks, count = samples.head(20_000).sum(_offset_sums, start)
            offset = total / count + errors / leaks
        coupling = Coupling(self.system, basis, samples)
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


def _following(batch: Batch) -> Array:
    return batch.next_points if len(batch.next_points) else batch.next_states


def _expected(batch: Batch, rows: Array) -> Array:
    """The discounted mean, under the policy, of a function's rows at the next states."""
    return batch.discounts * np.einsum("nj,nj->n", rows, batch.next_policy)


def _offset_sums(batches: Iterable[Batch], q: QFunction) -> tuple[float, ...]:
    sums = np.zeros(4)
    for batch in batches:
        here = q(batch.states, batch.actions)
        there = _expected(batch, q.rows(_following(batch))) + batch.discounts * q.offset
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
        backup = _expected(batch, following(_following(batch)))
        if offset is not None:
            backup += batch.targets - (1 - batch.discounts) * offset
        targets = system.backed[:, None] * backup
        residuals = here.add(batch.states, actions.mix(batch.actions), targets)
        pulled = batch.discounts * (unmix @ (targets - residuals))
        there.add(_following(batch), Mix.of(batch.next_policy), pulled[None])
        squares += inner(residuals[1], residuals[1])
    sums = here.sums().copy()
    sums[0] += there.sums()[0]
    return sums, squares
