"""One run of a study: solve, and measure the answer against the truth."""

import json
import math
import numbers
import time
import traceback
import warnings
from typing import Any, NamedTuple

import numpy as np

from distampi.assessment import truth
from distampi.assessment.comparison import Estimate, compare
from distampi.bellman.policy import Policy
from distampi.core.errors import AccuracyWarning, DistampiError, DivergenceError, SettingsError
from distampi.core.spaces import Discrete, Joint
from distampi.logs.log import read_transitions
from distampi.logs.subsample import as_log, some_rows
from distampi.logs.transitions import Transitions
from distampi.method import AMPI
from distampi.plots.slices import survey
from distampi.problems.protocol import Simulator
from distampi.rkhs.devices import Device
from distampi.rkhs.kernels import Kernel
from distampi.runtime.clusters import Cluster, Local
from distampi.solutions.solution import Solution
from distampi.solver.ampi import solve
from distampi.study import scaling
from distampi.study.answers import Answer
from distampi.study.operators import Operators, initial_policy
from distampi.study.plan import Point
from distampi.study.references import Reference
from distampi.study.settings import Study
from distampi.study.table import PHASES

#: Episodes for a return are cut off where the rest has this weight, or after so many steps.
_REST, _LONGEST = 0.01, 1000

Record = dict[str, Any]


class Bench(NamedTuple):
    """What the runs of one point share."""

    point: Point
    reference: Reference | None
    study: Study
    device: Device = "cpu"


def _reason(error: BaseException) -> str:
    reason, frames = f"{type(error).__name__}: {error}", traceback.extract_tb(error.__traceback__)
    if frames and not isinstance(error, DistampiError):
        reason += f" (in {frames[-1].name}, line {frames[-1].lineno})"
    return reason


def failure(error: BaseException) -> Record:
    """The record of a run that gave no answer. Divergence is a result; the rest are accidents."""
    status = "diverged" if isinstance(error, DivergenceError) else "failed"
    return {"row": {"status": status, "reason": _reason(error)}, "iterations": []}


def _source(point: Point, study: Study, seed: int) -> Any:
    """The problem itself, or a log with this point's n rows."""
    problem, n = point.problem, point.method.size
    if isinstance(problem, Transitions):
        return as_log(some_rows(problem, n, seed), problem.domain)
    if study.log == "uniform":
        rows = Simulator(problem).transitions(n, np.random.default_rng([seed, n]))
        return as_log(rows, problem.domain)
    if not callable(study.log):
        return problem
    if not isinstance(log := study.log(problem, n, seed), Transitions):
        log = read_transitions(log, domain=problem.domain)
    if log.n < n:
        raise SettingsError(f"The study's `log` gave {log.n:,} transitions, and n is {n:,}.")
    return log if log.n == n else as_log(some_rows(log, n, seed), log.domain)


def measure(bench: Bench, seed: int, mapped: bool, cluster: Cluster) -> Record:
    """The run's record. It never raises for a fault of the run's own."""
    point, study, watch = bench.point, bench.study, _Watch(bench)
    try:
        source = _source(point, study, seed)
        if point.baseline:
            started = time.perf_counter()
            own = study.baselines[point.baseline](source, point.method.size, seed)
            seconds, answer = (
                time.perf_counter() - started,
                Answer(own, getattr(own, "q", 0), point.problem),
            )
            row = watch.baseline_row(answer, seconds, logged=isinstance(source, Transitions))
            return {"row": row, "iterations": [], "metrics": metrics_of(point, study, answer)}
        how = {"seed": seed, "cluster": cluster, "device": bench.device, "progress": False}
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # its row says so
            solution = solve(source, point.method, callback=watch, **how)  # type: ignore[arg-type]
        record = {"row": watch.row(solution), "iterations": watch.rows * study.per_iteration}
        record["metrics"] = metrics_of(point, study, solution)
        if mapped:
            exact = None if isinstance(point.problem, Transitions) else watch.exact
            record["maps"] = survey(solution, visited=False, exact=exact)
        if study.keep_solutions:  # the head stores it, since a worker may not see its folder
            record["solution"] = solution.describe(), solution.history
        return record
    except Exception as error:
        return failure(error) | {"iterations": watch.rows}


def metrics_of(point: Point, study: Study, answer: Any) -> dict[str, dict[str, Any]]:
    """Each metric's `value`, or the `reason` that it has none, and the digest of its `code`."""
    found: dict[str, dict[str, Any]] = {}
    for name, metric in study.metrics.items():
        found[name] = {"code": point.metric_code[name]}
        try:
            value = np.asarray(metric(point.problem, answer))
            if value.size != 1 or not isinstance(value.item(), numbers.Real):
                raise SettingsError(f"it must return one number, and gave {value!r:.60}.")
            found[name]["value"] = float(value.item())
        except Exception as error:
            found[name]["reason"] = f"The metric {name!r} failed. {_reason(error)}"
    return found


