"""The history: a table with one row per iteration. docs/reference.md explains each column."""

from typing import Any

import numpy as np
import pyarrow as pa

_WHOLE, _REAL, _TEXT = pa.int64(), pa.float64(), pa.string()

SCHEMA = pa.schema(
    {
        "iteration": _WHOLE,
        "samples": _WHOLE,
        "steps": _REAL,
        "simulator_steps": _WHOLE,
        "basis": _TEXT,
        "basis_size": _WHOLE,
        "precision": _TEXT,
        "ridge": _REAL,
        "passes": _WHOLE,
        "change": _REAL,
        "noise": _REAL,
        "statistical_error": _REAL,
        "level_error": _REAL,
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


def _cell(value: Any, kind: pa.DataType) -> pa.Array:
    """`pa.array([value], kind)`, without its import of pandas."""
    if value is None:
        return pa.nulls(1, kind)
    if kind == _TEXT:
        text = value.encode()
        parts = [np.array([0, len(text)], np.int32), text]
    else:
        parts = [np.array([value], np.int64 if kind == _WHOLE else np.float64)]
    return pa.Array.from_buffers(kind, 1, [None, *map(pa.py_buffer, parts)])


def extended(history: pa.Table, row: dict[str, Any]) -> pa.Table:
    """The history with one more row."""
    cells = [_cell(row.get(field.name), field.type) for field in SCHEMA]
    return pa.concat_tables([history, pa.Table.from_arrays(cells, schema=SCHEMA)]).combine_chunks()
