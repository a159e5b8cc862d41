"""The period of each row of a log that has a finite horizon."""

import numpy as np

from distampi.core.errors import LogError
from distampi.core.spaces import Array
from distampi.logs import order
from distampi.logs.cells import first
from distampi.logs.rows import Decoder, Rows


def periods_of(rows: Rows, decoder: Decoder, horizon: int) -> Array:
    """If the steps have just so many times, those are the periods. Else each episode counts."""
    times, steps = order.clock(rows, decoder), ~np.isnan(rows.rewards)
    if times is None:
        raise LogError(
            "A log with a horizon needs a column that gives the period. Name it as `time`."
        )
    if len(dates := np.unique(times[steps])) == horizon:
        return np.searchsorted(dates, times)
    if len(dates) < horizon or not len(rows.episodes):
        raise LogError(
            f"The horizon has {horizon} periods, but {decoder.layout.time[0]!r} holds {len(dates)} "
            "different times. Give the horizon that the log has; or, if its episodes start at "
            "different times, name their column with `episode`."
        )
    episodes = order.episode_numbers(rows)
    ranked, starts = np.lexsort((times, episodes)), np.full(episodes.max() + 1, np.inf)
    np.minimum.at(starts, episodes, times)
    gaps = np.diff(times[ranked])[np.diff(episodes[ranked]) == 0]
    periods = np.rint((times - starts[episodes]) / (np.median(gaps) if gaps.any() else 1))
    if (row := first(steps & (periods >= horizon))) is not None:
        raise decoder.fault(
            rows.places[row],
            f"is period {periods[row]:.0f} of episode {rows.episodes[row]}, counted from 0, and "
            f"the horizon has only {horizon}. Give a longer horizon, or cut the episodes.",
        )
    if (last := periods[steps].max()) < horizon - 1:
        raise LogError(
            f"The horizon has {horizon} periods, but no episode has more than {last + 1:.0f}."
        )
    return periods
