"""How often `diagnose` is right, over default runs on the twelve problems.

python benchmarks/error_bars.py [seeds]
"""

import sys

import numpy as np
from exact import DEVELOPMENT, HELD_OUT
from harness import table

import distampi as da
from distampi import truth

N = 10_000


def one_run(problem, seed):
    """The bound in units of error/(1 − γ), the bound over the error, and the estimate over it."""
    solution = da.solve(problem, da.AMPI(n=N), seed=seed)
    error, found = (
        truth.error(problem, solution, n=4000).sup,
        da.diagnose(problem, solution, seed=seed),
    )
    covered = found.error_bound / error
    return covered * (1 - problem.domain.gamma), covered, found.error_estimate / error


def main(seeds):
    row = table(
        "problem",
        "runs",
        "bound covers",
        "median bound·(1 − γ)/error",
        "estimate within 2×",
        "median estimate/error",
    )

    def show(name, runs):
        scaled, bound, estimate = np.transpose(runs)
        close = np.mean((estimate > 0.5) & (estimate < 2))
        row(
            name,
            len(runs),
            f"{np.mean(bound >= 1):.0%}",
            np.median(scaled),
            f"{close:.0%}",
            np.median(estimate),
        )

    everything = []
    for name, problem in (DEVELOPMENT | HELD_OUT).items():
        show(name, runs := [one_run(problem, seed) for seed in range(seeds)])
        everything += runs
    show("all", everything)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 17)
