"""What the benchmarks share: timing, test points, and printing rows as a Markdown table."""

import time

import numpy as np

from distampi.data.simulated import block_size
from distampi.data.source import generator
from distampi.problems.protocol import Simulator


def timed(function, *args, repeats=1, **kwargs):
    """The least wall time of some calls, and the last result."""
    best = np.inf
    for _ in range(repeats):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        best = min(best, time.perf_counter() - started)
    return best, result


def test_states(problem, n=20_000):
    return problem.domain.states.sample(n, np.random.default_rng(12345))


def blocks(problem, n, iteration, seed=0, part=slice(None)):
    """The very samples that `solve` draws, so that a peer can be given them too."""
    simulator, size = Simulator(problem), block_size(n)
    for block, start in list(enumerate(range(0, n, size)))[part]:
        rng = generator(seed, "rollouts", iteration, block)
        states = simulator.states(min(size, n - start), rng)
        actions = simulator.actions(states, rng)
        following, rewards, _ = problem.step(states, actions, rng)
        yield states, actions, rewards, following


def transitions(problem, n, iteration, seed=0):
    return map(np.concatenate, zip(*blocks(problem, n, iteration, seed), strict=True))


def table(*columns):
    """Print a header, and return the function that prints a row."""

    def row(*cells):
        shown = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("| " + " | ".join(shown) + " |", flush=True)

    print()
    row(*columns)
    row(*["---"] * len(columns))
    return row
