"""Matrix games, regularised backups and LSTD, each against its baseline."""

import numpy as np
from falkon_ratio import setting
from harness import blocks, table, timed
from scipy.optimize import linprog

import distampi as da
from distampi.bellman.matrix_games import solve_games


def by_linprog(game):
    a, b = game.shape
    limits = np.column_stack([-game.T, np.ones(b)]), np.zeros(b)
    total = [[1] * a + [0]], [1]
    return -linprog([0] * a + [-1], *limits, *total, bounds=[(0, 1)] * a + [(None, None)]).fun


def games():
    row = table("game", "linprog, µs", "distampi, µs", "speed-up")
    for size in (3, 5):
        payoffs = np.random.default_rng(0).normal(size=(200_000, size, size))
        ours, solved = timed(solve_games, payoffs, repeats=3)
        theirs, values = timed(lambda some=payoffs[:500]: [by_linprog(game) for game in some])
        np.testing.assert_allclose(values, solved.value[:500], atol=1e-7)
        row(f"{size} × {size}", 2e3 * theirs, 5 * ours, 400 * theirs / ours)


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
    games()
    backups()
    lstd()
