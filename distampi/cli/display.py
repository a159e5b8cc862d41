"""What the command line shows: progress while a run goes on, and its figures afterwards."""

from typing import Any

import numpy as np
import tomli_w

from distampi.assessment import truth
from distampi.assessment.games import exploitability
from distampi.assessment.value import PolicyValue
from distampi.diagnostics import diagnose
from distampi.logs import Transitions
from distampi.logs.coverage import coverage
from distampi.method import AMPI
from distampi.rkhs import devices
from distampi.runtime.clusters import Cluster
from distampi.solutions.solution import Solution
from distampi.text import showing


def summary(problem: Any, solution: Solution, cluster: Cluster | None) -> dict[str, str]:
    history, lines = solution.history.to_pydict(), solution.facts()
    if history["outside"][-1]:
        lines["outside the box"] = f"{history['outside'][-1]:.2%} of the next states"
    if hasattr(problem, "optimal_q"):
        error = truth.error(problem, solution)
        lines["error against Q*"] = f"{error.sup:.3g} at most, {error.l2:.3g} root mean square"
        lines |= _corner(problem, solution)
    games = solution.domain.actions.kind == "joint" and solution.domain.criterion.discounted
    if games and not isinstance(problem, Transitions):
        # Three more solves, which must stay short after a long run.
        method = AMPI(n=min(solution.settings["n"], 200_000))
        gap = exploitability(problem, solution, method, cluster=cluster).total
        lines["exploitability"] = f"{gap.sup:.3g} at most, {gap.mean:.3g} on average (estimated)"
    return lines


def _corner(problem: Any, solution: Solution) -> dict[str, str]:
    """V at the box's lowest corner beside its exact value, where a plain maximum gives that."""
    if solution.domain.actions.kind != "discrete" or not solution.policy.backup.maximises:
        return {}
    corner = np.array([solution.domain.states.low])
    mask = solution.feasible(corner)
    exact = np.where(True if mask is None else mask, problem.optimal_q(corner), -np.inf).max()
    found = solution.value(corner)[0]
    off = f", off by {abs(found / exact - 1):.2%}" if exact else ""
    return {f"V({', '.join(f'{x:g}' for x in corner[0])})": f"{found:.6g} (exact {exact:.6g}{off})"}


def as_config(solution: Solution) -> str:
    """The answer's settings, as TOML to paste into a config. Listed centres are left out."""
    chosen = {name: solution.settings[name] for name in ("ridge", "evaluation", "kernel", "basis")}
    chosen["basis"] = {k: v for k, v in chosen["basis"].items() if not isinstance(v, np.ndarray)}
    return "# The settings that were used:\n" + tomli_w.dumps({"method": chosen})


def judged(
    problem: Any, solution: Solution, samples: int | None = None, **how: Any
) -> dict[str, str]:
    with devices.using(solution.device):
        return diagnose(problem, solution, samples=samples, **how).facts()


def log_coverage(log: Transitions) -> dict[str, str]:
    found = coverage(log)
    names = log.labels or range(len(found.actions))
    what = "bin" if log.domain.actions.kind == "box" else "action"
    gaps = [(share, name) for share, name in zip(found.actions, names, strict=True) if share < 1]
    lines = {"coverage": f"{found.next_states:.1%} of the next states lie among the log's states"}
    for share, name in sorted(gaps, key=lambda gap: gap[0])[:10]:
        lines[f"{what} {name!r}"] = f"has support near {share:.1%} of the states"
    return lines


def policy_value(found: PolicyValue) -> dict[str, str]:
    low, high = found.interval
    return {
        "return": f"{found.value:.5g} (95% interval {low:.5g} to {high:.5g})",
        "coverage": f"{found.coverage:.1%} of the policy's choices have support in the log",
    }


def show(lines: dict[str, str]) -> None:
    print(showing.as_text(lines.items()))
