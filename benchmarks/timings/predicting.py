"""`act` on one state against SciPy and NumPy, and on a batch with all cores against one."""

import os
from contextlib import contextmanager

import numpy as np
from harness import table, timed
from scipy.spatial.distance import cdist

import distampi as da
from distampi.system import machine
from timings.inputs import PROBLEM, literal, solve, states
from timings.measuring import call, figure, growth_table, seconds


def scipy_nystrom(solution):
    """Matérn 5/2 on the unit box, with all that does not depend on the state done beforehand."""
    q = solution.policy.q
    scale = 5**0.5 / np.asarray(q.features.kernel.lengthscale)
    centers, weights = scale * q.features.centers, q.weights

    def act(state):
        squares = cdist((scale * state.clip(0, 1))[None], centers, "sqeuclidean")[0]
        t = np.sqrt(squares)
        return (weights @ ((1 + t + squares / 3) * np.exp(-t))).argmax()

    return act


def numpy_grid(solution):
    """Cubic B-splines on the unit square: only the 4 × 4 that are not zero."""
    q = solution.policy.q
    weights, cells = q.weights.reshape(-1, *q.features.nodes), np.array(q.features.nodes) - 3
    cubics = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
    powers, last = np.arange(4.0), cells - 1

    def act(state):
        position = state.clip(0, 1) * cells
        i, j = cell = np.minimum(position.astype(int), last)
        across, along = (position - cell)[:, None] ** powers @ cubics
        return (weights[:, i : i + 4, j : j + 4] @ along @ across).argmax()

    return act


@contextmanager
def one_core():
    """Confine this thread, and those that it starts."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    machine.cores.cache_clear()
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
        machine.cores.cache_clear()


def prediction(n, _):
    """`act` on one state at a time, and on a batch, where the ideal ratio is 1 over the cores."""
    sizes = [(dim, m) for dim in (3, 7, 16) for m in (100, 1000, 2000)]
    fits = {
        (d, m): solve(PROBLEM.replace(dim=d), literal(max(n, 2 * m), centers=m)) for d, m in sizes
    }
    large = fits[3, 2000]
    grid = solve(PROBLEM.replace(dim=2), literal(n, 2, basis=da.Grid(cells=32)))
    row = table("One state", "`act`, µs", "The formula, µs", "Ratio")
    for what, solution, formula in (
        *((f"Nyström, d = {d}, M = {m:,}", fit, scipy_nystrom) for (d, m), fit in fits.items()),
        ("Grid, d = 2", grid, numpy_grid),
    ):
        some = list(states(solution, 1000))
        (ours, chosen), (theirs, expected) = (
            timed(lambda act=act, some=some: list(map(act, some)), repeats=5)
            for act in (solution.act, formula(solution))
        )
        np.testing.assert_array_equal(chosen, expected)
        row(what, *map(figure, (1e6 * ours / len(some), 1e6 * theirs / len(some), ours / theirs)))

    measure = growth_table()
    for what, solution, count in ("Nyström, M = 2,000", large, n), ("Grid, d = 2", grid, 20 * n):

        def batch(count, solution=solution):
            at = states(solution, count)
            cost = call(lambda: solution.act(at))
            with one_core():
                return cost, seconds(lambda: solution.act(at))

        measure(f"{what}, {machine.cores()} cores", "states", count, "One core", batch)
