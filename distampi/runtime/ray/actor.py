"""The Ray actor: a worker that adds up its share of a sum and hands it over when asked."""

import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import ray

from distampi.core.errors import ClusterError
from distampi.problems.checker import hidden_noise
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Ray
from distampi.runtime.failure import Failure
from distampi.runtime.pool import Order, add
from distampi.runtime.processes import ProcessLost, ProcessPool
from distampi.system import compiling


class WorkerInfo(NamedTuple):
    """Who an actor is, and how many bytes of batches it can hold."""

    node: str
    pid: int
    memory: int
    disk: int
    #: Its copy of the simulator's `hidden_noise`.
    noise: str | None = None
    cpus: int = 1


class Request(NamedTuple):
    """One sum. It is put in the object store once, so each node fetches it once."""

    #: In a list, so that Ray leaves it as a reference. It changes only with the iteration.
    order: list[Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Actor:
    """Ray never restarts it: one that lost its running total would give a wrong sum."""

    def start(self, packed: bytes, settings: Ray, device: Device, cpus: int) -> WorkerInfo:
        """The user's code loads here, because a constructor's error looks like a crash."""
        (source, _), budget = unpack(packed), settings.worker_budget() * cpus // settings.cpus
        spill, self._lifeline = _mortal_folder(settings.spill)
        self._pool = ProcessPool(source, cpus, budget, spill, device, ())
        self._pool.__enter__()
        if cpus > settings.cpus:  # a whole node's cores, which threads would use poorly
            self._pool.start()
        compiling.warm_up()  # or its first block would make it look slow, and it would get few
        self._total = None
        self._order: tuple[Any, Order] | None = None
        node = ray.get_runtime_context().get_node_id()
        noise = (
            None if getattr(source, "repeatable", True) else hidden_noise(source.simulator.problem)
        )
        return WorkerInfo(node, os.getpid(), *self._pool.cache.capacity(), noise, cpus)

    def apply(
        self, request: Request, blocks: list[range], first: bool, report: bool
    ) -> tuple[float | Failure, Any]:
        """Add these blocks to the total. Return the seconds taken and, if asked, the total.

        An error is returned too. Raised, it would fill both results, and Ray prints one unread.
        """
        started = time.perf_counter()
        if first:
            self._total = None
        if blocks:
            if not self._order or self._order[0] != request.order[0]:
                self._order = request.order[0], ray.get(request.order[0])
            try:
                chain = itertools.chain(*blocks)
                part = self._pool.sum(self._order[1], chain, request.function, request.args)
            except ProcessLost:  # the head rebuilds the blocks of a lost actor
                os._exit(1)
            except ModuleNotFoundError as error:
                return Failure.of(_missing_module(error)), None
            except Exception as error:
                return Failure.of(error), None
            self._total = add(self._total, part)
        return time.perf_counter() - started, self._total if report else None

    def combine(self, *totals: Any) -> tuple[None, Any]:
        """A node of the tree that adds up the actors' totals."""
        return None, reduce(add, totals)

    def ping(self) -> None:
        pass

    def close(self) -> None:
        self._pool.__exit__()


def unpack(packed: bytes) -> Any:
    """Load the user's objects in a worker, whose home a private cluster has moved."""
    os.environ["HOME"] = os.environ.get("DISTAMPI_HOME") or os.path.expanduser("~")
    try:
        return ray.cloudpickle.loads(packed)
    except ImportError as error:
        raise _missing_module(error) from None


def _missing_module(error: ImportError) -> ClusterError:
    return ClusterError(
        f"A worker cannot import {error.name or error!r}. Install it on every node, import it at "
        "the top of the simulator's file so that it is shipped, or use `distampi submit`."
    )


def _mortal_folder(parent: str | None) -> tuple[str, int]:
    """A new folder, and a descriptor. The folder is deleted when that closes, as on any death.

    A killed actor runs no clean-up of its own, so a shell waits for the end of a pipe. It is an
    orphan in its own session, because Ray kills an actor's children and its process group.
    """
    root = Path(parent or tempfile.gettempdir()).expanduser()
    root.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="distampi-", dir=root.resolve())
    watched, lifeline = os.pipe()
    if os.name == "posix":
        subprocess.run(
            ["/bin/sh", "-c", 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &', folder],
            stdin=watched,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
    os.close(watched)
    return folder, lifeline
