"""The coordinator's loop: approximate modified policy iteration, from top to bottom."""

import math
import operator
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.core import history
from distampi.core.errors import AccuracyWarning, SettingsError
from distampi.data.folder import Folder, Location
from distampi.data.source import Source
from distampi.method import AMPI
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import Ledger
from distampi.runtime.starting import head_device, open_pool
from distampi.schemes import resuming
from distampi.schemes.base import Run, Scheme
from distampi.solutions.loading import restore
from distampi.solutions.solution import Solution, Status, assemble
from distampi.solver import matching, preflight
from distampi.storage import checkpoints
from distampi.system import budget
from distampi.system.budget import Budget
from distampi.text.progress import Report, showing

_WITHIN_REACH = (
    "The best answer so far is this exception's `solution`. At a prompt or in a notebook, that is "
    "sys.last_value.solution."
)


def solve(
    source: Any,
    method: AMPI | None = None,
    *,
    seed: int = 0,
    cluster: Ray | Local | None = None,
    out: Location | None = None,
    device: Device = "cpu",
    keep_rollouts: bool = False,
    same_problem: bool = False,
    callback: Callable[[Solution], object] | None = None,
    progress: bool | None = None,
) -> Solution:
    """Solve a problem.

    source
        A problem, which is an object with a `domain` and a `step` method; or logged transitions.
    method
        Left out, n grows for up to a minute, or until more samples would not help.
    seed
        With the method, it fixes every sample, whatever the cluster.
    cluster
        Left out, it is the Ray cluster that this process is in, or else this process.
    out
        A folder or URI that gets a checkpoint after every iteration. Called again with the same
        `out` and settings, the run resumes.
    device
        "cuda" computes the Nyström basis on GPUs: this machine's first, or one for each Ray actor.
        A run may resume on another device.
    keep_rollouts
        Also write every block of samples under `out`, as an Arrow file.
    same_problem
        Resume `out` although the problem's code or attributes have changed, on your word that its
        transitions and rewards have not.
    callback
        Called after every iteration with the solution so far. If it returns True or raises
        `StopIteration`, the run stops and returns that.
    progress
        Whether to show the phase and the time left. Left out, only a terminal or a notebook does.

    After Ctrl-C, the `KeyboardInterrupt` has the best answer so far as its `solution`.

    >>> solution = solve(Replacement(), AMPI(n=100_000))  # doctest: +SKIP
    """
    if keep_rollouts and out is None:
        raise SettingsError("keep_rollouts needs `out`, the folder to keep them in.")
    method = AMPI() if method is None else method
    with ExitStack() as exits:
        allowed = getattr(method, "budget", None) or math.inf
        time_left = exits.enter_context(budget.spending(Budget(time.monotonic() + allowed)))
        data, method = preflight.admit(source, method, seed, device)
        if keep_rollouts and source.domain.horizon:
            raise SettingsError("keep_rollouts cannot keep the periods of a finite horizon apart.")
        seed, folder = operator.index(seed), None if out is None else Folder.at(out)
        store, stored, rows = None, None, history.SCHEMA.empty_table()
        if folder:
            identity = preflight.identity(data, method, seed)
            store = exits.enter_context(checkpoints.claim(folder, identity, same_problem))
            folder = store.folder
            if found := checkpoints.latest(folder, method.kernel):
                stored, rows = found
                time_left.end -= sum(rows["seconds"].to_pylist())
                given_more = stored["status"] == "time_limit" and allowed > stored["seconds"]
                if stored["status"] != "unfinished" and not given_more:
                    reference = matching.reference_of(method.backup)
                    here = head_device(cluster, device)
                    return _announced(
                        restore(
                            stored, rows, data.feasible, reference, here, data.hints, method.backup
                        )
                    )
        method = preflight.with_blocks(data, method, stored)
        report = exits.enter_context(showing(progress))
        pool = exits.enter_context(open_pool(cluster, data, [source, *method.functions()], device))
        run = Run(method, data, pool, seed, folder if keep_rollouts else None, time_left)
        solution = None
        try:
            for solution in _solutions(run, stored, rows, store, report):
                if callback and _stops(callback, solution):
                    break
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["solution"] = solution
            if solution:
                interrupt.add_note(_WITHIN_REACH)
            raise
        assert solution
        return _announced(solution)


