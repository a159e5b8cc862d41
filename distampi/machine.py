"""What this machine can give: cores, memory, and threads for BLAS."""

import os
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import ThreadpoolController

GIB = 2**30


def _cgroup(name: str) -> list[int]:
    """The numbers in a container's limit file; none where there is no limit."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


@cache
def cores() -> int:
    """The cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = allowed or 1
    if quota := _cgroup("cpu.max"):
        count = min(count, max(1, quota[0] // quota[1]))
    return count


def free_memory() -> int:
    """The bytes that this process can still take."""
    held = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available] + [b - held for b in _cgroup("memory.max")])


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
