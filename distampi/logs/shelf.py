"""Where a process keeps the pieces that it has decoded: in memory, on disk, or nowhere."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from distampi.errors import LogError, StorageError
from distampi.logs.episodes import Chunk
from distampi.logs.parts import SHARD, File
from distampi.logs.pieces import Piece
from distampi.logs.rows import Decoder
from distampi.spaces import Array

#: A log that takes no more bytes than this stays in memory.
MEMORY = 2**28


class _Spilled(NamedTuple):
    n: int
    position: int


class _Scratch:
    """A temporary file without a name, so that it goes however the process ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def write(self, chunk: Chunk) -> _Spilled:
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                position = self._file.seek(0, 2)
                for column in chunk:
                    np.save(self._file, column, allow_pickle=False)
        except OSError as error:
            raise StorageError(
                f"Cannot keep the decoded log in {tempfile.gettempdir()}: {error}. Point TMPDIR "
                f"at a larger disk, or write the log as Parquet in row groups of {SHARD:,} rows."
            ) from error
        return _Spilled(chunk.n, position)

    def read(self, spilled: _Spilled) -> Chunk:
        assert self._file is not None
        with self._lock:
            self._file.seek(spilled.position)
            return Chunk(*(np.load(self._file) for _ in Chunk._fields))


class Shelf:
    """Serves rows of a log in files, to any number of threads. A pickled one arrives empty."""

    def __init__(self, pieces: list[Piece], decoder: Decoder, small: bool) -> None:
        self.pieces, self.decoder, self.small = pieces, decoder, small
        self.edges = np.cumsum([0, *(piece.n for piece in pieces)])
        self._locks = [threading.Lock() for _ in pieces]
        self._held: dict[int, list[Chunk | _Spilled]] = {}
        self._stamps: dict[int, tuple[int, int]] = {}
        self._scratch = _Scratch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.pieces, self.decoder, self.small)

    def at(self, rows: slice) -> Chunk:
        """A copy of these rows."""
        found = []
        begin = int(np.searchsorted(self.edges, rows.start, "right")) - 1
        for index in range(begin, int(np.searchsorted(self.edges, rows.stop))):
            start = self.edges[index]
            for held in self._piece(index):
                if start < rows.stop and rows.start < start + held.n:
                    chunk = held if isinstance(held, Chunk) else self._scratch.read(held)
                    found.append(chunk.at(slice(max(0, rows.start - start), rows.stop - start)))
                start += held.n
        return Chunk.join(found)

    def _piece(self, index: int) -> list[Chunk | _Spilled]:
        piece = self.pieces[index]
        if not (self.small or piece.n > SHARD or piece.part.slow):
            return list(self._decode(index))
        with self._locks[index]:
            if index not in self._held:
                chunks = self._decode(index)
                self._held[index] = list(chunks if self.small else map(self._scratch.write, chunks))
            return self._held[index]

    def _decode(self, index: int) -> Iterator[Chunk]:
        """Checksums are compared on the first reading, and whenever the file's time moves."""
        piece = self.pieces[index]
        assert isinstance(piece.part, File)
        stamp = piece.part.stamp()
        if stamp[0] != piece.part.size:
            raise piece.changed()
        known = stamp == self._stamps.get(index)
        try:
            yield from piece.chunks(self.decoder, verify=not known)
        except (LogError, KeyError) as error:  # the scan found no fault, and every column
            if isinstance(error.__cause__, OSError):  # it may be the network's doing
                raise
            raise piece.changed() from error
        if known and piece.part.stamp() != stamp:
            raise piece.changed()
        self._stamps[index] = stamp


def cut(n: int, edges: Array | None) -> Array:
    """Where shards begin and end. With `edges`, they keep to the pieces' bounds."""
    if edges is None:
        count = max(min(32, n // 2048), -(-n // SHARD))
        return np.arange(count + 1) * n // count
    bounds, most = [0], min(SHARD, n // 32)
    for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        if stop - bounds[-1] > most and start > bounds[-1]:
            bounds.append(start)
        if stop - start > SHARD:
            count = -(-(stop - start) // SHARD)
            bounds += [start + (stop - start) * (i + 1) // count for i in range(count)]
    return np.unique([*bounds, n])
