"""A log that is too large to hold: each worker reads again the pieces that it needs."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import IO, Any

import numpy as np

from distampi.batch import Batch
from distampi.errors import LogError, StorageError
from distampi.logs.delimited import Csv
from distampi.logs.episodes import Habits, link
from distampi.logs.parts import File
from distampi.logs.rows import PART, Decoder, Rows
from distampi.logs.survey import Sums, summed
from distampi.spaces import Array

#: The rows of a shard, at most.
SHARD = 2**20


@dataclass
class Piece:
    """A span of a file, with what is needed to link its rows alone and to check them."""

    place: int
    span: Any
    stamp: tuple[int, int]
    #: The rows before its first, and the row after its last.
    context: tuple[list[Rows], list[Rows]]
    #: The checksums of the log before it and through it.
    sums: tuple[Sums, Sums]
    n: int = 0


def windows(
    chunks: Iterable[Rows], before: list[Rows], after: list[Rows]
) -> Iterator[tuple[Rows, slice]]:
    """Each chunk among its neighbouring rows, and where it lies among them."""
    for rows, following in pairwise(chain(chunks, after or [None])):
        assert rows is not None
        window = Rows.join([*before, rows, *([following.at(slice(1))] if following else [])])
        own = slice(start := sum(part.n for part in before), start + rows.n)
        yield window, own
        before = [window.at(slice(max(own.stop - 2, 0), own.stop))]


class Streamed:
    """Serves rows to any number of threads.

    A piece that is slow to read, or larger than a shard, is decoded once into a temporary file.
    """

    def __init__(self, pieces: list[Piece], habits: Habits, decoder: Decoder) -> None:
        self.pieces, self.habits, self.decoder = pieces, habits, decoder
        self.edges = np.cumsum([0, *(piece.n for piece in pieces)])
        self._lock, self._cache = threading.Lock(), dict[int, list[tuple[int, int]]]()
        self._file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Streamed, (self.pieces, self.habits, self.decoder)

    def bounds(self) -> Array:
        """Where shards begin and end. They keep to the pieces' bounds."""
        bounds, most = [0], min(SHARD, self.edges[-1] // 32)
        for start, stop in pairwise(self.edges.tolist()):
            if stop - bounds[-1] > most and start > bounds[-1]:
                bounds.append(start)
            if (count := -(-(stop - start) // SHARD)) > 1:
                bounds += [start + (stop - start) * (i + 1) // count for i in range(count)]
        return np.unique([*bounds, self.edges[-1]])

    def at(self, rows: slice) -> Batch:
        begin = int(np.searchsorted(self.edges, rows.start, "right")) - 1
        found = [
            batch.at(slice(max(0, rows.start - start), rows.stop - start))
            for index in range(begin, int(np.searchsorted(self.edges, rows.stop)))
            for start, batch in self._batches(index, rows)
        ]
        return Batch(*map(np.concatenate, zip(*found, strict=True)))

    def _batches(self, index: int, rows: slice) -> list[tuple[int, Batch]]:
        """Those of a piece that hold some of these rows, each with the number of its first."""
        piece = self.pieces[index]
        if piece.n <= SHARD and not isinstance(self.decoder.parts[piece.place // PART], Csv):
            return list(self._decode(index))
        with self._lock:
            if index not in self._cache:
                self._cache[index] = [(i, self._write(batch)) for i, batch in self._decode(index)]
            assert self._file is not None
            found, held = [], [*self._cache[index], (self.edges[index + 1], 0)]
            for (start, position), (stop, _) in pairwise(held):
                if start < rows.stop and rows.start < stop:
                    self._file.seek(position)
                    found.append((start, Batch(*(np.load(self._file) for _ in range(5)))))
            return found

    def _write(self, batch: Batch) -> int:
        try:
            if self._file is None:  # it has no name, so that it goes however the process ends
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            position = self._file.seek(0, 2)
            for column in batch[:5]:
                np.save(self._file, column, allow_pickle=False)
        except OSError as error:
            raise StorageError(
                f"Cannot keep the decoded log in {tempfile.gettempdir()}: {error}. Point TMPDIR "
                f"at a larger disk, or write the log as Parquet in row groups of {SHARD:,} rows."
            ) from error
        return position

    def _decode(self, index: int) -> Iterator[tuple[int, Batch]]:
        """They can be trusted once the iterator ends. A file whose time has moved is checked."""
        piece, start = self.pieces[index], int(self.edges[index])
        file, sums = self.decoder.parts[piece.place // PART], piece.sums[0]
        assert isinstance(file, File)
        changed = LogError(
            f"{file} has changed since it was first read. Leave a log as it is while it is in "
            "use, and call read_transitions again."
        )
        if (stamp := file.stamp())[0] != piece.stamp[0]:
            raise changed
        try:
            for window in windows(self.decoder.rows(piece.place, piece.span), *piece.context):
                if (batch := link(*window, self.habits, self.decoder).batch).n:
                    sums = piece.sums[1] if stamp == piece.stamp else summed(sums, batch)
                    yield start, batch
                    start += batch.n
        except (LogError, KeyError) as error:  # the scan found no fault, and every column
            if isinstance(error.__cause__, OSError):  # it may be the network's doing
                raise
            raise changed from error
        if (sums, start, stamp) != (piece.sums[1], self.edges[index + 1], file.stamp()):
            raise changed
        piece.stamp = stamp
