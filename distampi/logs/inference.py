"""The domain that a log's rows suggest."""

from math import pi

import numpy as np

from distampi.errors import LogError, SettingsError
from distampi.logs.actions import Seen
from distampi.logs.episodes import Chunk
from distampi.logs.rows import Decoder
from distampi.logs.settings import Periods
from distampi.spaces import Actions, Array, Box, Discrete, Domain, Joint

_USUAL_PERIODS = ((-pi, pi), (0, 2 * pi), (-180, 180), (0, 360), (0, 1))


class _Extent:
    def __init__(self) -> None:
        self.low, self.high = np.array(np.inf), np.array(-np.inf)

    def add(self, values: Array) -> None:
        if len(values):  # by column: reducing over the long axis of a narrow array is far slower
            self.low = np.minimum(self.low, [column.min() for column in values.T])
            self.high = np.maximum(self.high, [column.max() for column in values.T])

    def box(self, periods: Periods) -> Box:
        margin = np.where(self.low == self.high, np.maximum(0.5, 1e-6 * np.abs(self.low)), 0)
        low, high = self.low - margin, self.high + margin
        for axis, ends in periods.items():
            if axis >= len(low):
                raise SettingsError(
                    f"periodic lists axes of the state, from 0 to {len(low) - 1}; got {axis}."
                )
            low[axis], high[axis] = ends or _period(axis, low[axis], high[axis])
        return Box(low, high, list(periods))


def _period(axis: int, low: float, high: float) -> tuple[float, float]:
    for start, end in _USUAL_PERIODS:
        if max(abs(low - start), abs(high - end)) < 0.02 * (end - start):
            return start, end
    raise LogError(
        f"Axis {axis} of the state runs from {low:g} to {high:g} in the log, which does not tell "
        f"its period. Give the ends, as in periodic={{{axis}: (-3.14159, 3.14159)}}."
    )


class Survey:
    """Takes a log's transitions in order, and keeps their counts and ranges."""

    def __init__(self) -> None:
        self.n = self.endings = 0
        self.states, self.actions, self.rewards = _Extent(), _Extent(), _Extent()
        self._seen = Seen()

    def add(self, chunk: Chunk) -> None:
        alive = chunk.discounts > 0
        self.n += chunk.n
        self.endings += chunk.n - int(np.count_nonzero(alive))
        self.states.add(chunk.states)
        self.states.add(chunk.next_states.compress(alive, axis=0))  # Q is not read at the others
        self.actions.add(chunk.actions)
        self.rewards.add(chunk.rewards[:, None])
        self._seen.add(chunk.actions)

    def domain(self, decoder: Decoder, name: str) -> Domain:
        settings, space = decoder.settings, self._space(decoder, name)
        if not settings.domain:
            return Domain(self.states.box(settings.periodic or {}), space, settings.discount)
        if settings.domain.states.dim != len(self.states.low):
            raise LogError(
                f"The states of {name} have {len(self.states.low)} numbers, but the domain's "
                f"have {settings.domain.states.dim}. Name the right columns with `state`."
            )
        return settings.domain

    def _space(self, decoder: Decoder, name: str) -> Actions:
        space, low, high = decoder.settings.space, self.actions.low, self.actions.high
        if labels := decoder.coder.labels:
            if space not in (None, "discrete", Discrete(len(labels))):
                raise LogError(
                    f"The actions of {name} are the labels {list(labels)}, which do not make up "
                    f"{space}. List the label of every action, in order, with `labels`."
                )
            return Discrete(len(labels))
        space = space or self._seen.kind(low, high, decoder.vector, self.n, name)
        if not isinstance(space, str):
            return space
        if space == "box":
            return self.actions.box({})
        counts = [int(top) + 1 for top in high]
        return Joint(*counts) if space == "joint" else Discrete(*counts)
