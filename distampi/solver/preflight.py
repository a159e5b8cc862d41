"""All that is checked before a run starts any worker."""

import numbers
import os
from typing import Any

import numpy as np

from distampi.core.errors import SettingsError
from distampi.core.extending import IDENTITY
from distampi.core.spaces import Box
from distampi.data.simulated import Simulated
from distampi.data.source import Source, generator
from distampi.logs.source import Logged
from distampi.logs.transitions import Transitions
from distampi.method import AMPI, check_supported
from distampi.problems.answers import call
from distampi.problems.contents import Contents, steady
from distampi.rkhs import devices
from distampi.rkhs.kernels import needs_grid
from distampi.solver import matching
from distampi.storage.checkpoints import Identity
from distampi.tuning import capacity, rules


def admit(given: Any, method: AMPI, seed: int, device: devices.Device) -> tuple[Source, AMPI]:
    """The source of samples and the settings, once they are known to work together.

    For a log, n is cut down to its rows, and the user's functions are put in its terms.
    """
    if not isinstance(method, AMPI):
        raise SettingsError(f"method must be da.AMPI(...), or left out; got {method!r}.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise SettingsError(f"seed must be a whole number from 0 up; got {seed!r}.")
    check_device(method, device)
    source = _source(given)
    if source.rows is not None:
        if source.rows < 2:
            raise SettingsError(f"{source.name} has one transition, and a fit needs at least two.")
        method = method.replace(n=min(method.n or source.rows, source.rows), seconds=method.budget)
    if isinstance(source, Logged):
        if source.log.own_domain.horizon and method.functions():
            raise SettingsError(
                "A log with a horizon takes no function among the settings, nor a policy to "
                "evaluate. Make the period a column of the state, and leave the horizon out."
            )
        method = matching.for_log(method, source.log)
    # Hints are tried before their coordinates are sought. All else is refused before a step.
    if hinted := isinstance(source, Simulated) and bool(source.simulator.hints):
        source.check()
    fitted, logged = source.fitted, source.rows is not None
    check_supported(method, source.domain, logged, fitted.domain if hinted else None)
    if logged and source.domain.average:
        raise SettingsError("A log cannot be solved for the average reward. Use a gamma near 1.")
    capacity.check_memory(rules.completed(method, fitted.domain), fitted, device)
    if method.backup and method.backup.relative:
        states = source.pilot(64, generator(seed, "reference")).states
        method.backup.check(source.hints, states, source.feasible(states))
    if not hinted:
        source.check()
    return source, method


def with_blocks(source: Source, method: AMPI, stored: dict[str, Any] | None) -> AMPI:
    """Settle the blocks' size: as given, as a resumed run had it, or by the simulator's pace."""
    if not isinstance(source, Simulated):
        return method
    if method.small_blocks is not None:
        source.small_blocks = method.small_blocks
    elif stored:
        source.small_blocks = bool(stored["settings"].get("small_blocks"))
    return method.replace(small_blocks=True) if source.small_blocks else method


def _source(given: Any) -> Source:
    if isinstance(given, Transitions):
        return Logged(given.rescaled)
    if isinstance(given, str | os.PathLike):
        raise SettingsError(
            "solve takes a problem or transitions, and got a path. Read a log with "
            "da.read_transitions(path, gamma)."
        )
    return given if isinstance(given, Logged) else Simulated(given)


def check_device(method: AMPI, device: devices.Device) -> None:
    """Refuse a device on which these settings would compute nothing."""
    regular = (method.basis and method.basis.regular) or needs_grid(method.kernel)
    if devices.named(device) == "cuda" and regular:
        raise SettingsError(
            "device='cuda' computes the Nyström basis, and these settings need Grid, which runs on "
            "CPUs only. Use basis=Nystrom() with a Gaussian kernel or ν = 0.5, 1.5 or 2.5; or "
            "device='cpu'."
        )


def identity(source: Source, method: AMPI, seed: int) -> Identity:
    """The user's code is known by what it returns, and by what it is made of."""
    budgeted = {"seconds": "given"} if method.budget else {}  # a run may be given more
    settings = {
        "seed": seed,
        "domain": source.domain.model_dump(mode="json"),
        "method": method.model_dump(mode="json", exclude_none=True, context=IDENTITY) | budgeted,
    }
    things = {"initial_q": method.initial_q, "reference": getattr(method.backup, "reference", None)}
    things = {
        name: thing for name, thing in things.items() if callable(thing)
    } | method.extensions()
    if isinstance(source, Simulated):
        things["problem"] = source.simulator.problem
    elif isinstance(source, Logged) and (scale := source.log.scale):
        settings["rescaled"] = [axis for axis, knots in enumerate(scale.knots) if knots is not None]
    answers, before = _answers(source, method, generator(0, "identity")), Contents(**things)
    # Run it all once more, on other states, to see which of its values are only its working.
    _answers(source, method, generator(1, "identity"))
    if isinstance(source, Simulated):
        rng = generator(1, "identity")
        source.simulator.step(*source.pilot(64, rng)[:2], rng)
    code = steady(before.digests, Contents(**things).digests)
    return Identity(settings, list(source.fingerprint), answers, code)


def _answers(source: Source, method: AMPI, rng: np.random.Generator) -> list[float]:
    states, actions = source.pilot(8, rng)[:2]
    arguments = (states, actions) if isinstance(source.domain.actions, Box) else (states,)
    answers = []
    for function in method.functions():
        given = function is not method.initial_q and method.backup and not method.backup.improves
        answer = call(function, "The reference", source.hints.t, *arguments[: 1 if given else 2])
        answers += [np.ravel(x).tolist() for x in (answer if type(answer) is tuple else [answer])]
    return [x for numbers in answers for x in numbers]
