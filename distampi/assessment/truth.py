"""An answer's error against a problem's exact Q. The solver never uses it."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array, Box
from distampi.logs.transitions import Transitions
from distampi.problems.answers import call
from distampi.problems.protocol import Simulator

#: The most periods of a finite horizon that are probed.
_PERIODS = 8


class Error(NamedTuple):
    """‖Q − Q*‖ over the feasible pairs: the largest gap, and the root mean square under τ."""

    sup: float
    l2: float


class _Probes(NamedTuple):
    t: int | None
    #: The states and, unless all finite ones count, an action for each.
    pairs: tuple[Array, ...]
    allowed: Array | None
    #: So many at the front are from τ.
    typical: int


def probe_states(simulator: Simulator, n: int) -> Array:
    """n states from τ. If τ is uniform, corners and faces follow, where errors tend to peak."""
    rng, box = np.random.default_rng(0), simulator.domain.states
    if simulator.has("sample_states"):
        return simulator.states(n, rng)
    corners = list(itertools.islice(itertools.product((0.0, 1.0), repeat=box.dim), 1024))
    faces = np.clip(rng.uniform(-0.25, 1.25, (n // 8, box.dim)), 0, 1)
    return np.vstack([box.sample(n, rng), box.from_unit(np.vstack([corners, faces]))])


def _by_period(simulator: Simulator, n: int) -> Iterator[tuple[int | None, Array, int]]:
    """With starts and no τ, a period's Q is fitted only where paths can be, and probed there."""
    if not (horizon := simulator.domain.horizon):
        yield None, probe_states(simulator, n), n
        return
    periods = np.unique(np.linspace(0, horizon - 1, _PERIODS, dtype=int)).tolist()
    n, rng = n // len(periods), np.random.default_rng(0)
    if simulator.has("sample_states") or not simulator.has("initial_states"):
        yield from ((t, probe_states(simulator.at(t), n), n) for t in periods)
        return
    states = simulator.starts(n, rng)
    for t in range(horizon):
        if t in periods:
            yield t, states, n
        now = simulator.at(t)
        following, _, ended, _ = now.step(states, now.actions(states, rng), rng)
        if ended.all():
            return
        states = np.resize(following[~ended], states.shape)


def _probes(problem: Any, n: int) -> Iterator[_Probes]:
    if isinstance(problem, Transitions):  # Q means nothing at pairs that are unlike the log's
        yield _Probes(None, problem.sample.at(slice(n))[:2], None, n)
        return
    simulator = Simulator(problem)
    for t, states, typical in _by_period(simulator, n):
        now = simulator.at(t)
        if isinstance(simulator.domain.actions, Box):
            yield _Probes(t, (states, now.actions(states, np.random.default_rng(1))), None, typical)
        else:
            yield _Probes(t, (states,), now.feasible(states), typical)


def error(problem: Any, answer: Any, exact: Any = None, n: int = 20_000) -> Error:
    """The error of `answer.q` against `exact`, which is by default `problem.optimal_q`.

    Both are functions like `Solution.q`. For the average reward, a constant gap is no error.
    """
    functions, every, typical = {"q": answer.q, "optimal_q": exact or problem.optimal_q}, [], []
    for t, pairs, allowed, count in _probes(problem, n):
        ours, theirs = (np.asarray(call(f, name, t, *pairs)) for name, f in functions.items())
        if ours.shape != theirs.shape:
            raise ProblemError(f"q gave the shape {ours.shape}, and optimal_q {theirs.shape}.")
        gaps = (ours - theirs).reshape(len(ours), -1)
        allowed = np.ones(gaps.shape, bool) if allowed is None else allowed
        every.append(gaps[allowed])
        typical.append(gaps[:count][allowed[:count]])
    usual = np.concatenate(typical)
    offset = usual.mean() if problem.domain.average else 0.0
    sup = np.abs(np.concatenate(every) - offset).max()
    return Error(float(sup), float(np.sqrt(np.mean((usual - offset) ** 2))))
