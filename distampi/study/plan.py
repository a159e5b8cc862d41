"""The runs of a study, all validated before the first one starts."""

import hashlib
import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distampi import preflight
from distampi.errors import SettingsError
from distampi.extending import IDENTITY
from distampi.method import AMPI, check_supported
from distampi.problems.contents import Digests
from distampi.problems.protocol import Simulator
from distampi.study import axes, scaling, variants
from distampi.study.settings import Study

#: The default reference run has so many times the samples of the study's largest run.
REFERENCE_FACTOR = 32
#: No study's own seeds come near it, so a reference shares no samples with the runs it judges.
REFERENCE_SEED = 2**40
_TIMED_STEPS = 512


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def dump(method: AMPI | None) -> Any:
    return method and method.model_dump(mode="json", exclude_none=True, context=IDENTITY)


@dataclass(frozen=True, eq=False)
class Point:
    """One setting of everything but the seed."""

    #: The swept values, as the table shows them.
    values: dict[str, Any]
    #: Those that do not move with n, as text. The points of one series share a rate.
    series: str
    problem: Any
    name: str
    method: AMPI
    #: The run that stands in for Q*, if the problem has no `optimal_q`.
    reference: AMPI | None
    #: A few numbers that change if the user's code does.
    fingerprint: list[float]
    step_seconds: float
    #: What the user's code is made of, and whether it draws only from `rng`.
    code: Digests | None = None
    repeatable: bool = True

    def cost(self, method: AMPI | None = None) -> tuple[int, float]:
        return scaling.cost(method or self.method, self.problem.domain, self.step_seconds)

    @property
    def reference_key(self) -> str:
        return digest(self.name, dump(self.reference))


class Run(NamedTuple):
    point: Point
    seed: int
    #: It depends only on what decides the result, so a run is known again in a larger study.
    key: str


def describe(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} = {'∞' if value == math.inf else value}" for name, value in values.items()
    )


def plan(problem: Any, method: AMPI, study: Study, first_seed: int = 0) -> list[Run]:
    if not isinstance(method, AMPI):
        raise SettingsError(f"method must be da.AMPI(n=...); got {method!r}.")
    with_n = {
        name for axis in study.over if "n" in (names := axes.names_of(axis)) for name in names
    }
    problems: dict[str, tuple[Any, str]] = {}
    settled = []
    for values in axes.combinations(study.over):
        labels = {name: axes.label(value) for name, value in values.items()}
        try:
            own = axes.method_at(method, values)
            which = repr(variants.problem_values(values))
            if which not in problems:
                problems[which] = variants.problem_at(problem, values)
            built, name = problems[which]
            domain = Simulator(built).domain
            check_supported(own, domain)
            if not domain.criterion.discounted or Simulator(built).hints:
                raise SettingsError("A study takes only discounted problems that have no hints.")
            own = scaling.following(own, domain, study.margin)
            settled.append((labels, built, name, own, _trial(built, own)))
        except SettingsError as error:
            raise SettingsError(f"With {describe(labels) or 'these settings'}: {error}") from None
    largest = max(own.size for _, _, _, own, _ in settled)
    runs: dict[str, Run] = {}
    for labels, built, name, own, trial in settled:
        series = describe({k: v for k, v in labels.items() if k not in with_n})
        reference = _reference(built, own, study, largest)
        point = Point(labels, series, built, name, own, reference, *trial)
        measured = study.per_iteration, study.effort, reference and dump(study.reference)
        for seed in study.seeds_for(own.size, first_seed):
            key = digest(name, dump(own), seed, measured)
            if key in runs:
                raise SettingsError(
                    f"Two points of the grid cannot be told apart: {describe(labels)}. List each "
                    "value once, and give functions and problems different names."
                )
            runs[key] = Run(point, seed, key)
    return list(runs.values())


def _reference(problem: Any, method: AMPI, study: Study, largest: int) -> AMPI | None:
    if Simulator(problem).has("optimal_q"):
        return None
    reference = study.reference or AMPI(n=REFERENCE_FACTOR * largest)
    if reference.backup is None and method.backup and not method.backup.accumulates:
        reference = reference.replace(backup=method.backup)
    check_supported(reference, problem.domain)
    return scaling.following(reference, problem.domain, study.margin)


def _trial(problem: Any, method: AMPI) -> tuple[list[float], float, Digests | None, bool]:
    """The last four fields of a `Point`.

    Only a wrong setting stops the study. Any other fault comes again in the run, and is its row.
    """
    try:
        source, _ = preflight.admit(problem, method, 0, "cpu")
        identity = preflight.identity(source, method, 0)
        numbers = np.array(identity.source + identity.answers, dtype=float)
    except SettingsError:
        raise
    except Exception:
        return [], 0.0, None, True
    seconds = 0.0
    with suppress(Exception):
        rng, simulator = np.random.default_rng(0), Simulator(problem)
        states = simulator.states(_TIMED_STEPS, rng)
        actions, started = simulator.actions(states, rng), time.perf_counter()
        problem.step(states, actions, rng)
        seconds = (time.perf_counter() - started) / _TIMED_STEPS
    weights = 2 + np.cos(np.outer(np.arange(1, 5), np.arange(len(numbers))))
    fingerprint = [*(weights @ np.nan_to_num(numbers)).tolist(), problem.domain.gamma]
    return fingerprint, seconds, identity.code, getattr(source, "repeatable", True)
