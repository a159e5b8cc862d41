"""Where samples come from, and the blocks that they come in."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Feasible
from distampi.bellman.support import Support
from distampi.core.batch import Batch, Tally
from distampi.core.errors import StorageError
from distampi.core.spaces import Array, Domain
from distampi.data.arrow import encode, to_arrow
from distampi.data.folder import Folder
from distampi.data.scale import Scale
from distampi.problems.hints import Hints


def generator(seed: int, purpose: str, iteration: int = 0, block: int = 0) -> np.random.Generator:
    """A block's random numbers. They never depend on the worker, so any worker can rebuild it."""
    key = (zlib.crc32(purpose.encode()), iteration, block)
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=key)))


class Draw(Protocol):
    """A recipe for n samples in numbered blocks. It is small, and travels instead of them."""

    @property
    def n(self) -> int: ...

    @property
    def blocks(self) -> int: ...

    @property
    def simulates(self) -> bool:
        """Whether loading a block runs the user's code."""

    @property
    def paired(self) -> int:
        """So many blocks in a row have one action each, and only together are a sample of τ."""

    def rows(self, blocks: int) -> int:
        """The samples in so many blocks, counted from the first."""

    def load(self, source: Any, block: int) -> tuple[Batch, Tally]:
        """Make one block, with this worker's copy of the source."""

    def describe(self, block: int) -> str: ...


class EvenBlocks:
    """For draws whose blocks, but for the last, all hold `block_size` samples."""

    n: int
    block_size: int
    paired = 1

    @property
    def blocks(self) -> int:
        return -(-self.n // self.block_size)

    def rows(self, blocks: int) -> int:
        return min(self.n, blocks * self.block_size)

    def span(self, block: int) -> slice:
        return slice(self.rows(block), self.rows(block + 1))


@dataclass(frozen=True)
class Archive:
    """Keeps an iteration's whole blocks under the run's folder."""

    run: Folder
    iteration: int
    steps: int
    #: The map that a log's states have been through. They are kept in the user's units.
    scale: Scale | None = None

    def keep(self, batch: Batch, block: int) -> None:
        if block % 64 == 0 and not self.run.has("run.json"):
            raise StorageError(
                f"A worker cannot see {self.run}, so the rollouts kept there would be lost. Use a "
                "shared file system or a URI for `out`."
            )
        batch = self.scale.batch(batch, back=True) if self.scale else batch
        record = to_arrow(batch)
        record = record.replace_schema_metadata({"format": "1", "steps": str(self.steps)})
        folder = self.run / "rollouts" / f"{self.iteration + 1:06d}"
        folder.write(f"{block:06d}.arrow", encode(record))


@dataclass(frozen=True)
class Labelling:
    """What turns an iteration's transitions into rows to fit."""

    policy: Policy
    label: Callable[[Batch, Policy, Feasible], Batch]
    #: The columns that are held on to. Left out, they all are, so a block can be labelled again.
    columns: tuple[str, ...] = Batch._fields
    archive: Archive | None = None
    weigh: Callable[[Batch], Array] | None = None
    #: Those of the rows' own period. A block gets their coordinates when it is first labelled.
    hints: Hints | None = None

    def __call__(self, batch: Batch, feasible: Feasible, block: int) -> Batch:
        own = batch
        if self.hints and not len(batch.known):
            states, actions = self.hints.view(*batch[:2])
            known = self.hints.known(*batch[:2])
            batch = batch._replace(states=states, actions=actions, known=known)
        batch = self.label(batch, self.policy, feasible)
        if self.archive:
            targets = batch.targets + batch.known if len(batch.known) else batch.targets
            self.archive.keep(own._replace(targets=targets), block)
        if self.weigh:
            batch = batch._replace(weights=self.weigh(batch))
        return Batch(**{name: getattr(batch, name) for name in self.columns})


class Law(Protocol):
    """τ, as the regression sees it."""

    domain: Domain
    #: Whether τ's states are uniform on the box.
    uniform: bool
    #: Whether τ's actions are uniform, whatever the state.
    shared: bool

    @property
    def rows(self) -> int | None:
        """The transitions that a log has. A simulator has no limit."""

    def pilot(self, n: int, rng: np.random.Generator) -> Batch:
        """About n states and actions from τ, for the coordinator's own use."""

    def recurring(self, most: int) -> Batch | None:
        """The pairs that every draw has, if they are the same each time and at most so many."""


class Source(Law, Protocol):
    """A simulator or a log. Each worker has its own copy."""

    name: str
    #: Whether some actions are ruled out in some states.
    masked: bool
    #: The actions that a log supports, unless that is all of them.
    support: Support | None
    #: Whether τ may move to where the policy goes: it is the default, and the starts are known.
    steerable: bool
    #: Numbers that tell it from another source, once it has been checked.
    fingerprint: list[float]

    @property
    def hints(self) -> Hints: ...

    @property
    def fitted(self) -> Law:
        """Itself, unless it has hints."""

    def check(self) -> None:
        """Try it out, and raise if it cannot be used."""

    def feasible(self, states: Array, t: int | None = None) -> Array | None: ...

    def population(self, n: int) -> float:
        """The number of transitions that draws of n choose among."""

    def draw(self, seed: int, iteration: int, n: int, policy: Policy, steps: int) -> Draw:
        """An iteration's samples: n independent rollouts of the policy, or rows of a log."""

    def fork(self) -> "Source | None":
        """An independent copy for another thread, if one can be made."""


class Fixed(EvenBlocks):
    """A batch that the coordinator holds, cut into a few blocks so that workers can share it."""

    simulates = False

    def __init__(self, batch: Batch, blocks: int = 8) -> None:
        self.batch, self.n, self.block_size = batch, batch.n, max(256, -(-batch.n // blocks))

    def load(self, source: Any, block: int) -> tuple[Batch, Tally]:
        return self.batch.at(self.span(block)), Tally()

    def describe(self, block: int) -> str:
        return f"block {block} of the head's sample"
