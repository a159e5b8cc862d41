"""Every step of some episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.bellman.rollouts import Policies, act, in_period
from distampi.core.batch import Batch, Samples, Tally
from distampi.core.spaces import Array
from distampi.data.episodes import listed
from distampi.data.simulated import Simulated
from distampi.data.source import EvenBlocks, generator


class Rows(NamedTuple):
    """One entry for each step, episode by episode. A last period's reward has the final value."""

    states: Array
    actions: Array
    rewards: Array
    terminated: Array
    next_states: Array
    episodes: Array
    times: Array


@dataclass(frozen=True)
class Steps(EvenBlocks):
    """n episodes of up to so many steps. They take the `starts` in turn, if those are given."""

    seed: int
    n: int
    policy: Policies
    steps: int
    starts: Array | None = None
    #: The rows of a block, for a slow simulator.
    small: int | None = None
    simulates = True

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return self.small or min(max(2048, self.n // 8), 16384)

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, span, tally, made = source.simulator, self.span(block), Tally(), []
        rng, acting = (generator(self.seed, use, block=block) for use in ("steps", "acts"))
        alive = np.arange(span.stop - span.start)
        if self.starts is None:
            states = simulator.starts(len(alive), rng)
        else:
            states = self.starts.take(span.start + alive, axis=0, mode="wrap")
        lengths = np.full(len(alive), self.steps)
        for t in range(self.steps):
            policy = in_period(self.policy, simulator.hints.t)
            actions = act(policy, states, simulator.feasible(states), acting, detail=2)[0]
            following, rewards, ended, more = simulator.step(states, actions, rng)
            simulator, tally = simulator.later(), tally + more
            if simulator.hints.is_final:
                rewards[~ended] += source.domain.gamma * simulator.hints.final(following[~ended])
                ended[:] = True
            made.append((alive, states, actions, rewards, ended, following))
            states = following
            if more.terminated:
                lengths[alive[ended]] = t + 1
                states, alive = following[~ended], alive[~ended]
                if not len(alive):
                    break
        return _by_episode(made, lengths, span.start), tally

    def describe(self, block: int) -> str:
        return f"block {block} of the simulated episodes (seed {self.seed})"


def _by_episode(made: Sequence[tuple[Array, ...]], lengths: Array, first: int) -> Batch:
    """`Rows` in a batch. Each axis is contiguous, as a table's column must be."""
    alive, *columns = zip(*made, strict=True)
    numbers = first + np.arange(len(lengths)).repeat(lengths)
    times = np.arange(len(numbers)) - (lengths.cumsum() - lengths).repeat(lengths)
    if len(alive[-1]) == len(lengths):
        arrays = [np.stack(c).T.reshape(*c[0].shape[1:], -1).T for c in columns]
    else:
        order = np.argsort(np.concatenate(alive).astype(np.uint16), kind="stable")
        arrays = [np.concatenate(c).T.take(order, axis=-1).T for c in columns]
    return Batch(*[*arrays, numbers, times])


def blocks_of(samples: Samples) -> list[Rows]:
    """What a draw of `Steps` gave, in order."""
    blocks = (Rows(*batch[: len(Rows._fields)]) for batch in samples.sum(listed))
    return sorted(blocks, key=lambda rows: rows.episodes[0])
