"""Uniform samples of a log, which depend on its rows alone and not on how they are cut up."""

import numpy as np

from distampi.data.source import generator
from distampi.logs.episodes import Chunk
from distampi.spaces import Array

SAMPLE, STARTS = 2**17, 2**14


class _Reservoir:
    """Gives each row a random key, and keeps the rows with the smallest."""

    def __init__(self, size: int, purpose: str) -> None:
        # Not a plain seed: the log itself may have been drawn with that one.
        self.size, self._rng = size, generator(0, purpose)
        self._keys: list[Array] = []
        self._columns: list[list[Array]] = []
        self._bar, self._held = 1.0, 0

    def add(self, *columns: Array) -> None:
        keys = self._rng.random(len(columns[0]))
        chosen = np.flatnonzero(keys < self._bar)
        self._keys.append(keys[chosen])
        self._columns.append([column.take(chosen, axis=0) for column in columns])
        self._held += len(chosen)
        if self._held > 2 * self.size:
            keys = np.concatenate(self._keys)
            self._bar = np.partition(keys, self.size)[self.size]
            chosen = np.flatnonzero(keys < self._bar)
            self._keys, self._columns, self._held = [keys[chosen]], [self._at(chosen)], len(chosen)

    def _at(self, rows: Array) -> list[Array]:
        columns = map(np.concatenate, zip(*self._columns, strict=True))
        return [column.take(rows, axis=0) for column in columns]  # far faster than indexing

    def result(self) -> list[Array]:
        return self._at(np.argsort(np.concatenate(self._keys))[: self.size])


class Sampler:
    """Takes a log's transitions in order."""

    def __init__(self) -> None:
        self._rows, self._starts = _Reservoir(SAMPLE, "logged rows"), _Reservoir(STARTS, "starts")
        self._group = -1

    def add(self, chunk: Chunk) -> None:
        self._rows.add(*chunk)
        begins = np.diff(chunk.groups, prepend=self._group) != 0
        self._starts.add(chunk.states if begins.all() else chunk.states[begins])
        self._group = chunk.groups[-1]

    def result(self, episodic: bool) -> tuple[Chunk, Array | None]:
        """The sample, and the first states of episodes if there are episodes."""
        return Chunk(*self._rows.result()), self._starts.result()[0] if episodic else None
