"""Try a simulator on a few states before a run, so that its faults show at once."""

import hashlib
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array
from distampi.problems import noise
from distampi.problems.protocol import Pace, Problem, Simulator
from distampi.sampling.noise import TRIAL_ROWS, Draws, draws_of

#: A prime, so that an array with its axes swapped cannot pass for one of the right shape.
_STATES = 61
#: The rows of a short step. Steps are timed so often, unless one takes so many seconds.
_FEW, _TIMINGS, _LONG = 7, 3, 0.25


class Trial(NamedTuple):
    """What a problem did on fixed states with a fixed seed."""

    #: Whether `rng` is its only source of randomness.
    repeatable: bool
    #: The numbers that it returned. They tell one problem from another when a run resumes.
    fingerprint: list[float]


def check(problem: Problem | Simulator) -> Trial:
    """Call each of the problem's methods, and raise a `ProblemError` on an unusable answer."""
    simulator = problem if isinstance(problem, Simulator) else Simulator(problem)
    first, second = _twice(simulator)
    simulator.pace = _pace(simulator)
    if np.array_equal(first, second):
        _refuse_fixed_noise(simulator)
        simulator.draws = _draws(simulator)
        return Trial(not simulator.reseeds, first.tolist())
    warnings.warn(
        f"{simulator.name} gave two answers for one seed, so this run cannot be repeated exactly "
        "and simulates on one thread per process. Draw all random numbers from `rng`.",
        stacklevel=3,
    )
    return Trial(False, [])


def _twice(simulator: Simulator) -> tuple[Array, Array]:
    """Two trials. If the problem draws from generators of its own, they get seeded."""
    first, before, second = _try(simulator), noise.positions(simulator.generators), _try(simulator)
    if noise.positions(simulator.generators) == before:
        return first, second
    simulator.reseeds = True
    return _try(simulator), _try(simulator)


def _pace(simulator: Simulator) -> Pace:
    """The least of a few timings of few rows and of more, so that a call's own cost drops out."""
    states = simulator.states(_STATES, rng := np.random.default_rng(0))
    actions, best = simulator.actions(states, rng), np.full((2, 2), np.inf)
    for _ in range(_TIMINGS):
        for times, rows in zip(best, (_FEW, _STATES), strict=True):
            started = np.array([time.perf_counter(), time.thread_time()])
            simulator.step(states[:rows], actions[:rows], rng)
            np.minimum(times, [time.perf_counter(), time.thread_time()] - started, out=times)
        if best[1, 0] > _LONG:
            break
    return Pace(*np.maximum((best[1] - best[0]) / (_STATES - _FEW), 1e-9).tolist())


def _differ(first: Array, second: Array) -> bool:
    return not np.allclose(first, second, 1e-6, 1e-9 * np.abs(first).max())


def _refuse_fixed_noise(simulator: Simulator) -> None:
    """A generator that `step` seeds for itself gives every block of samples the same noise."""
    states = simulator.states(1, rng := np.random.default_rng(0))
    pairs = [np.repeat(x, _STATES, axis=0) for x in (states, simulator.actions(states, rng))]
    answers = (np.column_stack(simulator.step(pairs[0], pairs[1], rng)[:3]) for _ in range(2))
    noisy = len(np.unique(first := next(answers), axis=0)) > 2 and _differ(first, first[:1])
    if noisy and np.array_equal(first, next(answers)):
        raise ProblemError(
            f"{simulator.name}.step gives the same noise on every call, so more samples would add "
            "nothing. Do not seed a generator in it: draw all random numbers from `rng`."
        )


def _draws(simulator: Simulator) -> Draws:
    """With mixed actions, and with one for all rows, as the default's blocks have at first."""
    states = simulator.states(TRIAL_ROWS, rng := np.random.default_rng(0))
    actions = simulator.actions(states, rng)
    firsts = np.unique(actions, axis=0, return_index=True)[1][:3]
    varies = simulator.masked or simulator.hints.has("action_bounds")
    alike = [] if varies else [np.repeat(actions[[i]], TRIAL_ROWS, 0) for i in firsts]
    trials = [(simulator, states, taken) for taken in (actions, *alike)]
    for t in np.unique(np.linspace(0, (simulator.domain.horizon or 1) - 1, 8, dtype=int))[1:]:
        later = simulator.at(int(t))
        trials.append((later, states := later.states(TRIAL_ROWS, rng), later.actions(states, rng)))
    found = [
        draws_of(lambda rng, of=trial: np.column_stack(of[0].step(*of[1:], rng)[:3]))
        for trial in trials
    ]
    if None in found:
        return Draws()
    widths, others = zip(*filter(None, found), strict=True)
    return Draws(max(widths), any(others) or simulator.reseeds)


def hidden_noise(problem: Problem) -> str | None:
    """A digest of the first numbers from a source of randomness that cannot be seeded, if any."""
    first, second = _twice(Simulator(problem))
    return hashlib.sha256(first.tobytes()).hexdigest() if _differ(first, second) else None


def refuse_repeats(noises: Sequence[str]) -> None:
    """Takes the `hidden_noise` of a problem's copies in several workers."""
    if len(set(noises)) < len(noises):
        raise ProblemError(
            "The simulator has a source of randomness that cannot be seeded, and it gives the same "
            "numbers on each of Ray's workers. Draw from `rng`, or seed your generator from it at "
            "the start of `step`; or run in this process with da.Local()."
        )


def _try(simulator: Simulator) -> Array:
    rng = np.random.default_rng(0)
    box = simulator.domain.states
    states = simulator.states(_STATES, rng)
    if box.holds(states).mean() < 0.5:
        raise ProblemError(
            f"{simulator.name}.sample_states drew most of its states outside {box}. "
            "Draw them in the problem's own units, or widen the box."
        )
    following, rewards, terminated, _ = simulator.step(states, simulator.actions(states, rng), rng)
    if not terminated.all():
        simulator.feasible(following[~terminated])
    simulator.states(_STATES, rng, "initial_states")
    return np.concatenate([following.ravel(), rewards, terminated, *_try_last(simulator, rng)])


def _try_last(simulator: Simulator, rng: np.random.Generator) -> list[Array]:
    """The hints, and a finite horizon's last period and final value."""
    periods = simulator.domain.horizon
    if not (simulator.hints or periods):
        return []
    last = simulator.at(periods and periods - 1)
    states = last.states(_STATES, rng)
    actions = last.actions(states, rng)
    answers = [*last.hints.view(states, actions), last.hints.known(states, actions)]
    if periods:
        answers += [*last.step(states, actions, rng)[:2], last.hints.at(periods).final(states)]
    return [answer.ravel() for answer in answers]
