"""Where this thread computes kernel values.

The device belongs to the process that does the work, not to the functions that it is sent. So a Q
can pass between a head without a GPU, workers with one, and a file, and stay the same object.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, cast, get_args

from distampi.errors import DistampiError, SettingsError

if TYPE_CHECKING:
    from distampi.rkhs.cuda.gpu import Gpu

Device = Literal["cpu", "cuda"]

INSTALL = "Run `pip install 'distampi[cuda]'`, or 'distampi[cuda13]' for CUDA 13."
_ACTIVE: ContextVar[Device] = ContextVar("device", default="cpu")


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
def _connect() -> "Gpu":
    # numba has a CUDA target of its own, which is no longer kept up.
    if find_spec("numba_cuda") is None:
        raise NoGpuError(f"device='cuda' needs numba-cuda, which is not installed. {INSTALL}")
    try:
        from distampi.rkhs.cuda.gpu import Gpu
    except (AttributeError, ImportError) as error:  # such as with a NumPy that it does not know
        raise NoGpuError(f"device='cuda' cannot import numba-cuda: {error}. {INSTALL}") from error
    return Gpu()


def gpu() -> "Gpu | None":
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
