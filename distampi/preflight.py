"""All that is checked before a run starts any worker."""

import numbers
from typing import Any

import numpy as np

from distampi.bellman import reference
from distampi.bellman.backups import KL
from distampi.data.simulated import Simulated
from distampi.data.source import Source, generator
from distampi.errors import SettingsError
from distampi.method import AMPI, check_supported, needs_grid
from distampi.rkhs import devices
from distampi.rkhs.grid import Grid
from distampi.spaces import Box
from distampi.tuning import building, rules


def admit(given: Any, method: AMPI, seed: int, device: devices.Device) -> Source:
    """The source of samples, once it and the settings are known to work together."""
    if not isinstance(method, AMPI):
        raise SettingsError(f"method must be da.AMPI(n=...); got {method!r}.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise SettingsError(f"seed must be a whole number from 0 up; got {seed!r}.")
    check_device(method, device)
    source = Simulated(given)
    check_supported(method, source.domain)
    building.check_memory(rules.completed(method, source.domain), source, device)
    if isinstance(method.backup, KL) and method.backup.reference:
        states = source.pilot(64, generator(seed, "reference")).states
        reference.check(method.backup, source.domain.actions, states, source.feasible(states))
    source.check()
    return source


def check_device(method: AMPI, device: devices.Device) -> None:
    """Refuse a device on which these settings would compute nothing."""
    if devices.named(device) == "cuda" and (isinstance(method.basis, Grid) or needs_grid(method)):
        raise SettingsError(
            "device='cuda' computes the Nyström basis, and these settings need Grid, which runs on "
            "CPUs only. Use basis=Nystrom() with a Gaussian kernel or ν = 0.5, 1.5 or 2.5; or "
            "device='cpu'."
        )


def identity(source: Source, method: AMPI, seed: int) -> dict[str, Any]:
    """What makes two calls the same run. The user's code is known by what it returns."""
    states, actions = source.pilot(8, generator(0, "identity"))[:2]
    arguments = (states, actions) if isinstance(source.domain.actions, Box) else (states,)
    answers = [np.ravel(function(*arguments)).tolist() for function in method.functions()]
    return {
        "seed": seed,
        "domain": source.domain.model_dump(mode="json"),
        "method": method.model_dump(mode="json", exclude_none=True),
        "fingerprint": [x for numbers in (source.fingerprint, *answers) for x in numbers],
    }
