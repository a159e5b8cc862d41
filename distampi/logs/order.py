"""Putting rows in the order in which they happened."""

from collections.abc import Iterator

import numpy as np

from distampi.core.errors import LogError
from distampi.core.spaces import Array
from distampi.logs.rows import PART, Decoder, Rows


def clock(rows: Rows, decoder: Decoder) -> Array | None:
    """Each row's time. A column that was only guessed at is no clock unless it can be read."""
    readings = [times for times in rows.times.T if not np.isnan(times).any()]
    if len(readings) == 2 and not np.array_equal(*readings):
        agree = not np.ptp(np.argsort(readings, kind="stable"), axis=0).any()
        readings = sorted(readings, key=lambda t: np.diff(np.sort(t)).max(initial=0)) * agree
    if decoder.settings.time and len(rows.times) and not readings:
        raise decoder.fault(
            rows.places[np.isnan(rows.times).all(axis=1).argmax()],
            "holds no time that can be read in only one way. Write numbers, or dates in the form "
            "2024-01-31 13:00:00.",
            decoder.layout.time[0],
        )
    return readings[0] if readings else None


def episode_numbers(rows: Rows) -> Array:
    """Each row's episode, counted in the order of the names."""
    if not len(rows.episodes):
        return np.zeros(rows.n, np.int64)
    lasts = np.flatnonzero(~rows.together)
    if (names := rows.episodes[lasts]).dtype == object:  # so that 9 comes before 10
        names = np.strings.rjust(names.astype(str), max(len(str(name)) for name in names))
    return np.repeat(np.unique(names, return_inverse=True)[1], np.diff(lasts, prepend=-1))


def last_rows(rows: Rows) -> Array:
    """The rows after which the episode's name or the file changes."""
    return np.flatnonzero(~(rows.together & rows.same_part))


def comeback(lasts: Rows, timed: bool) -> int | None:
    """Of the `last_rows`, the first whose episode came before and was left for another.

    Each file may count its episodes anew; but if the rows are `timed`, only after their ends.
    """
    if not len(lasts.episodes):
        return None
    keys = episode_numbers(lasts)
    order = np.argsort(keys, kind="stable")
    before, after = order[:-1], order[1:]
    anew = lasts.places[before] // PART != lasts.places[after] // PART
    if timed:
        anew &= lasts.ended[before] | (after == before + 1)
    back = after[(keys[before] == keys[after]) & ~anew]
    return int(back.min()) if len(back) else None


def goes_back(rows: Rows, times: Array | None) -> bool:
    """Whether time runs backwards within an episode, or a row is there twice.

    After an end it may start again. An episode of one step may then be the same as the next.
    """
    if times is None:
        return False
    together, tied = rows.together, times[1:] == times[:-1]
    going = together & ~rows.ended
    if (going[:-1] & (times[1:] < times[:-1])).any():
        return True
    tied &= (going | (together & np.append(False, going[:-1])))[:-1]
    return bool(tied.any() and doubled(rows, times)[tied].any())


def doubled(rows: Rows, times: Array) -> Array:
    """For each row but the last, whether the next one is the same step, logged again.

    Under a clock so coarse that different steps often share a time, equal steps may share one too.
    """
    tied, same = times[1:] == times[:-1], copies(rows)
    steps = (rows.together & ~rows.ended)[:-1] & ~same & ~np.isnan(rows.rewards[1:])
    return tied & same & (10 * np.count_nonzero(tied & steps) <= np.count_nonzero(steps))


def copies(rows: Rows) -> Array:
    """For each row but the last, whether the next one repeats it."""
    same = rows.together[:-1] & (rows.states[1:, 0] == rows.states[:-1, 0])
    at = np.flatnonzero(same)
    for column in (rows.states, rows.actions, rows.rewards[:, None], rows.terminated[:, None]):
        same[at] &= np.isclose(column[at], column[at + 1], 0, 0, equal_nan=True).all(axis=1)
    return same


def _orders(rows: Rows, times: Array) -> Iterator[Array]:
    """The ways to order the rows, from the one that changes least."""
    episodes, forwards = episode_numbers(rows), np.arange(rows.n)
    for order in (forwards, forwards[::-1]):
        yield order[np.argsort(episodes[order], kind="stable")]
    yield np.lexsort((times, episodes))
    if len(rows.episodes):
        yield np.lexsort((times, episodes, rows.places // PART))


def _roughness(rows: Rows) -> float:
    moves = np.abs(np.diff(rows.states, axis=0))[rows.together[:-1]]
    return float(np.sum(moves / (rows.states.std(axis=0) + 1e-300)) / max(len(moves), 1))


def in_order(rows: Rows, decoder: Decoder) -> Rows:
    """All the rows of a log without next states, by episode and then by time."""
    times, stated = clock(rows, decoder), decoder.settings.time
    lasts = rows.at(last_rows(rows))
    back = comeback(lasts, times is not None)
    if back is None and not goes_back(rows, times):
        return rows
    if times is None:
        assert back is not None
        if stated is False:
            return rows.at(np.argsort(episode_numbers(rows), kind="stable"))
        raise decoder.fault(
            lasts.places[back],
            f"episode {lasts.episodes[back]} comes back after another. Name the column that "
            "orders the rows with `time`, or pass time=False if each episode's are in order.",
        )
    for attempt, order in enumerate(_orders(rows, times)):
        ours, ticks = rows.at(order), times[order]
        ours = ours.at(kept := np.append(True, ~doubled(ours, ticks)))
        ties = ours.together[:-1] & (np.diff(ticks[kept]) == 0)
        if fits := not (goes_back(ours, ticks[kept]) or (attempt > 1 and ties.any())):
            break
    if (
        not stated
        and back is None
        and _roughness(ours) > 1.1 * _roughness(rows) * (rows.n / ours.n)
    ):
        if 0.2 < np.mean(np.diff(times) > 0) < 0.8:  # such as how long each step took
            return rows._replace(times=np.full_like(rows.times, np.nan))
        fits = False
    if not fits:
        raise LogError(
            f"The column {decoder.layout.time[0]!r} of {decoder.parts[0]} runs backwards or "
            "repeats, and sorting by it does not give one order of steps. Name the column that "
            "tells episodes or machines apart with `episode`, or another clock with `time`. If "
            "the rows are in order as they stand, pass time=False."
        )
    return ours