def _solutions(
    run: Run,
    stored: dict[str, Any] | None,
    rows: pa.Table,
    store: checkpoints.Checkpoints | None,
    report: Report,
) -> Iterator[Solution]:
    """The answer after each iteration."""
    clock = _Clock()
    status: Status = "unfinished"
    with run.setting_up():
        scheme = resuming.scheme_for(run, stored)
    while status == "unfinished":
        before = dict(vars(scheme.state))
        run.budget.binding = rows.num_rows > 0
        try:
            row = _iterate(scheme, run, clock)
            status = scheme.status
        except budget.OutOfTime:
            vars(scheme.state).update(before)
            row, status = _cut_off(scheme, run, clock, rows), "time_limit"
        finally:
            run.budget.binding = False
        rows = history.extended(rows, row)
        solution = matching.for_user(_so_far(scheme, run.source, rows, status), run.source)
        if store:
            state = resuming.stored(scheme) if status in ("unfinished", "time_limit") else {}
            store.write(solution.describe() | {"state": state, "seconds": run.seconds}, rows)
            clock.checkpoint = clock.lap()
        report(row, _time_left(scheme, run, row["seconds"]))
        yield solution
        clock.lap()


def _stops(callback: Callable[[Solution], object], solution: Solution) -> bool:
    try:
        answer = callback(solution)
    except StopIteration:
        return True
    return answer is True or answer is np.True_


def _time_left(scheme: Scheme, run: Run, each: float) -> Callable[[float], str]:
    """Words for it, so many seconds from now, where an iteration takes `each`."""
    if run.seconds:
        left, words = run.budget.left, "at most {:.0f} s left"
    elif run.method.literal:
        left = scheme.iterations_left * each
        words = ("about" if run.method.iterations else "at most") + " {:.0f} s left"
    else:
        left, words = scheme.iterations_left * each, "about {:.0f} s left in this stage"
    return lambda since: words.format(max(left - since, 0))


def _announced(solution: Solution) -> Solution:
    reasons = solution.history.to_pydict().get("reason", [None])
    if solution.status == "inaccurate" or (solution.status == "time_limit" and reasons[-1]):
        warnings.warn(reasons[-1], AccuracyWarning, stacklevel=3)
    return solution


def _cut_off(scheme: Scheme, run: Run, clock: "_Clock", rows: pa.Table) -> dict[str, Any]:
    """The row of an iteration that the budget ended. Its figures of Q are the last one's."""
    last = rows.slice(rows.num_rows - 1).to_pylist()[0]
    spent = dict.fromkeys((name for name in last if name.endswith("_seconds")), 0.0)
    spent |= {"seconds": clock.checkpoint + clock.lap(), "fits": 0, "passes": 0, "recoveries": 0}
    spent["simulator_steps"] = Ledger.total(run.ledgers).steps
    scheme.state.iteration += 1
    words = {"phase": "cut off", "reason": scheme.complaint, "claimed": None, "earned": None}
    return last | spent | words | {"iteration": scheme.state.iteration}


def _iterate(scheme: Scheme, run: Run, clock: "_Clock") -> dict[str, Any]:
    """Take one iteration. Return its row of the history."""
    samples, steps, basis, fit, figures = scheme.iterate()
    values, tally, pool = run.at_probes(fit.q), samples.tally, run.pool
    spent, setup = Ledger.total(run.ledgers), run.setup_seconds
    run.ledgers, run.setup_seconds, seconds, passing = [], 0.0, clock.lap(), spent.seconds
    simulating = min(spent.simulating, passing)
    lost, clock.recoveries = pool.recoveries - clock.recoveries, pool.recoveries
    return {
        "iteration": scheme.state.iteration,
        "samples": tally.samples,
        "steps": steps,
        "simulator_steps": spent.steps,
        "basis": basis.kind,
        "basis_size": basis.features.size,
        "precision": basis.features.precision,
        "ridge": basis.ridge,
        "passes": samples.passes,
        "noise": fit.noise,
        "statistical_error": fit.statistical_error,
        "q_min": float(values.min()),
        "q_max": float(values.max()),
        "outside": tally.outside / max(tally.steps, tally.samples),
        "threads": pool.threads,
        "recoveries": lost,
        "seconds": clock.checkpoint + seconds,
        "setup_seconds": setup,
        "simulate_seconds": simulating,
        "pass_seconds": passing - simulating,
        "head_seconds": seconds - passing - setup,
        "checkpoint_seconds": clock.checkpoint,
        **figures,
    }


def _so_far(scheme: Scheme, source: Source, rows: pa.Table, status: Status) -> Solution:
    (policy, used), feasible = scheme.answer, source.feasible if source.masked else None
    solution = assemble(source.domain, policy, rows, status, used, feasible)
    if not (score := getattr(scheme.state, "best_score", None)):
        return solution
    check = score.check
    return replace(
        solution, visited=check.visited, checked=(check.claimed, check.earned, check.error)
    )


class _Clock:
    """Laps of wall time, and what the history's next row must carry over from the last."""

    def __init__(self) -> None:
        self._last = time.perf_counter()
        self.checkpoint, self.recoveries = 0.0, 0

    def lap(self) -> float:
        before, self._last = self._last, time.perf_counter()
        return self._last - before
