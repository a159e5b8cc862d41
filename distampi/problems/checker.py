"""Try a simulator on a few states before a run, so that its faults show at once."""

import warnings
from typing import NamedTuple

import numpy as np

from distampi.errors import ProblemError
from distampi.problems.protocol import Problem, Simulator
from distampi.spaces import Array

#: A prime, so that an array with its axes swapped cannot pass for one of the right shape.
_STATES = 61


class Trial(NamedTuple):
    """What a problem did on fixed states with a fixed seed."""

    #: Whether it did the same twice. If not, it has a source of randomness besides `rng`.
    repeatable: bool
    #: The numbers that it returned. They tell one problem from another when a run resumes.
    fingerprint: list[float]


def check(problem: Problem) -> Trial:
    """Call each of the problem's methods, and raise a `ProblemError` on an unusable answer."""
    simulator = Simulator(problem)
    first, second = _try(simulator), _try(simulator)
    if np.array_equal(first, second):
        return Trial(True, first.tolist())
    warnings.warn(
        f"{simulator.name} gave two answers for one seed, so this run cannot be repeated exactly "
        "and simulates on one thread per process. Draw all random numbers from `rng`.",
        stacklevel=3,
    )
    return Trial(False, [])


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
    return np.concatenate([following.ravel(), rewards, terminated])
