"""The coordinator's loop: approximate modified policy iteration, from top to bottom."""

import operator
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyarrow as pa

from distampi import history, matching, preflight
from distampi.data.folder import Folder, Location
from distampi.data.source import Source
from distampi.errors import SettingsError
from distampi.loading import restore
from distampi.method import AMPI
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import Pooled, head_device, open_pool
from distampi.schemes.base import Context, Scheme
from distampi.schemes.frugal import Frugal
from distampi.schemes.literal import Literal
from distampi.schemes.refining import Refining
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
        store, state, rows = None, {}, history.SCHEMA.empty_table()
        if folder:
            identity = preflight.identity(data, method, seed)
            store = exits.enter_context(checkpoints.claim(folder, identity, same_problem))
            folder = store.folder
            if found := checkpoints.latest(folder):
                stored, rows = found
                if stored["status"] != "unfinished":
                    reference = matching.reference_of(method.backup)
                    here = head_device(cluster, device)
                    return restore(stored, rows, data.feasible, reference, here)
                state = stored["state"]
        pool = exits.enter_context(open_pool(cluster, data, [source, *method.functions()], device))
        clock = _Clock()
        # A checkpoint shows by its fields which of the default's two schemes wrote it.
        kind = Literal if method.literal else Refining if "turn" in state else Frugal
        scheme: Scheme = kind(Context(method, data, pool, seed), state)
        while True:
            scheme = scheme.successor()
            row = _iterate(scheme, folder if keep_rollouts else None, clock)
            rows = history.extended(rows, row)
            solution = matching.for_user(_so_far(scheme, data, rows), data)
            if store:
                state = vars(scheme.state) if solution.status == "unfinished" else {}
                store.write(solution.describe() | {"state": state}, rows)
                clock.checkpoint = clock.lap()
            if callback:
                callback(solution)
                clock.lap()
            if solution.status != "unfinished":
                return solution


def _iterate(scheme: Scheme, archive: Folder | None, clock: "_Clock") -> dict[str, Any]:
    """One turn of Algorithm 1 or 2. Return its row of the history."""
    *_, pool, seed = scheme.context
    scheme.prepare()
    basis, evaluation, k = scheme.basis, scheme.evaluation, scheme.state.iteration
    setup = clock.lap()

    # Broadcast Q_k, whose backup is the policy π_{k+1} (equation 6). The workers draw n pairs
    # from τ, follow the policy for m steps, and keep the targets (equation 7).
    labelling = replace(evaluation.labelling(scheme.policy), archive=archive)
    draw = scheme.source.draw(seed, k, scheme.n, labelling)
    samples = Pooled(pool, draw, keep=not (basis.one_pass and evaluation.one_pass))

    # Fit Q_{k+1} to them (equation 8 or 9), from sums that the workers return.
    fit = evaluation.fit(basis, samples, scheme.start, scheme.probes, centred=scheme.centred)
    tally = samples.ledger.tally
    figures = scheme.absorb(fit, tally)
    extra, scheme.extra_steps = scheme.extra_steps, 0

    seconds, simulating = clock.lap(), tally.seconds / min(pool.threads, draw.blocks)
    lost, clock.recoveries = pool.recoveries - clock.recoveries, pool.recoveries
    return {
        "iteration": k + 1,
        "samples": tally.samples,
        "steps": evaluation.horizon,
        "simulator_steps": tally.steps + extra,
        "basis": basis.kind,
        "basis_size": basis.features.size,
        "precision": basis.features.precision,
        "ridge": basis.ridge,
        "passes": samples.ledger.passes,
        "noise": fit.noise,
        "statistical_error": fit.statistical_error,
        "outside": tally.outside / max(tally.steps, tally.samples),
        "threads": pool.threads,
        "recoveries": lost,
        "seconds": clock.checkpoint + setup + seconds,
        "setup_seconds": setup,
        "simulate_seconds": simulating,
        "pass_seconds": max(samples.ledger.seconds - simulating, 0.0),
        "head_seconds": seconds - samples.ledger.seconds,
        "checkpoint_seconds": clock.checkpoint,
        **figures,
    }


def _so_far(scheme: Scheme, source: Source, rows: pa.Table) -> Solution:
    feasible = source.feasible if source.masked else None
    return assemble(source.domain, scheme.answer, rows, scheme.status, scheme.reported, feasible)


class _Clock:
    """Laps of wall time, and what the history's next row must carry over from the last."""

    def __init__(self) -> None:
        self._last = time.perf_counter()
        self.checkpoint, self.recoveries = 0.0, 0

    def lap(self) -> float:
        before, self._last = self._last, time.perf_counter()
        return self._last - before
