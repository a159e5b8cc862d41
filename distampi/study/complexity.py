"""Sample complexity: the steps at which a study's error, or its policy's loss, meets a target."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.study.rates import RESAMPLES, Interval, Row, grouped, interval, require_column


class Needed(NamedTuple):
    """For one series. If its sizes do not enclose the target, `message` says so instead."""

    series: str
    #: Simulator steps, or a log's rows.
    steps: Interval | None = None
    n: float | None = None
    message: str = ""


def steps_of(row: Row) -> float | None:
    """A run on a log simulates nothing, and has its n rows."""
    return row["n"] if row["simulator_steps"] == 0 else row["simulator_steps"]


def _crossing(costs: Array, errors: Array, target: float) -> Array:
    """For each row of errors, the cost after the last size that is above the target.

    It is interpolated on logarithmic axes, or linearly down to a loss of zero or less.
    """
    rows = np.arange(len(errors))
    above = errors > target
    last = np.where(above.any(axis=1), errors.shape[1] - 1 - above[:, ::-1].argmax(axis=1), 0)
    last = np.minimum(last, errors.shape[1] - 2)
    high, low = errors[rows, last], errors[rows, last + 1]
    with np.errstate(all="ignore"):
        logged = np.log(high / target) / np.log(high / low)
        share = np.where(low > 0, logged, (high - target) / (high - low))
    share = np.where(low > target, 1, np.where(high > target, share, 0))
    return np.exp((1 - share) * np.log(costs[last]) + share * np.log(costs[last + 1]))


def _needed(series: str, rows: list[Row], metric: str, target: float) -> Needed:
    usable = [row for row in rows if row[metric] is not None and steps_of(row)]
    sizes = dict(sorted(grouped(usable, lambda row: row["n"]).items()))
    if not sizes:
        return Needed(series, message=f"No run has both {metric} and its steps.")
    values = [np.array([row[metric] for row in group]) for group in sizes.values()]
    steps = np.array([np.mean([steps_of(row) or 0 for row in group]) for group in sizes.values()])
    means = np.array([each.mean() for each in values])
    if means[-1] > target:
        return Needed(
            series, message=f"Over {steps[-1]:,.0f} steps, at which it is {means[-1]:.3g}."
        )
    if means.max() <= target:
        return Needed(series, message=f"At most {steps[0]:,.0f} steps, the fewest tried.")
    rng = np.random.default_rng(0)
    drawn = [rng.choice(each, (RESAMPLES, max(len(each) - 1, 1))).mean(axis=1) for each in values]
    errors = np.vstack([means, np.column_stack(drawn)])
    n = _crossing(np.array(list(sizes), float), errors[:1], target)[0]
    return Needed(series, interval(_crossing(steps, errors, target)), float(n))


def steps_needed(table: pa.Table, target: float, metric: str = "sup_error") -> list[Needed]:
    """For each series of a study, the steps from which the mean `metric` stays within `target`.

    It interpolates between the sizes that were run. The interval is from resampling the seeds.
    """
    require_column(table, metric)
    if not 0 < target < math.inf:
        raise SettingsError(f"The target must be positive; got {target!r}.")
    series = grouped(table.to_pylist(), lambda row: row["series"])
    return [_needed(name, rows, metric, target) for name, rows in series.items()]
