"""The samples that a diagnosis needs, as draws that any pool can share out."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.batch import ABSENT, Batch, Tally
from distampi.bellman.policy import Choice, Policy, draw
from distampi.bellman.rollouts import consult, roll_out, with_targets
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator
from distampi.runtime.pool import Pool, Pooled
from distampi.spaces import Array

_BLOCK = 16384
#: The times in an episode at which its state is noted, for coverage.
_NOTES = 8


def horizon(gamma: float) -> int:
    """The steps after which the rest of an episode weighs 1%. Its value stands in for it."""
    return math.ceil(math.log(0.01) / math.log(gamma))


class Gaps(NamedTuple):
    """For each pair, the mean of target − Q over some rollouts, and their variance."""

    mean: Array
    variance: Array
    repeats: int

    @property
    def error(self) -> Array:
        return np.sqrt(self.variance / self.repeats)


@dataclass(frozen=True)
class _Repeats(EvenBlocks):
    """Rollouts from given pairs. Each block goes through all of them, a whole number of times."""

    seed: int
    turn: int
    n: int
    block_size: int
    pairs: Batch
    policy: Policy
    steps: int
    simulates = True

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        span, rng = self.span(block), generator(self.seed, "diagnosis", self.turn, block)
        index = np.arange(span.stop - span.start) % self.pairs.n
        states, actions = self.pairs.states[index], self.pairs.actions[index]
        batch, tally = roll_out(source.simulator, self.policy, states, actions, self.steps, rng)
        return with_targets(batch, self.policy, source.feasible), tally

    def describe(self, block: int) -> str:
        return f"block {block} of the diagnosis's round {self.turn}"


def _gap_sums(batches: Iterable[Batch], q: Array) -> tuple[Array, Array]:
    total, squares = np.zeros(len(q)), np.zeros(len(q))
    for batch in batches:
        gaps = batch.targets.reshape(-1, len(q)) - q
        total += gaps.sum(axis=0)
        squares += np.square(gaps).sum(axis=0)
    return total, squares


@dataclass(frozen=True)
class _Episodes(EvenBlocks):
    """The policy's returns as `targets`, and as `states` a sample of where it spends its weight."""

    seed: int
    n: int
    block_size: int
    policy: Policy
    simulates = True

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, policy, gamma = source.simulator, self.policy, source.domain.gamma
        span, rng = self.span(block), generator(self.seed, "episodes", block=block)
        law = "initial_states" if simulator.has("initial_states") else "sample_states"
        states = simulator.states(span.stop - span.start, rng, law)
        returns, weights, alive = (
            np.zeros(len(states)),
            np.ones(len(states)),
            np.arange(len(states)),
        )

        def read(choice: Choice) -> tuple[Array, ...]:
            return choice.actions(draw(choice.decision.probs, rng)), *choice.decision[1:]

        # The notes fall at even quantiles of the discount's weights, so each counts the same.
        times = np.log(1 - (np.arange(_NOTES) + 0.5) / _NOTES) // math.log(gamma)
        lengths = np.diff([0, *times.astype(int), horizon(gamma) + 1])
        visited, tally = [], Tally()
        for length in lengths:
            if length and len(states):
                actions, bonus, _ = consult(policy, states, simulator.feasible(states), read)
                batch, more = roll_out(simulator, policy, states, actions, int(length), rng)
                returns[alive] += weights * (bonus + batch.rewards)
                on = batch.discounts > 0
                states, weights = batch.next_states[on], (weights * batch.discounts)[on]
                alive, tally = alive[on], tally + more
            visited.append(states[:64])
        if len(states):
            returns[alive] += weights * consult(policy, states, simulator.feasible(states), read)[2]
        return Batch(np.vstack(visited[:-1]), ABSENT, targets=returns), tally

    def describe(self, block: int) -> str:
        return f"block {block} of the diagnosis's episodes"


def _gather(batches: Iterable[Batch]) -> list[tuple[Array, Array]]:
    return [(batch.targets, batch.states) for batch in batches]


class Sampler:
    """Runs a diagnosis's draws on a pool, and counts their steps."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self._pool, self._seed, self._turn = pool, seed, 0
        self.steps = 0

    def gaps(self, policy: Policy, pairs: Batch, repeats: float, steps: int = 1) -> Gaps:
        """target − Q at each pair. With one step that is the Bellman residual."""
        self._turn, count = self._turn + 1, max(2, int(repeats))
        size = pairs.n * int(np.clip(count // 4, 1, max(1, _BLOCK // pairs.n)))
        repeated = _Repeats(self._seed, self._turn, count * pairs.n, size, pairs, policy, steps)
        samples = Pooled(self._pool, repeated)
        total, squares = samples.sum(_gap_sums, policy.q(pairs.states, pairs.actions))
        self.steps += samples.ledger.tally.steps
        return Gaps(total / count, np.maximum(squares - total**2 / count, 0) / (count - 1), count)

    def episodes(self, policy: Policy, count: int) -> tuple[Array, Array]:
        """The episodes' returns, and some of the states that they visit."""
        samples = Pooled(self._pool, _Episodes(self._seed, count, max(128, count // 8), policy))
        parts = sorted(samples.sum(_gather), key=lambda part: part[0].tobytes())
        self.steps += samples.ledger.tally.steps
        returns, visited = map(np.concatenate, zip(*parts, strict=True))
        return returns, visited
