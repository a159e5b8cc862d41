"""New processes: start-up, and each command against the same work in a running process."""

import re
from pathlib import Path

from harness import table

import distampi as da
from timings.inputs import HERE, PROBLEM, SEED, config, literal, solve
from timings.measuring import MIB, call, figure, fresh, growth_table, python
from timings.using import study

ROOT = Path(__file__).parents[2]
IMPORTS = "import numba, pyarrow, scipy.linalg"
PREDICT = "import sys, distampi; distampi.load(sys.argv[1]).act([0.2, 0.5, 0.7])"
DRAW = """
import sys
from matplotlib.figure import Figure
for k in range(int(sys.argv[2])):
    figure = Figure()
    figure.subplots().loglog([1, 10, 100], [3, 2, 1])
    for kind in ("pdf", "png"):
        figure.savefig(f"{sys.argv[1]}/{k}.{kind}")
"""


def distampi(*words, **options):
    return python("-m", "distampi", *words, **options)


def diagnose(solution, samples=None):
    return da.diagnose(PROBLEM, solution, samples=samples, seed=SEED, cluster=HERE)


def solve_here(n, folder):
    """The seconds that the work of `distampi solve` takes in this process."""
    return call(lambda: diagnose(solve(PROBLEM, literal(n), out=fresh(folder)))).seconds


def commands(n, folder):
    """From start to exit. "Imports" is a process that imports numba, pyarrow and scipy.linalg."""
    solution, saved = solve(PROBLEM, literal(n)), folder / "saved"
    solution.save(saved)
    example = folder / "example.py"
    example.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    imports, bare = python("-c", IMPORTS, repeats=3), python("-c", "pass", repeats=3)
    row = table("What", "s", "Baseline", "Baseline, s", "Ratio", "Peak MiB")
    for what, words, name, baseline in (
        ("`distampi --help`", ("-m", "distampi", "--help"), "Python's start", bare),
        ("The README's example", (example,), "Imports", imports),
        ("Load and predict", ("-c", PREDICT, saved), "Imports", imports),
    ):
        cost = python(*words, repeats=3)  # the first may compile
        numbers = baseline.seconds, cost.seconds / baseline.seconds, cost.peak / MIB
        row(what, figure(cost.seconds), name, *map(figure, numbers))

    def solving(n):
        here = solve_here(n, folder)
        path = config(folder / "run.toml", literal(n))
        return distampi("solve", path, "--out", fresh(folder)), imports.seconds + here

    def evaluating(samples):
        here = call(lambda: diagnose(da.load(saved), samples)).seconds
        cost = distampi("evaluate", folder / "run.toml", saved, "--samples", samples)
        return cost, imports.seconds + here

    def studying(seeds):
        here = call(lambda: study(n, seeds, out=fresh(folder))).seconds
        path = config(folder / "study.toml", literal(n), study={"seeds": seeds, "effort": 0})
        return distampi("study", path, "--out", folder / f"study-{seeds}"), imports.seconds + here

    def reporting(seeds):
        cost = distampi("report", out := folder / f"study-{seeds}")
        figures = len(list(out.glob("figures/*.png")))
        return cost, python("-c", DRAW, fresh(folder), figures).seconds

    study(n, 1, out=fresh(folder))
    solve_here(n, folder)  # these leave all the code loaded here, and compiled for the commands
    measure, same = growth_table(), "Imports and the same in Python"
    measure("`distampi solve`", "n", 2 * n, same, solving, warm=True)
    measure("`distampi evaluate`", "samples", 10 * n, same, evaluating, warm=True)
    measure("`distampi study`", "runs", 2, same, studying, warm=True)
    python("-c", DRAW, fresh(folder), 1)  # matplotlib may have its fonts to list
    measure("`distampi report`", "runs", 2, "As many one-line plots", reporting, warm=True)
