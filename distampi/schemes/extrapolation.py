"""A shortcut through the γᵏ term, by solving for the rest of the way on a small sample.

If a backup took Q to F, then the value of F's policy is F + e, where e = γ·(v_F − v_Q)′ + γ·e′
and a prime means the mean at the next state. What the discount leaves of e is smooth, so the head
solves for it in a few coarse functions and a constant. With the constant alone, this is MacQueen's
extrapolation. The answer never depends on the small sample: e vanishes when F = Q.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from distampi.batch import Batch
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Feasible, with_next_policy, with_targets
from distampi.rkhs.basis import Basis
from distampi.rkhs.function import QFunction
from distampi.rkhs.krylov import gmres
from distampi.spaces import Array

#: The most coarse functions, over all actions, and the samples that each of them needs.
_FUNCTIONS, _SAMPLES_EACH = 320, 40


class Extrapolation:
    def __init__(self, basis: Basis, sketch: Batch, feasible: Feasible) -> None:
        self._sketch, self._feasible = sketch, feasible
        size = min(_FUNCTIONS, sketch.n // _SAMPLES_EACH, 2 * basis.freedom) / basis.actions.size
        coarse = basis.coarse(max(1, int(size)))
        self._images = coarse.images
        self._here, self._there = coarse.values(sketch.states), coarse.values(sketch.next_states)
        mix = basis.actions.mix(sketch.actions)
        self._mix = np.stack([mix.column(j) for j in range(basis.actions.size)])
        design = np.einsum("jn,nr->njr", self._mix, self._here).reshape(sketch.n, -1)
        gram = design.T @ design / sketch.n
        gram[np.diag_indices_from(gram)] += max(basis.ridge, 1e-12)
        self._factor, self._means = cho_factor(gram), design.mean(axis=0)

    def _fit(self, y: Array, damping: float) -> Array:
        """The coarse weights and the constant of a regression like the main one."""
        moment = (self._mix * (y - y.mean())) @ self._here / len(y)
        weights = damping * cho_solve(self._factor, moment.ravel(), check_finite=False)
        return np.append(weights, y.mean() - self._means @ weights)

    def __call__(self, before: Policy, after: Policy, damping: float) -> QFunction:
        """F + e. A `damping` below 1 shortens the horizon of all but the constant."""
        sketch, fitted = self._sketch, after.q
        assert isinstance(fitted, QFunction)
        old, new = (with_targets(sketch, p, self._feasible).targets for p in (before, after))
        policy = with_next_policy(sketch, after, self._feasible).next_policy
        discounts = sketch.discounts.copy()
        ceilings = [after.ceiling(sketch.next_states)] if after.ceiling else []
        for limit in (*(after.limits or ()), *ceilings):  # a value held at one does not follow e
            discounts[new == sketch.rewards + sketch.discounts * limit] = 0

        def following(e: Array) -> Array:
            rows = self._there @ e[:-1].reshape(len(self._mix), -1).T
            return discounts * (np.einsum("nj,nj->n", rows, policy) + e[-1])

        def system(e: Array) -> Array:
            return e - self._fit(following(e), damping)

        side, gamma = self._fit(new - old, damping), sketch.discounts.max()
        # The constant first: it can be so large that the rest would vanish in the tolerance.
        level = np.append(np.zeros(len(side) - 1), side[-1] / (1 - discounts.mean()))
        rest = side - system(level)
        e = gmres(system, rest, 1e-3 * (1 - gamma) * float(np.linalg.norm(rest)), depth=100)
        # The true rest obeys this bound. That of a sample whose system is near singular may not.
        bound = 1.1 * np.abs(new - old - (1 - discounts) * level[-1]).max() / (1 - gamma)
        reach = np.abs(following(e)).max()
        e = level + e * (bound / reach if reach > bound else 1.0)
        weights = e[:-1].reshape(len(self._mix), -1) @ self._images
        return fitted + replace(fitted, weights=weights, offset=float(e[-1]))
