"""A simulator's τ as the regression sees it: in the coordinates that its hints give."""

import numpy as np

from distampi.core.batch import Batch
from distampi.core.spaces import Array, Box
from distampi.data.source import generator
from distampi.problems.protocol import Simulator

#: The pairs that show the range of the coordinates, and the most periods that they come from.
_PAIRS, _PERIODS = 16384, 16


class Viewed:
    """A `Law`. With `paths`, which has each period's states, those stand in for τ."""

    rows: int | None = None

    def __init__(self, simulator: Simulator, paths: list[Array] | None = None) -> None:
        self._simulator, self._paths, hints = simulator, paths, simulator.hints
        box, moves = simulator.domain.states, hints.moves
        self._whole_box = not (paths or simulator.has("sample_states"))
        self.uniform = self._whole_box and not moves
        self.shared = hints.has("afterstate") or not simulator.masked
        if moves:
            box = self._box(generator(0, "coordinates"))
        self.domain = simulator.domain.replace(states=box, actions=hints.space)

    def _periods(self, n: int) -> list[tuple[Simulator, int]]:
        """Some of the periods, each with its share of n."""
        if not (last := self._simulator.domain.horizon):
            return [(self._simulator, n)]
        periods = np.unique(np.linspace(0, last - 1, min(_PERIODS, n), dtype=int)).tolist()
        return [(self._simulator.at(t), -(-n // len(periods))) for t in periods]

    def _states(self, simulator: Simulator, n: int, rng: np.random.Generator) -> Array:
        if self._paths:
            return rng.choice(self._paths[simulator.hints.t or 0], n)
        box = simulator.domain.states
        return box.spread(n, rng) if self._whole_box else simulator.states(n, rng)

    def pilot(self, n: int, rng: np.random.Generator) -> Batch:
        parts = []
        for simulator, count in self._periods(n):
            states = self._states(simulator, count, rng)
            parts.append(Batch(*simulator.hints.view(states, simulator.actions(states, rng))))
        return Batch.joined(parts).at(slice(n))

    def recurring(self, most: int) -> Batch | None:
        return None

    def _box(self, rng: np.random.Generator) -> Box:
        """It holds the coordinates of τ's pairs, of the starts, and of the corners of both spaces.

        An axis that is a copy of one of the state's keeps that one's kind.
        """
        given, found = [], []
        for simulator, count in self._periods(_PAIRS):
            box, states = simulator.domain.states, self._states(simulator, count, rng)
            if self._whole_box:  # ever more axes at the top, so both far corners are met
                tops = rng.random((count // 2, box.dim)) < rng.uniform(-0.1, 1.1, (count // 2, 1))
                states[: count // 2] = box.from_unit(np.abs(tops - 1e-9))
            if simulator.has("initial_states") and not simulator.hints.t:
                states = np.vstack([states, simulator.states(256, rng, "initial_states")])
            actions = simulator.actions(states, rng)
            if isinstance(space := simulator.domain.actions, Box):
                low, high = simulator.hints.bounds(states)
                tops = rng.random((len(states), space.quantity.dim)) < 0.5
                actions[::2, -space.quantity.dim :] = np.where(tops, high, low)[::2]
            given.append(states)
            found.append(simulator.hints.view(states, actions)[0])
        states, axes = np.vstack(given), []
        for column in np.vstack(found).T:
            low, high = column.min(), column.max()
            copies = [
                k for k in (*box.periodic, *box.categorical) if (states[:, k] == column).all()
            ]
            margin = (0 if self._whole_box else 0.05) * (high - low) if high > low else 1 + abs(low)
            axes.append((box, copies[0]) if copies else (Box(low - margin, high + margin), 0))
        return Box.of_axes(axes)
