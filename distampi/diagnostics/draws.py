"""The samples that a diagnosis needs, as draws that any pool can share out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.batch import Batch, Tally
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import roll_out, with_targets
from distampi.data.episodes import Episodes, Played, gather
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator
from distampi.runtime.pool import Pool, Pooled
from distampi.spaces import Array

_BLOCK = 16384
#: The visited states that are noted, for coverage.
_NOTES = 4096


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
        total, squares = samples.sum(_gap_sums, policy.at(pairs.states, pairs.actions))
        self.steps += samples.ledger.tally.steps
        return Gaps(total / count, np.maximum(squares - total**2 / count, 0) / (count - 1), count)

    def episodes(self, policy: Policy, count: int, steps: int) -> Played:
        samples = Pooled(self._pool, Episodes(self._seed, count, policy, steps, _NOTES))
        played = gather(samples)
        self.steps += samples.ledger.tally.steps
        return played
