"""The default on seeded families of problems, with no setting but n.

python benchmarks/suite.py simulators|uniform|greedy|budgets [--reported] [--ablation] [FAMILY ...]

Without --reported it runs the seeds and families that the default is developed on. Each core
solves one instance at a time, on one thread.
"""

import argparse
import os
import tempfile
import warnings
from contextlib import ExitStack
from functools import cache
from hashlib import sha256
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
from families import DEVELOPMENT, FAMILIES, baselines, logged
from families.scoring import Yardstick, mean_return
from harness import table, timed
from logs import columns

import distampi as da

ROWS, ONE = 20_000, da.Local(threads=1)
#: For each rule, what to patch under distampi.schemes to do without it.
RULES = {
    "nothing": {},
    "weights": {"local.JUMP": 0},
    "limiter": {"local.Local.limiter": lambda *_, **__: None},
    "limits by mean rewards": {"limits._by_cells": lambda *_: (-1e100, 1e100)},
    "paired actions": {"default.paired_actions": lambda *_: 1},
    "on-policy states": {"default.Design._states": lambda d, s, rng: s.states(d.rows(1), rng)},
    "quasi-random points": {"base.Run.quasi_random": False},
    "m above 1": {"stages.MOST_STEPS": 1},
    "m by the fits": {"stages.FEW_FITS": 10**6},
    "averaging": {"stages.FEWEST": 1, "stages.MOST": 1},
    "revising λ": {"choosing.REVISIONS": 0},
    "extrapolation": {"fixed_point._shared": lambda *_: 0.0},
}
#: The same for the rules that only logs have, under distampi.
LOG_RULES = {
    "nothing": {},
    "keeping to common actions": {"schemes.base.Run.common": None},
    "admitting rare actions": {"schemes.admission.SURE": np.inf},
    "cuts by neighbours": {"logs.support._patchy": lambda *_: False},
}


def yardstick(family, seed):
    """With its reference, which is kept among the temporary files until the families change."""
    code = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("families/*.py"))))
    folder = Path(
        tempfile.gettempdir(), f"distampi-suite-{os.getuid()}-{sha256(code).hexdigest()[:9]}"
    )
    found, file = Yardstick(FAMILIES[family](seed)), folder / f"{family}-{seed}.npz"
    if not file.exists():
        folder.mkdir(exist_ok=True)
        np.savez(file, ends=found.ends, table=vars(found.problem).get("table", []))
    with np.load(file) as kept:
        found.ends, found.problem.table = kept["ends"], kept["table"]
    return found


def solved(stick, source, n, seed, seconds=None):
    with (
        warnings.catch_warnings(action="ignore"),
        patch("distampi.system.machine.cores", lambda: 1),
    ):
        seconds, solution = timed(
            da.solve, source, da.AMPI(n=n, seconds=seconds), seed=seed, cluster=ONE
        )
        earned = stick.earned(solution)
    return {
        "loss": 100 * stick.loss(earned),
        "off": 100 * (stick.claimed(solution) - earned) / stick.scale,
        "of J*": 100 * (stick.ends[0] - earned) / abs(stick.ends[0]),
        "status": solution.status,
        "m": solution.settings["evaluation"]["steps"],
        "seconds": seconds,
    }


def simulators(stick, seed, n):
    return solved(stick, stick.problem, n, seed)


def within(stick, seed, seconds):
    return solved(stick, stick.problem, None, seed, seconds)


def from_rows(stick, rows, seed):
    log = da.read_transitions(columns(*rows), domain=stick.problem.domain)
    return solved(stick, log, log.n, seed)


def uniform(stick, seed, _):
    problem = stick.problem
    rows = logged.uniform(problem, ROWS, np.random.default_rng(seed))
    figures = from_rows(stick, rows, seed)
    for name, peer in ("averager", baselines.local_averager), ("trees", baselines.extra_trees):
        policy = peer(problem.domain, *rows)
        figures[name] = 100 * stick.loss(mean_return(problem, lambda at, _, f=policy: f(at)))
    return figures


def greedy(stick, seed, _):
    behaviour = logged.near_greedy(stick, (0.1, 0.2, 0.3, 0.05)[seed % 4])
    rows = logged.episodes(stick.problem, behaviour, ROWS, np.random.default_rng(seed))
    own = 100 * stick.loss(mean_return(stick.problem, behaviour))
    return from_rows(stick, rows, seed) | {"behaviour": own}


