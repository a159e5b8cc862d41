"""Sup norms that involve (T_π)ᵐ, estimated from rollouts with Q* as a control variate.

Since E[r + γ·v*(s′)] = Q*(s, a), the rewards telescope out of equation 7:

    (T_π)ᵐQ − Q* = E[ Σₜ₌₁ᵐ⁻¹ γᵗ·(π·Q* + Ω − v*)(sₜ) + γᵐ·(v − v*)(sₘ) ].

What is left is as small as Q's own error, so few rollouts resolve an error far below the noise.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distampi.assessment.truth import probe_states
from distampi.bellman import rollouts
from distampi.bellman.backups import Backup, Greedy, Minimax
from distampi.bellman.policy import Policy, draw
from distampi.bellman.rollouts import consult
from distampi.core.spaces import Array, Box, Joint
from distampi.data.source import generator
from distampi.problems.protocol import Simulator
from distampi.rkhs.function import GivenQ

#: An endless rollout is cut where the discount has fallen to this.
_TAIL = 0.01
#: The pairs that each round of the search for the largest gap keeps, and its least rollouts.
_ROUNDS, _LEAST_PATHS = (128, 16, 1), 1024
_NEIGHBOURS = 32
_PAIRS, _CHECKED = 40_000, 8192
#: A mean Bellman residual of so many standard errors shows that Q* belongs to another backup.
_REJECTED = 6.0


class Estimate(NamedTuple):
    """A sup norm, its Monte Carlo standard error, and the mean of the signed gap under τ."""

    sup: float
    stderr: float
    mean: float


class Operators:
    """For one problem and its Q*, given as a function like `Solution.q`. `like` is any policy."""

    def __init__(
        self, simulator: Simulator, exact: Callable[..., Any], like: Policy, effort: int
    ) -> None:
        self._simulator, self._effort = simulator, effort
        self._rng = generator(0, "study")
        self._exact = exact
        self._q = GivenQ(self._finite, like.q.actions)
        self._states, self._actions, self._places, self._from_tau = self._pairs()
        plain = Minimax() if isinstance(simulator.domain.actions, Joint) else Greedy()
        own = [] if like.backup.limit == plain else [like.backup]
        #: The largest |reward| seen, and the mean Bellman residual of Q* in standard errors.
        self.reward_max, self._misfit, self._best = self._identify([*own, plain])

    def _finite(self, *pairs: Array) -> Array:
        """Q* may be −∞ or NaN at infeasible actions, which no policy takes."""
        return np.nan_to_num(self._exact(*pairs), posinf=0.0, neginf=0.0)

    @property
    def consistent(self) -> bool:
        """Whether Q* passes for a fixed point. All estimates here rest on that."""
        return self._misfit < _REJECTED

    def _pairs(self) -> tuple[Array, Array, Array, int]:
        """The probes' states and actions, both as points, and how many at the front are τ's own."""
        simulator, space = self._simulator, self._simulator.domain.actions
        count = max(64, _PAIRS // (2 if isinstance(space, Box) else space.n))
        states = probe_states(simulator, count)
        if isinstance(space, Box):
            actions = space.sample(len(states), self._rng)
            apart: Array = actions / space.width
        else:
            mask = simulator.feasible(states)
            rows, columns = np.nonzero(np.ones((len(states), space.n)) if mask is None else mask)
            states, actions, count = states[rows], space.action(columns), int(np.sum(rows < count))
            apart = columns * simulator.domain.states.dim  # further than any two states
        places = np.column_stack([states / simulator.domain.states.width, apart])
        return states, actions, places, count

    def _value(self, policy: Policy, states: Array) -> Array:
        return rollouts.values(policy, states, self._simulator.feasible(states))

    def _identify(self, backups: list[Backup]) -> tuple[float, float, Policy]:
        """Find the backup whose fixed point Q* is: a soft run may be judged by the hard Q*."""
        rows = self._simulator.transitions(_CHECKED, self._rng)
        here, fits = self._q(rows.states, rows.actions), []
        for policy in (Policy(self._q, backup) for backup in backups):
            residuals = rollouts.with_targets(rows, policy, self._simulator.feasible).targets - here
            # Without noise, an exact answer's own rounding must not count against it.
            noise = residuals.std() / math.sqrt(_CHECKED) + 1e-4 * np.abs(here).max() + 1e-300
            fits.append((float(abs(residuals.mean()) / noise), policy))
        bounds = self._simulator.domain.reward_range or rows.rewards
        return float(np.abs(bounds).max()), *min(fits, key=lambda fit: fit[0])

    def _rollouts(self, policy: Policy, steps: float, bonus: bool, pairs: Array) -> Array:
        """One sample of (T_π)ᵐQ − Q* for each listed pair."""
        simulator, rng, gamma = self._simulator, self._rng, self._simulator.domain.gamma
        states, actions = self._states[pairs], self._actions[pairs]
        total, alive = np.zeros(len(pairs)), np.arange(len(pairs))
        for t in range(1, self._length(steps) + 1):
            states, _, ended, _ = simulator.step(states, actions, rng)
            states, alive = states[~ended], alive[~ended]
            if not len(alive):
                break
            if t == steps:
                gain = self._value(policy, states)
            else:
                actions, weights, paid = consult(
                    policy,
                    states,
                    simulator.feasible(states),
                    lambda choice: (
                        choice.actions(draw(choice.decision.probs, rng)),
                        choice.expected_features(self._q.actions),
                        choice.decision.bonus,
                    ),
                )
                gain = np.einsum("nj,nj->n", weights, self._q.rows(states)) + bonus * paid
            total[alive] += gamma**t * (gain - self._value(self._best, states))
        return total

    def _length(self, steps: float) -> int:
        return (
            int(steps) if steps < math.inf else self._simulator.domain.criterion.steps(_TAIL, 10**9)
        )

    def _search(self, gaps: Array, policy: Policy, steps: float, bonus: bool) -> Estimate:
        """The largest |gaps − ((T_π)ᵐQ − Q*)|: a pilot, and then successive halving.

        Each round draws afresh, so the last pair's figure is not inflated by having been chosen.
        """
        paths = max(_LEAST_PATHS, self._effort // ((1 + len(_ROUNDS)) * self._length(steps)))
        pilot = self._rng.integers(len(gaps), size=paths)
        sampled = self._rollouts(policy, steps, bonus, pilot)
        mean = float(np.mean((gaps[pilot] - sampled)[pilot < self._from_tau]))
        pairs = self._candidates(gaps, pilot, sampled)
        for kept in _ROUNDS:
            pairs = pairs[:kept]
            sampled = self._rollouts(policy, steps, bonus, np.repeat(pairs, paths // len(pairs)))
            found = gaps[pairs, None] - sampled.reshape(len(pairs), -1)
            pairs = pairs[np.argsort(-np.abs(found.mean(axis=1)))]
        return Estimate(float(abs(found.mean())), float(found.std() / math.sqrt(paths)), mean)

    def _candidates(self, gaps: Array, pilot: Array, sampled: Array) -> Array:
        """The pairs most likely to hold the largest gap, judged by their neighbours' rollouts."""
        from scipy.spatial import KDTree  # slow to import, and only a study needs it

        widest = np.argsort(-np.abs(gaps))[: _ROUNDS[0]]
        asked = np.concatenate([widest, pilot[:_LEAST_PATHS]])
        near = KDTree(self._places[pilot]).query(self._places[asked], _NEIGHBOURS)[1]
        ranked = asked[np.argsort(-np.abs(gaps[asked] - sampled[near].mean(axis=1)))]
        # In many dimensions neighbours say little, so the widest raw gaps are tried in any case.
        return np.concatenate([widest[: _ROUNDS[1]], ranked])

    def policy_loss(self, policy: Policy) -> Estimate:
        """‖Q* − Q^π‖∞, the left side of Theorem 5. Ω counts only if it counts in Q*."""
        soft = not self._best.backup.maximises
        return self._search(np.zeros(len(self._states)), policy, math.inf, soft)

    def one_step_error(self, before: Policy, after: Policy, steps: float) -> Estimate:
        """‖Q_{k+1} − (T_π)ᵐQ_k‖∞, the left side of Theorem 6, where π is the policy of Q_k."""
        pairs = self._states, self._actions
        return self._search(after.q(*pairs) - self._q(*pairs), before, steps, True)


def initial_policy(like: Policy, initial_q: Any) -> Policy:
    """The policy of a literal run's Q₀, which no callback sees."""
    if callable(initial_q):
        return Policy(GivenQ(initial_q, like.q.actions), like.backup)
    assert not isinstance(like.q, GivenQ)
    return Policy(replace(like.q * 0.0, offset=initial_q or 0.0), like.backup)
