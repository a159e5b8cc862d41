"""From logged rows to transitions: where episodes end, and which state follows which."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distampi.errors import LogError
from distampi.logs.cells import first
from distampi.logs.rows import Rows
from distampi.logs.settings import Reading
from distampi.spaces import Array

#: The episodes whose names are compared, to see that each one's rows stand together.
_WATCHED = 2**18


class Chunk(NamedTuple):
    """Transitions, with actions still as (n, k) floats, and the episode of each."""

    states: Array
    actions: Array
    rewards: Array
    discounts: Array
    next_states: Array
    groups: Array

    @property
    def n(self) -> int:
        return len(self.states)

    def at(self, rows: Array | slice) -> "Chunk":
        return Chunk(*(column[rows] for column in self))

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        """Always a copy."""
        return Chunk(*map(np.concatenate, zip(*chunks, strict=True)))


def _ahead(rows: Rows, following: Rows | None, field: str) -> Array:
    """Each row's value in the row after it. The log's last row gets its own."""
    ours = getattr(rows, field)
    return np.concatenate([ours[1:], getattr(following, field)[:1] if following else ours[-1:]])


class Linker:
    """Takes a log's rows in order, each stretch with the row that follows it."""

    def __init__(self, settings: Reading, episode: int = 0) -> None:
        self.settings, self.episode, self.dropped = settings, episode, 0

    def __call__(self, rows: Rows, following: Rows | None) -> Chunk:
        same = np.ones(len(rows.states), bool)
        if rows.layout.episode:
            same = rows.episodes == _ahead(rows, following, "episodes")
        same[-1] &= following is not None
        terminated, next_states, keep = rows.terminated, rows.next_states, None
        if not rows.layout.next_state:
            ends, terminated, next_states, keep = self._successors(rows, following, same)
        elif rows.layout.episode:
            ends = ~same | terminated | rows.truncated
        elif rows.layout.truncated:
            jumps = (next_states != _ahead(rows, following, "states")).any(axis=1)
            ends = jumps | terminated | rows.truncated
        else:
            ends = None
        if ends is None:
            groups = np.arange(self.episode, self.episode + len(same))
            self.episode += len(same)
        else:
            groups = self.episode + np.cumsum(ends) - ends
            self.episode = int(groups[-1] + ends[-1])
        discounts = self.settings.discount * ~terminated
        chunk = Chunk(rows.states, rows.actions, rows.rewards, discounts, next_states, groups)
        return chunk if keep is None or keep.all() else chunk.at(keep)

    def _successors(
        self, rows: Rows, following: Rows | None, same: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Which rows end an episode, which terminate, their next states, and which are steps."""
        closing, flagged = rows.closing, rows.terminated | rows.truncated
        next_closing = _ahead(rows, following, "closing")
        next_closing[-1] &= following is not None
        next_terminated = _ahead(rows, following, "terminated")
        closed = next_closing & same & ~closing
        ends = closing | (~closed & (flagged | ~same))
        stray = next_closing & ~closed
        if rows.layout.episode:
            resumed = ends & same
            # Each file may count its episodes from the start.
            resumed[-1] &= following is not None and following.part is rows.part
            if (row := first(resumed)) is not None:
                if closing[row]:
                    raise stray_row(rows, row)
                raise LogError(
                    f"{rows.where(row)}: {self._name(rows, row, ends)} is marked as ended, but "
                    "the next row belongs to it too. If that row only gives the last state, leave "
                    "its action and reward empty. Otherwise give it another episode."
                )
        else:
            stray |= closed & ~(flagged | next_terminated | _ahead(rows, following, "truncated"))
        if (row := first(stray)) is not None:
            beyond = following is not None and row + 1 == len(same)
            raise stray_row(following, 0) if following and beyond else stray_row(rows, row + 1)
        unfinished = ends & ~closing & ~rows.terminated
        if self.settings.unfinished == "refuse" and (row := first(unfinished)) is not None:
            raise LogError(
                f"{rows.where(row)}: {self._name(rows, row, ends)} stops here without "
                "terminating, so this step needs a next state, and the log has none. Add "
                "next_state columns, or after each such row one with only the last state. To "
                "leave these steps out, pass unfinished='drop'. An episode's rows must stand "
                "together, in order."
            )
        self.dropped += int(unfinished.sum())
        next_states = _ahead(rows, following, "states")
        next_states[ends] = rows.states[ends]  # nothing follows, and its discount is 0
        terminated = rows.terminated | (closed & next_terminated)
        return ends, terminated, next_states, ~closing & ~unfinished

    def _name(self, rows: Rows, row: int, ends: Array) -> str:
        if rows.layout.episode:
            return f"episode {rows.episodes[row]}"
        return f"episode {self.episode + ends[:row].sum()} (counting from 0)"


def stray_row(rows: Rows, row: int) -> LogError:
    return LogError(
        f"{rows.where(row, rows.layout.action[0])} is empty or NaN, and so is the reward. Only "
        "the row after an episode's last step may be, and an episode column or a flag must mark "
        "that end. Fill them in."
    )


class Together:
    """Watches whether an episode's name comes back in a file, after another's."""

    def __init__(self) -> None:
        self.holds = True
        self._seen: set[object] = set()
        self._last: object = None

    def add(self, rows: Rows) -> None:
        if not rows.offset:
            self._seen, self._last = set(), None
        if not (rows.layout.episode and self.holds and len(self._seen) < _WATCHED):
            return
        names = rows.episodes
        changes = np.flatnonzero(np.append(names[0] != self._last, names[1:] != names[:-1]))
        self._last = names[-1]
        for row, name in zip(changes.tolist(), names[changes].tolist(), strict=True):
            if name in self._seen:
                self.holds = False
                if rows.layout.next_state:
                    return
                raise LogError(
                    f"{rows.where(row)}: episode {name} comes back after another. Sort the rows "
                    "by episode and then by time, or add next_state columns."
                )
            self._seen.add(name)
