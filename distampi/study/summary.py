"""A study's findings as small tables of text, for the terminal and for the report alike."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from distampi.spaces import Array
from distampi.study.plan import Run, describe
from distampi.study.rates import Rate, Row, contraction, fit_rates, grouped
from distampi.study.store import Results

METRICS = {"sup_error": "sup error", "one_step_error": "one-step error", "l2_error": "L² error"}
#: The name of the series in a study that has only one.
ONLY = "all runs"


class Sheet(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str]


def number(value: Any) -> str:
    if value is None:
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def mean(rows: list[Row], column: str) -> float | None:
    values = [row[column] for row in rows if row[column] is not None]
    return float(np.mean(values)) if values else None


def points(rows: list[Row]) -> dict[tuple[str, int], list[Row]]:
    return grouped(rows, lambda row: (row["series"], row["n"]))


def largest(rows: list[Row]) -> dict[str, list[Row]]:
    """Each series' measured rows at its largest n."""
    measured = sorted((row for row in rows if row["sup_error"] is not None), key=lambda r: r["n"])
    found = {series: group for (series, _), group in points(measured).items()}
    return {
        series: found[series] for series in grouped(rows, lambda r: r["series"]) if series in found
    }


def curve(rows: list[Row], column: str) -> Array:
    """A column's mean over the seeds at each iteration; NaN where it was not measured."""
    steps = grouped(rows, lambda row: row["iteration"])
    return np.array([mean(steps[k], column) for k in sorted(steps)], dtype=float)


def _rate_row(rate: Rate, metric: str) -> list[str]:
    assert rate.slope is not None
    slope, low, high = rate.slope
    span = f"{rate.sizes[0]:,} to {rate.sizes[-1]:,}"
    figures = [f"{slope:.3f}", f"{low:.3f} to {high:.3f}", f"{rate.theory:.3f}"]
    return [rate.series or ONLY, METRICS[metric], span, *figures]


def rates(results: Results) -> Sheet:
    fits = {metric: fit_rates(results.runs, metric) for metric in METRICS}
    rows = [
        _rate_row(rate, metric)
        for of_series in zip(*fits.values(), strict=True)
        for metric, rate in zip(METRICS, of_series, strict=True)
        if rate.slope
    ]
    messages = {(rate.series or ONLY, rate.message) for rate in fits["sup_error"] if rate.message}
    notes = [f"{series}: {message}" for series, message in sorted(messages)]
    if len(notes) == len(fits["sup_error"]) and len({message for _, message in messages}) == 1:
        notes = [messages.pop()[1]]
    columns = ["series", "error", "n", "slope", "95% interval", "α/(2α + d)"]
    return Sheet("Rates in log n / n", columns, rows, notes)


def needed(results: Results, target: float | None) -> Sheet:
    """Without a target, it is half the least error that any point reached."""
    groups = points(results.runs.to_pylist()).values()
    reached = [error for group in groups if (error := mean(group, "sup_error"))]
    target = target or results.about["target"] or float(f"{min(reached, default=2) / 2:.1g}")
    rows = []
    for rate in fit_rates(results.runs):
        if n := rate.n_for(target):
            inside = rate.sizes[0] <= n.estimate <= rate.sizes[-1]
            figures = [f"{n.estimate:.2g}", f"{n.low:.2g} to {n.high:.2g}"]
            rows.append(
                [rate.series or ONLY, *figures, "interpolated" if inside else "extrapolated"]
            )
    columns = ["series", "n", "95% interval", "how"]
    return Sheet(f"The n for a sup error of {target:g}", columns, rows, [])


def convergence(results: Results) -> Sheet:
    runs, rows = {row["run"]: row for row in results.runs.to_pylist()}, []
    for series, group in largest(results.iterations.to_pylist()).items():
        run = runs[group[0]["run"]]
        factor, settled = contraction(curve(group, "sup_error"))
        bounded = [row for row in group if row["theorem_5_bound"]]
        share = max((row["policy_loss"] / row["theorem_5_bound"] for row in bounded), default=None)
        powered = run["gamma"] ** run["used_m"] if run["used_m"] else None
        figures = run["n"], factor, run["gamma"], powered, settled, share
        rows.append([series or ONLY, *map(number, figures)])
    columns = ["series", "n", "factor", "γ", "γᵐ", "at the floor by k", "most loss / bound"]
    return Sheet("Convergence", columns, rows, [])


def errors(results: Results) -> Sheet:
    runs, rows = results.runs.to_pylist(), []
    shown = {
        **METRICS,
        "policy_loss": "policy loss",
        "simulator_steps": "steps",
        "seconds": "seconds",
    }
    for (series, n), group in points(runs).items():
        done = [row for row in group if row["sup_error"] is not None]
        used = [done[0][f"used_{name}"] if done else None for name in ("iterations", "basis_size")]
        figures = [n, len(done), *used, *(mean(done, column) for column in shown)]
        rows.append([series or ONLY, *map(number, figures)])
    notes = [
        f"The truth is a reference run with n = {n:,}, not Q*: errors near its own mean little."
        for n in sorted({row["reference_n"] for row in runs} - {None})
    ]
    columns = ["series", "n", "seeds", "K", "basis", *shown.values()]
    return Sheet("Means over the seeds", columns, rows, notes)


def faults(results: Results) -> Sheet:
    counts = Counter(
        (row["series"] or ONLY, number(row["n"]), row["status"], row["reason"] or "not run yet")
        for row in results.runs.to_pylist()
        if row["reason"] or row["status"] == "missing"
    )
    rows = [[series, n, str(count), *why] for (series, n, *why), count in counts.items()]
    return Sheet("Runs with a fault", ["series", "n", "runs", "status", "reason"], rows, [])


def sheets(results: Results, target: float | None = None) -> list[Sheet]:
    found = faults(results), rates(results), needed(results, target), convergence(results)
    return [sheet for sheet in (*found, errors(results)) if sheet.rows or sheet.notes]


def forecast(runs: list[Run], done: set[str]) -> Sheet:
    """The runs of a plan and their rough cost, with the reference runs that they need."""
    jobs = []
    for point, group in grouped(runs, lambda run: run.point).items():
        left = sum(run.key not in done for run in group)
        jobs.append((describe(point.values) or ONLY, point, point.method, left, len(group) - left))
    waiting = {run.point.reference_key: run.point for run in runs if run.key not in done}
    for point in waiting.values():
        if point.reference:
            name = f"reference, n = {point.reference.n:,}"
            jobs.append((name, point, point.reference, 1, 0))
    rows, count, total_steps, total = [], 0, 0, 0.0
    for name, point, method, left, stored in jobs:
        steps, seconds = point.cost(method)
        rows.append([name, *map(number, (left, stored, method.iterations, steps, seconds))])
        count, total_steps, total = count + left, total_steps + left * steps, total + left * seconds
    note = f"{count:,} runs to do: about {total_steps:.2g} steps and {total:,.0f} core seconds."
    columns = ["settings", "runs to do", "stored", "K", "steps each", "core seconds each"]
    return Sheet("Estimated cost", columns, rows, [note])
