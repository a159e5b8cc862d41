"""Running a study: only the runs that are missing, each stored as soon as it ends."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.core.errors import SettingsError, StorageError
from distampi.data.folder import Folder, Location
from distampi.logs.transitions import Transitions
from distampi.method import AMPI
from distampi.problems.contents import changes
from distampi.rkhs import devices
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Cluster, Local
from distampi.runtime.starting import chosen_cluster
from distampi.solutions.loading import load
from distampi.solver.preflight import check_device
from distampi.storage.checkpoints import refuse_other_code
from distampi.storage.lease import Lease
from distampi.study import scaling, store
from distampi.study.measure import Record, metrics_of
from distampi.study.plan import Point, Run, dump, plan
from distampi.study.rates import grouped
from distampi.study.settings import Study
from distampi.study.table import row_of, tables
from distampi.study.work import Work

logger = logging.getLogger("distampi")


def sweep(
    problem: Any,
    method: AMPI,
    over: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] = 10,
    cluster: Cluster | None = None,
    out: Location | None = None,
    device: Device = "cpu",
    same_problem: bool = False,
    **options: Any,
) -> pa.Table:
    """Solve at every combination of some settings, for several seeds. Return a row per run.

    problem
        A problem, or a class or function that builds one from the swept "problem.…" values. Or a
        log, of which each run gets n rows.
    over
        The values of each setting, by name: "n", "m", "ridge", "kernel.nu", "problem.noise".
    out
        A folder or URI. A later call does only the runs that it lacks.
    device
        As for `solve`. It is no part of a run's identity, so a study may go on on another.
    same_problem
        As for `solve`: keep the stored runs although the problem's code has changed.
    options
        The other settings of `Study`, such as `metrics`, `baselines` and `keep_solutions`.

    >>> sweep(Replacement(), AMPI(n=1000), over={"n": [10**3, 10**4, 10**5]})  # doctest: +SKIP
    """
    options.update(over=over or {}, seeds=seeds)
    study = Study(**options)
    if study.per_iteration and out is None:
        raise SettingsError("per_iteration needs `out`, the folder for the table of iterations.")
    runs = plan(problem, method, study)
    return carry_out(runs, method, study, cluster, out, None, device, same_problem).runs


def _measured(record: Record, point: Point) -> bool:
    """Whether it has each metric, by the code that the metric has now."""
    stored = record.get("metrics", {})
    return all(stored.get(name, {}).get("code") == code for name, code in point.metric_code.items())


def finished(
    runs: list[Run], study: Study, folder: Folder | None, same_problem: bool = False
) -> dict[str, Record]:
    """The stored records whose runs need not be made again. A failed run gets another try."""
    if folder is None:
        return {}
    store.check_usable(folder)
    stored, done = store.read_records(folder, [run.key for run in runs]), {}
    for point, _, key in runs:
        if not (record := stored.get(key)) or record["row"]["status"] == "failed":
            continue
        ours, theirs = point.fingerprint, record["fingerprint"]
        if theirs and "code" not in record and not point.repeatable:
            theirs = [*ours[:-1], theirs[-1]]  # 0.3.0 left out such a simulator's numbers
        if ours and theirs and not np.allclose(theirs, ours, 1e-6, 1e-12):
            raise StorageError(
                f"{folder} holds runs of another {point.name}: the simulator, or a function among "
                "the settings, gives other numbers than it did there. Choose another `out`."
            )
        if point.code is not None and not same_problem:
            refuse_other_code(folder, point.code, record.get("code"))
        whole = _measured(record, point) and not (study.keep_solutions and not point.baseline)
        if whole or record.get("kept") or record["row"]["status"] == "diverged":
            done[key] = record
    return done


def carry_out(
    runs: list[Run],
    method: AMPI,
    study: Study,
    cluster: Cluster | None,
    out: Location | None,
    callback: Callable[[Run, Record, int], None] | None = None,
    device: Device = "cpu",
    same_problem: bool = False,
) -> store.Results:
    """Do the missing runs. `callback` gets each with its record, and the number still to come."""
    if study.keep_solutions and out is None:
        raise SettingsError("keep_solutions needs `out`, the folder to keep them in.")
    cluster = chosen_cluster(cluster)
    for point in {run.point for run in runs}:  # or each run would fail in turn
        check_device(point.method, device)
    if isinstance(cluster, Local):
        devices.require(device)
    folder, entries = None if out is None else Folder.at(out), {r.key: _entry(r) for r in runs}
    about = {"title": study.title, "target": study.targets, "method": dump(method)}
    about |= {"problem": list(dict.fromkeys(run.point.name for run in runs))}
    about |= {"metrics": list(study.metrics)}

    def both_tables() -> tuple[pa.Table, pa.Table]:
        return tables(list(entries.values()), records, about)

    with ExitStack() as exits:
        if folder:
            store.check_usable(folder)
            lease = exits.enter_context(Lease(folder := folder.patient()))
        records = finished(runs, study, folder, same_problem)
        if folder:
            store.write_plan(folder, about, list(entries.values()))
            for run in runs:
                if run.key in records and (
                    fresh := _refreshed(run, records[run.key], study, folder)
                ):
                    records[run.key] = store.write_record(folder, run.key, fresh)
            exits.callback(lambda: store.write_tables(folder, *both_tables()))
        work = exits.enter_context(Work(runs, study, cluster, folder, device, same_problem))
        for wave, needless in _waves(runs, study, records):
            for run in needless:
                del entries[run.key]
            if folder and needless:
                store.write_plan(folder, about, list(entries.values()))
            for run, record in exits.enter_context(closing(work.do(wave))):
                records[run.key] = record = record | _marks(run.point)
                if folder:
                    lease.confirm()
                    records[run.key] = store.write_record(folder, run.key, record)
                if callback:
                    callback(run, record, len(entries) - len(records))
    table, iterations = both_tables()
    rows = table.to_pylist()
    if lost := [row for row in rows if row["sup_error"] is None]:
        first = lost[0]["reason"]
        logger.warning("%d of %d runs gave no answer. The first: %s", len(lost), len(rows), first)
    elif faults := [row for row in rows if any(row[name] is None for name in study.metrics)]:
        logger.warning("%d runs lack a metric. The first: %s", len(faults), faults[0]["reason"])
    return store.Results(table, iterations, about)


def _waves(
    runs: list[Run], study: Study, records: dict[str, Record]
) -> Iterator[tuple[list[Run], list[Run]]]:
    """The missing runs, and those no longer needed. To stop at a target, sizes go one at a time."""
    left = [run for run in runs if run.key not in records]
    if not study.stop_at_target:
        yield left, []
        return
    points = grouped(runs, lambda run: (run.point.series, run.point.method.size))

    def reached(group: list[Run]) -> bool:
        rows = [row_of(records[run.key]) if run.key in records else {} for run in group]
        values = {name: [row.get(name) for row in rows] for name in study.targets}
        return all(None not in v and np.mean(v) <= study.targets[k] for k, v in values.items())  # type: ignore[arg-type]

    while left:
        enough = {
            series: n for (series, n), g in sorted(points.items(), reverse=True) if reached(g)
        }
        needless = [
            run for run in left if run.point.method.size > enough.get(run.point.series, np.inf)
        ]
        series = grouped([run for run in left if run not in needless], lambda run: run.point.series)
        least = {name: min(run.point.method.size for run in own) for name, own in series.items()}
        wave = [
            run
            for own in series.values()
            for run in own
            if run.point.method.size == least[run.point.series]
        ]
        yield wave, needless
        left = [run for run in left if run not in wave and run not in needless]


def _refreshed(run: Run, record: Record, study: Study, folder: Folder) -> Record | None:
    """A stored record with today's code and metrics, if those differ from its own."""
    point, code = run.point, record.get("code")
    fresh: Record = {}
    if point.code is not None and (code is None or changes(point.code, code)):
        fresh |= _marks(point)
    if record.get("kept") and not _measured(record, point):
        solution = load(
            store.solution_of(folder, run.key),
            problem=None if isinstance(point.problem, Transitions) else point.problem,
            reference=getattr(point.method.backup, "reference", None),
            **point.method.extensions(),
        )
        fresh["metrics"] = record.get("metrics", {}) | metrics_of(point, study, solution)
    return record | fresh if fresh else None


def _marks(point: Point) -> dict[str, Any]:
    return {"fingerprint": point.fingerprint, "code": point.code}


def _entry(run: Run) -> dict[str, Any]:
    """What is known of a run before it starts."""
    point = run.point
    return {
        "run": run.key,
        "values": point.values,
        "series": point.series,
        "baseline": point.baseline,
        "n": point.method.n,
        "seed": run.seed,
        "gamma": point.problem.domain.gamma,
        "theory_slope": None if point.baseline else scaling.exponent(point.method, point.fitted),
    }