@cache
def warm_up():
    """Imports and compiled loops are loaded once in a process."""
    for basis in da.Grid(), da.Nystrom():
        da.solve(da.problems.Replacement(), da.AMPI(n=2000, basis=basis, iterations=3), cluster=ONE)


def run(job):
    kind, family, seed, n, without = job
    warm_up()
    with ExitStack() as patches:
        root, rules = ("distampi", LOG_RULES) if kind is greedy else ("distampi.schemes", RULES)
        for name, value in rules[without].items():
            patches.enter_context(patch(f"{root}.{name}", value))
        return {"family": family, "seed": seed} | kind(yardstick(family, seed), seed, n)


def results(kind, families, seeds, n, without="nothing", show=True):
    jobs, found = [(kind, family, seed, n, without) for seed in seeds for family in families], []
    with get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        for figures in pool.imap_unordered(run, jobs):
            if show:
                row = row if found else table(*figures)  # noqa: F821
                row(*figures.values())
            found.append(figures)
    return {name: np.array([figures[name] for figures in found]) for name in found[0]}


def spread(losses):
    return *np.quantile(losses, [0.5, 0.9, 1]), losses.mean()


def summarise(found):
    loss, inaccurate = found["loss"], found["status"] == "inaccurate"
    peers = [name for name in ("averager", "trees", "behaviour") if name in found]
    row = table("family", "median loss, %", "90%", "worst", "mean", *peers, "inaccurate", "seconds")
    for family in [*dict.fromkeys(found["family"]), "all"]:
        own = (found["family"] == family) | (family == "all")
        means = [found[name][own].mean() for name in peers]
        row(
            family,
            *spread(loss[own]),
            *means,
            inaccurate[own].sum(),
            np.median(found["seconds"][own]),
        )
    good, misled = loss <= 5, (found["status"] == "converged") & (np.abs(found["off"]) > 10)
    print(f"\n{len(loss)} runs. Converged with a claim off by 10%: {misled.sum()}.")
    print(f"Inaccurate among the {good.sum()} that lose at most 5%: {inaccurate[good].sum()}.")
    if peers:
        behind = loss - np.min([found[name] for name in peers], axis=0)
        print(f"Behind the best peer: {(behind > 0).sum()}; by 3 points: {(behind > 3).sum()}.")
        print(f"The most is {behind.max():.3g} points, and the mean {behind.mean():.3g}.")


def ablation(kind, families, seeds, n):
    row = table(
        "without", "median loss, %", "90%", "worst", "mean", "claim off", "inaccurate", "seconds"
    )
    for rule in LOG_RULES if kind is greedy else RULES:
        found = results(kind, families, seeds, n, rule, show=False)
        inaccurate = np.sum(found["status"] == "inaccurate")
        off = np.abs(found["off"]).mean()
        row(rule, *spread(found["loss"]), off, inaccurate, found["seconds"].mean())


def budgets(families, seeds):
    row = table(
        "budget, s", "least time / budget", "most", "median loss, %", "90%", "worst", "mean"
    )
    for seconds in 5, 20, 60:
        found = results(within, families, seeds, seconds, show=False)
        shares = found["seconds"] / seconds
        row(seconds, shares.min(), shares.max(), *spread(found["loss"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["simulators", "uniform", "greedy", "budgets"])
    parser.add_argument("--ablation", action="store_true", help="do without each rule in turn")
    parser.add_argument("families", nargs="*")
    parser.add_argument("--reported", action="store_true")
    parser.add_argument("--seeds", type=int, help="how many for each family")
    parser.add_argument("--first", type=int, help="the first seed")
    parser.add_argument("-n", type=int, default=50_000)
    given = parser.parse_intermixed_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    families = given.families or list(FAMILIES if given.reported else DEVELOPMENT)
    first = 200 * given.reported if given.first is None else given.first
    seeds = range(first, first + (given.seeds or (7 if given.reported else 2)))
    if given.part in ("uniform", "greedy"):  # the peers need one player with finite actions
        families = [name for name in families if name not in ("games", "linear")]
    if given.ablation:
        ablation(globals()[given.part], families, seeds, given.n)
    elif given.part == "budgets":
        budgets(families, seeds)
    else:
        summarise(results(globals()[given.part], families, seeds, given.n))
