"""Samples from a simulator, in seeded blocks."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import roll_out
from distampi.bellman.support import Support
from distampi.core.batch import Batch, Tally
from distampi.core.spaces import Array
from distampi.data.source import Draw, EvenBlocks, Law, generator
from distampi.data.viewed import Viewed
from distampi.problems.checker import check
from distampi.problems.hints import Hints
from distampi.problems.protocol import Problem, Simulator

#: A step that takes so many seconds is slow.
SLOW = 4e-5
#: The blocks aimed at, and their fewest and most rows. Under 16 get no common random numbers.
_USUAL, _SMALL = (32, 2048, 16384), (96, 16, 1024)


def block_size(n: int, small: bool = False) -> int:
    """Enough blocks to share out, each small enough for the cache. No worker has a say in it.

    A slow simulator's are `small`, so that even a few samples keep many workers busy.
    """
    count, least, most = _SMALL if small else _USUAL
    return int(np.clip(2 ** (n // count).bit_length() // 2, least, most))


class Simulated:
    """A `Source` that steps a problem."""

    rows: int | None = None
    support: Support | None = None

    def __init__(self, problem: Problem) -> None:
        self.repeatable, self.small_blocks = True, False
        self.fingerprint: list[float] = []
        self.simulator = simulator = Simulator(problem)
        self.name, self.domain = simulator.name, simulator.domain
        self.uniform, self.shared = not simulator.has("sample_states"), not simulator.masked
        self.masked = simulator.masked
        self.steerable = self.uniform and simulator.has("initial_states")

    def check(self) -> None:
        self.repeatable, self.fingerprint = check(self.simulator)
        self.small_blocks = self.simulator.pace.seconds > SLOW

    def blocks_for(self, n: int) -> int | None:
        """The rows of a block, if they have to be fewer than a draw would choose."""
        return block_size(n, small=True) if self.small_blocks else None

    @cached_property
    def fitted(self) -> Law:
        return Viewed(self.simulator) if self.simulator.hints else self

    @property
    def hints(self) -> Hints:
        hints = self.simulator.hints
        return replace(hints, axes=self.fitted.domain.states.dim) if hints.moves else hints

    def feasible(self, states: Array, t: int | None = None) -> Array | None:
        return self.simulator.feasible(states, t)

    def pilot(self, n: int, rng: np.random.Generator) -> Batch:
        box, simulator = self.domain.states, self.simulator
        states = box.spread(n, rng) if self.uniform else simulator.states(n, rng)
        return Batch(states, simulator.actions(states, rng))

    def population(self, n: int) -> float:
        return np.inf

    def recurring(self, most: int) -> Batch | None:
        return None

    def draw(self, seed: int, iteration: int, n: int, policy: Policy, steps: int) -> Draw:
        return _Rollouts(seed, iteration, n, block_size(n, self.small_blocks), policy, steps)

    def fork(self) -> "Simulated | None":
        if not self.repeatable:  # copies of its own generator would repeat each other
            return None
        try:
            return copy.deepcopy(self)
        except Exception:  # it holds a lock, a file or a handle of some library
            return None


@dataclass(frozen=True)
class _Rollouts(EvenBlocks):
    seed: int
    iteration: int
    n: int
    block_size: int
    policy: Policy
    steps: int
    simulates = True

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, span = source.simulator, self.span(block)
        rng = generator(self.seed, "rollouts", self.iteration, block)
        states = simulator.states(span.stop - span.start, rng)
        actions = simulator.actions(states, rng)
        return roll_out(simulator, self.policy, states, actions, self.steps, rng)

    def describe(self, block: int) -> str:
        return f"block {block} of iteration {self.iteration + 1} (seed {self.seed})"
