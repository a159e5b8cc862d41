"""A log that has been checked, served in shards."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distampi.batch import Batch
from distampi.logs.actions import Coder
from distampi.logs.episodes import Chunk
from distampi.logs.sampling import Sampler
from distampi.logs.settings import Label
from distampi.logs.shelf import Shelf
from distampi.spaces import Array, Domain


@dataclass(eq=False, repr=False)
class Transitions:
    """What `read_transitions` returns. Threads can share it, and it pickles without its files."""

    name: str
    domain: Domain
    #: The lowest and the highest reward.
    reward_bounds: tuple[float, float]
    #: The transitions that terminate.
    endings: int
    #: The steps left out by unfinished="drop".
    dropped: int
    #: Whether the rows are episodes in order.
    episodic: bool
    #: The same for the same transitions in any format, and different for any others.
    fingerprint: list[float]
    _bounds: Array
    _rows: Chunk | Shelf
    _coder: Coder
    _drawn: tuple[Chunk, Array | None] | None = None

    def __repr__(self) -> str:
        return f"Transitions({self.n:,} from {self.name}, {self.domain})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the sample. Few workers need it, and they can draw the same again."""
        return self.__dict__ | {"_drawn": None}

    @property
    def n(self) -> int:
        return int(self._bounds[-1])

    @property
    def labels(self) -> tuple[Label, ...] | None:
        """What the log holds for each action, unless that is the action's own number."""
        return self._coder.labels

    @property
    def shard_sizes(self) -> Array:
        return np.diff(self._bounds)

    def read(self, shard: int) -> Batch:
        """One shard, in arrays that are the caller's own."""
        return self._batch(self._chunk(shard))

    @property
    def sample(self) -> Batch:
        """Up to 131,072 rows, drawn uniformly and in random order. Every call gives the same."""
        return self._batch(self._draw()[0])

    @property
    def starts(self) -> Array | None:
        """The first states of up to 16,384 episodes, if the rows are episodes."""
        return self._draw()[1]

    def _chunk(self, shard: int) -> Chunk:
        if not 0 <= shard < len(self._bounds) - 1:
            raise IndexError(f"There are {len(self._bounds) - 1} shards; got {shard}.")
        chunk = self._rows.at(slice(self._bounds[shard], self._bounds[shard + 1]))
        return chunk if isinstance(self._rows, Shelf) else Chunk.join([chunk])

    def _batch(self, chunk: Chunk) -> Batch:
        actions = self._coder.finish(chunk.actions, self.domain.actions)
        return Batch(chunk.states, actions, chunk.rewards, chunk.discounts, chunk.next_states)

    def _draw(self) -> tuple[Chunk, Array | None]:
        if self._drawn is None:
            sampler = Sampler()
            for shard in range(len(self._bounds) - 1):
                sampler.add(self._chunk(shard))
            self._drawn = sampler.result(self.episodic)
        return self._drawn
