"""The one pass that checks every row of a log, and gathers what the solver must know."""

import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from distampi import machine
from distampi.batch import Batch
from distampi.errors import LogError, TooLargeError
from distampi.logs import order, streaming
from distampi.logs.episodes import link
from distampi.logs.habits import habits_of
from distampi.logs.parts import CHUNK, File, Part
from distampi.logs.rows import PART, Decoder, Rows
from distampi.logs.settings import Reading
from distampi.logs.streaming import Piece, Streamed, windows
from distampi.logs.survey import Survey
from distampi.logs.transitions import Transitions

#: Files that decode to no more bytes than this stay in memory.
MEMORY = 2**27
#: The episodes of a larger log that are watched, to see that each one's rows stand together.
_WATCHED = 2**18


def scan(name: str, parts: Sequence[Part], settings: Reading) -> Transitions:
    decoder, spans = Decoder(parts, settings), dict[int, object]()
    chunks, found = _chunks(decoder, spans), None
    held, whole = _hold(chunks, MEMORY if isinstance(parts[0], File) else np.inf)
    fault: Exception | None = None
    try:
        found = None if whole else _stream(held, chunks, spans, decoder)
    except LogError as error:  # the rows that seem to be missing may come later
        if decoder.layout.next_state or not decoder.layout.time:
            raise
        fault = error
    if not (whole or found):
        held, whole = _hold(_chunks(decoder, {}), room := machine.free_memory() / 5)
        if not whole:
            raise fault or TooLargeError(
                f"The rows of {name} are not in order, and only {machine.size(room)} of them can "
                "be sorted here. Write them by episode and then by time, or add next states. If "
                "they are in order as they stand, pass time=False."
            )
    survey, rows, ordered = found or (_load(held, decoder) if held else (Survey(), None, False))
    if not survey.n or rows is None:
        raise LogError(f"There are no transitions in {name}. A log needs at least one.")
    layout, domain = decoder.layout, survey.domain(decoder, name)
    if layout.next_state and not layout.episode:  # most rows must then follow from another
        several = bool(layout.truncated) or survey.episodes > 1
        ordered &= several and 0 < survey.episodes <= survey.n / 2
    count = max(min(32, survey.n // 2048), -(-survey.n // streaming.SHARD))
    even = np.arange(count + 1) * survey.n // count
    checks = (*survey.sums, zlib.crc32(repr(list(decoder.coder.words)).encode()))
    return Transitions(
        name=name,
        domain=domain,
        names=layout.state if len(layout.state) == domain.states.dim else None,
        reward_bounds=(float(survey.rewards.low[0]), float(survey.rewards.high[0])),
        endings=survey.endings,
        dropped=survey.dropped,
        # In halves, because fingerprints are compared to only six digits.
        fingerprint=[float(half) for check in checks for half in divmod(check, 2**16)],
        starts=survey.starts.result()[0] if ordered and survey.episodes else None,
        _bounds=rows.bounds() if isinstance(rows, Streamed) else even,
        _rows=rows,
        _sample=Batch(*survey.sample.result()),
        _coder=decoder.coder,
        _rescale=settings.rescale,
    )


def _chunks(decoder: Decoder, spans: dict[int, object]) -> Iterator[Rows]:
    """All the rows. On the way it notes each span under the place of its first row."""
    for index, part in enumerate(decoder.parts):
        place = index * PART
        for span in part.spans:
            spans[place] = span
            for rows in decoder.rows(place, span):
                place += rows.n
                yield rows


def _hold(chunks: Iterator[Rows], room: float) -> tuple[deque[Rows], bool]:
    """As many as there is room for, and whether those are all."""
    held = deque[Rows]()
    for rows in chunks:
        held.append(rows)
        if (room := room - sum(column.nbytes for column in rows)) < 0:
            return held, False
    return held, True


def _load(held: deque[Rows], decoder: Decoder) -> tuple[Survey, Batch, bool]:
    """The survey, the transitions, and whether the first states of their episodes are known."""
    rows = Rows.join(held)
    held.clear()
    rows = rows if decoder.layout.next_state else order.in_order(rows, decoder)
    habits, survey = habits_of(rows, decoder), Survey()
    linked = link(rows, slice(0, rows.n), habits, decoder)
    for start in range(0, linked.batch.n, CHUNK):  # in pieces that fit the cache
        survey.add(linked._replace(batch=linked.batch.at(slice(start, start + CHUNK))))
        linked = linked._replace(starts=linked.starts[:0], dropped=0)
    linkable = habits.scattered or not (decoder.layout.next_state and decoder.layout.episode)
    if linkable or order.clock(rows, decoder) is not None:
        return survey, linked.batch, True
    return survey, linked.batch, order.comeback(rows.at(order.last_rows(rows)), False) is None


def _stream(
    held: deque[Rows], rest: Iterator[Rows], spans: dict[int, object], decoder: Decoder
) -> tuple[Survey, Streamed, bool] | None:
    """Like `_load`, one chunk at a time. None if the rows must be sorted first."""
    chaining, timed = not decoder.layout.next_state, False
    head = Rows.join(list(islice(held, max(1, 4 * CHUNK // held[0].n))))
    if chaining and order.in_order(head, decoder) is not head:
        return None
    habits, survey, ordered = habits_of(head, decoder), Survey(), True
    pieces: list[Piece] = []
    lasts: list[Rows] = []
    watched, first = 0, (held.popleft() for _ in range(len(held)))
    for rows, own in windows(chain(first, rest), [], []):
        if (place := int(rows.places[own.start])) in spans:
            file = decoder.parts[place // PART]
            assert isinstance(file, File)
            context = [rows.at(np.arange(own.start))] * bool(own.start), list[Rows]()
            pieces.append(Piece(place, spans[place], file.stamp(), context, (survey.sums,) * 2))
        times = order.clock(rows, decoder)
        timed, ordered = timed or times is not None, ordered and not order.goes_back(rows, times)
        if chaining and not ordered:
            return None
        if decoder.layout.episode and watched < _WATCHED:
            at = order.last_rows(rows)
            lasts.append(rows.at(at[(own.start <= at) & (at < own.stop)]))
            watched += lasts[-1].n
        survey.add(linked := link(rows, own, habits, decoder))
        piece, after = pieces[-1], [rows.at(np.arange(own.stop, rows.n))] * (rows.n > own.stop)
        piece.n, piece.sums = piece.n + linked.batch.n, (piece.sums[0], survey.sums)
        piece.context = piece.context[0], after
    ordered &= not lasts or order.comeback(Rows.join(lasts), timed) is None
    if chaining and not ordered:
        return None
    streamed = Streamed([piece for piece in pieces if piece.n], habits, decoder)
    return survey, streamed, ordered and not habits.scattered
