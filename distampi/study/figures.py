"""A study's figures. Draw them inside `style()`."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator, NullFormatter
from scipy.special import stdtrit

from distampi.core.spaces import Array
from distampi.plots.style import COLOURS, Figure, wrapped
from distampi.study.rates import Interval, Rate, Row, grouped, log_size
from distampi.study.summary import curve, mean

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_THEORY: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
#: So that series can be told apart in grey too.
_MARKERS = "os^Dv<>P"

#: An axis's label, and the place of a point on it, given the point's rows.
Across = tuple[str, Callable[[list[Row]], float | None]]


class _Ticks(Formatter):
    """One style along an axis. Matplotlib's own labels are math text, which is turned off."""

    def __call__(self, value: float, pos: int | None = None) -> str:
        low, high = sorted(self.axis.get_view_interval())  # type: ignore[union-attr]
        if low >= 1e-3 and high < 2e4 and high < 300 * low:
            return f"{value:,.6g}"
        power = math.floor(math.log10(value) + 1e-9)
        tens = f"10{str(power).translate(_RAISED)}"
        return tens if math.isclose(value, 10.0**power) else f"{value / 10.0**power:g}·{tens}"


def _logarithmic(panels: Sequence[Axes], which: str) -> None:
    """Call it after plotting. An axis with under two powers of ten in view gets ticks between."""
    for name in which:
        for axes in panels:
            getattr(axes, f"set_{name}scale")("log")
        for axes in panels:
            axis, (low, high) = getattr(axes, f"{name}axis"), getattr(axes, f"get_{name}lim")()
            if math.floor(math.log10(high)) <= math.ceil(math.log10(low)):
                subs = (1, 2, 5) if high > 4 * low else tuple(range(1, 10))
                axis.set_major_locator(LogLocator(subs=subs) if high > 2 * low else MaxNLocator(4))
            axis.set_major_formatter(_Ticks())
            axis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.25, linewidth=0.5)


