"""Which figures a study gets, with their captions."""

import math
from collections.abc import Iterator
from typing import Any

from distampi.data.folder import Folder
from distampi.plots.drawing import draw
from distampi.plots.style import wrapped
from distampi.study import figures, store, summary, table
from distampi.study.complexity import steps_needed, steps_of
from distampi.study.figures import Across
from distampi.study.page import Plate
from distampi.study.rates import Interval, Row, fit_rates, grouped
from distampi.study.store import Results

#: More than so many would not be legible. The tables still list everything.
_PANELS, _LINES, _MAPS, _BARS = 12, 8, 3, 40
PHASES = {
    "setup_seconds": "set-up",
    "simulate_seconds": "simulating",
    "pass_seconds": "passes over the samples",
    "head_seconds": "solving on the head",
}
_BANDS = "Lines join the means over the seeds, and bands are their 95% intervals."


def plates(results: Results, folders: list[Folder], target: float | None = None) -> list[Plate]:
    """Call it inside `style()`. The maps come from these folders."""
    rows, named = results.runs.to_pylist(), summary.labels(results)
    rows = [row | {"label": named[row["series"]]} for row in rows if row["sup_error"] is not None]
    if not rows:
        return []
    own = [row for row in rows if not row["baseline"]]
    found = [
        *_by_size(results, rows),
        *_by_setting(results, rows, target),
        *_by_iteration(results, named),
    ]
    if len(problems := results.about.get("problem", ())) == 1:
        for plate in found:
            plate.figure.suptitle(wrapped(problems[0].removesuffix("()"), 70), size=9)
    return [*found, *_maps(folders, own), *(_time(own) if own else ())]


def _first(items: dict[str, Any], most: int) -> tuple[dict[str, Any], str]:
    """As many as can be shown, and what a caption must say of the rest."""
    note = f" Only the first {most} of {len(items)} are drawn." if len(items) > most else ""
    return dict(list(items.items())[:most]), note


def _steps(rows: list[Row]) -> float | None:
    counts = [count for row in rows if (count := steps_of(row))]
    return sum(counts) / len(counts) if counts else None


def _by_size(results: Results, rows: list[Row]) -> Iterator[Plate]:
    series = grouped(rows, lambda row: row["series"])
    sizes = {name: figures.in_order(own, "n") for name, own in series.items()}
    if all(len(groups) < 2 for groups in sizes.values()):
        return
    fits = {rate.series: rate for rate in fit_rates(results.runs)}
    shown, note = _first({own[0]["label"]: (fits[k], own) for k, own in series.items()}, _PANELS)
    caption = f"{_BANDS} The dashed line has the slope α/(2α + d), and starts on the fitted one."
    yield Plate("rates", "The rate of the error", caption + note, figures.rates(shown))

    lines, note = _first({series[name][0]["label"]: own for name, own in sizes.items()}, _LINES)
    logged = all(row["simulator_steps"] == 0 for row in rows)
    steps: Across = "rows of the log" if logged else "simulator steps", _steps
    n: Across = "samples in an iteration, n", lambda own: own[0]["n"]
    seconds: Across = "seconds", lambda own: summary.mean(own, "seconds")
    error, loss = "sup error of Q", next((k for k in summary.LOSSES if summary.mean(rows, k)), None)
    drawn = [
        ("steps", f"Error against {steps[0]}", "sup_error", error, [steps]),
        ("cost", "Error against cost", "sup_error", error, [steps if logged else n, seconds]),
        *([("loss", "The policy's loss", loss, summary.LOSSES[loss], [steps])] if loss else []),
    ]
    for k, name in enumerate(results.about.get("metrics", ()), 1):
        drawn += [(f"metric-{k}", name, name, name, [steps])] * (
            summary.mean(rows, name) is not None
        )
    for name, title, column, words, across in drawn:
        yield Plate(name, title, _BANDS + note, figures.compared(lines, column, words, across))


