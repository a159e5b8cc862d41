"""One self-contained HTML page for studies or for a single run, and its figures as files."""

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from distampi.assessment import truth
from distampi.core.errors import SettingsError
from distampi.data.folder import Folder, Location
from distampi.diagnostics import diagnose
from distampi.logs import Transitions
from distampi.method import AMPI
from distampi.plots.drawing import draw
from distampi.plots.slices import survey
from distampi.plots.style import style
from distampi.solutions.loading import load
from distampi.study import figures, store, summary, table
from distampi.study.axes import label
from distampi.study.page import Page, Plate, write_page
from distampi.study.plates import PHASES, plates
from distampi.study.sheets import Sheet, number
from distampi.study.store import Results


def report(
    *paths: Location,
    out: Location | None = None,
    target: float | None = None,
    problem: Any = None,
    method: AMPI | None = None,
) -> str:
    """Write report.html, figures/ and tables/ for studies or a run. Return the page's path.

    out
        Where they go. Left out, it is the one folder that was given.
    target
        The sup error for which to give the steps needed.
    problem, method
        A single run's. They add a diagnosis, the error against Q*, and the user's own code.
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
            page = _of_run(folders[0], problem, method or AMPI())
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
    metrics = list(dict.fromkeys(k for s in studies.values() for k in s.about.get("metrics", ())))
    about = {"title": f"{len(studies)} studies", "metrics": metrics}
    columns = table.RUNS | dict.fromkeys(metrics, pa.float64())
    return Results(stacked(runs, columns), stacked(iterations, table.ITERATIONS), about)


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
    sheets = summary.sheets(results, target)
    details = {"means": sheets.pop("means")}
    return Page(
        results.about["title"] or title, sheets, plates(results, folders, target), details, settings
    )


def _of_run(folder: Folder, problem: Any, method: AMPI) -> Page:
    problem = None if isinstance(problem, Transitions) else problem
    code: dict[str, Any] = method.extensions() | {
        "reference": getattr(method.backup, "reference", None)
    }
    solution = load(folder, problem=problem, **code)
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
    sheets, drawn = {"run": _listed("The run", facts, notes)}, []
    given = {"kernel": None, "backup": None} | code
    if lacking := [need for need in solution.needs if given.get(need, problem) is None]:
        notes.append(f"The policy needs your `{lacking[0]}`, which a stored run does not hold.")
    else:
        figure = draw(survey(solution, exact=exact))
        drawn.append(Plate("maps", "Policy and value", "Of the solution that is stored.", figure))
    if problem is None and solution.simulator_steps:
        notes.append("For a diagnosis, and the error against Q*, give the problem (--config).")
    elif problem is not None and not lacking:
        sheets = {
            "diagnosis": _listed("Diagnosis", diagnose(problem, solution).facts(), [])
        } | sheets
    if not solution.periods:
        caption = "Both are taken at the run's own probe states. γᵏ starts at the first change."
        figure = figures.progress(history, solution.domain.gamma)
        drawn.append(Plate("iterations", "Change against iteration", caption, figure))
    phases = PHASES | {"checkpoint_seconds": "checkpoints"}
    totals = {column: sum(row[column] or 0.0 for row in history) for column in phases}
    figure = figures.time_spent({"the run": [totals]}, phases)
    drawn.append(Plate("time", "Where the time went", "Wall time of all iterations.", figure))
    settings = {"domain": label(solution.domain), "method": solution.settings}
    return Page(_name(folder), sheets, drawn, {}, {"As used": settings})


def _listed(title: str, facts: dict[str, str], notes: list[str]) -> Sheet:
    return Sheet(title, [], [list(pair) for pair in facts.items()], notes)
