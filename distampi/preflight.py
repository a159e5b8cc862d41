"""All that is checked before a run starts any worker."""

import numbers
import os
from typing import Any

import numpy as np

from distampi.bellman import reference
from distampi.bellman.backups import KL, Given
from distampi.data.simulated import Simulated
from distampi.data.source import Source, generator
from distampi.errors import SettingsError
from distampi.logs.source import Logged
from distampi.logs.transitions import Transitions
from distampi.method import AMPI, check_supported, needs_grid
from distampi.rkhs import devices
from distampi.rkhs.grid import Grid
from distampi.spaces import Box
from distampi.tuning import capacity, rules


def admit(given: Any, method: AMPI, seed: int, device: devices.Device) -> tuple[Source, AMPI]:
    """The source of samples and the settings, once they are known to work together.

    n is cut down to the rows of a log.
    """
    if not isinstance(method, AMPI):
        raise SettingsError(f"method must be da.AMPI(n=...); got {method!r}.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise SettingsError(f"seed must be a whole number from 0 up; got {seed!r}.")
    check_device(method, device)
    source = _source(given)
    if source.rows is not None:
        if source.rows < 2:
            raise SettingsError(f"{source.name} has one transition, and a fit needs at least two.")
        method = method.replace(n=min(method.n, source.rows))
    check_supported(method, source.domain, logged=source.rows is not None)
    capacity.check_memory(rules.completed(method, source.domain), source, device)
    if isinstance(method.backup, KL) and method.backup.reference:
        states = source.pilot(64, generator(seed, "reference")).states
        reference.check(method.backup, source.domain.actions, states, source.feasible(states))
    source.check()
    return source, method


def _source(given: Any) -> Source:
    if isinstance(given, Transitions):
        return Logged(given)
    if isinstance(given, str | os.PathLike):
        raise SettingsError(
            "solve takes a problem or transitions, and got a path. Read a log with "
            "da.read_transitions(path, gamma)."
        )
    return given if isinstance(given, Logged) else Simulated(given)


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
    answers = []
    for function in method.functions():
        given = isinstance(method.backup, Given) and function is method.backup.reference
        answer = function(states) if given else function(*arguments)
        answers += [np.ravel(x).tolist() for x in (answer if type(answer) is tuple else [answer])]
    return {
        "seed": seed,
        "domain": source.domain.model_dump(mode="json"),
        "method": method.model_dump(mode="json", exclude_none=True),
        "fingerprint": [x for numbers in (source.fingerprint, *answers) for x in numbers],
    }
