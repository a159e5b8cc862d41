"""A study's findings as small tables, for the terminal, the report and a paper alike."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from distampi.core.spaces import Array
from distampi.study.complexity import steps_needed
from distampi.study.rates import LIMITED, Row, contraction, fit_rates, grouped
from distampi.study.sheets import Sheet, number
from distampi.study.store import Results

ERRORS = {"sup_error": "sup error", "one_step_error": "one-step error", "l2_error": "L² error"}
LOSSES = {
    "policy_loss": "policy's loss",
    "mean_policy_loss": "policy's mean loss",
    "return_loss": "loss of return",
}
_SYMBOLS = {
    "problem.gamma": "γ",
    "problem.dim": "d",
    "kernel.nu": "ν",
    "ridge.c0": "c₀",
    "ridge": "λ",
    "backup.temperature": "η",
    "evaluation.steps": "m",
}
_INTERVAL = ["95% from", "to"]


def symbol(name: str) -> str:
    """A swept name as a paper would have it."""
    return _SYMBOLS.get(name, re.sub(r"^problem\.(arguments\.)?", "", name))


def readable(series: str) -> str:
    return re.sub(r"(?:^|(?<=, ))[\w.]+(?= = )", lambda name: symbol(name[0]), series)


def labels(results: Results) -> dict[str, str]:
    """What to call each series. Beside baselines, the study's own method is named too."""
    own = {row["series"]: not row["baseline"] for row in results.runs.to_pylist()}
    named = "" if all(own.values()) else "distampi"
    return {
        series: ", ".join(filter(None, [named * ours, readable(series)])) or "all runs"
        for series, ours in own.items()
    }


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


def rates(results: Results) -> Sheet:
    fits, named = {metric: fit_rates(results.runs, metric) for metric in ERRORS}, labels(results)
    rows = [
        [
            named[rate.series],
            ERRORS[metric],
            rate.sizes[0],
            rate.sizes[-1],
            *rate.slope,
            rate.theory,
        ]
        for of_series in zip(*fits.values(), strict=True)
        for metric, rate in zip(ERRORS, of_series, strict=True)
        if rate.slope
    ]
    messages = {(named[rate.series], rate.message) for rate in fits["sup_error"] if rate.message}
    notes = [f"{series}: {message}" for series, message in sorted(messages)]
    if len(notes) == len(fits["sup_error"]) and len({message for _, message in messages}) == 1:
        notes = [messages.pop()[1]]
    columns = ["series", "error", "least n", "most n", "slope", *_INTERVAL, "α/(2α + d)"]
    return Sheet("Rates in log n / n", columns, rows, notes)


def targets_of(results: Results, target: float | Mapping[str, float] | None) -> dict[str, float]:
    """Left out, it is the study's own, or else a sup error that every series has reached."""
    if given := target or results.about.get("target"):
        return dict(given) if isinstance(given, Mapping) else {"sup_error": given}
    least = [mean(rows, "sup_error") or 0 for rows in largest(results.runs.to_pylist()).values()]
    return {"sup_error": float(f"{1.5 * max(least):.1g}")} if any(least) else {}


def needed(results: Results, targets: dict[str, float]) -> Sheet:
    """A series that falls short of a sup error gets the n at which its rate would reach it."""
    rows, notes, named = [], [], labels(results)
    fits = {rate.series: rate for rate in fit_rates(results.runs)}
    for metric, target in targets.items():
        words = (ERRORS | LOSSES).get(metric, metric)
        for series, steps, n, message in steps_needed(results.runs, target, metric):
            if steps:
                rows.append([named[series], words, target, n, *steps])
            elif len(results.runs["n"].unique()) > 1:
                far = (
                    metric == "sup_error"
                    and message.startswith("Over")
                    and fits[series].n_for(target)
                )
                guess = (
                    f" Its rate gives n = {far[0]:.2g} ({far[1]:.2g} to {far[2]:.2g})."
                    if far
                    else ""
                )
                notes.append(f"{named[series]}, for a {words} of {target:g}: {message}{guess}")
    columns = ["series", "measure", "target", "n", "steps", *_INTERVAL]
    return Sheet("The steps needed", columns, rows, notes)


def convergence(results: Results) -> Sheet:
    runs, rows, named = {row["run"]: row for row in results.runs.to_pylist()}, [], labels(results)
    for series, group in largest(results.iterations.to_pylist()).items():
        run = runs[group[0]["run"]]
        factor, settled = contraction(curve(group, "sup_error"))
        bounded = [row for row in group if row["theorem_5_bound"]]
        share = max((row["policy_loss"] / row["theorem_5_bound"] for row in bounded), default=None)
        powered = run["gamma"] ** run["used_m"] if run["used_m"] else None
        rows.append([named[series], run["n"], factor, run["gamma"], powered, settled, share])
    columns = ["series", "n", "factor", "γ", "γᵐ", "at the floor by k", "most loss / bound"]
    return Sheet("Convergence", columns, rows, [])


def means(results: Results) -> Sheet:
    runs, rows, named = results.runs.to_pylist(), [], labels(results)
    wanted = ERRORS | {name: LOSSES[name] for name in ("policy_loss", "return_loss")}
    wanted |= {name: name for name in results.about.get("metrics", ())}
    wanted |= {"simulator_steps": "steps", "seconds": "seconds"}
    shown = {name: words for name, words in wanted.items() if any(row[name] for row in runs)}
    for (series, n), group in points(runs).items():
        done = [row for row in group if row["sup_error"] is not None]
        used = [done[0][f"used_{name}"] if done else None for name in ("iterations", "basis_size")]
        rows.append([named[series], n, len(done), *used, *(mean(done, name) for name in shown)])
    references = {(r["reference_n"], r["reference_sup_error"]) for r in runs if r["reference_n"]}
    notes = [
        f"The truth is a reference run with n = {n:,}, not Q*. Its own sup error is about "
        f"{number(error)}, and errors under {LIMITED} times that are left out of the rates."
        for n, error in sorted(references, key=lambda pair: pair[0])
    ]
    columns = ["series", "n", "seeds", "K", "basis", *shown.values()]
    return Sheet("Means over the seeds", columns, rows, notes)


def _in_short(row: Row) -> str:
    """A failed check's figures differ from run to run, and are left to the table of runs."""
    checked = row["status"] in ("inaccurate", "time_limit")
    return row["reason"].partition(":")[0] if checked else row["reason"] or "not run yet"


def faults(results: Results) -> Sheet:
    named = labels(results)
    counts = Counter(
        (named[row["series"]], row["n"], row["status"], _in_short(row))
        for row in results.runs.to_pylist()
        if row["reason"] or row["status"] == "missing"
    )
    rows = [[series, n, count, *why] for (series, n, *why), count in counts.items()]
    return Sheet("Runs with a fault", ["series", "n", "runs", "status", "reason"], rows, [])


def sheets(results: Results, target: float | Mapping[str, float] | None = None) -> dict[str, Sheet]:
    found = {
        "faults": faults(results),
        "rates": rates(results),
        "needed": needed(results, targets_of(results, target)),
        "convergence": convergence(results),
        "means": means(results),
    }
    return {name: sheet for name, sheet in found.items() if sheet.rows or sheet.notes}
