"""The history: a table with one row per iteration. docs/reference.md explains each column."""

from typing import Any

import pyarrow as pa

_WHOLE, _REAL, _TEXT = pa.int64(), pa.float64(), pa.string()

SCHEMA = pa.schema(
    {
        "iteration": _WHOLE,
        "phase": _TEXT,
        "reason": _TEXT,
        "samples": _WHOLE,
        "steps": _REAL,
        "simulator_steps": _WHOLE,
        "basis": _TEXT,
        "basis_size": _WHOLE,
        "precision": _TEXT,
        "ridge": _REAL,
        "fits": _WHOLE,
        "passes": _WHOLE,
        "change": _REAL,
        "noise": _REAL,
        "statistical_error": _REAL,
        "level_error": _REAL,
        "claimed": _REAL,
        "earned": _REAL,
        "q_min": _REAL,
        "q_max": _REAL,
        "outside": _REAL,
        "threads": _WHOLE,
        "recoveries": _WHOLE,
        "seconds": _REAL,
        "setup_seconds": _REAL,
        "simulate_seconds": _REAL,
        "pass_seconds": _REAL,
        "head_seconds": _REAL,
        "checkpoint_seconds": _REAL,
    }
)


def extended(history: pa.Table, row: dict[str, Any]) -> pa.Table:
    """The history with one more row. Columns that its earlier rows lack are empty there."""
    tables = [SCHEMA.empty_table(), history, pa.Table.from_pylist([row], SCHEMA)]
    return pa.concat_tables(tables, promote_options="default").combine_chunks()
