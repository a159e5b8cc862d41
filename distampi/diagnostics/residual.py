"""The search for the pairs at which Q's errors and the rewards peak, in the face of noise."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from distampi.bellman.rollouts import Policies, act, in_period, values
from distampi.core.batch import Batch
from distampi.core.spaces import Array, Box
from distampi.diagnostics.draws import Means, Sampler

#: The finalists are measured in so many independent sets, which give their standard errors.
_ROUNDS, FINALISTS, SETS = 4, 12, 16
#: The states of a custom τ that are searched for its outermost ones.
_POOL = 2**17
#: So many evenly spread transitions show a residual, however large their noise.
_EVEN = 256


class Peaks(NamedTuple):
    """Pairs, what one step from each gave, and Q there."""

    pairs: Batch
    found: Means
    q: Array
    #: What V* cannot exceed unless some target does: V under a maximum, and otherwise Q.
    ceiling: Array

    @property
    def residuals(self) -> tuple[Array, Array]:
        """TQ − Q, and its standard error."""
        targets, errors = self.found.of(1, 1, 0)
        return targets - self.q, errors


def _towards_edges(box: Box, points: Array, rng: np.random.Generator) -> Array:
    """Move a quarter of the points to corners, and a quarter to faces: fits are worst there."""
    quarter = len(points) // 4
    unit = np.vstack(
        [rng.integers(2, size=(quarter, box.dim)), rng.uniform(-0.5, 1.5, (quarter, box.dim))]
    )
    corners = min(quarter, 8 * 2**box.dim)  # enough to meet each of them with several actions
    points[: corners + quarter] = box.from_unit(np.clip(unit[quarter - corners :], 0, 1))
    return points


class Search:
    """In one period. `visited` are states of the policy's, which may lie outside τ.

    Not every point of the box need be a state. So those of a custom τ stand in for it, or else
    those of a given `pool`.
    """

    def __init__(
        self, sampler: Sampler, policy: Policies, visited: Array, pool: Array | None, t: int | None
    ) -> None:
        self._sampler, self._policy, self._visited, self._t = sampler, policy, visited, t
        self._simulator, self._rng = sampler.source.simulator.at(t), sampler.rng
        self._box, self._pool = self._simulator.domain.states, None
        if not sampler.source.uniform:
            pool = self._simulator.states(_POOL if t is None else _POOL // 8, self._rng)
        if pool is not None:
            self._pool = np.unique(pool, axis=0)
            self._tree = KDTree(self._box.to_unit(self._pool))

    def _states(self, points: Array) -> Array:
        if self._pool is None:
            return points
        return self._pool[self._tree.query(self._box.to_unit(points), eps=0.5)[1]]

    def _candidates(self, count: int) -> Batch:
        simulator, rng, space = self._simulator, self._rng, self._simulator.domain.actions
        states = (
            self._box.sample(count, rng) if self._pool is None else rng.choice(self._pool, count)
        )
        states = self._states(_towards_edges(self._box, states, rng))
        if len(self._visited):
            states[-(count // 4) :] = rng.choice(self._visited, count // 4)
        actions = simulator.actions(states, rng)
        if isinstance(space, Box) and not self._limited:
            actions = rng.permutation(_towards_edges(space, actions, rng))
        actions[::3] = self._own(states[::3].copy())
        return Batch(states, actions)

    @property
    def _limited(self) -> bool:
        return self._simulator.masked or self._simulator.hints.has("action_bounds")

    def _own(self, states: Array) -> Array:
        policy = in_period(self._policy, self._t)
        return act(policy, states, self._simulator.feasible(states), self._rng)[0]

    def _nudged(self, box: Box, points: Array, reach: float) -> Array:
        sizes = reach * box.width * self._rng.random((len(points), 1))
        return box.moved(points, sizes * self._rng.standard_normal(points.shape), self._rng)

    def _neighbours(self, pairs: Batch, reach: float) -> Batch:
        """Pairs near these. One in four tries another action."""
        simulator, states = (
            self._simulator,
            self._states(self._nudged(self._box, pairs.states, reach)),
        )
        actions, anew = pairs.actions.copy(), self._rng.random(pairs.n) < 0.25
        if isinstance(space := simulator.domain.actions, Box):
            actions = self._own(states) if self._limited else self._nudged(space, actions, reach)
        elif (mask := simulator.feasible(states)) is not None:
            anew |= ~mask[np.arange(pairs.n), actions]
        actions[anew] = simulator.actions(states, self._rng)[anew]
        return Batch(states, actions)

    def _measured(self, pairs: Batch, count: float, sets: int) -> Peaks:
        found = self._sampler.means(self._policy, pairs, count, sets=sets, t=self._t)
        policy = in_period(self._policy, self._t)
        ceiling = q = policy.at(pairs.states, pairs.actions)
        if policy.backup.maximises:
            ceiling = values(policy, pairs.states, self._simulator.feasible(pairs.states))
        return Peaks(pairs, found, q, ceiling)

    def _best(self, peaks: Peaks, count: int) -> Array:
        """So many of the largest residuals, and fewer by each other figure that bounds rest on."""
        rewards, later, discounts = peaks.found.means.T
        leak = np.maximum(1 - discounts, 1 / self._simulator.domain.criterion.length)
        others = (rewards + later - peaks.ceiling) / leak, rewards / leak, -rewards / leak
        tops = [np.argsort(-np.abs(peaks.residuals[0]), kind="stable")[:count]]
        shares = zip(others, (2, 4, 4), strict=True)
        tops += [np.argsort(-figure, kind="stable")[: count // share] for figure, share in shares]
        return np.unique(np.concatenate(tops))

    def peaks(self, budget: float, repeats: float) -> Peaks:
        """The finalists, each measured afresh so that no luck is left in it.

        Each round spends as much as the last on fewer pairs: the best so far, and their neighbours.
        `repeats` is how many transitions a pair needs before its residual shows through the noise.
        """
        each = budget / (_ROUNDS + 2)
        count = int(np.clip(each / max(min(repeats, _EVEN), 2), 256, 16384))
        pairs = self._candidates(count)
        for turn in range(1, _ROUNDS + 1):
            found = self._measured(pairs, min(each / pairs.n, 4**turn * repeats), 2)
            kept = round(count / 2 * (2 * FINALISTS / count) ** (turn / _ROUNDS))
            pairs = pairs.at(self._best(found, kept))
            if turn < _ROUNDS:
                best = found.pairs.at(self._best(found, kept // 2).repeat(2))
                pairs = Batch.joined([pairs, self._neighbours(best, 0.3 / 2.5**turn)])
        return self._measured(pairs, np.clip(2 * each / pairs.n, SETS, 400 * repeats), SETS)
