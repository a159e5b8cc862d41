"""What this machine can give: cores, memory, and threads for BLAS."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import ThreadpoolController

GIB = 2**30
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it. Slurm sets its limits on those."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, or version 1
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in those of these files that it has. There are none where there is no limit."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


@cache
def cores() -> int:
    """The cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (
        _numbers(g, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for g in _groups("cpu")
    )
    return max(1, min([allowed or 1, *(quota[0] // quota[1] for quota in quotas if quota)]))


def free_memory() -> int:
    """The bytes that this process can still take."""
    process = psutil.Process()
    held, room = process.memory_info(), [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit in _numbers(group, "memory.max", "memory.limit_in_bytes"):
            stats = {}
            with suppress(OSError):  # other processes share the limit, but cached files give way
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            room.append(limit - max(held.rss, int(stats.get("anon", stats.get("total_rss", 0)))))
    if hasattr(process, "rlimit"):  # ulimit -v and ulimit -d
        for kind, used in ((psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - used)
    return max(0, min(room))


def size(count: float) -> str:
    """Bytes, for a message."""
    return f"{count / GIB:,.1f} GiB" if count >= GIB / 10 else f"{count / 2**20:,.1f} MiB"


@cache
def _controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # it loads a BLAS of its own, which must be found too

    return ThreadpoolController()


def blas_threads(count: int) -> AbstractContextManager[Any]:
    """Set the threads of BLAS for a while.

    Idle BLAS threads spin and starve the workers, so a run keeps one, except while it factors.
    """
    return _controller().limit(limits=count, user_api="blas")
