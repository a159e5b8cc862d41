"""The report's figures. Draw and save them inside `style()`."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from distampi.plots.style import COLOURS, Figure, wrapped
from distampi.spaces import Array
from distampi.study.rates import Rate, Row, grouped, log_size
from distampi.study.summary import curve, mean

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_THEORY: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def _panels(count: int, height: float = 2.8) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(max(4.8, 3.3 * columns), height * rows + 0.3)
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _tick(value: float, _: Any) -> str:
    power = round(math.log10(value))
    return (
        f"10{str(power).translate(_RAISED)}" if math.isclose(value, 10.0**power) else f"{value:g}"
    )


def _logarithmic(axes: Axes, which: str) -> None:
    """Call it after plotting. Matplotlib's own labels are math text, which is turned off."""
    for name in which:
        getattr(axes, f"set_{name}scale")("log")
        axis, (low, high) = getattr(axes, f"{name}axis"), getattr(axes, f"get_{name}lim")()
        if high < 30 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 3 * low else "all"))
        axis.set_major_formatter(FuncFormatter(_tick))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25, linewidth=0.5)


def _legend(figure: Figure, panels: list[Axes], columns: int) -> None:
    lines = {line.get_gid(): line for axes in panels for line in axes.lines if line.get_gid()}
    figure.key(lines, columns)


def _typical(axes: Axes, rows: list[Row], x: str, y: str, **looks: Any) -> Array:
    """Each seed as a faint dot, and a line through the geometric means, which it returns."""
    rows = [row for row in rows if (row[y] or 0) > 0]
    groups = sorted(grouped(rows, lambda row: row[x]).items())
    means = np.array([(at, np.exp(np.log([r[y] for r in of]).mean())) for at, of in groups])
    if rows:
        (line,) = axes.plot(*means.T, marker=looks.pop("marker", "o"), **looks)
        axes.plot(
            *zip(*[(r[x], r[y]) for r in rows], strict=True), ".", c=line.get_color(), alpha=0.2
        )
    return means


def rates(fitted: list[tuple[Rate, list[Row]]]) -> Figure:
    """A panel for each series. The theory fixes a slope only, so its line goes through the data."""
    figure, panels = _panels(len(fitted))
    for axes, (rate, rows) in zip(panels, fitted, strict=True):
        n, errors = _typical(axes, rows, "n", "sup_error", gid="sup error", c=COLOURS[0]).T
        looks = {"marker": "x", "linestyle": "none", "c": COLOURS[1]}
        _typical(axes, rows, "n", "one_step_error", gid="one-step error", **looks)
        _typical(axes, rows, "n", "l2_error", gid="L² error", c=COLOURS[2], marker="s")
        shape = np.exp(-rate.theory * log_size(n))
        level = np.exp(np.log(errors / shape).mean())
        axes.plot(n, level * shape, gid="slope of equation 12", **_THEORY)
        if rate.slope:
            text = f"slope {rate.slope.estimate:.3f}\ntheory {rate.theory:.3f}"
            axes.text(0.97, 0.97, text, ha="right", va="top", transform=axes.transAxes)
        axes.set(title=wrapped(rate.series), xlabel="n, samples per iteration", ylabel="error of Q")
        _logarithmic(axes, "xy")
    _legend(figure, panels, 4 if len(panels) > 1 else 2)
    return figure


def compared(series: dict[str, list[Row]], across: dict[str, str]) -> Figure:
    """The sup error of all series together, with a panel for each column in `across`."""
    figure, panels = _panels(len(across), 2.8 + 0.2 * len(series))
    for axes, (column, label) in zip(panels, across.items(), strict=True):
        values = [row[column] for rows in series.values() for row in rows]
        for name, rows in series.items():
            _typical(axes, rows, column, "sup_error", gid=name)
        axes.set(xlabel=label, ylabel="sup error of Q")
        _logarithmic(axes, "xy" if 0 < 8 * min(values) <= max(values) else "y")
    _legend(figure, panels, 1)
    return figure


def _against_iteration(axes: Axes, curves: dict[str, Array], gamma: float) -> None:
    """The first curve gets γᵏ for comparison, down to where the curves end."""
    first = next(iter(curves.values()))
    k, lowest = np.arange(1, len(first) + 1), math.inf
    for colour, (label, values) in zip(COLOURS, curves.items(), strict=False):
        if (positive := values > 0).any():
            axes.plot(k[positive], values[positive], marker=".", c=colour, gid=label)
            lowest = min(lowest, values[positive].min())
    axes.set_xlabel("iteration k")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if lowest < math.inf:
        power = first[0] * gamma ** (k - 1.0)
        axes.plot(k[power > lowest / 2], power[power > lowest / 2], gid="γᵏ", **_THEORY)
        _logarithmic(axes, "y")


def convergence(series: dict[str, tuple[list[Row], float]]) -> Figure:
    """A panel for each series, given as its rows of iterations and its γ."""
    columns = {
        "sup error": "sup_error",
        "one-step error": "one_step_error",
        "policy loss": "policy_loss",
        "Theorem 5's bound on the loss": "theorem_5_bound",
    }
    figure, panels = _panels(len(series), 3.2)
    for axes, (name, (rows, gamma)) in zip(panels, series.items(), strict=True):
        _against_iteration(axes, {label: curve(rows, c) for label, c in columns.items()}, gamma)
        axes.set_title(wrapped(", ".join(filter(None, [name, f"n = {rows[0]['n']:,}"]))))
        if axes is not panels[0]:
            axes.sharey(panels[0])
    panels[0].autoscale(axis="y")
    _legend(figure, panels, 5 if len(panels) > 2 else 3)
    return figure


def progress(history: list[Row], gamma: float) -> Figure:
    """What a single run knows of its own error."""
    columns = {"largest change of Q": "change", "statistical error of the fit": "statistical_error"}
    figure, panels = _panels(1, 3.2)
    _against_iteration(panels[0], {label: curve(history, c) for label, c in columns.items()}, gamma)
    _legend(figure, panels, 3)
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
