"""A log that has been checked, served in shards."""

import zlib
from copy import copy
from functools import cached_property

import numpy as np

from distampi.core.batch import Batch
from distampi.core.errors import LogError
from distampi.core.spaces import Array
from distampi.data.scale import Scale
from distampi.data.source import generator
from distampi.logs import streaming
from distampi.logs.rows import Decoder
from distampi.logs.survey import STARTS, Survey


class Transitions:
    """What `read_transitions` returns. Threads can share it, and it pickles without its files."""

    def __init__(
        self,
        name: str,
        decoder: Decoder,
        survey: Survey,
        rows: Batch | streaming.Streamed,
        periods: Array | None = None,
    ) -> None:
        if not survey.n:
            raise LogError(f"There are no transitions in {name}. A log needs at least one.")
        layout, self._coder = decoder.layout, decoder.coder
        self.name, self.n, self.domain = name, survey.n, survey.domain(decoder, name)
        #: The column that each axis of the state came from, if each has its own.
        self.names = layout.state if len(layout.state) == self.domain.states.dim else None
        #: What the log holds for each action, unless that is the action's own number.
        self.labels = self._coder.labels
        #: The lowest and the highest reward.
        self.reward_bounds = float(survey.rewards.low[0]), float(survey.rewards.high[0])
        #: The transitions that terminate, and the steps left out by unfinished="drop".
        self.endings, self.dropped = survey.endings, survey.dropped
        #: The first states of up to 16,384 episodes, if the rows are episodes.
        self.starts = survey.first_states(layout)
        self.episodic = self.starts is not None
        sums = (*survey.sums, zlib.crc32(repr(list(self._coder.words)).encode()))
        if periods is not None:
            sums = (*sums, zlib.crc32(periods.astype(np.int64).data))
        #: The same for the same transitions in any format, and different for any others. It is in
        #: halves of checksums, because fingerprints are compared to only six digits.
        self.fingerprint = [float(half) for check in sums for half in divmod(check, 2**16)]
        #: The map that the states are served through. Only a `rescaled` log has one.
        self.scale: Scale | None = None
        self._rows, self._sample = rows, Batch(*survey.sample.result())
        #: A log with a horizon is solved with the period as a last axis, and this is then its own.
        self.own_domain, self._periods = self.domain, periods
        self._rescale = decoder.settings.rescale
        count = max(min(32, self.n // 2048), -(-self.n // streaming.SHARD))
        even = np.arange(count + 1) * self.n // count
        self._bounds = even if isinstance(rows, Batch) else rows.bounds()

    def __repr__(self) -> str:
        return f"Transitions({self.n:,} from {self.name}, {self.domain})"

    @property
    def shard_sizes(self) -> Array:
        return np.diff(self._bounds)

    @property
    def rescaled(self) -> "Transitions":
        """The log as the solver takes it: with its crowded axes spread out over the same box."""
        log = self._clocked or self
        return log._rescaled or log

    @cached_property
    def _clocked(self) -> "Transitions | None":
        """Neighbouring periods then share their rows, of which each has few."""
        if self._periods is None:
            return None
        log, periods = copy(self), self._periods[:, None]
        assert isinstance(self._rows, Batch)
        log._rows = rows = self._rows._replace(
            states=np.hstack([self._rows.states, periods]),
            next_states=np.hstack([self._rows.next_states, periods + 1]),
        )
        log._sample = rows.at(generator(0, "logged rows").permutation(self.n)[: self._sample.n])
        log.starts = rows.states[self._periods == 0][:STARTS]
        log.domain, log._periods = self.domain.clocked, None
        vars(log).pop("_rescaled", None)
        return log

    @cached_property
    def _rescaled(self) -> "Transitions | None":
        scale = Scale.spreading(self._sample.states, self.domain.states) if self._rescale else None
        if not scale:
            return None
        log = copy(self)
        log.scale, log._rescale = scale, False
        log.starts = None if self.starts is None else scale(self.starts)
        return log

    def read(self, shard: int) -> Batch:
        """One shard, in arrays that are the caller's own."""
        if not 0 <= shard < len(self._bounds) - 1:
            raise IndexError(f"There are {len(self._bounds) - 1} shards; got {shard}.")
        batch = self._rows.at(slice(self._bounds[shard], self._bounds[shard + 1]))
        return self._serve(Batch.joined([batch]) if isinstance(self._rows, Batch) else batch)

    @property
    def sample(self) -> Batch:
        """Up to 131,072 rows, drawn uniformly and in random order. Every call gives the same."""
        return self._serve(self._sample)

    def _serve(self, batch: Batch) -> Batch:
        batch = batch._replace(actions=self._coder.finish(batch.actions, self.domain.actions))
        return self.scale.batch(batch) if self.scale else batch
