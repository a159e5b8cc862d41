"""One self-contained HTML page for studies or for a single run, and its figures as files."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from distampi import truth
from distampi.data.folder import Folder, Location
from distampi.diagnostics import diagnose
from distampi.errors import SettingsError
from distampi.loading import load
from distampi.logs import Transitions
from distampi.plots.drawing import draw
from distampi.plots.slices import survey
from distampi.plots.style import style
from distampi.study import figures, store, summary, table
from distampi.study.axes import label
from distampi.study.page import Page, Plate, write_page
from distampi.study.rates import Row, fit_rates, grouped
from distampi.study.store import Results
from distampi.study.summary import Sheet, number

#: More than so many would not be legible. The tables still list everything.
_PANELS, _LINES, _MAPS, _BARS = 12, 8, 3, 40
_PHASES = {
    "setup_seconds": "set-up",
    "simulate_seconds": "simulating",
    "pass_seconds": "passes over the samples",
    "head_seconds": "solving on the head",
}


def report(
    *paths: Location, out: Location | None = None, target: float | None = None, problem: Any = None
) -> str:
    """Write report.html and figures/ for studies or for a run. Return the page's path.

    out
        Where they go. Left out, it is the one folder that was given.
    target
        The sup error for which to give the n needed.
    problem
        A single run's problem. It adds a diagnosis, and the error if it has `optimal_q`.
    """
    folders = [Folder.at(path) for path in paths]
    if not folders or (len(folders) > 1 and out is None):
        raise SettingsError("Give one folder to report on, or several studies and an `out`.")
    if target is not None and not 0 < target < math.inf:
        raise SettingsError(f"The target error must be positive; got {target!r}.")
    with style():
        if len(folders) > 1 or folders[0].has(store.PLAN):
            page = _of_studies(folders, target)
        else:
            page = _of_run(folders[0], problem)
        return write_page(page, folders[0] if out is None else Folder.at(out))


def _name(folder: Folder) -> str:
    return folder.path.rpartition("/")[2]


def _joined(studies: dict[str, Results]) -> Results:
    """Several studies as one, in which each series is named after its study too."""

    def stacked(tables: Sequence[pa.Table], columns: dict[str, Any]) -> pa.Table:
        rows = [
            row | {"series": ", ".join(filter(None, [title, row["series"]]))}
            for title, part in zip(studies, tables, strict=True)
            for row in part.to_pylist()
        ]
        return pa.Table.from_pylist(rows, pa.schema(columns))

    runs, iterations, _ = zip(*studies.values(), strict=True)
    about = {"title": f"{len(studies)} studies", "target": None}
    return Results(stacked(runs, table.RUNS), stacked(iterations, table.ITERATIONS), about)


def _of_studies(folders: list[Folder], target: float | None) -> Page:
    studies: dict[str, Results] = {}
    for folder in folders:
        results = store.load_study(folder)
        title = results.about["title"] or _name(folder)
        studies[f"{title} ({folder})" if title in studies else title] = results
    if len(studies) > 1:
        results = _joined(studies)
    settings = {
        name: {key: study.about[key] for key in ("problem", "method")}
        for name, study in studies.items()
    }
    rows = [row for row in results.runs.to_pylist() if row["sup_error"] is not None]
    plates = [*_errors(results, rows), *_maps(folders, rows), *_time(rows)] if rows else []
    *sheets, means = summary.sheets(results, target)
    return Page(results.about["title"] or title, sheets, plates, [means], settings)


def _first(items: dict[str, Any], most: int) -> tuple[dict[str, Any], str]:
    """As many as can be shown, and what a caption must say of the rest."""
    note = f" Only the first {most} of {len(items)} are drawn." if len(items) > most else ""
    return dict(list(items.items())[:most]), note


def _errors(results: Results, rows: list[Row]) -> Iterator[Plate]:
    series = grouped(rows, lambda row: row["series"])
    dots = "Dots are seeds, and lines join their geometric means."
    rates = {rate.series: rate for rate in fit_rates(results.runs) if len(rate.sizes) > 1}
    if rates:
        shown, note = _first(rates, _PANELS)
        figure = figures.rates([(rate, series[name]) for name, rate in shown.items()])
        caption = f"{dots} The dashed line is (log n / n)^(α/(2α + d)), placed on the sup error."
        yield Plate("rates", "Error against n", caption + note, figure)
    if rates and len(series) > 1:
        means = [
            row | {column: summary.mean(group, column) for column in ("simulator_steps", "seconds")}
            for group in summary.points(rows).values()
            for row in group
        ]
        shown, note = _first(grouped(means, lambda row: row["series"]), _LINES)
        across = {"n": "n", "simulator_steps": "simulator steps in all", "seconds": "seconds"}
        yield Plate("cost", "Error against cost", dots + note, figures.compared(shown, across))
    yield from _by_setting(results.runs, rows, dots)
    if traced := summary.largest(results.iterations.to_pylist()):
        gammas = {row["series"]: row["gamma"] for row in results.runs.to_pylist()}
        shown, note = _first({name: (of, gammas[name]) for name, of in traced.items()}, _PANELS)
        caption = (
            "Means over the seeds, at each series' largest n. γᵏ starts at the first sup error."
        )
        yield Plate(
            "iterations", "Error against iteration", caption + note, figures.convergence(shown)
        )


def _by_setting(runs: pa.Table, rows: list[Row], dots: str) -> Iterator[Plate]:
    """A figure for each swept number other than n that takes three values or more."""
    swept = [name for name in runs.column_names if name not in table.RUNS]
    for index, name in enumerate(swept):
        values = {row[name] for row in rows}
        if len(values) < 3 or not all(isinstance(x, int | float) and x < math.inf for x in values):
            continue
        rest = [other for other in (*swept, "n") if other != name]
        lines = grouped(rows, lambda row, rest=rest: ", ".join(f"{k} = {row[k]}" for k in rest))  # type: ignore[misc]
        if all(len({row[name] for row in line}) > 1 for line in lines.values()):
            shown, note = _first(lines, _LINES)
            figure = figures.compared(shown, {name: name})
            yield Plate(f"setting-{index + 1}", f"Error against {name}", dots + note, figure)


def _maps(folders: list[Folder], rows: list[Row]) -> Iterator[Plate]:
    shown, note = _first(summary.largest(rows), _MAPS)
    for index, (series, group) in enumerate(shown.items()):
        stored = ((row, store.read_maps(folder, row["run"])) for row in group for folder in folders)
        if found := next((pair for pair in stored if pair[1]), None):
            row, slices = found
            assert slices is not None
            which = ", ".join(filter(None, [series, f"n = {row['n']:,}", f"seed {row['seed']}"]))
            title = "Policy, value and error"
            yield Plate(f"maps-{index + 1}", title, f"{which}.{note}", draw(slices))


def _time(rows: list[Row]) -> Iterator[Plate]:
    named = {
        ", ".join(filter(None, [series, f"n = {n:,}"])): group
        for (series, n), group in summary.points(rows).items()
    }
    shown, note = _first(named, _BARS)
    figure = figures.time_spent(shown, _PHASES | {"measure_seconds": "measuring the errors"})
    yield Plate("time", "Where the time went", f"Wall time of a run, on average.{note}", figure)


def _of_run(folder: Folder, problem: Any) -> Page:
    problem = None if isinstance(problem, Transitions) else problem
    solution = load(folder, problem=problem)
    history, facts, notes, exact = solution.history.to_pylist(), solution.facts(), [], None
    if problem is not None and problem.domain != solution.domain:
        raise SettingsError(
            f"{folder} solves {solution.domain}, but the problem has {problem.domain}. Give the "
            "problem that was solved."
        )
    notes += [facts.pop("why")] if "why" in facts else []
    if callable(getattr(problem, "optimal_q", None)):
        exact, error = problem.optimal_q, truth.error(problem, solution)
        facts |= {"sup error": number(error.sup), "L² error": number(error.l2)}
    sheets, plates = [_listed("The run", facts, notes)], []
    if lacking := [need for need in solution.needs if problem is None or need == "reference"]:
        notes.append(f"The policy needs your `{lacking[0]}`, which a stored run does not hold.")
    else:
        figure = draw(survey(solution, exact=exact))
        plates.append(Plate("maps", "Policy and value", "Of the solution that is stored.", figure))
    if problem is None and solution.simulator_steps:
        notes.append("For a diagnosis, and the error against Q*, give the problem (--config).")
    elif problem is not None and not lacking:
        sheets.insert(0, _listed("Diagnosis", diagnose(problem, solution).facts(), []))
    if not solution.periods:
        caption = "Both are taken at the run's own probe states. γᵏ starts at the first change."
        figure = figures.progress(history, solution.domain.gamma)
        plates.append(Plate("iterations", "Change against iteration", caption, figure))
    phases = _PHASES | {"checkpoint_seconds": "checkpoints"}
    totals = {column: sum(row[column] or 0.0 for row in history) for column in phases}
    figure = figures.time_spent({"the run": [totals]}, phases)
    plates.append(Plate("time", "Where the time went", "Wall time of all iterations.", figure))
    settings = {"domain": label(solution.domain), "method": solution.settings}
    return Page(_name(folder), sheets, plates, [], {"As used": settings})


def _listed(title: str, facts: dict[str, str], notes: list[str]) -> Sheet:
    return Sheet(title, [], [list(pair) for pair in facts.items()], notes)
