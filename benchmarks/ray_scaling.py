"""The Falkon benchmark's run on Ray actors against threads, and the cost of checkpoints."""

import tempfile

import numpy as np
from falkon_ratio import setting
from harness import table, test_states

import distampi as da


def seconds(solution, column="seconds"):
    """From the history, which leaves out the start of Ray and its actors."""
    return sum(solution.history[column].to_pylist())


def main():
    row = table(
        "n",
        "threads, s",
        "2 actors, s",
        "1 actor, s",
        "2 actors / threads",
        "1 / 2 actors",
        "gap in Q",
    )
    for n in (200_000, 1_000_000):
        problem, method = setting(4, n=n)
        da.solve(problem, method.replace(iterations=2))
        clusters = (da.Local(threads=2), da.Ray(workers=2), da.Ray(workers=1))
        runs = [da.solve(problem, method, cluster=cluster) for cluster in clusters]
        threads, two, one = map(seconds, runs)
        states = test_states(problem)
        gap = max(np.abs(run.q(states) - runs[0].q(states)).max() for run in runs)
        row(n, threads, two, one, two / threads, one / two, gap)

    with tempfile.TemporaryDirectory() as out:
        solution = da.solve(*setting(4), out=out)
    each = seconds(solution, "checkpoint_seconds") / 9  # the last one comes after the last row
    table("one checkpoint, ms", "share of the run, %")(1e3 * each, 1e3 * each / seconds(solution))


if __name__ == "__main__":
    main()
