"""A solution's error against a problem's exact answer. The solver never uses it."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from distampi.problems.protocol import Simulator
from distampi.solution import Solution
from distampi.spaces import Array, Box


class Error(NamedTuple):
    """‖Q − Q*‖ over the feasible pairs: the largest gap, and the root mean square under τ."""

    sup: float
    l2: float


def probe_states(simulator: Simulator, n: int) -> Array:
    """n states from τ. If τ is uniform, corners and faces follow, where errors tend to peak."""
    rng, box = np.random.default_rng(0), simulator.domain.states
    if simulator.has("sample_states"):
        return simulator.states(n, rng)
    corners = list(itertools.islice(itertools.product((0.0, 1.0), repeat=box.dim), 1024))
    faces = np.clip(rng.uniform(-0.25, 1.25, (n // 8, box.dim)), 0, 1)
    return np.vstack([box.sample(n, rng), box.from_unit(np.vstack([corners, faces]))])


def error(problem: Any, solution: Solution, exact: Any = None, n: int = 20_000) -> Error:
    """The error against `exact`, a function like `Solution.q`; by default `problem.optimal_q`."""
    simulator, exact = Simulator(problem), exact or problem.optimal_q
    states, space = probe_states(simulator, n), simulator.domain.actions
    pairs = [states]
    if isinstance(space, Box):
        pairs.append(simulator.actions(states, np.random.default_rng(1)))
    gaps = np.abs(solution.q(*pairs) - exact(*pairs)).reshape(len(states), -1)
    mask = None if isinstance(space, Box) else simulator.feasible(states)
    allowed = np.ones(gaps.shape, bool) if mask is None else mask
    return Error(float(gaps[allowed].max()), float(np.sqrt(np.mean(gaps[:n][allowed[:n]] ** 2))))
