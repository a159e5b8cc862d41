"""Where this thread computes kernel values.

The device belongs to the process that does the work, not to the functions that it is sent. So a Q
can pass between a head without a GPU, workers with one, and a file, and stay the same object.
"""

import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, Protocol, cast, get_args

from distampi.core.batch import Batch
from distampi.core.errors import DistampiError, SettingsError
from distampi.core.spaces import Array

Device = Literal["cpu", "cuda"]

INSTALL = "Run `pip install 'distampi[cuda]'`, or 'distampi[cuda13]' for CUDA 13."
_ACTIVE: ContextVar[Device] = ContextVar("device", default="cpu")


class Backend(Protocol):
    """What a GPU does in the CPU's place. `distampi.cuda` is one, and is loaded on first use."""

    #: The GPUs that this process sees, and the bytes that it may keep of batches.
    count: int
    room: int

    @property
    def dense(self) -> Any:
        """Its `dense.Dense`."""

    def evaluator(self, features: Any, weights: Array) -> Callable[[Array], Array]:
        """As that of `KernelFeatures`."""

    def sweep(self, features: Any, weights: Array, columns: int) -> Any:
        """As that of `KernelFeatures`."""

    def residual_sums(
        self, batches: Iterable[Batch], q: Any, with_targets: bool
    ) -> tuple[Array, float, float]:
        """A whole pass of the regression."""


class NoGpuError(SettingsError):
    """This process has no GPU, no driver, or not the packages to use them."""


class GpuError(DistampiError, RuntimeError):
    """A GPU computes something other than the CPU does."""


def named(device: object) -> Device:
    if device not in get_args(Device):
        raise SettingsError(f"device must be 'cpu' or 'cuda'; got {device!r}.")
    return cast(Device, device)


def require(device: Device) -> None:
    """Raise unless this process can compute on the device."""
    if named(device) == "cuda":
        _connect()


@cache
def _connect() -> Backend:
    # numba has a CUDA target of its own, which is no longer kept up.
    if find_spec("numba_cuda") is None:
        raise NoGpuError(f"device='cuda' needs numba-cuda, which is not installed. {INSTALL}")
    try:
        backend = importlib.import_module("distampi.cuda.gpu")
    except (AttributeError, ImportError) as error:  # such as with a NumPy that it does not know
        raise NoGpuError(f"device='cuda' cannot import numba-cuda: {error}. {INSTALL}") from error
    return backend.Gpu()


def gpu() -> Backend | None:
    """The GPU, if this thread is using it."""
    return _connect() if active() == "cuda" else None


def active() -> Device:
    return _ACTIVE.get()


@contextmanager
def using(device: Device) -> Iterator[None]:
    """Compute on this device for a while, in this thread."""
    require(device)
    token = _ACTIVE.set(device)
    try:
        yield
    finally:
        _ACTIVE.reset(token)
