"""Transitions that are simulated once and fitted many times.

Without noise, new samples tell nothing that the old ones do not. What is left is the error of the
basis, so each state is tried with every action: their errors then cancel in the gaps between them.
"""

from dataclasses import dataclass, replace

import numpy as np

from distampi.batch import Batch, Tally
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import carry_on, roll_out
from distampi.data.simulated import Simulated, block_size
from distampi.data.source import Draw, EvenBlocks, Labelling, generator
from distampi.problems.protocol import Simulator
from distampi.spaces import Array, Box

#: The share of the states that lie near the anchors. The rest keep the whole box covered.
FOCUS = 0.85
#: How far they lie from an anchor: between these shares of the anchors' own spread.
_NEAREST, _FARTHEST = 0.005, 0.06
_MOST_PAIRED = 64


@dataclass(frozen=True, eq=False)
class Design(EvenBlocks):
    """n pairs from τ or, with `anchors`, mostly near those states. Another `turn` gives others."""

    seed: int
    turn: int
    n: int
    anchors: Array | None = None

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return block_size(self.n)

    def states(self, simulator: Simulator, n: int, rng: np.random.Generator) -> Array:
        states, box = simulator.states(n, rng), simulator.domain.states
        if self.anchors is None:
            return states
        near = np.flatnonzero(rng.random(n) < FOCUS)
        radius = _NEAREST * (_FARTHEST / _NEAREST) ** rng.random((len(near), 1))
        spread = np.maximum(self.anchors.std(axis=0), 0.05 * box.width)
        moves = radius * rng.normal(0, spread, (len(near), box.dim))
        moved = rng.choice(self.anchors, len(near)) + moves
        states[near] = box.from_unit(box.to_unit(moved))
        return states

    def pairs(self, simulator: Simulator, block: int) -> Batch:
        rng, span = generator(self.seed, "design", self.turn, block), self.span(block)
        rows, each, space = span.stop - span.start, _tries(simulator), simulator.domain.actions
        states = self.states(simulator, -(-rows // each), rng)
        if each == 1:
            return Batch(states, simulator.actions(states, rng))
        assert not isinstance(space, Box)
        return Batch(np.repeat(states, each, axis=0)[:rows], space.action(np.arange(rows) % each))


def _tries(simulator: Simulator) -> int:
    """The actions that are tried in each state."""
    space = simulator.domain.actions
    return 1 if isinstance(space, Box) or simulator.masked or space.n > _MOST_PAIRED else space.n


@dataclass(frozen=True)
class Guide:
    """The policy that rollouts follow for as long as they are replayed, and that spell's number."""

    policy: Policy
    epoch: int


class Replayed(Simulated):
    """The head's view of a simulator whose every draw has the pairs of one design."""

    def __init__(self, source: Simulated, design: Design, guide: Guide | None, exact: bool) -> None:
        """If the problem is not `exact`ly deterministic, each epoch takes new first steps too."""
        vars(self).update(vars(source))
        self._design, self._guide, self._exact = design, guide, exact
        self.uniform = source.uniform and design.anchors is None

    def pilot(self, n: int, rng: np.random.Generator) -> Batch:
        if self._design.anchors is None:
            return super().pilot(n, rng)
        states = self._design.states(self.simulator, n, rng)
        return Batch(states, self.simulator.actions(states, rng))

    def recurring(self, most: int) -> Batch | None:
        design, each = self._design, _tries(self.simulator)
        if design.n > most * each:
            return None
        blocks = [design.pairs(self.simulator, block) for block in range(design.blocks)]
        return Batch(*(np.concatenate([pairs[k][::each] for pairs in blocks]) for k in (0, 1)))

    def draw(self, seed: int, iteration: int, n: int, labelling: Labelling) -> Draw:
        assert n == self._design.n
        return _Replay(self._design, self._guide, self._exact, iteration, labelling)


@dataclass(frozen=True)
class _Replay:
    """A worker that does not remember a block simulates it again, with the same result."""

    design: Design
    guide: Guide | None
    exact: bool
    iteration: int
    labelling: Labelling
    simulates = True

    @property
    def n(self) -> int:
        return self.design.n

    @property
    def blocks(self) -> int:
        return self.design.blocks

    def rows(self, blocks: int) -> int:
        return self.design.rows(blocks)

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        design, simulator, steps = self.design, source.simulator, self.labelling.steps
        epoch = self.guide.epoch if self.guide else 0
        luck, which = 0 if self.exact else epoch, (design.seed, design.turn, design.n)

        def first() -> tuple[Batch, Tally]:
            rng = generator(design.seed, f"first steps {design.turn}", luck, block)
            return roll_out(simulator, None, *design.pairs(simulator, block)[:2], 1, rng)

        def later() -> tuple[Batch, Tally]:
            assert self.guide is not None
            rng = generator(design.seed, "later steps", epoch, block)
            own = Batch(*(column.copy() for column in batch[:5]))
            return carry_on(simulator, self.guide.policy, own, steps - 1, rng)

        batch, tally = source.memory.recall(("first", block), (*which, luck), first)
        if steps > 1:
            batch, more = source.memory.recall(("later", block), (*which, epoch, steps), later)
            tally += more if more.steps else replace(more, outside=0, terminated=0)
        return self.labelling(batch, simulator.feasible, self.iteration, block), tally

    def describe(self, block: int) -> str:
        return f"block {block} of iteration {self.iteration + 1} (seed {self.design.seed})"
