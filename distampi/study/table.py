"""A study's two tables: a row per run, and a row per iteration. docs/studies.md explains them."""

import json
import math
from typing import Any

import pyarrow as pa

#: The parts of a run's time, as its history names them.
PHASES = ("setup", "simulate", "pass", "head")
_WHOLE, _REAL, _TEXT = pa.int64(), pa.float64(), pa.string()

_WHICH = {"n": _WHOLE, "seed": _WHOLE, "series": _TEXT, "baseline": _TEXT, "run": _TEXT}
_MEASURED = {
    "sup_error": _REAL,
    "l2_error": _REAL,
    "policy_loss": _REAL,
    "policy_loss_stderr": _REAL,
    "mean_policy_loss": _REAL,
    "policy_return": _REAL,
    "return_loss": _REAL,
    "return_loss_stderr": _REAL,
    "one_step_error": _REAL,
    "one_step_stderr": _REAL,
    "simulator_steps": _WHOLE,
    "seconds": _REAL,
}
RUNS = {
    **_WHICH,
    "status": _TEXT,
    "reason": _TEXT,
    **_MEASURED,
    **{f"{phase}_seconds": _REAL for phase in (*PHASES, "measure")},
    "truth": _TEXT,
    "reference_n": _WHOLE,
    "reference_sup_error": _REAL,
    "reference_l2_error": _REAL,
    "gamma": _REAL,
    "reward_max": _REAL,
    "theory_slope": _REAL,
    "held_back": _TEXT,
    "used_iterations": _WHOLE,
    "used_m": _REAL,
    "used_ridge": _REAL,
    "used_basis": _TEXT,
    "used_basis_size": _WHOLE,
    "used_tolerance": _REAL,
    "used_threads": _WHOLE,
    "settings": _TEXT,
}
ITERATIONS = {**_WHICH, "iteration": _WHOLE, **_MEASURED, "theorem_5_bound": _REAL}
#: The columns that a study can aim at, besides its own metrics.
TARGETS = ("sup_error", "l2_error", "policy_loss", "mean_policy_loss", "return_loss")
FORMAT, VERSION = "distampi-study", 2


def _swept(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # such as a ridge that is a number or a rule
        return pa.array([None if value is None else str(value) for value in values])


def _table(rows: list[dict[str, Any]], swept: list[str], columns: dict[str, Any]) -> pa.Table:
    arrays = {name: _swept([row["values"][name] for row in rows]) for name in swept}
    for name, kind in columns.items():
        arrays[name] = pa.array([row.get(name) for row in rows], kind)
    return pa.table(arrays)


def theorem_5_bound(gamma: float, reward_max: float, one_step_error: float, k: int) -> float:
    """Equation 10, given the largest one-step error of the first k iterations."""
    return (2 * gamma * one_step_error + 4 * gamma**k * reward_max) / (1 - gamma) ** 2


def row_of(record: dict[str, Any]) -> dict[str, Any]:
    """With its metrics."""
    row, metrics = record["row"], record.get("metrics", {})
    reasons = filter(None, [row.get("reason"), *(each.get("reason") for each in metrics.values())])
    values = {name: each.get("value") for name, each in metrics.items()}
    return row | values | {"reason": " ".join(reasons) or None}


def tables(
    entries: list[dict[str, Any]], records: dict[str, dict[str, Any]], about: dict[str, Any]
) -> tuple[pa.Table, pa.Table]:
    """Join what was planned with what was measured. A run not yet done is "missing"."""
    runs, iterations, metrics = [], [], about.get("metrics", [])
    for entry in entries:
        record = records.get(entry["run"], {"row": {"status": "missing"}, "iterations": []})
        wanted = {name: each for name, each in record.get("metrics", {}).items() if name in metrics}
        runs.append(entry | row_of(record | {"metrics": wanted}))
        worst = -math.inf
        for row in record["iterations"]:
            iterations.append(row | entry)
            if "one_step_error" in row:
                worst = max(worst, row["one_step_error"])
                iterations[-1]["theorem_5_bound"] = theorem_5_bound(
                    entry["gamma"], row["reward_max"], worst, row["iteration"]
                )
    swept = list(entries[0]["values"])
    metadata = {"distampi": json.dumps({"format": FORMAT, "version": VERSION, "about": about})}
    return (
        _table(runs, swept, RUNS | dict.fromkeys(metrics, _REAL)).replace_schema_metadata(metadata),
        _table(iterations, swept, ITERATIONS).replace_schema_metadata(metadata),
    )
