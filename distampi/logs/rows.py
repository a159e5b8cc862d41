"""A log's rows as checked arrays, with a place in the log for every fault."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distampi.core.batch import ABSENT, rows_of
from distampi.core.errors import LogError, SettingsError
from distampi.core.spaces import Array
from distampi.logs import actions, cells, kept
from distampi.logs.cells import CellError, first
from distampi.logs.columns import lay_out_all
from distampi.logs.parts import Part
from distampi.logs.settings import Reading

#: A row's place is its part's number times this, plus its own number within the part.
PART = 2**40


class Rows(NamedTuple):
    """Rows as they were logged, with NaN in empty cells. What the log lacks is `ABSENT`."""

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    terminated: Array
    truncated: Array
    episodes: Array
    #: (n, 1), or (n, 2) for dates such as 01/02/2024: read day first, and read month first.
    times: Array
    places: Array

    @property
    def n(self) -> int:
        return len(self.states)

    @property
    def flagged(self) -> Array:
        return self.terminated | self.truncated

    @property
    def ended(self) -> Array:
        """The rows that have a flag, or only a last state."""
        return self.flagged | np.isnan(self.rewards)

    @property
    def together(self) -> Array:
        """For each row, whether the next one is of the same episode by name."""
        same = np.zeros(self.n, bool)
        same[:-1] = self.episodes[1:] == self.episodes[:-1] if len(self.episodes) else True
        return same

    @property
    def same_part(self) -> Array:
        """For each row, whether the next one is in the same file."""
        return np.append((self.places[1:] ^ self.places[:-1]) < PART, False)

    def at(self, rows: Array | slice) -> "Rows":
        return Rows(*rows_of(self, rows))

    @staticmethod
    def join(chunks: Iterable["Rows"]) -> "Rows":
        """Always a copy. One column stands for several, as where a chunk has no actions."""

        def joined(*parts: Array) -> Array:
            if len(shapes := {part.shape[1:] for part in parts}) > 1:
                parts = tuple(np.broadcast_to(part, (len(part), *max(shapes))) for part in parts)
            return np.concatenate(parts)

        return Rows(*map(joined, *(rows for rows in chunks if rows.n)))


NO_ROWS = Rows(*[ABSENT] * len(Rows._fields))


class Decoder:
    """It learns the labels and the widths from the first rows, and holds later ones to them."""

    def __init__(self, parts: Sequence[Part], settings: Reading) -> None:
        self.parts, self.settings, self.coder = parts, settings, actions.Coder(settings)
        self.layouts = lay_out_all(parts, settings)
        self.layout, self._widths = self.layouts[0], {"reward": 1}
        #: The spans that have been read, each under the place of its first row.
        self.spans: dict[int, Any] = {}

    def fault(self, place: int, fault: str, column: str | None = None) -> LogError:
        index, row = divmod(int(place), PART)
        within = f", column {column!r}" if column else ":"
        return LogError(f"{self.parts[index].where(row)}{within} {fault}")

    def whole(self, dim: int) -> dict[str, list[int]]:
        """The integer and the categorical axes of states of so many numbers."""
        owner = self.settings.domain.states if self.settings.domain else self.settings
        names = self.layout.state if len(self.layout.state) == dim else ()
        places: dict[int | str, int] = {k: k for k in range(dim)} | {
            v: k for k, v in enumerate(names)
        }
        given = {kind: getattr(owner, kind) for kind in ("integer", "categorical")}
        for kind, axes in given.items():
            if unknown := [axis for axis in axes if axis not in places]:
                raise SettingsError(
                    f"{kind} lists {unknown[0]!r}, but the state's axes are 0 to {dim - 1}, from "
                    f"the columns {list(self.layout.state)}."
                )
        return {kind: [places[axis] for axis in axes] for kind, axes in given.items()}

    def _check_whole(self, states: Array, place: int, columns: Sequence[str]) -> None:
        box = self.settings.domain and self.settings.domain.states
        for kind, axes in self.whole(states.shape[1]).items():
            for axis in axes:
                wrong, rule = (values := states[:, axis]) % 1 > 0, "only whole numbers"
                if box and kind == "categorical":
                    wrong |= (values < box.low[axis]) | (values > box.high[axis])
                    rule += f" from {box.low[axis]:g} to {box.high[axis]:g}"
                if (row := first(wrong)) is not None:
                    text = f"holds {values[row]:g}, but axis {axis} is {kind} and takes {rule}."
                    raise self.fault(place + row, text, columns[min(axis, len(columns) - 1)])

    def all_rows(self) -> Iterator[Rows]:
        for index, part in enumerate(self.parts):
            place = index * PART
            for span in part.spans:
                self.spans[place] = span
                for rows in self.rows(place):
                    place += rows.n
                    yield rows

    def rows(self, place: int) -> Iterator[Rows]:
        """Those of the span that begins at this place."""
        index = place // PART
        for batch in self.parts[index].batches(self.spans[place], self.layouts[index].names):
            yield self._decode(batch, place)
            place += len(batch)

    def _decode(self, batch: pa.RecordBatch, place: int) -> Rows:
        part, layout = self.parts[place // PART], self.layouts[place // PART]

        def read(role: str, convert: Callable[[pa.Array], Array]) -> list[Array]:
            found = []
            for name in getattr(layout, role):
                try:
                    found.append(convert(batch.column(name)))
                except CellError as error:
                    raise self.fault(place + error.row, error.fault, name) from None
                except pa.ArrowException as error:
                    text = f"cannot be read as the {role}: {error}. Convert it to numbers or text."
                    raise LogError(f"{part}, column {name!r} {text}") from None
            return found

        def filled(role: str, columns: list[Array], excused: Array) -> Array:
            """Side by side. Only the `excused` rows may have empty cells, NaN or infinity."""
            for name, values in zip(getattr(layout, role), columns, strict=True):
                if values.dtype == bool or (good := np.isfinite(values)).all():
                    continue
                if (row := first(~good.reshape(len(good), -1) & ~excused[:, None])) is not None:
                    cell = batch.column(name)[row].as_py()
                    shown = "is empty or NaN" if cell is None else f"holds {cell!r}"
                    shown = shown if str(cell).strip() else "is empty"
                    text = f"{shown}. Fill in a finite value, or remove the row."
                    raise self.fault(place + row, text, name)
            values = np.column_stack(columns) if columns[1:] else columns[0].reshape(len(batch), -1)
            kind = role.removeprefix("next_")
            if excused.all():  # empty lists do not show their width
                return np.full((len(batch), self._widths.get(kind, 1)), values[:, :1])
            if values.shape[1] != (width := self._widths.setdefault(kind, values.shape[1])):
                raise self.fault(
                    place,
                    f"makes a {role} of {values.shape[1]} numbers, where {width} are expected. "
                    "Give every file and row the same columns, and next states like the states.",
                    name,
                )
            return values

        def flag(role: str, convert: Callable[[pa.Array], Array] = cells.flags) -> Array:
            columns = read(role, convert)
            return filled(role, columns, closing)[:, 0] == 1 if columns else none

        numbers, none = partial(cells.numbers, notation=part.notation), np.zeros(len(batch), bool)
        states = filled("state", read("state", numbers), none)
        coded = numbers if len(layout.action) > 1 else partial(self.coder, notation=part.notation)
        chosen, paid = read("action", coded), read("reward", numbers)
        # A row with no action and no reward gives the state after an episode's last step.
        closing = none if layout.next_state else _empty([*paid, *chosen])
        taken, following = filled("action", chosen, closing), read("next_state", numbers)
        try:
            if not closing.all():
                actions.check(taken, "discrete" if self.settings.labels else self.settings.space)
        except CellError as error:
            raise self.fault(place + error.row, error.fault, ", ".join(layout.action)) from None
        stored = partial(kept.terminations, gamma=self.settings.discount)
        rows = Rows(
            states,
            taken,
            filled("reward", paid, closing)[:, 0],
            filled("next_state", following, _empty(following)) if following else ABSENT,
            flag("terminated", stored if kept.is_block(part) else cells.flags),
            flag("truncated"),
            next(iter(read("episode", cells.identifiers)), ABSENT),
            next(iter(read("time", partial(cells.times, notation=part.notation))), ABSENT),
            np.arange(place, place + len(batch)),
        )
        if any(self.whole(states.shape[1]).values()):
            self._check_whole(states, place, layout.state)
            if rows.next_states.shape == states.shape:  # nothing is read after an ending
                going_on = np.where(rows.terminated[:, None], np.nan, rows.next_states)
                self._check_whole(going_on, place, layout.next_state)
        return rows


def _empty(columns: list[Array]) -> Array:
    """The rows in which all these are NaN."""
    if not np.isnan(columns[0]).any():
        return np.zeros(len(columns[0]), bool)
    return np.isnan(np.column_stack(columns)).all(axis=1)