def _by_setting(results: Results, rows: list[Row], target: float | None) -> Iterator[Plate]:
    """Figures for each swept number other than n that takes three values or more."""
    known = [*table.RUNS, *results.about.get("metrics", ())]
    swept = [name for name in results.runs.column_names if name not in known]
    method = "distampi" if any(row["baseline"] for row in rows) else ""
    for index, name in enumerate(swept, 1):
        own = [row for row in rows if row[name] is not None]
        values = {row[name] for row in own}
        if len(values) < 3 or not all(isinstance(x, int | float) and x < math.inf for x in values):
            continue
        horizon = name.endswith(".gamma") and max(values) < 1
        symbol = "1/(1 − γ)" if horizon else summary.symbol(name)
        # Names that move together with this one, or with n, tell no line from another.
        free = [k for k in swept if not any(_follows(own, k, other) for other in (name, "n"))]
        for row in (own := [dict(row) for row in own]):
            words = [f"{summary.symbol(k)} = {row[k]}" for k in free if row[k] is not None]
            row["line"] = ", ".join(filter(None, [row["baseline"] or method, *words]))
            row["place"] = 1 / (1 - row[name]) if horizon else row[name]
        yield from _error_by_setting(f"setting-{index}", own, symbol)
        yield from _needed_by_setting(f"needed-{index}", own, symbol, results, target)


def _follows(rows: list[Row], column: str, other: str) -> bool:
    groups = grouped([row for row in rows if not row["baseline"]], lambda row: row[other])
    return all(len({row[column] for row in own}) == 1 for own in groups.values())


def _error_by_setting(stem: str, rows: list[Row], symbol: str) -> Iterator[Plate]:
    rows = sorted(rows, key=lambda row: -row["n"])
    lines = grouped(rows, lambda row: ", ".join(filter(None, [row["line"], f"n = {row['n']:,}"])))
    points = {line: figures.in_order(own, "place") for line, own in lines.items()}
    most = max(map(len, points.values()))
    if most > 1:
        shown, note = _first({k: own for k, own in points.items() if len(own) == most}, _LINES)
        across: Across = symbol, lambda group: group[0]["place"]
        figure = figures.compared(shown, "sup_error", "sup error of Q", [across])
        yield Plate(stem, f"Error against {symbol}", _BANDS + note, figure)


def _needed_by_setting(
    stem: str, rows: list[Row], symbol: str, results: Results, target: float | None
) -> Iterator[Plate]:
    first = {row["series"]: row for row in rows}
    for metric, aim in list(summary.targets_of(results, target).items())[:1]:
        lines: dict[str, dict[float, Interval]] = {}
        for found in steps_needed(results.runs, aim, metric):
            if found.steps and (row := first.get(found.series)):
                lines.setdefault(row["line"], {})[row["place"]] = found.steps
        if any(len(points) > 1 for points in lines.values()):
            words = (
                f"steps for a {(summary.ERRORS | summary.LOSSES).get(metric, metric)} of {aim:g}"
            )
            shown, note = _first(lines, _LINES)
            caption = f"Bands are 95% intervals. A point that was not reached is left out.{note}"
            figure = figures.needed(shown, symbol, words)
            yield Plate(stem, f"The steps needed against {symbol}", caption, figure)


def _by_iteration(results: Results, named: dict[str, str]) -> Iterator[Plate]:
    if traced := summary.largest(results.iterations.to_pylist()):
        gammas = {row["series"]: row["gamma"] for row in results.runs.to_pylist()}
        shown, note = _first({named[k]: (of, gammas[k]) for k, of in traced.items()}, _PANELS)
        caption = f"At each series' largest n. {_BANDS} γᵏ starts at the first sup error.{note}"
        yield Plate("iterations", "Error against iteration", caption, figures.convergence(shown))


def _maps(folders: list[Folder], rows: list[Row]) -> Iterator[Plate]:
    shown, note = _first(summary.largest(rows), _MAPS)
    for index, group in enumerate(shown.values(), 1):
        stored = ((row, store.read_maps(folder, row["run"])) for row in group for folder in folders)
        for row, slices in stored:
            if slices:
                caption = f"{row['label']}, n = {row['n']:,}, seed {row['seed']}.{note}"
                yield Plate(f"maps-{index}", "Policy, value and error", caption, draw(slices))
                break


def _time(rows: list[Row]) -> Iterator[Plate]:
    named = {f"{own[0]['label']}, n = {n:,}": own for (_, n), own in summary.points(rows).items()}
    shown, note = _first(named, _BARS)
    figure = figures.time_spent(shown, PHASES | {"measure_seconds": "measuring the errors"})
    yield Plate("time", "Where the time went", f"Wall time of a run, on average.{note}", figure)
