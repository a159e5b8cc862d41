"""How often `diagnose` is right, on poor, fair and good solutions of the families of problems.

python benchmarks/diagnoses.py FIRST_SEED [SEEDS]
"""

import math
import sys
import warnings

import numpy as np
from families import FAMILIES
from harness import table, timed
from suite import ONE, warm_up, yardstick

import distampi as da

QUALITIES = {
    "poor": da.AMPI(n=1000, iterations=3),
    "fair": da.AMPI(n=3000),
    "good": da.AMPI(n=15_000),
}


def sup_error(problem, solution):
    """At the nodes of the reference's lattice, if it has Q* there."""
    if not np.size(table := getattr(problem, "table", [])):
        return math.nan
    return np.abs(solution.q(problem.nodes) - table).max()


def measured(family, seed, quality):
    stick = yardstick(family, seed)
    problem, best = stick.problem, stick.ends[0]
    solving, solution = timed(da.solve, problem, QUALITIES[quality], seed=seed, cluster=ONE)
    seconds, found = timed(da.diagnose, problem, solution, seed=seed, cluster=ONE)
    loss, said, error = (
        best - stick.earned(solution),
        found.policy_loss_estimate,
        sup_error(problem, solution),
    )
    plain = 2 * found.residual / (1 - problem.domain.gamma)  # the bound of release 0.3.0
    return {
        "family": family,
        "seed": seed,
        "quality": quality,
        "V*": best,
        "loss": loss,
        "estimate": said,
        "close": loss / 3 <= said <= 3 * loss or abs(said - loss) <= 0.003 * abs(best - loss),
        "room": found.upper_bound - best,
        "upper holds": found.upper_bound >= best,
        "bound holds": not found.error_bound < error,
        "gap / 2δ/(1 − γ)": (found.upper_bound - found.policy_return) / plain,
        "time / solve": seconds / solving,
        "steps / solve": found.simulator_steps / solution.simulator_steps,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warm_up()
    first, count = (*map(int, sys.argv[1:]), 2)[:2]
    jobs = [(f, s, q) for s in range(first, first + count) for f in FAMILIES for q in QUALITIES]
    runs = []
    for job in jobs:
        runs.append(measured(*job))
        row = table(*runs[0]) if len(runs) == 1 else row  # noqa: F821
        row(*runs[-1].values())
    shares, medians = ("close", "upper holds", "bound holds"), list(runs[0])[-3:]
    row = table("of", "runs", *shares, *medians)
    for group in [*FAMILIES, *QUALITIES, "all"]:
        own = [run for run in runs if group in (run["family"], run["quality"], "all")]
        counts = (sum(run[name] for run in own) for name in shares)
        row(group, len(own), *counts, *(np.median([run[name] for run in own]) for name in medians))
