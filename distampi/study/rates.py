"""Rates fitted to a study's table: of the error in n, and of its contraction in k."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.core.spec import suggest

LEAST_SIZES = 3
RESAMPLES, _QUANTILES = 4000, (0.025, 0.975)
#: An error under so many times the reference's own says too little about the run.
LIMITED = 4
#: A slope below this share of the theory's, overall or between the two largest sizes, is flat.
_FLAT = 0.6
#: An error within this factor of where it ends up is mostly statistical.
_FLOOR = 3.0

Row = dict[str, Any]
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


class Interval(NamedTuple):
    """An estimate and its 95% bootstrap interval."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Rate:
    """The fit error ≈ C·(log n / n)^slope for one series. Without a `slope`, `message` says why."""

    series: str
    #: α/(2α + d), with the α of the kernel at the largest n. A baseline has none.
    theory: float | None
    sizes: tuple[int, ...]
    slope: Interval | None = None
    #: Whether the error has all but stopped falling at the largest sizes.
    flat: bool = False
    message: str = ""
    #: The slope and log C of the fit, and then those of each resample.
    lines: Array = field(default_factory=lambda: np.empty((0, 2)), repr=False, compare=False)
    #: The sizes that are left out, because the reference's own error limits them.
    limited: tuple[int, ...] = ()

    def n_for(self, target: float) -> Interval | None:
        """The n at which the fit reaches this error. None if the error is not seen to fall."""
        if not target > 0:
            raise SettingsError(f"The target error must be positive; got {target!r}.")
        if self.slope is None or self.slope.low <= 0 or self.flat:
            return None
        slopes, levels = self.lines.T
        wanted = np.clip((levels - math.log(target)) / np.maximum(slopes, 1e-9), 1.0, 600.0)
        log_n = wanted
        for _ in range(60):  # solve log n − log log n = wanted
            log_n = wanted + np.log(log_n)
        return interval(np.exp(log_n))


def grouped(rows: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def log_size(n: Any) -> Array:
    """log(n / log n), against which equation 12 is a straight line."""
    return np.log(n) - np.log(np.log(n))


def interval(values: Array) -> Interval:
    return Interval(float(values[0]), *map(float, np.quantile(values[1:], _QUANTILES)))


def _resampled(x: Array, logs: list[Array]) -> Array:
    """The mean log error at each size: as it is in row 0, and resampled in the others.

    The deviations of the seeds are pooled over the sizes, because large sizes have few seeds and
    a relative error varies little with n. With one seed throughout, those from the line stand in.
    """
    rng, means = np.random.default_rng(0), np.array([group.mean() for group in logs])
    spreads = [(g - g.mean()) * math.sqrt(len(g) / (len(g) - 1)) for g in logs if len(g) > 1]
    about_line = (means - np.polyval(np.polyfit(x, means, 1), x)) * math.sqrt(len(x) / (len(x) - 2))
    pool = np.concatenate(spreads) if spreads else about_line
    noise = np.column_stack([rng.choice(pool, (RESAMPLES, len(g))).mean(axis=1) for g in logs])
    # The spread is itself estimated, so each resample is studentised by a resampled spread.
    freedom = len(pool) - (len(spreads) or 2)
    scale = np.sqrt(np.mean(rng.choice(pool, (RESAMPLES, freedom)) ** 2, axis=1))
    ratio = np.divide(pool.std(), scale, out=np.ones(RESAMPLES), where=scale > 0)
    return np.vstack([means, means - noise * ratio[:, None]])


def _why_flat(rows: list[Row]) -> str:
    largest = max(row["n"] for row in rows)
    held = next((row.get("held_back") for row in rows if row["n"] == largest), None)
    if not held:
        return (
            "The error levels off, though no setting is held below what n calls for. These sizes "
            "may be too small for the rate to show, or Q* may be rougher than the kernel assumes "
            "or belong to another backup."
        )
    return (
        f"The error levels off, and at n = {largest:,} this falls short: {held}. Leave a fixed "
        "setting out, so that it follows n."
    )


def _limited(rows: list[Row], metric: str) -> bool:
    """Whether the reference's own error hides that of one size's runs."""
    own = f"reference_{'l2' if metric == 'l2_error' else 'sup'}_error"
    floor = LIMITED * max(row.get(own) or 0 for row in rows) * metric.endswith("_error")
    return bool(np.mean([row[metric] for row in rows]) < floor)


def _fit(series: str, everything: list[Row], metric: str) -> Rate:
    rows = [row for row in everything if (row[metric] or 0) > 0 and row["n"] > 2]
    by_size = dict(sorted(grouped(rows, lambda row: row["n"]).items()))
    limited = tuple(n for n, group in by_size.items() if _limited(group, metric))
    by_size = {n: group for n, group in by_size.items() if n not in limited}
    sizes, note = tuple(by_size), ""
    if limited:
        note = (
            f"The reference's own error limits n = {', '.join(f'{n:,}' for n in limited)}, which "
            "the fit leaves out. A larger `reference` would bring that back. "
        )
    theories = [row["theory_slope"] for row in (by_size[sizes[-1]] if sizes else everything[-1:])]
    theory = statistics.median_low(theories) if theories[0] else None
    if len(sizes) < LEAST_SIZES:
        note += f"A slope needs {metric} at {LEAST_SIZES} sizes or more; it has {len(sizes)}."
        return Rate(
            series, theory, sizes, message=f"{note} Sweep more values of n.", limited=limited
        )
    x = -log_size(np.array(sizes, dtype=float))
    means = _resampled(x, [np.log([row[metric] for row in group]) for group in by_size.values()])
    lines = np.polyfit(x, means.T, 1).T
    last = interval((means[:, -1] - means[:, -2]) / (x[-1] - x[-2]))
    slope, aim = interval(lines[:, 0]), theory or 0.0
    flat = bool(aim) and any(
        each.estimate < _FLAT * aim and each.high < aim for each in (slope, last)
    )
    note += _why_flat([row for group in by_size.values() for row in group]) if flat else ""
    return Rate(series, theory, sizes, slope, flat, note.strip(), lines, limited)


def require_column(table: pa.Table, name: str) -> None:
    if name not in table.column_names:
        raise SettingsError(f"There is no column {name!r}. {suggest(name, table.column_names)}")


def fit_rates(table: pa.Table, metric: str = "sup_error") -> list[Rate]:
    """A rate for each series of a study's table: each setting of all that does not move with n.

    It is the least-squares line through each size's mean log error, against log(log n / n). The
    interval covers the variation between seeds, not a bend in the curve.
    """
    require_column(table, metric)
    series = grouped(table.to_pylist(), lambda row: row["series"])
    return [_fit(name, rows, metric) for name, rows in series.items()]


def contraction(errors: Array) -> tuple[float | None, int]:
    """The factor by which each iteration cuts the error, and the first iteration near its floor.

    There is no factor unless two iterations or more lie well above the floor.
    """
    floor = np.median(errors[-max(1, len(errors) // 4) :])
    above = int(np.argmax(errors <= _FLOOR * floor))
    if above < 2:
        return None, above + 1
    return math.exp(np.polyfit(np.arange(above), np.log(errors[:above]), 1)[0]), above + 1
