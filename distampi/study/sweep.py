"""Running a study: only the runs that are missing, each stored as soon as it ends."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.ampi import solve
from distampi.data.folder import Folder, Location
from distampi.errors import SettingsError, StorageError
from distampi.method import AMPI
from distampi.preflight import check_device
from distampi.problems import checker
from distampi.problems.contents import changes
from distampi.rkhs import devices
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Cluster, Local
from distampi.runtime.starting import chosen_cluster
from distampi.solution import Solution
from distampi.storage.checkpoints import refuse_other_code
from distampi.storage.lease import Lease
from distampi.study import scaling, store
from distampi.study.measure import Bench, Record, failure, measure
from distampi.study.plan import REFERENCE_SEED, Point, Run, dump, plan
from distampi.study.settings import Study
from distampi.study.table import tables

logger = logging.getLogger("distampi")

#: A shorter run is never spread over the cluster: starting actors would cost more than it saves.
SPREAD_SECONDS = 30.0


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
        A problem, or a class or function that builds one from the swept "problem.…" values.
    over
        The values of each setting, by name: "n", "m", "ridge", "kernel.nu", "problem.noise".
    out
        A folder or URI. A later call does only the runs that it lacks.
    device
        As for `solve`. It is no part of a run's identity, so a study may go on on another.
    same_problem
        As for `solve`: keep the stored runs although the problem's code has changed.
    options
        The other settings of `Study`, such as `per_iteration`.

    >>> sweep(Replacement(), AMPI(n=1000), over={"n": [10**3, 10**4, 10**5]})  # doctest: +SKIP
    """
    options.update(over=over or {}, seeds=seeds)
    study = Study(**options)
    if study.per_iteration and out is None:
        raise SettingsError("per_iteration needs `out`, the folder for the table of iterations.")
    runs = plan(problem, method, study)
    return carry_out(runs, method, study, cluster, out, None, device, same_problem).runs


def finished(
    runs: list[Run], folder: Folder | None, same_problem: bool = False
) -> dict[str, Record]:
    """The stored records that need not be made again. A failed run gets another try."""
    if folder is None:
        return {}
    store.check_usable(folder)
    stored = store.read_records(folder, [run.key for run in runs])
    done = {key: record for key, record in stored.items() if record["row"]["status"] != "failed"}
    for point, _, key in runs:
        ours, theirs = point.fingerprint, (record := done.get(key, {})).get("fingerprint")
        if theirs and "code" not in record and not point.repeatable:
            theirs = [
                *ours[:-1],
                theirs[-1],
            ]  # before 0.4, such a simulator's numbers were left out
        if ours and theirs and not np.allclose(theirs, ours, 1e-6, 1e-12):
            raise StorageError(
                f"{folder} holds runs of another {point.name}: the simulator, or a function among "
                "the settings, gives other numbers than it did there. Choose another `out`."
            )
        if point.code is not None and not same_problem:
            refuse_other_code(folder, point.code, record.get("code"))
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
    cluster = chosen_cluster(cluster)
    for point in {run.point for run in runs}:  # or each run would fail in turn
        check_device(point.method, device)
    if isinstance(cluster, Local):
        devices.require(device)
    folder, entries = None if out is None else Folder.at(out), [_entry(run) for run in runs]
    about = {"title": study.title, "target": study.target, "method": dump(method)}
    about["problem"] = list(dict.fromkeys(run.point.name for run in runs))
    with ExitStack() as exits:
        if folder:
            store.check_usable(folder)
            lease = exits.enter_context(Lease(folder := folder.patient()))
        records = finished(runs, folder, same_problem)
        missing = [run for run in runs if run.key not in records]
        if folder:
            store.write_plan(folder, about, entries)
            for point, _, key in runs:  # from now on, the stored runs go by this code
                code = records[key].get("code") if key in records else point.code
                if point.code is not None and (code is None or changes(point.code, code)):
                    store.write_record(folder, key, records[key] | _marks(point))
            exits.callback(lambda: store.write_tables(folder, *tables(entries, records)))
        work = _Work(runs, study, cluster, folder, device, same_problem)
        results = exits.enter_context(closing(work.do(missing)))
        for count, (run, record) in enumerate(results, 1):
            records[run.key] = record = record | _marks(run.point)
            if folder:
                lease.confirm()
                store.write_record(folder, run.key, record)
            if callback:
                callback(run, record, len(missing) - count)
    table, iterations = tables(entries, records)
    if lost := [row for row in table.to_pylist() if row["sup_error"] is None]:
        first = lost[0]["reason"]
        logger.warning("%d of %d runs gave no answer. The first: %s", len(lost), len(runs), first)
    return store.Results(table, iterations, about)


