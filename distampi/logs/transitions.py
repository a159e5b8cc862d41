"""A log that has been checked, served in shards."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distampi.batch import Batch
from distampi.data.scale import Scale
from distampi.logs.actions import Coder
from distampi.logs.settings import Label
from distampi.logs.streaming import Streamed
from distampi.spaces import Array, Domain


@dataclass(eq=False, repr=False)
class Transitions:
    """What `read_transitions` returns. Threads can share it, and it pickles without its files."""

    name: str
    domain: Domain
    #: The column that each axis of the state came from, if each has its own.
    names: tuple[str, ...] | None
    #: The lowest and the highest reward.
    reward_bounds: tuple[float, float]
    #: The transitions that terminate, and the steps left out by unfinished="drop".
    endings: int
    dropped: int
    #: The same for the same transitions in any format, and different for any others.
    fingerprint: list[float]
    #: The first states of up to 16,384 episodes, if the rows are episodes.
    starts: Array | None
    _bounds: Array
    _rows: Batch | Streamed
    _sample: Batch
    _coder: Coder
    _rescale: bool
    #: The map that the states are served through. Only a `rescaled` log has one.
    scale: Scale | None = None

    def __repr__(self) -> str:
        return f"Transitions({self.n:,} from {self.name}, {self.domain})"

    @property
    def n(self) -> int:
        return int(self._bounds[-1])

    @property
    def labels(self) -> tuple[Label, ...] | None:
        """What the log holds for each action, unless that is the action's own number."""
        return self._coder.labels

    @property
    def episodic(self) -> bool:
        return self.starts is not None

    @property
    def shard_sizes(self) -> Array:
        return np.diff(self._bounds)

    @property
    def rescaled(self) -> "Transitions":
        """The log as the solver takes it: with its crowded axes spread out over the same box."""
        return self._rescaled or self

    @cached_property
    def _rescaled(self) -> "Transitions | None":
        if not (
            scale := self._rescale and Scale.spreading(self._sample.states, self.domain.states)
        ):
            return None
        starts = None if self.starts is None else scale(self.starts)
        return replace(self, starts=starts, _rescale=False, scale=scale)

    def read(self, shard: int) -> Batch:
        """One shard, in arrays that are the caller's own."""
        if not 0 <= shard < len(self._bounds) - 1:
            raise IndexError(f"There are {len(self._bounds) - 1} shards; got {shard}.")
        batch = self._rows.at(slice(self._bounds[shard], self._bounds[shard + 1]))
        return self._serve(
            Batch(*map(np.copy, batch[:5])) if isinstance(self._rows, Batch) else batch
        )

    @property
    def sample(self) -> Batch:
        """Up to 131,072 rows, drawn uniformly and in random order. Every call gives the same."""
        return self._serve(self._sample)

    def _serve(self, batch: Batch) -> Batch:
        batch = Batch(batch[0], self._coder.finish(batch.actions, self.domain.actions), *batch[2:5])
        return self.scale.batch(batch) if self.scale else batch
