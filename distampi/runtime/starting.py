"""Choosing where a run happens, and starting its pool of workers."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from distampi.core.errors import SettingsError
from distampi.data.source import Source
from distampi.rkhs import devices
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import Pool
from distampi.runtime.processes import ProcessPool

logger = logging.getLogger("distampi")


def default_cluster() -> Local | Ray:
    """The Ray cluster that this process is already in, or else this process."""
    ray = sys.modules.get("ray")
    if os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()):
        return Ray()
    return Local()


def chosen_cluster(given: Local | Ray | None) -> Local | Ray:
    if not isinstance(given, Local | Ray | None):
        raise SettingsError(f"cluster must be da.Ray(...), da.Local(...) or None; got {given!r}.")
    return given or default_cluster()


def head_device(cluster: Local | Ray | None, device: Device) -> Device:
    """Where this process does its own part. The head of a Ray cluster need not have a GPU."""
    try:
        devices.require(device)
    except devices.NoGpuError as error:
        if isinstance(chosen_cluster(cluster), Local):
            raise
        logger.warning(
            "only the workers use GPUs; this process factors the preconditioner on its CPUs (%s)",
            error,
        )
        return "cpu"
    return device


#: Ray's actors by their settings and device, and what stops them.
_LEASE: ContextVar[tuple[dict[Any, Any], ExitStack] | None] = ContextVar("lease", default=None)


@contextmanager
def same_workers() -> Iterator[None]:
    """Let pools that follow one another in this block share one start of Ray and its actors."""
    with ExitStack() as exits:
        exits.callback(_LEASE.reset, _LEASE.set(({}, exits)))
        yield


@contextmanager
def open_pool(
    cluster: Local | Ray | None, source: Source, code: Any = (), device: Device | None = None
) -> Iterator[Pool]:
    """Start the workers, and stop them afterwards. `code` lists the user's objects to ship.

    Left out, `device` is the one that the caller is using.
    """
    cluster, device = chosen_cluster(cluster), device or devices.active()
    with devices.using(head_device(cluster, device)):
        if isinstance(cluster, Local):
            room = cluster.budget()
            with ProcessPool(source, cluster.threads, room, cluster.spill, device, code) as pool:
                yield pool
        else:
            from distampi.runtime.ray.pool import ray_pool

            with ray_pool(cluster, source, code, device, _LEASE.get()) as actors:
                yield actors
