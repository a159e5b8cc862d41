"""Where this thread computes kernel values.

The device belongs to the process that does the work, not to the functions that it is sent. So a Q
can pass between a head without a GPU, workers with one, and a file, and stay the same object.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, cast, get_args

from distampi.errors import SettingsError

Device = Literal["cpu", "cuda"]

_ACTIVE: ContextVar[Device] = ContextVar("device", default="cpu")


class NoGpuError(SettingsError):
    """This process has no GPU, no driver, or not the packages to use them."""


def named(device: object) -> Device:
    if device not in get_args(Device):
        raise SettingsError(f"device must be 'cpu' or 'cuda'; got {device!r}.")
    return cast(Device, device)


def require(device: Device) -> None:
    """Raise unless this process can compute on the device."""
    if named(device) == "cuda":
        raise NoGpuError("This build of distampi has no CUDA kernels. Use device='cpu'.")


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
