"""Whole episodes of a policy: what they earn, what Q claims for them, and where they go."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.batch import Batch, Samples, Tally
from distampi.bellman.policy import Choice, Policy, draw
from distampi.bellman.rollouts import consult, in_place
from distampi.data.design import along
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator
from distampi.problems.protocol import Simulator
from distampi.sampling.noise import MOST_AXES, Noise
from distampi.spaces import Array


class Played(NamedTuple):
    """All but the last have one entry per episode. One seed gives the same starts."""

    #: The discounted rewards, with a regularised policy's bonuses, and their absolute values.
    rewards: Array
    stakes: Array
    #: The policy's value at the start, and its discounted value where the episode was cut off.
    claimed: Array
    rest: Array
    #: The discount there, which is 0 if the episode ended.
    left: Array
    #: The discounted Bellman residuals at states outside the box.
    outside: Array
    #: States of the episodes, each kept with a probability in proportion to its discount.
    visited: Array

    @property
    def returns(self) -> Array:
        return self.rewards + self.rest


@dataclass(frozen=True)
class Episodes(EvenBlocks):
    """n episodes from `initial_states`, or τ, of up to so many steps. No policy means at random.

    For the average reward, the figures are per step, and leave out the first quarter of the steps.
    """

    seed: int
    n: int
    #: A finite horizon has one for each period.
    policy: Policy | tuple[Policy, ...] | None
    steps: int
    #: The most visited states that are kept, on average.
    notes: int
    #: Each round has other random numbers.
    round: int = 0
    #: Whether each episode has random numbers of its own, which another policy meets too.
    compared: bool = False
    #: States to start from instead, and whether a block's first noise is spread evenly over them.
    starts: Array | None = None
    quasi_random: bool = False
    simulates = True

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return min(max(256, self.n // 8), 16384)

    def _decide(
        self, simulator: Simulator, states: Array, rng: np.random.Generator
    ) -> tuple[Array, ...]:
        """The actions, the bonuses and the values."""
        hints, nothing = simulator.hints, np.zeros(len(states))
        if hints.is_final:
            return nothing, nothing, hints.final(states)
        if self.policy is None:
            return simulator.actions(states, rng), nothing, nothing

        def read(choice: Choice) -> tuple[Array, ...]:
            return choice.actions(draw(choice.decision.probs, rng)), *choice.decision[1:]

        policy = self.policy[hints.t or 0] if isinstance(self.policy, tuple) else self.policy
        return consult(policy, states, simulator.feasible(states), read)

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, criterion, span = source.simulator, source.domain.criterion, self.span(block)
        rng, acting, noting = (
            generator(self.seed, use, self.round, block) for use in ("episodes", "acts", "notes")
        )
        law = "initial_states" if simulator.has("initial_states") else "sample_states"
        size = span.stop - span.start
        if self.starts is None:
            states = simulator.states(size, rng, law)
        else:
            states = rng.choice(self.starts, size)
        record, alive, tally = np.zeros((6, len(states))), np.arange(len(states)), Tally()
        earned, stakes, claimed, rest, left, outside = record
        (low, high), gamma = source.domain.states.walls, criterion.gamma
        length = self.steps if criterion.average else criterion.length
        share, visited = min(1.0, self.notes / self.n / length), [states[:1]]
        actions, bonus, value = self._decide(simulator, states, acting)
        first, strays = criterion.average * self.steps // 4, False
        gain = getattr(self.policy, "gain", None) or 0.0
        shocks = min(simulator.draws.width, MOST_AXES) if self.quasi_random else 0
        leading = along(states / source.domain.states.width, shocks, rng) if shocks else None
        noise = Noise(simulator.draws, size, rng, leading) if self.compared else rng
        for t in range(self.steps):
            if t == first:
                record[:], claimed[:] = 0, value
            if share:
                visited.append(states[noting.random(len(states)) < share * gamma**t])
            following, rewards, ended, more = in_place(simulator, states, actions, noise, alive)
            rewards, tally, before = rewards + bonus, tally + more, value
            earned[alive] += gamma**t * rewards
            stakes[alive] += gamma**t * np.abs(rewards)
            simulator = simulator.at(t + 1 if criterion.periods else None)
            if len(ahead := following[~ended]):
                actions, bonus, value = self._decide(simulator, ahead, acting)
            if strays:
                rewards[~ended] += gamma * value[: len(ahead)] - gain
                beyond = ((states < low) | (states > high)).any(axis=1)
                outside[alive] += gamma**t * beyond * (rewards - before)
            states, alive, strays = ahead, alive[~ended], more.outside > 0
            if not len(alive):
                break
        else:
            rest[alive] = gamma**self.steps * value
            if criterion.periods:
                stakes += np.abs(rest)
            elif criterion.average:
                rest -= claimed
                record /= self.steps - first
                claimed[:] = gain
            else:
                left[alive] = gamma**self.steps
        return Batch(np.vstack(visited), np.array([block]), targets=record.T), tally

    def describe(self, block: int) -> str:
        return f"block {block} of the policy's episodes (seed {self.seed})"


def listed(batches: Iterable[Batch]) -> list[Batch]:
    return list(batches)


def in_order(samples: Samples) -> Batch:
    """The whole of a draw whose blocks have their number in place of actions."""
    return Batch.joined(sorted(samples.sum(listed), key=lambda batch: batch.actions[0]))


def gather(samples: Samples) -> Played:
    """What a draw of `Episodes` gave."""
    whole = in_order(samples)
    return Played._make([*whole.targets.T, whole.states])
