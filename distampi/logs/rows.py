"""A record batch as checked arrays, with a place in the log for every fault."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distampi.batch import ABSENT
from distampi.errors import LogError
from distampi.logs import actions, cells, kept
from distampi.logs.cells import CellError, first
from distampi.logs.columns import Layout
from distampi.logs.parts import Part
from distampi.logs.settings import Reading
from distampi.spaces import Array


class Rows(NamedTuple):
    """Consecutive rows of one part, as they were logged. What the log lacks is `ABSENT`."""

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    terminated: Array
    truncated: Array
    episodes: Array
    #: Rows with no action and no reward, which give the state after an episode's last step.
    closing: Array
    part: Part
    layout: Layout
    offset: int

    def head(self) -> "Rows":
        """A copy of the first row."""
        fields: list[Any] = [f[:1].copy() if isinstance(f, np.ndarray) else f for f in self]
        return Rows(*fields)

    def where(self, row: int, column: str | None = None) -> str:
        return self.part.where(self.offset + row) + (f", column {column!r}" if column else "")


class Decoder:
    """It learns the labels and the widths from the first rows, and holds later ones to them."""

    def __init__(self, settings: Reading) -> None:
        self.settings, self.coder = settings, actions.Coder(settings)
        self.widths = {"reward": 1}
        #: Whether an action is written as a list, or in numbered columns.
        self.vector = False

    def rows(self, part: Part, layout: Layout, span: Any, offset: int = 0) -> Iterator[Rows]:
        for batch in part.batches(span, layout.names):
            if batch.num_rows:
                yield _Decoding(self, batch, part, layout, offset).rows()
                offset += batch.num_rows


class _Decoding:
    def __init__(
        self, decoder: Decoder, batch: pa.RecordBatch, part: Part, layout: Layout, offset: int
    ) -> None:
        self.decoder, self.batch, self.part, self.layout = decoder, batch, part, layout
        self.offset, self.closing = offset, np.zeros(batch.num_rows, bool)

    def fault(self, name: str, row: int, fault: str) -> LogError:
        return LogError(f"{self.part.where(self.offset + row)}, column {name!r} {fault}")

    def read(self, role: str, convert: Callable[..., Array], *args: Any) -> list[Array]:
        found = []
        for name in getattr(self.layout, role):
            try:
                found.append(convert(self.batch.column(name), *args))
            except CellError as error:
                raise self.fault(name, error.row, error.fault) from None
            except pa.ArrowException as error:
                fault = f"cannot be read as the {role}: {error}. Convert it to numbers or text."
                raise LogError(f"{self.part}, column {name!r} {fault}") from None
        return found

    def require(self, role: str, columns: list[Array], on_closing: bool) -> None:
        """Refuse empty cells, NaN and infinity."""
        for name, values in zip(getattr(self.layout, role), columns, strict=True):
            if values.dtype == bool or (good := np.isfinite(values)).all():
                continue
            good = good.reshape(len(good), -1)
            if (row := first(~good if on_closing else ~good & ~self.closing[:, None])) is not None:
                cell = self.batch.column(name)[row].as_py()
                shown = "is empty or NaN" if cell is None else f"holds {cell!r}"
                shown = shown if str(cell).strip() else "is empty"
                raise self.fault(name, row, f"{shown}. Fill in a finite value, or remove the row.")

    def stack(self, role: str, columns: list[Array], on_closing: bool = True) -> Array:
        if not columns:
            return ABSENT
        self.require(role, columns, on_closing)
        values = np.column_stack(columns)
        if on_closing or not self.closing.all():
            width = self.decoder.widths.setdefault(role.removeprefix("next_"), values.shape[1])
            if values.shape[1] != width:
                raise self.fault(
                    getattr(self.layout, role)[-1],
                    0,
                    f"makes a {role} of {values.shape[1]} numbers, where {width} are expected. "
                    "Give every file and row the same columns, and next states like the states.",
                )
        return values

    def flag(self, role: str) -> Array:
        if role == "terminated" and kept.is_block(self.part):
            gamma, notation = self.decoder.settings.discount, self.part.notation
            (ended,) = self.read(
                role, lambda c: kept.terminations(cells.numbers(c, notation), gamma)
            )
            return ended
        columns = self.read(role, cells.flags)
        self.require(role, columns, on_closing=False)
        return columns[0] == 1 if columns else np.zeros_like(self.closing)

    def rows(self) -> Rows:
        decoder, layout, notation = self.decoder, self.layout, self.part.notation
        states = self.stack("state", self.read("state", cells.numbers, notation))
        several = len(layout.action) > 1
        chosen = self.read("action", cells.numbers if several else decoder.coder, notation)
        paid = self.read("reward", cells.numbers, notation)
        if not layout.next_state and np.isnan(paid[0]).any():
            self.closing = np.isnan(np.column_stack([*chosen, *paid])).all(axis=1)
        decoder.vector |= chosen[0].ndim > 1 or layout.action[0].rstrip("] ").endswith("0")
        taken = self.stack("action", chosen, on_closing=False)
        if not self.closing.all():
            settings = decoder.settings
            try:
                actions.check(taken, "discrete" if settings.labels else settings.space)
            except CellError as error:
                raise self.fault(", ".join(layout.action), error.row, error.fault) from None
        return Rows(
            states,
            taken,
            self.stack("reward", paid, on_closing=False)[:, 0],
            self.stack("next_state", self.read("next_state", cells.numbers, notation)),
            self.flag("terminated"),
            self.flag("truncated"),
            next(iter(self.read("episode", _identifiers)), ABSENT),
            self.closing,
            self.part,
            layout,
            self.offset,
        )


def _identifiers(column: pa.Array) -> Array:
    column = cells.simple(column)
    if pa.types.is_nested(column.type):
        raise CellError(0, f"has the type {column.type}. Name an episode by one number or word.")
    if column.type == pa.string():
        column = cells.text(column, cells.MISSING)
    if (row := first(column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))) is not None:
        raise CellError(row, "is empty or NaN. Name the episode in every row.")
    return column.to_numpy(zero_copy_only=False)
