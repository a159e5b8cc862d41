"""The coordinator's loop: approximate modified policy iteration, from top to bottom."""

import operator
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from distampi import history, matching, preflight
from distampi.data.folder import Folder, Location
from distampi.data.source import Source
from distampi.errors import AccuracyWarning, SettingsError
from distampi.loading import restore
from distampi.method import AMPI
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import head_device, open_pool
from distampi.schemes import resuming
from distampi.schemes.base import Run, Scheme
from distampi.solution import Solution, assemble
from distampi.storage import checkpoints


def solve(
    source: Any,
    method: AMPI,
    *,
    seed: int = 0,
    cluster: Ray | Local | None = None,
    out: Location | None = None,
    device: Device = "cpu",
    keep_rollouts: bool = False,
    same_problem: bool = False,
    callback: Callable[[Solution], None] | None = None,
) -> Solution:
    """Solve a problem.

    source
        A problem, which is an object with a `domain` and a `step` method; or logged transitions.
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
        Called after every iteration with the solution so far.

    >>> solution = solve(Replacement(), AMPI(n=100_000))  # doctest: +SKIP
    """
    if keep_rollouts and out is None:
        raise SettingsError("keep_rollouts needs `out`, the folder to keep them in.")
    data, method = preflight.admit(source, method, seed, device)
    seed, folder = operator.index(seed), None if out is None else Folder.at(out)
    with ExitStack() as exits:
        store, stored, rows = None, None, history.SCHEMA.empty_table()
        if folder:
            identity = preflight.identity(data, method, seed)
            store = exits.enter_context(checkpoints.claim(folder, identity, same_problem))
            folder = store.folder
            if found := checkpoints.latest(folder):
                stored, rows = found
                if stored["status"] != "unfinished":
                    reference = matching.reference_of(method.backup)
                    here = head_device(cluster, device)
                    return _announced(restore(stored, rows, data.feasible, reference, here))
        pool = exits.enter_context(open_pool(cluster, data, [source, *method.functions()], device))
        clock, run = _Clock(), Run(method, data, pool, seed, folder if keep_rollouts else None)
        with run.setting_up():
            scheme = resuming.scheme_for(run, stored)
        while True:
            rows = history.extended(rows, _iterate(scheme, run, clock))
            solution = matching.for_user(_so_far(scheme, data, rows), data)
            if store:
                state = resuming.stored(scheme) if solution.status == "unfinished" else {}
                store.write(solution.describe() | {"state": state}, rows)
                clock.checkpoint = clock.lap()
            if callback:
                callback(solution)
                clock.lap()
            if solution.status != "unfinished":
                return _announced(solution)


def _announced(solution: Solution) -> Solution:
    if solution.status == "inaccurate":
        warnings.warn(solution.history["reason"][-1].as_py(), AccuracyWarning, stacklevel=3)
    return solution


def _iterate(scheme: Scheme, run: Run, clock: "_Clock") -> dict[str, Any]:
    """Take one iteration. Return its row of the history."""
    samples, steps, basis, fit, figures = scheme.iterate()
    values, tally, pool = run.at_probes(fit.q), samples.tally, run.pool
    ledgers, setup, run.ledgers, run.setup_seconds = run.ledgers, run.setup_seconds, [], 0.0
    seconds, passing = clock.lap(), sum(ledger.seconds for ledger in ledgers)
    simulating = min(sum(ledger.simulating for ledger in ledgers), passing)
    lost, clock.recoveries = pool.recoveries - clock.recoveries, pool.recoveries
    return {
        "iteration": scheme.state.iteration,
        "samples": tally.samples,
        "steps": steps,
        "simulator_steps": sum(ledger.steps for ledger in ledgers),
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


def _so_far(scheme: Scheme, source: Source, rows: pa.Table) -> Solution:
    (policy, used), feasible = scheme.answer, source.feasible if source.masked else None
    return assemble(source.domain, policy, rows, scheme.status, used, feasible)


class _Clock:
    """Laps of wall time, and what the history's next row must carry over from the last."""

    def __init__(self) -> None:
        self._last = time.perf_counter()
        self.checkpoint, self.recoveries = 0.0, 0

    def lap(self) -> float:
        before, self._last = self._last, time.perf_counter()
        return self._last - before
