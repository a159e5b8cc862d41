"""A stopping problem's value as an interval (Rogers 2002; Andersen and Broadie 2004).

Along a path that never stops, let δ be the Bellman residual of going on, and g the reward of
stopping. For any V and any rule τ, the value is V(s₀) + E[Σ_{u<τ} γᵘ·δᵤ + γ^τ·(g − V)(s_τ)]. The
policy's τ gives its return, with hardly any noise. The best τ in hindsight gives an upper bound,
which noise in δ can only raise.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distampi.assessment.players import playable
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, act, in_period, values
from distampi.core.batch import Batch
from distampi.core.spaces import Array, Discrete, Domain
from distampi.data.simulated import Simulated
from distampi.diagnostics.draws import Means, Sampler

#: Without a horizon, paths go on until the rest has this weight, which a bound then covers.
_REST, _LONGEST = 1e-4, 2000


class Dual(NamedTuple):
    """For each path, what is added to V(s₀): by the policy, and in hindsight."""

    own: Array
    best: Array


def waiting(domain: Domain, policy: Policy, pairs: Batch, found: Means) -> int | None:
    """The one action that goes on from any of these pairs, if all others stop."""
    finite = isinstance(domain.actions, Discrete) and domain.actions.n > 1
    if not (finite and policy.backup.maximises and (domain.horizon or domain.gamma < 1)):
        return None
    going = np.unique(pairs.actions[found.means[:, 2] > 0])
    return int(going[0]) if len(going) == 1 else None


class _Waiting(NamedTuple):
    """It stops only where it must."""

    action: int
    source: Simulated

    def __call__(self, states: Array, t: int | None = None) -> Array:
        if (mask := self.source.feasible(states, t)) is None:
            return np.full(len(states), self.action)
        return np.where(mask[:, self.action], self.action, mask.argmax(axis=1))


def dual(
    sampler: Sampler, policy: Policies, wait: int, excess: float, budget: float
) -> Dual | None:
    """`excess` bounds V* − V. None if some other action goes on after all."""
    source, criterion = sampler.source, sampler.source.domain.criterion
    steps, space = criterion.steps(_REST, _LONGEST), source.domain.actions
    assert isinstance(space, Discrete)
    count = int(np.clip(math.sqrt(budget / steps), 64, 16384))
    rows = sampler.paths(playable(_Waiting(wait, source), source), count, steps)
    each, so_far, best = budget / len(rows.times), np.zeros(count), np.full(count, -np.inf)
    own, order = np.full(count, np.nan), np.argsort(rows.times, kind="stable")
    for step, at in enumerate(np.split(order, np.bincount(rows.times).cumsum()[:-1])):
        t, states, paths = step if criterion.periods else None, rows.states[at], rows.episodes[at]
        mask, weight = source.feasible(states, t), criterion.gamma**step
        here = values(now := in_period(policy, t), states, mask)
        taken = act(replace(now, limits=None), states, mask, sampler.rng)[0]
        for action in sorted(range(space.n), key=lambda action: action == wait):
            able = np.arange(len(at)) if mask is None else np.flatnonzero(mask[:, action])
            if not len(able):
                continue
            pairs = Batch(states[able], np.full(len(able), action))
            found = sampler.means(policy, pairs, each if action == wait else 2, t=t)
            if action != wait and found.of(1, 0, 0)[1].any():  # its reward is noisy
                found = sampler.means(policy, pairs, each, t=t)
            if action != wait and found.means[:, 2].any():
                return None
            some = paths[able]
            total = so_far[some] + weight * (found.of(1, 1, 0)[0] - here[able])
            if action == wait:
                so_far[some] = total
            else:
                best[some] = np.maximum(best[some], total)
                stops = (taken[able] == action) & np.isnan(own[some])
                own[some[stops]] = total[stops]
    rest = np.zeros(count)
    rest[rows.episodes[(rows.times == steps - 1) & ~rows.terminated]] = (
        criterion.gamma**steps * excess
    )
    rest[rows.episodes[rows.actions != wait]] = -np.inf  # never stopping was not allowed
    return Dual(np.where(np.isnan(own), so_far, own), np.maximum(best, so_far + rest))
