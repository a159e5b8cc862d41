"""Matrix games, a user's kernel, regularised backups and LSTD, each against its baseline.

python benchmarks/variants.py [games] [kernels] [backups] [lstd]
"""

import itertools
import sys

import numpy as np
from falkon_ratio import setting
from harness import blocks, table, timed
from numba import njit
from quantecon.optimize import minmax

import distampi as da
from distampi.bellman.matrix_games import solve_games
from distampi.rkhs.features import KernelFeatures


@njit
def by_quantecon(payoffs):
    """In a compiled loop, so that no call from Python is counted."""
    return np.array([minmax(game)[0] for game in payoffs])


def games():
    row = table("game", "QuantEcon's minmax, µs", "distampi, µs", "speed-up")
    for size in (3, 5):
        payoffs = np.random.default_rng(0).normal(size=(200_000, size, size))
        ours, solved = timed(solve_games, payoffs, repeats=3)
        theirs, values = timed(by_quantecon, payoffs, repeats=3)
        np.testing.assert_allclose(values, solved.value, atol=1e-5)
        row(f"{size} × {size}", 5 * theirs, 5 * ours, theirs / ours)


class RationalQuadratic(da.Kernel):
    alpha: float

    def profile(self, square):
        return (1 + square / (2 * self.alpha)) ** -self.alpha


def kernels(n=50_000):
    """Evaluating Q, by the same loop with each profile."""
    row, rng = table("kernel", "d", "precision", "time / Matérn 5/2's"), np.random.default_rng(0)
    for dim, precision in itertools.product((2, 8), ("float32", "float64")):
        box, weights, seconds = da.Box([0] * dim, [1] * dim), rng.normal(size=(3, 2000)), {}
        for kernel in da.Matern(nu=2.5), RationalQuadratic(alpha=2), RationalQuadratic(alpha=0.7):
            features = KernelFeatures(
                box, kernel.replace(lengthscale=0.5), box.sample(2000, rng), precision
            )
            seconds[kernel] = timed(features.evaluator(weights), box.sample(n, rng), repeats=5)[0]
        for kernel in list(seconds)[1:]:
            row(kernel, dim, precision, seconds[kernel] / seconds[da.Matern(nu=2.5)])


def iteration_seconds(problem, method):
    return float(np.median(da.solve(problem, method).history["seconds"].to_pylist()[2:]))


def backups():
    problem, method = setting(4)
    row, greedy = table("backup", "iteration, s", "over greedy"), iteration_seconds(problem, method)
    row("Greedy", greedy, 1.0)
    for backup in (da.Entropy(temperature=0.5), da.KL(temperature=0.5)):
        seconds = iteration_seconds(problem, method.replace(backup=backup))
        row(type(backup).__name__, seconds, seconds / greedy)
    seconds = iteration_seconds(problem.replace(opponent=3), method)
    row("Minimax, 3 × 3", seconds, seconds / greedy)


def dense_moments(problem, centers, scale, n):
    """C, D and b by blocked NumPy, skipping the blocks of each row that are zero."""

    def features(states):
        squares = (states**2).sum(1)[:, None] + (centers**2).sum(1) - 2 * states @ centers.T
        t = np.sqrt(5 / scale**2 * np.maximum(squares, 0))
        return (1 + t + t * t / 3) * np.exp(-t)

    count, size = problem.domain.actions.n, len(centers)
    weights = np.random.default_rng(0).normal(size=(size, count))
    gram, coupling = np.zeros((count, size, size)), np.zeros((count, count, size, size))
    moment = np.zeros((count, size))
    for states, actions, rewards, following in blocks(problem, n, 0):
        for a in range(count):
            here, there = features(states[actions == a]), features(following[actions == a])
            gram[a] += here.T @ here
            moment[a] += rewards[actions == a] @ here
            chosen = (there @ weights).argmax(axis=1)
            for b in range(count):
                coupling[a, b] += here[chosen == b].T @ there[chosen == b]


def lstd(n=1_000_000):
    problem, method = setting(4, n=n, iterations=4)
    centers = np.array(method.basis.centers)[:1000]
    theirs, _ = timed(dense_moments, problem, centers, method.kernel.lengthscale, n)
    row = table("evaluation", "NumPy's moments, s", "mean iteration, s", "speed-up")
    for evaluation in (da.LSTD(), da.BRM()):
        chosen = method.replace(evaluation=evaluation, basis=da.Nystrom(centers=centers))
        ours = timed(da.solve, problem, chosen)[0] / 4
        row(type(evaluation).__name__, theirs, ours, theirs / ours)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("games", "kernels", "backups", "lstd"):
        globals()[name]()