class _Watch:
    """The callback of `solve`. Its time is not the solver's, and the history leaves it out."""

    def __init__(self, bench: Bench) -> None:
        self._point, self._study, self._reference = bench.point, bench.study, bench.reference
        self.exact = (
            bench.reference.solution.q if bench.reference else bench.point.problem.optimal_q
        )
        self.rows: list[dict[str, Any]] = []
        self._last: Solution | None = None
        self._operators: Operators | None = None
        self._seconds = 0.0

    def __call__(self, solution: Solution) -> None:
        if self._study.per_iteration or solution.status != "unfinished":
            history = solution.history
            spent = {
                "iteration": history.num_rows,
                "simulator_steps": solution.simulator_steps,
                "seconds": sum(history["seconds"].to_pylist()),
            }
            self.rows.append(spent | self._errors(solution))
        self._last = solution

    def _errors(self, answer: Solution | Answer) -> dict[str, Any]:
        started, problem = time.perf_counter(), self._point.problem
        error = truth.error(problem, answer, self.exact)
        if not math.isfinite(error.sup):
            raise DivergenceError("Its Q, or optimal_q, holds NaN or infinity.")
        figures: dict[str, Any] = {"sup_error": error.sup, "l2_error": error.l2}
        if self._study.effort and not isinstance(problem, Transitions):
            plain = problem.domain.criterion.discounted and not Simulator(problem).hints
            figures |= self._by_rollouts(answer) if plain else self._by_episodes(answer)
        self._seconds += time.perf_counter() - started
        return figures

    def _by_rollouts(self, answer: Solution | Answer) -> dict[str, Any]:
        method, problem = self._point.method, self._point.problem
        backup = method.backup_for(problem.domain).limit
        policy = answer.policy if isinstance(answer, Solution) else answer.backed_up(backup)
        self._operators = operators = self._operators or Operators(
            Simulator(problem), self.exact, policy, self._study.effort
        )
        if not operators.consistent and not self._reference:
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
        # The default's answers are not the iterates of Theorem 6.
        if method.literal and isinstance(answer, Solution):
            before: Policy = (
                self._last.policy if self._last else initial_policy(policy, method.initial_q)
            )
            step = operators.one_step_error(before, policy, answer.history["steps"][-1].as_py())
            figures |= {"one_step_error": step.sup, "one_step_stderr": step.stderr}
        return figures

    def _by_episodes(self, answer: Solution | Answer) -> dict[str, Any]:
        """The return from the starts, beside the best policy's on the same noise."""
        problem = self._point.problem
        finite = isinstance(space := problem.domain.actions, Discrete)
        own = answer if isinstance(answer, Solution) else vars(answer).get("act")
        if isinstance(space, Joint) or not (own or finite):
            return {}
        policies = {"own": own or answer.act}
        if self._reference or finite:
            best = self._reference.solution if self._reference else None
            policies["best"] = best or Answer(None, self.exact, problem).act
        steps = problem.domain.criterion.steps(_REST, _LONGEST)
        episodes = max(256, self._study.effort // steps)
        found = compare(problem, policies, episodes=episodes, steps=steps, cluster=Local(threads=1))
        figures = {"policy_return": Estimate.of(found.returns["own"]).mean}
        if "best" not in policies:
            return figures
        loss = found.difference("best", "own")
        return figures | {"return_loss": loss.mean, "return_loss_stderr": loss.margin / 1.96}

    def _judged(self) -> dict[str, Any]:
        row: dict[str, Any] = {"measure_seconds": self._seconds, "truth": "exact"}
        if not (self._reference and self._point.reference):
            return row
        sup, l2 = self._reference.error
        own = {"reference_sup_error": sup, "reference_l2_error": l2}
        return row | own | {"truth": "reference", "reference_n": self._point.reference.n}

    def baseline_row(self, answer: Answer, seconds: float, *, logged: bool) -> dict[str, Any]:
        steps = 0 if logged else getattr(answer, "simulator_steps", None)
        row = {"status": "done", "seconds": seconds, "simulator_steps": steps and int(steps)}
        return row | self._errors(answer) | self._judged()

    def row(self, solution: Solution) -> dict[str, Any]:
        point, history, settings = self._point, solution.history.to_pydict(), solution.settings
        kernel = Kernel.restored(settings["kernel"], point.method.kernel)
        return {
            "reason": solution.facts().get("why"),
            **self.rows[-1],
            **self._judged(),
            **{f"{phase}_seconds": sum(history[f"{phase}_seconds"]) for phase in PHASES},
            "status": solution.status,
            "theory_slope": scaling.exponent(
                AMPI(kernel=kernel.replace(lengthscale=1)), point.fitted
            ),
            "held_back": ", ".join(scaling.held_back(point.method, point.fitted)) or None,
            "used_iterations": solution.history.num_rows,
            "used_ridge": settings["ridge"],
            "used_basis": settings["basis"]["kind"],
            "used_basis_size": solution.basis_size,
            "used_threads": history["threads"][-1],
            "used_m": solution.steps,
            "used_tolerance": settings.get("basis", {}).get("tolerance"),
            "settings": json.dumps(settings, default=lambda array: list(np.shape(array))),
        }
