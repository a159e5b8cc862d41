"""The samples that a diagnosis needs, as draws that any pool can share out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, in_period, roll_out, values
from distampi.core.batch import Batch, Tally
from distampi.core.spaces import Array
from distampi.data.episodes import Episodes, Played, gather, in_order
from distampi.data.paths import Paths, by_period
from distampi.data.simulated import Simulated
from distampi.data.source import Draw, EvenBlocks, generator
from distampi.data.steps import Rows, Steps, blocks_of
from distampi.problems.protocol import Simulator
from distampi.runtime.pool import Pool, Pooled
from distampi.sampling.noise import MOST_AXES, Noise, sobol

#: The most rows of a block, and so of a set of rollouts.
_BLOCK = 16384
_NOTES = 16384


def _outcomes(
    simulator: Simulator,
    policy: Policies,
    pairs: Batch,
    steps: int,
    rng: np.random.Generator,
    noise: Noise,
) -> tuple[Array, Tally]:
    """(3, n): each rollout's rewards, the discounted value where it stops, and the discount."""
    batch, tally = roll_out(simulator, policy, pairs.states, pairs.actions, steps, rng, noise)
    t = None if simulator.hints.t is None else simulator.hints.t + steps
    later, alive = np.zeros(batch.n), batch.discounts > 0
    if len(states := batch.next_states[alive]):
        later[alive] = values(in_period(policy, t), states, simulator.feasible(states, t))
    return np.stack([batch.rewards, batch.discounts * later, batch.discounts]), tally


class Means(NamedTuple):
    """(n, sets, 3): for each pair, the means of `_outcomes` in independent sets of rollouts."""

    sets: Array

    @property
    def means(self) -> Array:
        return self.sets.mean(axis=1)

    def of(self, *weights: float | Array) -> tuple[Array, Array]:
        """The mean of this weighted sum of the outcomes, and its standard error."""
        sums = np.sum(
            [w * each.T for w, each in zip(weights, self.sets.transpose(2, 0, 1), strict=True)],
            axis=0,
        )
        return sums.mean(axis=0), sums.std(axis=0, ddof=1) / math.sqrt(len(sums))


@dataclass(frozen=True)
class _Trials(EvenBlocks):
    """From each of n states, each of its actions starts a set of so many rollouts.

    The actions meet the same noise, which is spread evenly over a set. Sets are independent.
    """

    seed: int
    turn: int
    n: int
    states: Array
    actions: Array
    policy: Policies
    steps: int
    repeats: int
    t: int | None
    small: int | None
    simulates = True

    @property
    def block_size(self) -> int:  # type: ignore[override]
        rows = self.small or int(np.clip(self.n * self.repeats // 4, 2048, _BLOCK))
        return max(1, rows // self.repeats)

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, span, total, means = source.simulator.at(self.t), self.span(block), Tally(), []
        states, leading = self.states[span].repeat(self.repeats, axis=0), None
        rng = generator(self.seed, "points", self.turn, block)
        if self.repeats > 1 and (axes := min(simulator.draws.width * self.steps, MOST_AXES)):
            # Each set has a shift of its own. Folding it keeps the jump at 1 out of the integrand.
            shifts = rng.random((axes, len(states) // self.repeats, 1))
            points = (sobol(axes, 0, self.repeats, rng)[:, None] + shifts).reshape(axes, -1)
            leading = np.abs(2 * (points - np.floor(points)) - 1).clip(2.0**-53, 1 - 2.0**-53)
        for actions in self.actions[:, span]:
            rng, acting = (generator(self.seed, use, self.turn, block) for use in ("luck", "acts"))
            noise = Noise(simulator.draws, len(states), rng, leading)
            pairs = Batch(states, actions.repeat(self.repeats, axis=0))
            found, tally = _outcomes(simulator, self.policy, pairs, self.steps, acting, noise)
            total += tally
            means.append(found.reshape(3, -1, self.repeats).mean(axis=2))
        targets = np.transpose(means, (2, 0, 1))
        return Batch(self.states[span], np.array([block]), targets=targets), total

    def describe(self, block: int) -> str:
        return f"block {block} of the diagnosis's round {self.turn}"


class Sampler:
    """Runs a diagnosis's draws on a pool, and counts their steps."""

    def __init__(self, source: Simulated, pool: Pool, seed: int) -> None:
        self.source, self.rng = source, generator(seed, "diagnosis")
        self._pool, self._seed, self._drawn = pool, seed, list[Pooled]()

    @property
    def steps(self) -> int:
        return sum(samples.ledger.tally.steps for samples in self._drawn)

    @property
    def _next(self) -> tuple[int, int]:
        return self._seed, len(self._drawn) + 1

    def _samples(self, draw: Draw) -> Pooled:
        self._drawn.append(Pooled(self._pool, draw))
        return self._drawn[-1]

    def _sets(
        self, policy: Policies, pairs: Batch, count: float, least: int, steps: int, t: int | None
    ) -> Array:
        """(n, sets, c, 3), from about `count` rollouts. The actions are (c, n)."""
        repeats = min(2 ** int(math.log2(max(count / least, 1))), _BLOCK)
        sets = max(int(count / repeats), 2)
        states, actions = pairs.states.repeat(sets, axis=0), pairs.actions.repeat(sets, axis=1)
        small = self.source.blocks_for(len(states) * repeats)
        draw = _Trials(*self._next, len(states), states, actions, policy, steps, repeats, t, small)
        found = in_order(self._samples(draw)).targets
        return found.reshape(pairs.n, sets, *found.shape[1:])

    def means(
        self,
        policy: Policies,
        pairs: Batch,
        count: float,
        *,
        sets: int = 2,
        steps: int = 1,
        t: int | None = None,
    ) -> Means:
        """From about `count` rollouts for each pair, in at least so many sets if they suffice."""
        pairs = Batch(pairs.states, pairs.actions[None])
        return Means(self._sets(policy, pairs, count, sets, steps, t)[:, :, 0])

    def trials(
        self, policy: Policies, pairs: Batch, count: float, *, steps: int = 1, t: int | None = None
    ) -> Array:
        """(2, n, c): for (c, n) actions, the mean targets in two halves of `count` rollouts."""
        targets = self._sets(policy, pairs, count, 2, steps, t)[..., :2].sum(axis=3)
        return np.stack([targets[:, half::2].mean(axis=1) for half in (0, 1)])

    def reach(self, policy: tuple[Policy, ...], count: int) -> list[Array]:
        """For each period, where paths can be."""
        draw = Paths(self._seed, 0, count, policy, self.source.blocks_for(count))
        return by_period(self._samples(draw), len(policy))

    def episodes(self, policy: Policies, count: int, steps: int) -> Played:
        small = self.source.blocks_for(count)
        draw = Episodes(self._seed, count, policy, steps, _NOTES, small=small)
        return gather(self._samples(draw))

    def paths(self, policy: Policies, count: int, steps: int) -> Rows:
        draw = Steps(self._seed, count, policy, steps, small=self.source.blocks_for(count))
        return Rows(*map(np.concatenate, zip(*blocks_of(self._samples(draw)), strict=True)))