def _marks(point: Point) -> dict[str, Any]:
    return {"fingerprint": point.fingerprint, "code": point.code}


def _entry(run: Run) -> dict[str, Any]:
    """What is known of a run before it starts."""
    point, domain = run.point, run.point.problem.domain
    return {
        "run": run.key,
        "values": point.values,
        "series": point.series,
        "n": point.method.n,
        "seed": run.seed,
        "gamma": domain.gamma,
        "theory_slope": scaling.exponent(point.method, domain),
    }


def _hidden_noise(problem: Any, _: Local) -> str | None:
    return checker.hidden_noise(problem)


def too_long_to_pack(seconds: list[float], slots: int) -> float:
    """The cost above which a run is spread, because alone it would outlast all the packed ones."""
    left = sum(seconds)
    for cost in sorted(seconds, reverse=True):
        if cost <= max(SPREAD_SECONDS, left / slots):
            return cost
        left -= cost
    return 0.0


class _Work:
    def __init__(
        self,
        runs: list[Run],
        study: Study,
        cluster: Cluster,
        folder: Folder | None,
        device: Device,
        same_problem: bool,
    ):
        self._device, self._same_problem = device, same_problem
        self._study, self._cluster, self._folder = study, cluster, folder
        self._references: dict[str, Solution | Exception] = {}
        #: One seed of each point is mapped.
        self._mapped = set(
            {run.point: run.key for run in reversed(runs)}.values() if folder else ()
        )

    def do(self, runs: list[Run]) -> Generator[tuple[Run, Record]]:
        seconds = {point: point.cost()[1] for point in {run.point for run in runs}}
        runs = sorted(runs, key=lambda run: seconds[run.point])  # so that results come early
        if isinstance(self._cluster, Local) or not runs:
            yield from self._in_turn(runs)
            return
        from distampi.runtime.ray.packing import packer

        code = [thing for point in seconds for thing in (point.problem, *point.method.functions())]
        with packer(self._cluster, code, self._device) as tasks:
            self._cluster = self._cluster.replace(address=None)  # it has been joined
            for point in {id(p.problem): p for p in seconds if not p.repeatable}.values():
                tried = tasks.map(_hidden_noise, [(point.problem,)] * 2)
                checker.refuse_repeats([noise for _, noise in tried if isinstance(noise, str)])
            limit = too_long_to_pack([seconds[run.point] for run in runs], tasks.slots)
            benches = {point: self._bench(point) for point in seconds}
            small = [
                run
                for run in reversed(runs)  # the longest first, so that none is left running alone
                if seconds[run.point] <= limit and isinstance(benches[run.point], Bench)
            ]
            jobs = [(benches[run.point], run.seed, run.key in self._mapped) for run in small]
            for index, result in tasks.map(measure, jobs):
                yield small[index], failure(result) if isinstance(result, Exception) else result
            packed = {run.key for run in small}
            yield from self._in_turn([run for run in runs if run.key not in packed])

    def _in_turn(self, runs: list[Run]) -> Iterator[tuple[Run, Record]]:
        for run in runs:
            if isinstance(bench := self._bench(run.point), Exception):
                reason = f"The reference run failed. {failure(bench)['row']['reason']}"
                yield run, {"row": {"status": "failed", "reason": reason}, "iterations": []}
            else:
                yield run, measure(bench, run.seed, run.key in self._mapped, self._cluster)

    def _bench(self, point: Point) -> Bench | Exception:
        key = point.reference_key
        if point.reference and key not in self._references:
            logger.info("no optimal_q: solving a reference with n = %s", f"{point.reference.n:,}")
            try:
                self._references[key] = solve(
                    point.problem,
                    point.reference,
                    seed=REFERENCE_SEED,
                    cluster=self._cluster,
                    device=self._device,
                    out=self._folder and self._folder / "references" / key,
                    same_problem=self._same_problem,
                    progress=False,
                )
            except Exception as error:
                self._references[key] = error
        if isinstance(reference := self._references.get(key), Exception):
            return reference
        return Bench(point, reference, self._study.per_iteration, self._study.effort, self._device)
