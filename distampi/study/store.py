"""A study's folder: its plan, a file for each finished run, and the tables made from them."""

import json
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distampi.core.errors import StorageError
from distampi.data.folder import Folder, Location
from distampi.storage import checkpoints, snapshot
from distampi.study.table import FORMAT, VERSION, tables

PLAN = "study.json"
_KEY = re.compile(r"[0-9a-f]{20}")


class Results(NamedTuple):
    """A stored study."""

    runs: pa.Table
    #: Empty unless `per_iteration` was asked for.
    iterations: pa.Table
    #: Its title, problem, method, target and the names of its metrics.
    about: dict[str, Any]


def read_plan(folder: Folder) -> dict[str, Any]:
    try:
        stored = json.loads(folder.read(PLAN))
        ours = stored["format"] == FORMAT and int(stored["version"]) > 0
        if ours and stored["version"] > VERSION:
            raise snapshot.NewerFormatError(
                f"{folder} has format version {stored['version']}, and this release reads up to "
                f"{VERSION}. Upgrade distampi."
            )
        if ours and stored["runs"] and all(_KEY.fullmatch(run["run"]) for run in stored["runs"]):
            return stored
    except (ValueError, KeyError, TypeError):
        pass
    raise StorageError(
        f"{folder / PLAN} is not a study's plan. If it is damaged, delete it and run the study "
        "again: the finished runs are kept."
    )


def check_usable(folder: Folder) -> None:
    if folder.has(checkpoints.RUN) or folder.has(snapshot.MANIFEST):
        raise StorageError(f"{folder} holds a single run. Give the study a folder of its own.")
    if folder.has(PLAN):
        read_plan(folder)


def write_plan(folder: Folder, about: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    plan = {"format": FORMAT, "version": VERSION, "about": about, "runs": entries}
    folder.write(PLAN, json.dumps(plan).encode())
    folder.sync(PLAN)


def solution_of(folder: Folder, key: str) -> Folder:
    return folder / "solutions" / key


def write_record(folder: Folder, key: str, record: dict[str, Any]) -> dict[str, Any]:
    """Return it as it was stored. The maps and the solution are large, and go first and apart."""
    record = dict(record)
    if maps := record.pop("maps", None):
        (folder / "maps").write(f"{key}.json", json.dumps(maps).encode())
    if solution := record.pop("solution", None):
        snapshot.write(solution_of(folder, key), *solution)
        record["kept"] = True
    (folder / "runs").write(f"{key}.json", json.dumps(record).encode())
    return record


def _read(folder: Folder, key: str, needed: set[str]) -> dict[str, Any] | None:
    try:
        stored = json.loads(folder.read(f"{key}.json"))
        if stored.keys() >= needed:
            return stored
    except (ValueError, AttributeError):
        pass
    warnings.warn(f"{folder / key}.json is damaged, and counts as missing.", stacklevel=2)
    return None


def read_records(folder: Folder, keys: list[str]) -> dict[str, dict[str, Any]]:
    runs = folder / "runs"
    there = set(runs.names())
    needed = {"row", "iterations", "fingerprint"}
    found = {key: _read(runs, key, needed) for key in keys if f"{key}.json" in there}
    return {key: record for key, record in found.items() if record}


def read_maps(folder: Folder, key: str) -> dict[str, Any] | None:
    maps = folder / "maps"
    stored = _read(maps, key, set()) if maps.has(f"{key}.json") else None
    return _from_planes(stored) if stored and "planes" in stored else stored


def _from_planes(stored: dict[str, Any]) -> dict[str, Any]:
    """The maps of release 0.3.0, as `slices.survey` gives them. They lie on an even lattice."""
    ends, policy = list(zip(stored["low"], stored["high"], strict=True)), stored["policy"]
    side = round(len(stored["planes"][0]["layers"]["value"]) ** (1 / len(ends)))
    titles = {
        "policy": [policy, "choice" if policy == "action" else "amount"],
        "value": ["value", "value"],
        "error": ["error of Q", "error"],
    }
    slices = [
        {
            "title": ", ".join(f"state {k} = {x:.3g}" for k, x in enumerate(plane["at"], 2)),
            "layers": [[*titles[name], values] for name, values in plane["layers"].items()],
            "visited": [[]] * len(ends),
        }
        for plane in stored["planes"]
    ]
    ticks = [np.linspace(low, high, side).tolist() for low, high in ends]
    return {
        "axes": ["state 0", "state 1"][: len(ends)],
        "ticks": ticks,
        "choices": [],
        "slices": slices,
    }


def write_tables(folder: Folder, runs: pa.Table, iterations: pa.Table) -> None:
    for name, table in (("runs.parquet", runs), ("iterations.parquet", iterations)):
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink)
        folder.write(name, sink.getvalue())


def load_study(path: Location) -> Results:
    """Read a study's folder, even while it runs or after it was cut short. It runs no code."""
    folder = Folder.at(path)
    if not folder.has(PLAN):
        raise StorageError(
            f"{folder} holds no study. Give the `out` of `sweep` or `distampi study`."
        )
    plan = read_plan(folder)
    records = read_records(folder, [entry["run"] for entry in plan["runs"]])
    return Results(*tables(plan["runs"], records, plan["about"]), plan["about"])
