"""A log that is too large to hold: each worker reads again the pieces that it needs."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import IO, Any, NamedTuple

import numpy as np

from distampi.core.batch import Batch
from distampi.core.errors import LogError, StorageError
from distampi.core.spaces import Array
from distampi.logs.delimited import Csv
from distampi.logs.episodes import Habits, context, link
from distampi.logs.parts import File
from distampi.logs.rows import NO_ROWS, PART, Decoder, Rows
from distampi.logs.survey import Sums, summed

#: The rows of a shard, at most.
SHARD = 2**20


class Cut(NamedTuple):
    """Where a span of a file begins, or the log ends. A piece is what lies between two cuts."""

    #: The count and the checksums of the transitions before it.
    n: int
    sums: Sums
    #: The rows on either side that are needed to link a piece alone.
    before: Rows = NO_ROWS
    after: Rows = NO_ROWS


def windows(
    chunks: Iterable[Rows], habits: Habits, before: Rows = NO_ROWS, after: Rows = NO_ROWS
) -> Iterator[tuple[Rows, slice]]:
    """Each chunk among its neighbouring rows, and where it lies among them."""
    for rows, following in pairwise(chain(chunks, [after])):
        window = Rows.join([before, rows, following.at(slice(1))])
        yield window, slice(before.n, stop := before.n + rows.n)
        before = context(window.at(slice(stop)), habits)


class Streamed:
    """Serves shards to any number of threads.

    A piece that is slow to read, or larger than a shard, is decoded once into a temporary file.
    """

    def __init__(self, cuts: list[Cut], habits: Habits, decoder: Decoder) -> None:
        self.cuts, self.habits, self.decoder = cuts, habits, decoder
        self.edges = np.array([cut.n for cut in cuts])
        #: For each piece in the file: the position of each batch, under the rows that it holds.
        self._cache = dict[int, dict[range, int]]()
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Streamed, (self.cuts, self.habits, self.decoder)

    def bounds(self) -> Array:
        """Where shards begin and end. Each is whole pieces, or a part of one large piece."""
        bounds, most = [0], min(SHARD, self.edges[-1] // 32)
        for start, stop in pairwise(np.unique(self.edges).tolist()):
            if stop - bounds[-1] > most:
                bounds.append(start)
            if (count := -(-(stop - start) // SHARD)) > 1:
                bounds += [start + (stop - start) * (i + 1) // count for i in range(count)]
        return np.unique([*bounds, self.edges[-1]])

    def at(self, shard: slice) -> Batch:
        begin = int(np.searchsorted(self.edges, shard.start, "right")) - 1
        pieces = range(begin, int(np.searchsorted(self.edges, shard.stop)))
        return Batch.joined(batch for piece in pieces for batch in self._batches(piece, shard))

    def _batches(self, piece: int, shard: slice) -> Iterator[Batch]:
        """What a piece holds of a shard."""
        file = self.decoder.parts[self.cuts[piece].after.places[0] // PART]
        assert isinstance(file, File)
        decoded = self._decode(piece, file)
        if self.edges[piece + 1] - self.edges[piece] <= SHARD and not isinstance(file, Csv):
            yield from (batch for _, batch in decoded)
            return
        with self._lock:
            if piece not in self._cache:
                self._cache[piece] = {rows: self._write(batch) for rows, batch in decoded}
            for rows, position in self._cache[piece].items():
                if self._file and rows.start < shard.stop and shard.start < rows.stop:
                    self._file.seek(position)
                    batch = Batch(*(np.load(self._file) for _ in range(5)))
                    yield batch.at(slice(max(0, shard.start - rows.start), shard.stop - rows.start))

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

    def _decode(self, piece: int, file: File) -> Iterator[tuple[range, Batch]]:
        """They can be trusted once the iterator ends. A file whose time has moved is checked."""
        (n, sums, before, first), end = self.cuts[piece : piece + 2]
        changed = LogError(
            f"{file} has changed since it was first read. Leave a log as it is while it is in "
            "use, and call read_transitions again."
        )
        if (stamp := file.stamp())[0] != file.opened[0]:
            raise changed
        try:
            chunks = self.decoder.rows(int(first.places[0]))
            for rows, own in windows(chunks, self.habits, before, end.after):
                if (batch := link(rows, own, self.habits, self.decoder).batch).n:
                    sums = end.sums if stamp == file.opened else summed(sums, batch)
                    yield range(n, n := n + batch.n), batch
        except (LogError, KeyError) as error:  # the scan found no fault, and every column
            if isinstance(error.__cause__, OSError):  # it may be the network's doing
                raise
            raise changed from error
        if (n, sums, stamp) != (end.n, end.sums, file.stamp()):
            raise changed
