"""Whole runs as Ray tasks, side by side, each in one worker process."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from distampi.core.errors import ClusterError
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.modules import by_value
from distampi.runtime.ray import shipping
from distampi.runtime.ray.actor import unpack
from distampi.runtime.ray.connection import connected
from distampi.system import machine

#: Tasks that wait in Ray's queue keep every core busy, and show an autoscaler the demand.
_QUEUED = 2000
#: A run holds no state that outlives it, so one whose worker died can start again.
_RETRIES = 2


@contextmanager
def packer(settings: Ray, code: Any, device: Device) -> Iterator["Packer"]:
    """Be in the cluster for a while. `code` lists the user's objects to ship."""
    with by_value(code, ray.cloudpickle), connected(settings, device):
        yield Packer(settings, device)


def _task(function: Callable[..., Any], settings: Ray, packed: bytes, *arguments: Any) -> Any:
    shared, memory = unpack(packed), settings.worker_budget() / machine.GIB
    here = Local(threads=settings.cpus, memory=memory, spill=settings.spill)
    return function(shared, *arguments, here)


class Packer:
    def __init__(self, settings: Ray, device: Device) -> None:
        self._settings, self._demand = settings, settings.demand(device)
        # Ray would leave tasks that fit nowhere pending for ever.
        probe = ray.remote(**self._demand._asdict())(lambda: None).remote()
        if not ray.wait([probe], timeout=settings.wait)[0]:
            ray.cancel(probe)
            raise ClusterError(
                f"No task of {self._demand} could start in {settings.wait:g} s. Other jobs "
                "may hold the cluster's CPUs or GPUs: see `ray status`, or raise Ray(wait=...)."
            )
        room = max(1, self._demand.fitting(ray.cluster_resources()))
        #: How many tasks run at once.
        self.slots = min(settings.workers or room, room)
        self._window = settings.workers if settings.workers not in (None, room) else None

    def map(
        self, function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]
    ) -> Iterator[tuple[int, Any]]:
        """Call function(*job, local_cluster) for each job. Yield its index and result as it ends.

        Jobs whose first item is the same object share one copy of it. The result of a task that
        is lost for good is the exception that says why.
        """
        settings = self._settings
        # Ray's own retries do not count kills for memory, and would go on for ever.
        task = ray.remote(**self._demand._asdict(), max_retries=0)(_task)
        firsts = {id(job[0]): job[0] for job in jobs}
        shared = {
            key: ray.put(shipping.pack(first, "The problem")) for key, first in firsts.items()
        }
        waiting, running, tries = iter(range(len(jobs))), dict[Any, int](), Counter[int]()

        def start(indices: Iterable[int]) -> None:
            for index in indices:
                first, *rest = jobs[index]
                running[task.remote(function, settings, shared[id(first)], *rest)] = index
                tries[index] += 1

        try:
            start(itertools.islice(waiting, self._window or max(_QUEUED, 2 * self.slots)))
            while running:
                (ready,), _ = ray.wait(list(running))
                index = running.pop(ready)
                try:
                    result = ray.get(ready)
                except RayError as error:
                    if not isinstance(error, RayTaskError) and tries[index] <= _RETRIES:
                        start([index])
                        continue
                    result = getattr(error, "cause", None) or error
                start(itertools.islice(waiting, 1))
                yield index, result
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
