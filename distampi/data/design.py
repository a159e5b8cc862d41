"""The default's samples from a simulator: each state with every action, on the same noise.

Errors that the actions of a state share then cancel in the gaps between them, which are all that
a policy depends on.
"""

from dataclasses import dataclass

import numpy as np

from distampi.batch import Batch, Tally
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import roll_out
from distampi.data.simulated import Simulated, block_size
from distampi.data.source import generator
from distampi.problems.protocol import Simulator
from distampi.spaces import Array, Box

#: The share of the states that lie near visited ones. The rest keep the whole box covered.
ON_POLICY = 0.75
#: How far they lie from those: between these shares of the visited states' own spread.
_NEAREST, _FARTHEST = 0.01, 0.2
#: Actions are paired if each then has so many states, in all and in a group of blocks.
_FEWEST_STATES, _LARGEST_GROUP = 500, 2**17


def paired_actions(simulator: Simulator, n: int) -> int:
    """How many actions are tried in each state."""
    space = simulator.domain.actions
    if isinstance(space, Box):
        return 4 if n >= 4 * _FEWEST_STATES else 1
    return 1 if simulator.masked or min(n, _LARGEST_GROUP) < space.n * _FEWEST_STATES else space.n


@dataclass(frozen=True, eq=False)
class Design:
    """n rollouts. Every `paired` blocks in a row share their states and their random numbers."""

    seed: int
    iteration: int
    n: int
    paired: int
    policy: Policy
    steps: int
    visited: Array | None
    noisy: bool
    simulates = True

    @property
    def _groups(self) -> int:
        return -(-self.n // min(self.paired * 2 * block_size(self.n), _LARGEST_GROUP))

    @property
    def blocks(self) -> int:
        return self._groups * self.paired

    def rows(self, blocks: int) -> int:
        """The first blocks hold one row more than the rest, where n does not divide evenly."""
        size, longer = divmod(self.n, self.blocks)
        return blocks * size + min(blocks, longer)

    def _states(self, simulator: Simulator, n: int, rng: np.random.Generator) -> Array:
        states, box = simulator.states(n, rng), simulator.domain.states
        if self.visited is not None:
            near = np.flatnonzero(rng.random(n) < ON_POLICY)
            radius = _NEAREST * (_FARTHEST / _NEAREST) ** rng.random((len(near), 1))
            spread = np.maximum(self.visited.std(axis=0), 0.05 * box.width)
            moves = radius * rng.normal(0, spread, (len(near), box.dim))
            moves *= not simulator.has("sample_states")  # then not every point need be a state
            moved = rng.choice(self.visited, len(near)) + moves
            states[near] = np.where(
                box.wraps, box.from_unit(box.to_unit(moved)), moved.clip(box.low, box.high)
            )
        return states

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, space = source.simulator, source.domain.actions
        (group, turn), size = divmod(block, self.paired), self.rows(block + 1) - self.rows(block)
        rng = generator(self.seed, "design", self.iteration, group)
        states = self._states(simulator, self.rows(1), rng)[:size]
        acting = generator(self.seed, "acts", self.iteration, block)
        if isinstance(space, Box) or self.paired == 1:
            actions = simulator.actions(states, acting)
        else:
            actions = space.action(np.full(size, turn))
        own = generator(self.seed, "policy", self.iteration, group) if self.noisy else None
        return roll_out(simulator, self.policy, states, actions, self.steps, rng, own)

    def describe(self, block: int) -> str:
        return f"block {block} of iteration {self.iteration + 1} (seed {self.seed})"
