"""The stretches of a file that can be read again on their own, and checked against the scan."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from distampi.errors import LogError
from distampi.logs.columns import Layout
from distampi.logs.episodes import Chunk, Linker
from distampi.logs.parts import Part
from distampi.logs.rows import Decoder, Rows

Sums = tuple[int, ...]
NO_SUMS: Sums = (0,) * len(Chunk._fields)


def summed(sums: Sums, chunk: Chunk) -> Sums:
    """Carry a checksum of each column on. It does not depend on where chunks are cut."""
    columns = map(np.ascontiguousarray, chunk)
    return tuple(
        zlib.crc32(column.data, so_far) for column, so_far in zip(columns, sums, strict=True)
    )


@dataclass
class Piece:
    part: Part
    layout: Layout
    span: Any
    #: The number of its first episode, and the checksums of the log before it and through it.
    episode: int = 0
    before: Sums = NO_SUMS
    after: Sums = NO_SUMS
    n: int = 0
    #: The row after its last.
    following: Rows | None = None

    def changed(self) -> LogError:
        return LogError(
            f"{self.part} has changed since it was first read. Leave a log as it is while it is "
            "in use, and call read_transitions again."
        )

    def chunks(self, decoder: Decoder, verify: bool) -> Iterator[Chunk]:
        """Its transitions. They can be trusted only once the iterator has ended."""
        link, sums, n = Linker(decoder.settings, self.episode), self.before, 0
        stream = chain(decoder.rows(self.part, self.layout, self.span), [self.following])
        for rows, following in pairwise(stream):
            assert rows is not None
            if (chunk := link(rows, following)).n:
                sums, n = summed(sums, chunk) if verify else self.after, n + chunk.n
                yield chunk
        if (sums, n) != (self.after, self.n):
            raise self.changed()
