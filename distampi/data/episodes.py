"""Whole episodes of a policy: what they return, and where they go."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.batch import Batch, Samples, Tally
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import act, values
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator
from distampi.spaces import Array


def horizon(gamma: float, weight: float = 0.01) -> int:
    """The steps after which the rest of an episode has this weight."""
    return math.ceil(math.log(weight) / math.log(gamma))


class Played(NamedTuple):
    #: Discounted, and with a regularised policy's bonuses. One seed gives the same starts.
    returns: Array
    #: States of the episodes, each kept with a probability in proportion to its discount.
    visited: Array


@dataclass(frozen=True)
class Episodes(EvenBlocks):
    """n episodes from `initial_states`, or τ. After `steps`, the value stands in for the rest."""

    seed: int
    n: int
    policy: Policy
    steps: int
    #: The most visited states that are kept, on average.
    notes: int
    simulates = True

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return min(max(128, self.n // 8), 16384)

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, gamma = source.simulator, source.domain.gamma
        span = self.span(block)
        rng, noting = (generator(self.seed, use, block=block) for use in ("episodes", "notes"))
        law = "initial_states" if simulator.has("initial_states") else "sample_states"
        states = simulator.states(span.stop - span.start, rng, law)
        returns, alive, tally = np.zeros(len(states)), np.arange(len(states)), Tally()
        share, visited = min(1.0, self.notes * (1 - gamma) / self.n), [states[:1]]
        for t in range(self.steps):
            visited.append(states[noting.random(len(states)) < share * gamma**t])
            actions, bonus = act(self.policy, states, simulator.feasible(states), rng)
            states, rewards, terminated, more = simulator.step(states, actions, rng)
            returns[alive] += gamma**t * (rewards + bonus)
            states, alive, tally = states[~terminated], alive[~terminated], tally + more
            if not len(alive):
                break
        else:
            returns[alive] += gamma**self.steps * values(
                self.policy, states, simulator.feasible(states)
            )
        return Batch(np.vstack(visited), np.array([block]), targets=returns), tally

    def describe(self, block: int) -> str:
        return f"block {block} of the policy's episodes (seed {self.seed})"


def _listed(batches: Iterable[Batch]) -> list[Batch]:
    return list(batches)


def gather(samples: Samples) -> Played:
    """What a draw of `Episodes` gave. Each block has its number in place of actions."""
    blocks = sorted(samples.sum(_listed), key=lambda batch: batch.actions[0])
    return Played(
        np.concatenate([b.targets for b in blocks]), np.vstack([b.states for b in blocks])
    )
