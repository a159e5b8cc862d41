"""Where paths can be in each period of a finite horizon."""

from dataclasses import dataclass

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import act
from distampi.core.batch import Batch, Samples, Tally
from distampi.core.spaces import Array
from distampi.data.episodes import in_order
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator

#: The share of the paths that take only random actions, and the others' chance of one in a period.
_WANDERERS, _STRAYING = 0.25, 0.1
#: A step that ends its path is tried so many more times, with a random action.
_RETRIES = 3


@dataclass(frozen=True)
class Paths(EvenBlocks):
    """n paths from `initial_states`. One that ends for good goes on as a copy of another."""

    seed: int
    round: int
    n: int
    policies: tuple[Policy, ...]
    #: The rows of a block, for a slow simulator.
    small: int | None = None
    simulates = True

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return self.small or max(2048, self.n // 4)

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        rng, span = generator(self.seed, "paths", self.round, block), self.span(block)
        n, tally = span.stop - span.start, Tally()
        states = [source.simulator.states(n, rng, "initial_states")]
        for t in range((source.domain.horizon or 1) - 1):
            simulator, here = source.simulator.at(t), states[-1]
            actions, going = simulator.actions(here, rng), np.arange(n)
            if self.policies:
                led = (rng.random(n) > _STRAYING) & (going >= _WANDERERS * n)
                theirs = here[led]
                actions[led] = act(self.policies[t], theirs, simulator.feasible(theirs), rng)[0]
            following = here.copy()
            for _ in range(1 + _RETRIES):
                reached, _, ended, more = simulator.step(here[going], actions, rng)
                following[going[~ended]], going, tally = reached[~ended], going[ended], tally + more
                if not len(going):
                    break
                actions = simulator.actions(here[going], rng)
            if 0 < len(going) < n:
                following[going] = rng.choice(np.delete(following, going, axis=0), len(going))
            states.append(following)
        return Batch(np.hstack(states), np.array([block])), tally

    def describe(self, block: int) -> str:
        return f"block {block} of the paths of sweep {self.round + 1} (seed {self.seed})"


def by_period(samples: Samples, periods: int) -> list[Array]:
    """The states that a draw of `Paths` gave."""
    return [np.ascontiguousarray(part) for part in np.hsplit(in_order(samples).states, periods)]
