"""Compilation with numba, cached on disk without the cache's two traps.

numba keeps one unlocked index file per function name, so two processes that compile different
signatures can swap them. It also misses edits to a callee in another file. Here each compiled
function has exactly one signature, and a name that covers its variant, its callees' source and
the width of this machine's vectors.
"""

import hashlib
import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core import caching, event, registry, types

from distampi.system import budget

logger = logging.getLogger("distampi")
_LOCK = threading.RLock()

#: The width of the loops' vectors. numba's own key misses it where NUMBA_CPU_NAME is set.
VECTOR_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
INT = types.int64
FLOAT = types.float64


def reads(dtype: Any, ndim: int) -> types.Array:
    """The type of an input array. Read-only, so that it also takes Arrow's and Ray's buffers."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=True)


def writes(dtype: Any, ndim: int) -> types.Array:
    """The type of an output array."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")


def warm_up() -> None:
    """Do now what numba would do on the first call of any loop: it takes half a second."""
    registry.cpu_target.target_context.refresh()


class _Announcer(event.Listener):
    """Tells the user why a first run pauses. Python shows a warning even with no logging set up."""

    said = False

    def on_start(self, _: event.Event) -> None:
        if not _Announcer.said:
            logger.warning(
                "distampi is compiling its loops for this machine. It caches them if it can."
            )
        _Announcer.said = True

    def on_end(self, _: event.Event) -> None:
        pass


def _can_cache(function: Any) -> bool:
    """numba tries NUMBA_CACHE_DIR, the package and the home folder, and raises if all fail."""
    try:
        caching.FunctionCache(function)
    except RuntimeError:
        return False
    return True


class Compiled:
    """A function that is compiled, or read from the cache, on its first call. Releases the GIL."""

    def __init__(self, function: Any, signature: Sequence[Any], label: str) -> None:
        self._function, self._signature, self._label = function, tuple(signature), label
        self._dispatcher: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        return (self._dispatcher or self._compile())(*args)

    def _compile(self) -> Callable[..., Any]:
        with _LOCK, budget.paused():
            if self._dispatcher is None:
                name = self._function.__name__.strip("_")
                self._function.__qualname__ = f"{name}_{self._label}"
                jit = partial(numba.njit, [self._signature], nogil=True, error_model="numpy")
                with event.install_listener("numba:compile", _Announcer()):
                    self._dispatcher = jit(cache=_can_cache(self._function))(self._function)
            return self._dispatcher


def compiled(
    *signature: Any, variant: object = "", uses: Sequence[Any] = ()
) -> Callable[[Callable[..., Any]], Compiled]:
    """Decorate a loop with its one signature.

    `variant` tells apart the closures of one factory, and `uses` lists the objects from other
    files whose code ends up inside the loop.
    """
    digest = hashlib.sha256(repr((variant, VECTOR_BYTES)).encode())
    for used in uses:
        with open(inspect.getfile(used), "rb") as source:
            digest.update(source.read())
    return lambda function: Compiled(function, signature, digest.hexdigest()[:12])
