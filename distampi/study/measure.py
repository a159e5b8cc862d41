"""One run of a study: solve, and measure the answer against the truth."""

import json
import time
import traceback
from typing import Any, NamedTuple

import numpy as np

from distampi import truth
from distampi.ampi import solve
from distampi.errors import DistampiError, DivergenceError
from distampi.plots.slices import survey
from distampi.problems.protocol import Simulator
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Cluster
from distampi.solution import Solution
from distampi.study import scaling
from distampi.study.operators import Operators, initial_policy
from distampi.study.plan import Point
from distampi.study.table import PHASES

#: A reference run with fewer than so many times a run's samples adds much error of its own.
_NEAR_REFERENCE = 10

Record = dict[str, Any]


class Bench(NamedTuple):
    """What the runs of one point share."""

    point: Point
    reference: Solution | None
    per_iteration: bool
    effort: int
    device: Device = "cpu"


def failure(error: BaseException) -> Record:
    """The record of a run that gave no answer. Divergence is a result; the rest are accidents."""
    reason = f"{type(error).__name__}: {error}"
    if not isinstance(error, DistampiError) and (
        frames := traceback.extract_tb(error.__traceback__)
    ):
        reason += f" (in {frames[-1].name}, line {frames[-1].lineno})"
    status = "diverged" if isinstance(error, DivergenceError) else "failed"
    return {"row": {"status": status, "reason": reason}, "iterations": []}


def measure(bench: Bench, seed: int, mapped: bool, cluster: Cluster) -> Record:
    """The run's record. It never raises for a fault of the run's own."""
    watch = _Watch(bench)
    try:
        point = bench.point
        solution = solve(
            point.problem,
            point.method,
            seed=seed,
            cluster=cluster,
            device=bench.device,
            callback=watch,
            progress=False,
        )
        record = {"row": watch.row(solution), "iterations": watch.rows * bench.per_iteration}
        return record | (
            {"maps": survey(solution, visited=False, exact=watch.exact)} if mapped else {}
        )
    except Exception as error:
        return failure(error) | {"iterations": watch.rows}


class _Watch:
    """The callback of `solve`. Its time is not the solver's, and the history leaves it out."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._point = bench, bench.point
        self.exact = bench.reference.q if bench.reference else bench.point.problem.optimal_q
        self.rows: list[dict[str, Any]] = []
        self._last: Solution | None = None
        self._operators: Operators | None = None
        self._seconds = 0.0

    def __call__(self, solution: Solution) -> None:
        if self._bench.per_iteration or solution.status != "unfinished":
            started, history = time.perf_counter(), solution.history
            error = truth.error(self._point.problem, solution, self.exact)
            self.rows.append(
                {
                    "iteration": history.num_rows,
                    "simulator_steps": solution.simulator_steps,
                    "seconds": sum(history["seconds"].to_pylist()),
                    "sup_error": error.sup,
                    "l2_error": error.l2,
                    **self._by_rollouts(solution),
                }
            )
            self._seconds += time.perf_counter() - started
        self._last = solution

    def _by_rollouts(self, solution: Solution) -> dict[str, Any]:
        method, policy = self._point.method, solution.policy
        if not self._bench.effort:
            return {}
        self._operators = operators = self._operators or Operators(
            Simulator(self._point.problem), self.exact, policy, self._bench.effort
        )
        if not operators.consistent and not self._bench.reference:
            return {
                "reason": "optimal_q is not a fixed point of this backup or of the plain one, so "
                "the policy's loss and the one-step error are not estimated."
            }
        loss = operators.policy_loss(policy)
        figures = {
            "policy_loss": loss.sup,
            "policy_loss_stderr": loss.stderr,
            "mean_policy_loss": loss.mean,
            "reward_max": operators.reward_max,
        }
        if method.literal:  # the default's answers are not the iterates of Theorem 6
            before = self._last.policy if self._last else initial_policy(policy, method.initial_q)
            step = operators.one_step_error(before, policy, solution.history["steps"][-1].as_py())
            figures |= {"one_step_error": step.sup, "one_step_stderr": step.stderr}
        return figures

    def row(self, solution: Solution) -> dict[str, Any]:
        point, history, settings = self._point, solution.history.to_pydict(), solution.settings
        held = scaling.held_back(point.method, solution.domain)
        if point.reference and point.reference.size < _NEAR_REFERENCE * point.method.size:
            held.append("reference")
        return {
            **self.rows[-1],
            **{f"{phase}_seconds": sum(history[f"{phase}_seconds"]) for phase in PHASES},
            "measure_seconds": self._seconds,
            "status": solution.status,
            "truth": "reference" if point.reference else "exact",
            "reference_n": point.reference and point.reference.n,
            "held_back": ", ".join(held) or None,
            "used_iterations": solution.history.num_rows,
            "used_ridge": settings["ridge"],
            "used_basis": settings["basis"]["kind"],
            "used_basis_size": solution.basis_size,
            "used_threads": history["threads"][-1],
            "used_m": solution.steps,
            "used_tolerance": settings.get("basis", {}).get("tolerance"),
            "settings": json.dumps(settings, default=lambda array: list(np.shape(array))),
        }
