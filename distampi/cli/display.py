"""What the command line shows: progress while a run goes on, and its figures afterwards."""

from typing import Any

import numpy as np
import tomli_w

from distampi import truth
from distampi.diagnostics import Diagnosis, diagnose
from distampi.games import exploitability
from distampi.logs import Transitions
from distampi.logs.coverage import coverage
from distampi.method import AMPI
from distampi.policy_evaluation import PolicyValue, evaluate_policy
from distampi.rkhs import devices
from distampi.runtime.clusters import Cluster
from distampi.solution import Solution


def summary(problem: Any, solution: Solution, cluster: Cluster | None) -> dict[str, str]:
    history = solution.history.to_pydict()
    lines = {
        "status": f"{solution.status} after {len(history['iteration'])} iterations",
        "time": f"{sum(history['seconds']):.2f} s",
        "simulator steps": f"{solution.simulator_steps:,}",
        "steps (m)": f"{solution.steps:g}",
        "basis": f"{solution.settings['basis']['kind']} of size {solution.basis_size:,}",
    }
    if solution.domain.average:
        lines["gain"] = f"{solution.gain:.6g} a step"
    elif solution.domain.horizon and history["claimed"][-1] is not None:
        lines["value at the starts"] = f"{history['claimed'][-1]:.6g}"
    if solution.status in ("inaccurate", "time_limit") and history["reason"][-1]:
        lines["why"] = history["reason"][-1]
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
    if solution.domain.actions.kind != "discrete" or solution.policy.temperature:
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
    """A diagnosis or, where that has no discount to go by, the policy's return."""
    with devices.using(solution.device):
        if solution.domain.criterion.discounted:
            return _diagnosis(diagnose(problem, solution, samples=samples, **how))
        episodes = 128 if solution.domain.average else 4096
        found = evaluate_policy(problem, solution, episodes=episodes, **how)
    return {"return": _with_interval(found.value, found.interval)}


def _diagnosis(found: Diagnosis) -> dict[str, str]:
    state = ", ".join(f"{x:.4g}" for x in found.residual_state)
    return {
        "Bellman residual": f"{found.residual:.3g} ± {found.residual_error:.2g}, at the state "
        f"({state}) and the action {np.round(found.residual_action, 4).tolist()}",
        "error estimate": f"{found.error_estimate:.3g}",
        "error bound": f"{found.error_bound:.3g} (statistical, not a proof)",
        "policy loss bound": f"{found.policy_loss_bound:.3g}",
        "return": _with_interval(found.policy_return, found.return_interval),
        "coverage": f"{found.coverage:.1%} of the visited states",
    }


def log_coverage(log: Transitions) -> dict[str, str]:
    found = coverage(log)
    names = log.labels or range(len(found.actions))
    what = "bin" if log.domain.actions.kind == "box" else "action"
    gaps = [(share, name) for share, name in zip(found.actions, names, strict=True) if share < 1]
    lines = {"coverage": f"{found.next_states:.1%} of the next states lie among the log's states"}
    for share, name in sorted(gaps, key=lambda gap: gap[0])[:10]:
        lines[f"{what} {name!r}"] = f"has evidence near {share:.1%} of the states"
    return lines


def policy_value(found: PolicyValue) -> dict[str, str]:
    return {
        "return": _with_interval(found.value, found.interval),
        "coverage": f"{found.coverage:.1%} of the policy's choices have evidence in the log",
    }


def _with_interval(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.5g} (95% interval {interval[0]:.5g} to {interval[1]:.5g})"


def show(lines: dict[str, str]) -> None:
    width = max(map(len, lines))
    for name, text in lines.items():
        print(f"{name:<{width}}  {text}")
