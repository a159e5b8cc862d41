"""What one pass gathers about a log's transitions: their domain, samples and checksums."""

import zlib
from math import pi

import numpy as np

from distampi.core.batch import Batch, rows_of
from distampi.core.errors import LogError, SettingsError
from distampi.core.spaces import Actions, Array, Box, Discrete, Domain, Joint
from distampi.data.source import generator
from distampi.logs.actions import Seen
from distampi.logs.columns import Layout
from distampi.logs.episodes import Linked
from distampi.logs.parts import CHUNK
from distampi.logs.rows import Decoder
from distampi.logs.settings import Periods, fits

SAMPLE, STARTS = 2**17, 2**14
_USUAL_PERIODS = ((-pi, pi), (0, 2 * pi), (-180, 180), (0, 360), (0, 1))
Sums = tuple[int, ...]


def summed(sums: Sums, batch: Batch) -> Sums:
    """Carry a checksum of each column on. It does not depend on where batches are cut."""
    return tuple(zlib.crc32(np.ascontiguousarray(batch[i]).data, old) for i, old in enumerate(sums))


class _Reservoir:
    """A uniform sample: it gives each row a random key, and keeps the rows with the smallest."""

    def __init__(self, size: int, purpose: str) -> None:
        # Not a plain seed: the log itself may have been drawn with that one.
        self.size, self.seen, self._rng = size, 0, generator(0, purpose)
        self._held: list[list[Array]] = []

    def add(self, *columns: Array) -> None:
        keys = self._rng.random(len(columns[0]))
        self.seen += len(keys)
        self._held.append(self._likely([keys, *columns]))
        if sum(len(keys) for keys, *_ in self._held) > 2 * self.size or len(self._held) > 256:
            self._held = [self._likely(self._joined())]

    def _likely(self, columns: list[Array]) -> list[Array]:
        """The keys below this bar number over `size`, by some ten standard deviations."""
        bar = (self.size + 10 * self.size**0.5) / max(self.seen, 1)
        return rows_of(columns, columns[0] < bar)

    def _joined(self) -> list[Array]:
        return list(map(np.concatenate, zip(*self._held, strict=True)))

    def result(self) -> list[Array]:
        keys, *columns = self._joined()
        return rows_of(columns, np.argsort(keys)[: self.size])


class _Extent:
    low, high = np.array(np.inf), np.array(-np.inf)

    def add(self, values: Array) -> None:
        if len(values):  # by column: reducing over the long axis of a narrow array is far slower
            self.low = np.minimum(self.low, [column.min() for column in values.T])
            self.high = np.maximum(self.high, [column.max() for column in values.T])

    def box(self, periods: Periods, **whole: list[int]) -> Box:
        margin = np.where(self.low == self.high, np.maximum(0.5, 1e-6 * np.abs(self.low)), 0)
        low, high = self.low - margin, self.high + margin
        for axes in whole.values():
            low[axes], high[axes] = self.low[axes], np.maximum(self.high, self.low + 1)[axes]
        for axis, ends in periods.items():
            if axis >= len(low):
                raise SettingsError(
                    f"periodic lists axes of the state, from 0 to {len(low) - 1}; got {axis}."
                )
            low[axis], high[axis] = ends or _period(axis, low[axis], high[axis])
        return Box(low, high, list(periods), **whole)


def _period(axis: int, low: float, high: float) -> tuple[float, float]:
    for start, end in _USUAL_PERIODS:
        if max(abs(low - start), abs(high - end)) < 0.02 * (end - start):
            return start, end
    raise LogError(
        f"Axis {axis} of the state runs from {low:g} to {high:g} in the log, which does not tell "
        f"its period. Give the ends, as in periodic={{{axis}: (-3.14159, 3.14159)}}."
    )


class Survey:
    """Takes a log's transitions in order. What it finds does not depend on how they are cut up."""

    def __init__(self) -> None:
        self.n = self.endings = self.dropped = 0
        self.states, self.actions, self.rewards = _Extent(), _Extent(), _Extent()
        self.sample, self.starts = _Reservoir(SAMPLE, "logged rows"), _Reservoir(STARTS, "starts")
        self.sums: Sums = (0,) * 5
        #: Whether the order of the rows lets the first states of episodes be told.
        self.ordered = True
        self._seen = Seen()

    def add(self, linked: Linked) -> None:
        self.n, self.dropped = self.n + linked.batch.n, self.dropped + linked.dropped
        self.sample.add(*linked.batch[:5])
        self.starts.add(linked.starts)
        for start in range(0, linked.batch.n, CHUNK):  # so that they fit the processor's cache
            batch = linked.batch.at(slice(start, start + CHUNK))
            alive = batch.discounts > 0
            self.endings += batch.n - int(np.count_nonzero(alive))
            self.states.add(batch.states)
            self.states.add(batch.next_states.compress(alive, axis=0))  # Q is read at no others
            self.actions.add(batch.actions)
            self.rewards.add(batch.rewards[:, None])
            self._seen.add(batch.actions, self.actions.low.min(), self.actions.high.max())
            self.sums = summed(self.sums, batch)

    def first_states(self, layout: Layout) -> Array | None:
        """A sample of them, if the rows are episodes."""
        count, known = self.starts.seen, self.ordered
        if layout.next_state and not layout.episode:  # most rows must then follow from another
            known &= (bool(layout.truncated) or count > 1) and count <= self.n / 2
        return self.starts.result()[0] if known and count else None

    def domain(self, decoder: Decoder, name: str) -> Domain:
        settings, space = decoder.settings, self._space(decoder, name)
        if not settings.domain:
            box = self.states.box(settings.periodic or {}, **decoder.whole(len(self.states.low)))
            return Domain(box, space, settings.discount, horizon=settings.horizon)
        if settings.domain.states.dim != len(self.states.low):
            raise LogError(
                f"The states of {name} have {len(self.states.low)} numbers, but the domain's "
                f"have {settings.domain.states.dim}. Name the right columns with `state`."
            )
        return settings.domain

    def _space(self, decoder: Decoder, name: str) -> Actions:
        space, low, high = decoder.settings.space, self.actions.low, self.actions.high
        if labels := decoder.coder.labels:
            if space not in (None, "discrete") and not fits(space, labels):
                raise LogError(
                    f"The actions of {name} are the labels {list(labels)}, which do not make up "
                    f"{space}. List the label of every action, in order, with `labels`."
                )
            return space if isinstance(space, Discrete) else Discrete(len(labels))
        space = space or self._seen.kind(low, high, self.n, name)
        if not isinstance(space, str):
            return space
        if space == "box":
            return self.actions.box({})
        counts = [int(top) + 1 for top in high]
        return Joint(*counts) if space == "joint" else Discrete(*counts)
