"""The one pass that checks every row of a log, and gathers what the solver must know."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from distampi.core.batch import Batch
from distampi.core.errors import LogError, TooLargeError
from distampi.core.spaces import Array
from distampi.logs import order
from distampi.logs.episodes import link
from distampi.logs.habits import habits_of
from distampi.logs.parts import CHUNK, File, Part
from distampi.logs.periods import periods_of
from distampi.logs.rows import Decoder, Rows
from distampi.logs.settings import Reading
from distampi.logs.streaming import Cut, Streamed, windows
from distampi.logs.survey import Survey
from distampi.logs.transitions import Transitions
from distampi.system import machine

#: Files that decode to no more bytes than this stay in memory.
MEMORY = 2**27
#: The episodes of a larger log that are watched, to see that each one's rows stand together.
_WATCHED = 2**18


def scan(name: str, parts: Sequence[Part], settings: Reading) -> Transitions:
    decoder, fault = Decoder(parts, settings), None
    chunks = decoder.all_rows()
    room = machine.free_memory() / 5 if settings.periods else MEMORY
    held, whole = _hold(chunks, room if isinstance(parts[0], File) else np.inf)
    if not held:
        raise LogError(f"There are no transitions in {name}. A log needs at least one.")
    if not whole and settings.periods:
        raise TooLargeError(
            f"A log with a horizon is held in memory, and {name} takes over {machine.size(room)}. "
            "Read a part of it, or make the period a column of the state."
        )
    if not whole:
        try:
            if found := _stream(held, chunks, decoder):
                return Transitions(name, decoder, *found)
        except LogError as error:  # the rows that seem to be missing may come later
            if decoder.layout.next_state or not decoder.layout.time:
                raise
            fault = error
        held, whole = _hold(decoder.all_rows(), room := machine.free_memory() / 5)
        if not whole:
            raise fault or TooLargeError(
                f"The rows of {name} are not in order, and only {machine.size(room)} of them can "
                "be sorted here. Write them by episode and then by time, or add next states. If "
                "they are in order as they stand, pass time=False."
            )
    return Transitions(name, decoder, *_load(held, decoder))


def _hold(chunks: Iterator[Rows], room: float) -> tuple[deque[Rows], bool]:
    """As many as there is room for, and whether those are all."""
    held = deque[Rows]()
    for rows in chunks:
        held.append(rows)
        if (room := room - sum(column.nbytes for column in rows)) < 0:
            return held, False
    return held, True


def _load(held: deque[Rows], decoder: Decoder) -> tuple[Survey, Batch, Array | None]:
    """Link all the rows at once, after sorting them if that is needed. Also their periods."""
    survey, layout, rows = Survey(), decoder.layout, Rows.join(held)
    held.clear()
    rows = rows if layout.next_state else order.in_order(rows, decoder)
    habits = habits_of(rows, decoder)
    periods, horizon = None, decoder.settings.periods
    if horizon:
        periods = periods_of(rows, decoder, horizon)
        rows = rows._replace(terminated=rows.terminated | (periods == horizon - 1))
    survey.add(linked := link(rows, slice(0, rows.n), habits, decoder))
    if layout.next_state and layout.episode and not habits.scattered:
        timed = order.clock(rows, decoder) is not None
        survey.ordered = timed or order.comeback(rows.at(order.last_rows(rows)), False) is None
    return survey, linked.batch, None if periods is None else periods[linked.kept]


def _stream(
    held: deque[Rows], rest: Iterator[Rows], decoder: Decoder
) -> tuple[Survey, Streamed] | None:
    """Link one chunk at a time, and keep none. None if the rows must be sorted first."""
    chaining, timed = not decoder.layout.next_state, False
    head = Rows.join(list(islice(held, max(1, 4 * CHUNK // held[0].n))))
    if chaining and order.in_order(head, decoder) is not head:
        return None
    habits, survey, cuts, lasts = habits_of(head, decoder), Survey(), [], []
    watched, first = 0, (held.popleft() for _ in range(len(held)))
    for rows, own in windows(chain(first, rest), habits):
        if rows.places[own.start] in decoder.spans:
            around = rows.at(np.arange(own.start)), rows.at(np.array([own.start]))
            cuts.append(Cut(survey.n, survey.sums, *around))
        timed |= (times := order.clock(rows, decoder)) is not None
        survey.ordered &= not (habits.scattered or order.goes_back(rows, times))
        if chaining and not survey.ordered:
            return None
        if decoder.layout.episode and watched < _WATCHED:
            at = order.last_rows(rows)
            lasts.append(rows.at(at[(own.start <= at) & (at < own.stop)]))
            watched += lasts[-1].n
        survey.add(link(rows, own, habits, decoder))
    survey.ordered &= not lasts or order.comeback(Rows.join(lasts), timed) is None
    if chaining and not survey.ordered:
        return None
    return survey, Streamed([*cuts, Cut(survey.n, survey.sums)], habits, decoder)
