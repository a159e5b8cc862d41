"""Whether a simulator has noise: the same pairs, stepped twice."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from distampi.core.batch import Batch, Tally
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator


@dataclass(frozen=True)
class Twice(EvenBlocks):
    """n pairs from τ. A row's target says whether its two transitions differ."""

    seed: int
    n: int
    block_size: int
    t: int | None
    simulates = True

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, span = source.simulator.at(self.t), self.span(block)
        rng = generator(self.seed, "noise", block=block)
        states = simulator.states(span.stop - span.start, rng)
        actions = simulator.actions(states, rng)
        first, second = (simulator.step(states, actions, rng) for _ in range(2))
        differs = (np.column_stack(first[:3]) != np.column_stack(second[:3])).any(axis=1)
        return Batch(states, actions, targets=differs), first[3] + second[3]

    def describe(self, block: int) -> str:
        return f"block {block} of the test for noise (seed {self.seed})"


def differ(batches: Iterable[Batch]) -> int:
    return sum(int(np.count_nonzero(batch.targets)) for batch in batches)