def _panels(count: int, share: str, height: float = 2.7) -> tuple[Figure, list[Axes]]:
    """The axes in `share` are shared, and labelled only at the figure's edge."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(max(4.6, 2.9 * columns + 0.4), height * rows + 0.4)
    grid = figure.subplots(rows, columns, sharex="x" in share, sharey="y" in share, squeeze=False)
    for place in range(count, rows * columns):
        grid.flat[place].remove()
        grid.flat[place - columns].tick_params(labelbottom=True)
    return figure, list(grid.flat[:count])


def _label(panels: list[Axes], x: str | None, y: str) -> None:
    columns = panels[0].get_gridspec().ncols  # type: ignore[union-attr]
    for axes in panels[::columns]:
        axes.set_ylabel(wrapped(y))
    for axes in panels[-columns:] if x else ():
        axes.set_xlabel(str(x))


def _legend(figure: Figure, panels: list[Axes]) -> None:
    """In as many columns as fit. It makes room for itself."""
    lines = {line.get_gid(): line for axes in panels for line in axes.lines if line.get_gid()}
    longest = min(max((len(str(name)) for name in lines), default=0), 70)
    columns = int(np.clip(figure.get_figwidth() / (0.6 + 0.062 * longest), 1, len(lines) or 1))
    columns = math.ceil(len(lines) / (rows := math.ceil(len(lines) / columns) or 1))
    figure.set_figheight(figure.get_figheight() + 0.18 * (rows - 1))
    if lines:
        figure.key(lines, columns)


def _band(axes: Axes, places: list[Any], values: list[Array], *, log: bool, **looks: Any) -> None:
    """A line through the means over the seeds, in a band of their 95% intervals.

    On a logarithmic axis, the spread relative to the mean is pooled over the points.
    """
    means, counts = np.array([v.mean() for v in values]), np.array([len(v) for v in values])
    shown = means > 0 if log else np.isfinite(means)
    if not shown.any():
        return
    x, means, counts = np.array(places)[shown], means[shown], counts[shown]
    squares = np.array([v.var() * len(v) for v in values])[shown]
    (line,) = axes.plot(x, means, **looks)
    if freedom := int(np.sum(counts - 1)):
        variance = (
            np.sum(squares / means**2) / freedom if log else squares / np.maximum(counts - 1, 1)
        )
        t = stdtrit(freedom if log else np.maximum(counts - 1, 1), 0.975)
        half = t * np.sqrt(variance / counts)
        ends = (means / np.exp(half), means * np.exp(half)) if log else (means - half, means + half)
        axes.fill_between(x, *ends, color=line.get_color(), alpha=0.18, linewidth=0)


def _series(
    axes: Axes, groups: list[list[Row]], place: Any, column: str, log: bool = True, **looks: Any
) -> None:
    """Each group of rows is a point, and they are joined in order."""
    points = [
        (x, np.array(values))
        for rows in groups
        if (values := [row[column] for row in rows if row[column] is not None])
        and (x := place(rows)) is not None
    ]
    _band(axes, [x for x, _ in points], [values for _, values in points], log=log, **looks)


def in_order(rows: list[Row], column: str) -> list[list[Row]]:
    """The rows of each value of a column, from the least up."""
    return [own for _, own in sorted(grouped(rows, itemgetter(column)).items())]


def _floor(axes: Axes, rows: list[Row], column: str) -> None:
    if own := max((row.get(f"reference_{column}") or 0 for row in rows), default=0):
        axes.axhline(own, color="grey", linestyle=":", gid="the reference's own error")


def rates(fitted: dict[str, tuple[Rate, list[Row]]]) -> Figure:
    """A panel for each series, on the axis of the fit. The theory fixes only a slope."""
    figure, panels = _panels(len(fitted), "xy")
    for axes, (name, (rate, rows)) in zip(panels, fitted.items(), strict=True):
        groups = in_order(rows, "n")
        for k, (column, label) in enumerate(
            {"sup_error": "sup error", "l2_error": "L² error"}.items()
        ):
            looks: Any = {"gid": label, "c": COLOURS[2 * k], "marker": _MARKERS[k], "lw": 0.8}
            _series(axes, groups, lambda own: np.exp(log_size(own[0]["n"])), column, **looks)
        _floor(axes, rows, "sup_error")
        if rate.slope:
            x, (slope, level) = log_size(np.array(rate.sizes, float))[[0, -1]], rate.lines[0]
            axes.plot(np.exp(x), np.exp(level - slope * x), c=COLOURS[1], gid="fitted slope")
            text = "slope {:.3f} ({:.3f} to {:.3f})".format(*rate.slope)
            if rate.theory:
                line = np.exp(level - slope * x[0] - rate.theory * (x - x[0]))
                axes.plot(np.exp(x), line, gid="slope of equation 12", **_THEORY)
                text += f"\ntheory {rate.theory:.3f}"
            axes.text(0.03, 0.03, text, size=8, va="bottom", transform=axes.transAxes)
        axes.set_title(wrapped(name))
    _label(panels, "n / log n", "error of Q")
    _logarithmic(panels, "xy")
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(low * (low / high) ** 0.12, high)  # room for the slopes
    _legend(figure, panels)
    return figure


def compared(
    series: dict[str, list[list[Row]]], column: str, words: str, across: list[Across]
) -> Figure:
    """One measure of all series together, with a panel for each axis. A series lists its points."""
    figure, panels = _panels(len(across), "y")
    every = [group for groups in series.values() for group in groups]
    means = [value for group in every if (value := mean(group, column)) is not None]
    positive = [value for value in means if value > 0]
    log = 2 * len(positive) > len(means) and (
        len(positive) < len(means) or max(means) > 2 * min(means)
    )
    for axes, (label, place) in zip(panels, across, strict=True):
        for k, (name, groups) in enumerate(series.items()):
            looks = {"c": COLOURS[k % len(COLOURS)], "marker": _MARKERS[k % len(_MARKERS)]}
            _series(axes, groups, place, column, log, gid=name, **looks)
        _floor(axes, [row for group in every for row in group], column)
        axes.set_xlabel(wrapped(label))
        places = [x for group in every if (x := place(group)) is not None]
        if places and 0 < 4 * min(places) <= max(places):
            _logarithmic([axes], "x")
        axes.grid(alpha=0.25, linewidth=0.5)
    _label(panels, None, words)
    _logarithmic(panels, "y" * log)
    _legend(figure, panels)
    return figure


def needed(lines: dict[str, dict[float, Interval]], x: str, y: str) -> Figure:
    """The steps that a target needs, at each value of a setting."""
    figure, (axes,) = _panels(1, "")
    for (name, points), colour, marker in zip(lines.items(), COLOURS, _MARKERS, strict=False):
        places = sorted(points)
        steps, low, high = np.transpose([points[place] for place in places])
        axes.plot(places, steps, c=colour, marker=marker, gid=name)
        axes.fill_between(places, low, high, color=colour, alpha=0.18, linewidth=0)
    _label([axes], x, y)
    every = [place for points in lines.values() for place in points]
    _logarithmic([axes], "xy" if 0 < 8 * min(every) <= max(every) else "y")
    _legend(figure, [axes])
    return figure


def _against_iteration(axes: Axes, rows: list[Row], columns: dict[str, str], gamma: float) -> None:
    """The first curve gets γᵏ for comparison, down to where the curves end."""
    groups = in_order(rows, "iteration")
    for colour, (label, column) in zip(COLOURS, columns.items(), strict=False):
        _series(
            axes, groups, lambda own: own[0]["iteration"], column, marker=".", c=colour, gid=label
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    first = curve(rows, next(iter(columns.values())))
    if (first > 0).any() and gamma < 1:
        k = np.arange(1, len(first) + 1)
        shown = (power := first[0] * gamma ** (k - 1.0)) > first[first > 0].min() / 4
        axes.plot(k[shown], power[shown], gid="γᵏ", **_THEORY)


def convergence(series: dict[str, tuple[list[Row], float]]) -> Figure:
    """A panel for each series, given as its rows of iterations and its γ."""
    columns = {
        "sup error": "sup_error",
        "one-step error": "one_step_error",
        "policy's loss": "policy_loss",
        "Theorem 5's bound on the loss": "theorem_5_bound",
        "loss of return": "return_loss",
    }
    figure, panels = _panels(len(series), "xy", 3.0)
    for axes, (name, (rows, gamma)) in zip(panels, series.items(), strict=True):
        _against_iteration(axes, rows, columns, gamma)
        axes.set_title(wrapped(f"{name}, n = {rows[0]['n']:,}"))
    _label(panels, "iteration k", "error or loss")
    _logarithmic(panels, "y" * any(axes.lines for axes in panels))
    _legend(figure, panels)
    return figure


def progress(history: list[Row], gamma: float) -> Figure:
    """What a single run knows of its own error."""
    columns = {"largest change of Q": "change", "statistical error of the fit": "statistical_error"}
    figure, panels = _panels(1, "", 3.0)
    _against_iteration(panels[0], history, columns, gamma)
    _label(panels, "iteration k", "in the units of Q")
    _logarithmic(panels, "y" * bool(panels[0].lines))
    _legend(figure, panels)
    return figure


def time_spent(groups: dict[str, list[Row]], phases: dict[str, str]) -> Figure:
    """A bar for each group of rows: the shares of its mean time, and the total beside it."""
    names = [wrapped(name, 60) for name in groups]
    lines = sum(name.count("\n") + 1 for name in names)
    figure = Figure(8, 1.1 + 0.2 * lines + 0.05 * len(names))
    axes, places = figure.add_subplot(), np.arange(len(groups))
    seconds = np.array(
        [[mean(rows, column) or 0.0 for column in phases] for rows in groups.values()]
    )
    totals = seconds.sum(axis=1)
    shares = 100 * seconds / np.maximum(totals, 1e-12)[:, None]
    for share, end, label in zip(shares.T, shares.cumsum(axis=1).T, phases.values(), strict=True):
        bars = axes.barh(places, share, left=end - share, label=label)
    axes.bar_label(bars, [f"{total:.3g} s" for total in totals], padding=4)
    axes.set_yticks(places, names)
    axes.set(xlabel="share of the time, %", xlim=(0, 112), ylim=(len(names) - 0.4, -0.6))
    figure.legend(loc="outside lower center", ncols=len(phases))
    return figure
