"""Where a study's runs go: in turn in this process, side by side on Ray, or spread over it."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from distampi.data.folder import Folder
from distampi.problems import checker
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Cluster, Local
from distampi.study.measure import Bench, Record, failure, measure
from distampi.study.plan import Point, Run
from distampi.study.references import Reference, reference_for
from distampi.study.settings import Study

if TYPE_CHECKING:
    from distampi.runtime.ray.packing import Packer

#: A shorter run is never spread over the cluster: starting actors would cost more than it saves.
SPREAD_SECONDS = 30.0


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


class Work(ExitStack):
    """It joins a cluster when it first has runs to do, and stays until it is closed."""

    def __init__(
        self,
        runs: list[Run],
        study: Study,
        cluster: Cluster,
        folder: Folder | None,
        device: Device,
        same_problem: bool,
    ):
        super().__init__()
        self._device, self._same_problem = device, same_problem
        self._study, self._cluster, self._folder = study, cluster, folder
        self._points = {run.point for run in runs}
        self._references: dict[str, Reference | Exception] = {}
        self._tasks: Packer | None = None
        #: One seed of each point is mapped.
        self._mapped = set({r.point: r.key for r in reversed(runs)}.values() if folder else ())

    def do(self, runs: list[Run]) -> Generator[tuple[Run, Record]]:
        seconds = {point: point.rough_seconds for point in {run.point for run in runs}}
        runs = sorted(runs, key=lambda run: seconds[run.point])  # so that results come early
        if isinstance(self._cluster, Local) or not runs:
            yield from self._in_turn(runs)
            return
        tasks = self._tasks = self._tasks or self._joined()
        limit = too_long_to_pack([seconds[run.point] for run in runs], tasks.slots)
        benches = {point: self._bench(point) for point in seconds}
        small = [
            run
            for run in reversed(runs)  # the longest first, so that none is left running alone
            if (seconds[run.point] <= limit or run.point.baseline)
            and isinstance(benches[run.point], Bench)
        ]
        jobs = [(benches[run.point], run.seed, run.key in self._mapped) for run in small]
        for index, result in tasks.map(measure, jobs):
            yield small[index], failure(result) if isinstance(result, Exception) else result
        packed = {run.key for run in small}
        yield from self._in_turn([run for run in runs if run.key not in packed])

    def _joined(self) -> "Packer":
        from distampi.runtime.ray.packing import packer

        assert not isinstance(self._cluster, Local)
        code = [thing for p in self._points for thing in (p.problem, *p.method.functions())]
        code += self._study.functions()
        tasks = self.enter_context(packer(self._cluster, code, self._device))
        self._cluster = self._cluster.replace(address=None)  # it has been joined
        for point in {id(p.problem): p for p in self._points if not p.repeatable}.values():
            tried = tasks.map(_hidden_noise, [(point.problem,)] * 2)
            checker.refuse_repeats([noise for _, noise in tried if isinstance(noise, str)])
        return tasks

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
            how = {"cluster": self._cluster, "device": self._device}
            try:
                found = reference_for(point, self._folder, same_problem=self._same_problem, **how)
                self._references[key] = found
            except Exception as error:
                self._references[key] = error
        if isinstance(reference := self._references.get(key), Exception):
            return reference
        return Bench(point, reference, self._study, self._device)
