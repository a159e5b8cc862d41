"""From rows in order to transitions: where episodes begin and end, and what follows what."""

from typing import NamedTuple

import numpy as np

from distampi.core.batch import ABSENT, Batch
from distampi.core.spaces import Array
from distampi.logs import order
from distampi.logs.cells import first
from distampi.logs.rows import Decoder, Rows

#: The most environments whose interleaved rows are followed from one chunk to the next.
_ENVIRONMENTS = 2**14


class Habits(NamedTuple):
    """What holds throughout a log, and must be known to link any of its rows."""

    #: How its environment logged a reset, as the setting `autoreset` says it.
    autoreset: str | bool | None = False
    #: The time between steps, if it is regular.
    interval: float = np.inf
    #: Whether rows with next states lead to other rows, but not always to the one after them.
    scattered: bool = False
    #: Whether `episode` names a machine, whose episodes follow each other.
    resumes: bool = False


class Linked(NamedTuple):
    batch: Batch
    #: The first states of episodes, and the steps left out.
    starts: Array
    dropped: int
    #: The own rows that became transitions.
    kept: Array | slice


def _ahead(flags: Array) -> Array:
    return np.append(flags[1:], False)


def _behind(flags: Array) -> Array:
    return np.append(False, flags[:-1])


def keys(states: Array) -> Array:
    """One number for each state, equal for equal states."""
    odd = np.random.default_rng(0).integers(2**63, size=states.shape[1], dtype=np.uint64) * 2 + 1
    found = np.empty(len(states), np.uint64)
    for start in range(0, len(states), 2**13):  # in blocks that fit the processor's cache
        bits = (states[start : start + 2**13] + 0.0).view(np.uint64)
        found[start : start + 2**13] = (bits ^ (bits >> 32)) @ odd
    return found


def predecessors(rows: Rows, scattered: bool) -> Array:
    """For each row with a next state, the row that leads to it, or −1."""
    leads = rows.together
    for equal in (rows.next_states[:-1] == rows.states[1:]).T:  # faster than all(axis=1)
        leads[:-1] &= equal
    found = np.arange(rows.n) * _behind(leads) - 1
    if scattered:
        loose, offered = np.flatnonzero(found < 0), keys(rows.next_states)
        wanted, ranked = keys(rows.states[loose]), np.argsort(offered)
        at = ranked[np.searchsorted(offered[ranked], wanted) % rows.n]
        good = (offered[at] == wanted) & (at != loose)
        if len(rows.episodes):
            good &= rows.episodes[at] == rows.episodes[loose]
        found[loose[good]] = at[good]
    return found


def context(rows: Rows, habits: Habits) -> Rows:
    """Those of these rows that `link` needs to see before the rows that come next."""
    at = np.arange(max(rows.n - 2, 0), rows.n)
    if habits.scattered and habits.autoreset == "next_step":  # endings whose false step is to come
        ends = np.flatnonzero(rows.flagged)
        waiting = ends[~np.isin(keys(rows.next_states[ends]), keys(rows.states))]
        at = np.union1d(waiting[-_ENVIRONMENTS:], at)
    return rows.at(at)


def link(rows: Rows, own: slice, habits: Habits, decoder: Decoder) -> Linked:
    """The transitions of the `own` rows, which stand between their `context` and the next row."""
    find = _given if decoder.layout.next_state else _successors
    following, terminated, skipped, unfinished, begins = find(rows, own, habits, decoder)
    if habits.autoreset == "same_step":  # what follows a time limit is the reset's doing
        unfinished = unfinished | (rows.truncated & ~terminated)
    if decoder.settings.unfinished == "refuse" and (row := _first(unfinished, own)) is not None:
        raise decoder.fault(rows.places[row], _why_unfinished(rows, row, habits))
    discounts = decoder.settings.discount * ~terminated
    batch = Batch(rows.states, rows.actions, rows.rewards, discounts, following).at(own)
    kept: Array | slice = slice(None)
    if (out := (skipped | unfinished)[own]).any():
        batch = batch.at(kept := np.flatnonzero(~out))
    starts = rows.states[own].compress((begins & ~skipped & ~unfinished)[own], axis=0)
    return Linked(batch, starts, int(unfinished[own].sum()), kept)


