"""How often an interval from a log holds the policy's value, and how wide it is.

python benchmarks/intervals.py FIRST_SEED [SEEDS [FAMILY ...]]

Each log has 4,000 rows of near-greedy episodes. The policies are the one that wrote it, the
reference, and one that is learnt from it.
"""

import math
import sys
import warnings
from unittest.mock import patch

import numpy as np
from families import FAMILIES, logged, scoring
from harness import table, timed
from logs import columns
from suite import ONE, warm_up, yardstick

import distampi as da

ROWS, STRAYS = 4000, 0.3


def plain_width(rows, gamma):
    """Of the 95% interval of the logged returns, if the log has whole episodes."""
    states, _, following, rewards, ended = rows
    firsts = 1 + np.flatnonzero(ended[:-1] | (following[:-1] != states[1:]).any(axis=1))
    episodes = np.split(rewards, firsts)[:-1]
    left = np.mean([gamma ** len(each) for each in episodes] * ~ended[firsts - 1])
    returns = [each @ gamma ** np.arange(len(each)) for each in episodes]
    return 3.92 * np.std(returns, ddof=1) / len(returns) ** 0.5 if left < 0.01 else math.nan


def cases(family, seed):
    stick = yardstick(family, seed)
    problem, count = stick.problem, stick.problem.domain.actions.n

    def behaviour(states):
        return STRAYS / count + (1 - STRAYS) * np.eye(count)[problem.reference(states)]

    def drawn(states, rng):
        strays = rng.random(len(states)) < STRAYS
        return np.where(strays, rng.integers(count, size=len(states)), problem.reference(states))

    rows = logged.episodes(problem, drawn, ROWS, np.random.default_rng(seed))
    log = da.read_transitions(columns(*rows), domain=problem.domain)
    learnt = da.solve(log, da.AMPI(n=log.n), seed=seed, cluster=ONE)
    policies = {"logging": behaviour, "reference": problem.reference, "learnt": learnt}
    for name, policy in policies.items():
        act = getattr(policy, "act", policy)
        with patch.object(scoring, "_EPISODES", 1500):
            value = scoring.mean_return(
                problem, drawn if name == "logging" else lambda s, _, f=act: f(s)
            )
        seconds, found = timed(da.evaluate_policy, log, policy, seed=seed, cluster=ONE)
        (low, high), plain = found.interval, plain_width(rows, problem.domain.gamma)
        yield {
            "family": family,
            "seed": seed,
            "policy": name,
            "value": value,
            "low": low,
            "high": high,
            "holds": low <= value <= high,
            "width / scale": (high - low) / stick.scale,
            "width / plain": (high - low) / plain if name == "logging" else math.nan,
            "seconds": seconds,
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warm_up()
    first, count = (*map(int, sys.argv[1:3]), 5)[:2]
    families, runs = (
        sys.argv[3:] or [name for name in FAMILIES if name not in ("games", "linear")],
        [],
    )
    for seed in range(first, first + count):
        for run in (run for family in families for run in cases(family, seed)):
            row = row if runs else table(*run)  # noqa: F821
            row(*run.values())
            runs.append(run)
    row = table("policy", "cases", "hold", "median width / scale", "median / plain", "most")
    for name in "logging", "reference", "learnt", "all":
        own = [run for run in runs if name in (run["policy"], "all")]
        holds, widths, ratios = np.transpose([list(run.values())[6:9] for run in own])
        row(
            name,
            len(own),
            int(holds.sum()),
            np.median(widths),
            np.nanmedian(ratios),
            np.nanmax(ratios),
        )
