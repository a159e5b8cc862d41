"""Whole episodes of a policy: what they earn, what Q claims for them, and where they go."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.bellman.policy import Choice, draw
from distampi.bellman.rollouts import Policies, consult, in_period, in_place
from distampi.core.batch import Batch, Samples, Tally
from distampi.core.horizon import Horizon
from distampi.core.spaces import Array
from distampi.data.design import along
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator
from distampi.data.stitching import MOST_LEFT
from distampi.problems.protocol import Simulator
from distampi.sampling.noise import MOST_AXES, Noise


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
    #: The sum of the rewards without discounts, and the number of steps.
    totals: Array
    lengths: Array
    #: States of the episodes, each kept with a probability in proportion to its discount. With a
    #: finite horizon, the period is a last axis.
    visited: Array

    @property
    def returns(self) -> Array:
        return self.rewards + self.rest

    @property
    def gain(self) -> float:
        """Q stands in for the rest of an episode, where it is taken to be off by as much again."""
        return 1 / (1 - min(float(self.left.mean()), MOST_LEFT))

    def length(self, criterion: Horizon) -> float:
        """The mean of the steps that count towards a return, with their discounts."""
        if criterion.average or criterion.gamma == 1:
            return 1.0 if criterion.average else self.gain * float(self.lengths.mean())
        return self.gain * float(np.mean(1 - criterion.gamma**self.lengths)) / (1 - criterion.gamma)

    @property
    def gaps(self) -> Array:
        """What each earns beyond the claim."""
        return self.gain * (self.returns - self.claimed)


@dataclass(frozen=True)
class Episodes(EvenBlocks):
    """n episodes from `initial_states`, or τ, of up to so many steps. No policy means at random.

    For the average reward, the figures are per step, and leave out the first quarter of the steps.
    """

    seed: int
    n: int
    policy: Policies | None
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
    #: Whether a regularised policy's bonuses count as rewards.
    bonuses: bool = True
    #: The rows of a block, for a slow simulator.
    small: int | None = None
    simulates = True

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return self.small or min(max(256, self.n // 8), 16384)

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

        return consult(in_period(self.policy, hints.t), states, simulator.feasible(states), read)

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, criterion, span = source.simulator, source.domain.criterion, self.span(block)
        rng, acting, noting = (
            generator(self.seed, use, self.round, block) for use in ("episodes", "acts", "notes")
        )
        size = span.stop - span.start
        states = (
            simulator.starts(size, rng) if self.starts is None else rng.choice(self.starts, size)
        )
        record, alive, tally = np.zeros((8, len(states))), np.arange(len(states)), Tally()
        earned, stakes, claimed, rest, left, outside, totals, lengths = record
        (low, high), gamma = source.domain.states.walls, criterion.gamma
        length = self.steps if criterion.average else criterion.length
        share, visited = min(1.0, self.notes / self.n / length), [_dated(states[:1], simulator)]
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
                noted = states[noting.random(len(states)) < share * gamma**t]
                visited.append(_dated(noted, simulator))
            following, rewards, ended, more = in_place(simulator, states, actions, noise, alive)
            totals[alive] += rewards
            lengths[alive[ended]] = t + 1
            rewards, tally, before = rewards + self.bonuses * bonus, tally + more, value
            earned[alive] += gamma**t * rewards
            stakes[alive] += gamma**t * np.abs(rewards)
            simulator = simulator.later()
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
            rest[alive], lengths[alive] = gamma**self.steps * value, self.steps - first
            if criterion.periods:
                stakes += np.abs(rest)
            elif criterion.average:
                rest -= claimed
                record[:6] /= self.steps - first
                claimed[:] = gain
            else:
                left[alive] = gamma**self.steps
        return Batch(np.vstack(visited), np.array([block]), targets=record.T), tally

    def describe(self, block: int) -> str:
        return f"block {block} of the policy's episodes (seed {self.seed})"


def _dated(states: Array, simulator: Simulator) -> Array:
    t = simulator.hints.t
    return states if t is None else np.column_stack([states, np.full(len(states), t)])


def listed(batches: Iterable[Batch]) -> list[Batch]:
    return list(batches)


def in_order(samples: Samples) -> Batch:
    """The whole of a draw whose blocks have their number in place of actions."""
    return Batch.joined(sorted(samples.sum(listed), key=lambda batch: batch.actions[0]))


def gather(samples: Samples) -> Played:
    """What a draw of `Episodes` gave."""
    whole = in_order(samples)
    return Played._make([*whole.targets.T, whole.states])