def _first(mask: Array, own: slice) -> int | None:
    return None if (row := first(mask[own])) is None else own.start + row


def _why_unfinished(rows: Rows, row: int, habits: Habits) -> str:
    name = f"episode {rows.episodes[row]}" if len(rows.episodes) else "an episode"
    if habits.autoreset == "same_step" and rows.truncated[row]:
        why = "this step's next state is that of a reset. If it is not, pass autoreset=False."
    elif len(rows.next_states):
        why = "the next state is empty or NaN, and the step does not terminate. Fill it in."
    elif rows.together[row] and not rows.truncated[row]:
        why = "the time jumps after this row, so rows are missing. If none are, pass time=False."
    else:
        why = (
            f"{name} stops here without terminating, so this step needs a next state. Add "
            "next_state columns, or after each such row one with only the last state."
        )
    return f"{why} To leave such steps out, pass unfinished='drop'."


def _given(rows: Rows, own: slice, habits: Habits, decoder: Decoder) -> tuple[Array, ...]:
    """Rows that hold their next states, which those that end an episode need not."""
    following, flagged = rows.next_states, rows.flagged
    before = predecessors(rows, habits.scattered)
    if (empty := np.isnan(following[:, 0])).any():
        following = np.where(empty[:, None], rows.states, following)
    chained, false = before >= 0, np.zeros(rows.n, bool)
    if habits.autoreset == "next_step":
        unnamed = predecessors(rows._replace(episodes=ABSENT), habits.scattered)
        false = (unnamed >= 0) & flagged[unnamed] & ~flagged
    ended = flagged | false
    begins = ~chained | (ended[before] if habits.scattered else _behind(ended))
    if len(rows.episodes):  # a row that follows a missing one is no first row
        times = order.clock(rows, decoder)
        ranks = [~begins] if times is None else [times]
        if habits.scattered or order.goes_back(rows, times):
            ranked = np.lexsort((*ranks, order.episode_numbers(rows)))
            firsts = np.empty(rows.n, bool)
            firsts[ranked] = ~_behind(rows._replace(episodes=rows.episodes[ranked]).together)
        else:
            firsts = ~_behind(rows.together) | _behind(ended)
        begins = firsts | (chained & begins)
    return following, rows.terminated, false, empty & ~rows.terminated, begins


def _successors(rows: Rows, own: slice, habits: Habits, decoder: Decoder) -> tuple[Array, ...]:
    """Rows of which each leads to the next."""
    same, flagged, blank = rows.together, rows.flagged, np.isnan(rows.rewards)
    closing = blank
    if habits.autoreset == "next_step":  # the false step starts from the last state
        closing = blank | (_behind(flagged & ~blank) & (_behind(same) | (rows.rewards == 0)))
    closed = _ahead(closing) & same & ~closing
    ends = closing | (~closed & (flagged | ~same))
    stray = blank & ~_behind(closed)
    if len(rows.episodes):
        # Each file may count its episodes from the start.
        resumed = ends & same & rows.same_part
        stray |= resumed & blank & ~(flagged | _behind(flagged))
        if not habits.resumes and (row := _first(resumed & ~stray, own)) is not None:
            raise decoder.fault(
                rows.places[row],
                f"episode {rows.episodes[row]} is marked as ended, but the next row belongs to it "
                "too. If that row only gives the last state, leave its action and reward empty. "
                "If the rows are not in order, name the column that orders them with `time`.",
            )
    else:
        stray |= blank & ~(flagged | _behind(flagged))
    if (row := _first(stray, own)) is not None:
        raise decoder.fault(
            rows.places[row],
            "is empty or NaN, and so is the reward. Only the row after an episode's last step may "
            "be, and an episode column or a flag must mark that end. Fill them in.",
            decoder.layout.action[0],
        )
    lost = ends
    if habits.interval < np.inf and (times := order.clock(rows, decoder)) is not None:
        lost = ends | (np.diff(times, append=times[-1]) > 1.75 * habits.interval)
    following = np.concatenate([rows.states[1:], rows.states[-1:]])
    following[lost] = rows.states[lost]  # nothing follows, and if it is kept its discount is 0
    terminated = rows.terminated | (closed & _ahead(rows.terminated) & ~lost)
    return following, terminated, closing, lost & ~closing & ~terminated, ~_behind(~ends)
