"""The runs of a study, all validated before the first one starts."""

import hashlib
import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from distampi.core.errors import SettingsError
from distampi.core.extending import IDENTITY
from distampi.core.spaces import Domain
from distampi.core.spec import suggest
from distampi.logs.transitions import Transitions
from distampi.method import AMPI, check_supported
from distampi.problems.contents import Contents, Digests
from distampi.problems.protocol import Simulator
from distampi.solver import preflight
from distampi.study import axes, scaling, table, variants
from distampi.study.settings import Study

#: The default reference run has so many times the samples of the study's largest run.
REFERENCE_FACTOR = 32
_TIMED_STEPS = 512


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def dump(method: AMPI | None) -> Any:
    return method and method.model_dump(mode="json", exclude_none=True, context=IDENTITY)


def _code(function: Any) -> str:
    return digest(Contents(function=function).digests)


@dataclass(frozen=True, eq=False)
class Point:
    """One setting of everything but the seed."""

    #: The swept values, as the table shows them.
    values: dict[str, Any]
    #: Those that do not move with n, as text. The points of one series share a rate.
    series: str
    #: A simulator or a log, and the domain of its regression, which hints may change.
    problem: Any
    fitted: Domain
    name: str
    method: AMPI
    #: The run that stands in for Q*, if the problem has no `optimal_q`.
    reference: AMPI | None = None
    #: The name of the baseline that runs in the method's place.
    baseline: str | None = None
    #: A few numbers that change if the user's code does.
    fingerprint: list[float] = field(default_factory=list)
    step_seconds: float = 0.0
    #: What the user's code is made of, and whether it draws only from `rng`.
    code: Digests | None = None
    metric_code: dict[str, str] = field(default_factory=dict)
    repeatable: bool = True

    @property
    def rough_seconds(self) -> float:
        """Enough to put runs in order, and to tell the long ones."""
        method = self.method.replace(iterations=1) if self.baseline else self.method
        return scaling.cost(method, self.fitted, self.step_seconds) * (
            self.problem.domain.horizon or 1
        )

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
        f"{name} = {'∞' if value == math.inf else value}"
        for name, value in values.items()
        if value is not None or name == "n"
    )


def plan(problem: Any, method: AMPI, study: Study, first_seed: int = 0) -> list[Run]:
    if not isinstance(method, AMPI):
        raise SettingsError(f"method must be da.AMPI(n=...); got {method!r}.")
    points = _points(problem, method, study)
    _check_names(study, [*points[0].values, *table.RUNS])
    largest, metric_code = (
        max(p.method.size for p in points),
        {k: _code(f) for k, f in study.metrics.items()},
    )
    points = [
        replace(point, reference=_reference(point, study, largest), metric_code=metric_code)
        for point in points
    ]
    runs: dict[str, Run] = {}
    for point in points:
        for run in _runs(point, dump(point.method), study, first_seed):
            if runs.setdefault(run.key, run) is not run:
                raise SettingsError(
                    f"Two points of the grid cannot be told apart: {describe(point.values)}. List "
                    "each value once, and give functions and problems different names."
                )
    for name, baseline in study.baselines.items():
        code = _code(baseline)
        bare = {_only_the_goal(point): point for point in reversed(points)}
        for (_, goal), point in reversed(bare.items()):  # whatever the method, it runs once
            own = _baseline_at(point, name, study)
            runs |= {run.key: run for run in _runs(own, [name, code, goal], study, first_seed)}
    return list(runs.values())


def _runs(point: Point, which: Any, study: Study, first_seed: int) -> list[Run]:
    measured: list[Any] = [
        study.per_iteration,
        study.effort,
        point.reference and dump(study.reference),
    ]
    measured += [_code(study.log)] if study.log else []
    seeds = study.seeds_for(point.method.size, first_seed)
    return [Run(point, seed, digest(point.name, which, seed, measured)) for seed in seeds]


def _series(values: dict[str, Any], study: Study) -> str:
    moving = [names for names in map(axes.names_of, study.over) if "n" in names]
    return describe({k: v for k, v in values.items() if not any(k in names for names in moving)})


def _only_the_goal(point: Point) -> tuple[str, str]:
    return point.name, digest(dump(AMPI(n=point.method.n, backup=point.method.backup)))


def _baseline_at(point: Point, name: str, study: Study) -> Point:
    """It keeps the swept values that say what is to be found: the problem's, and the backup's."""
    kept = ("n", "backup", axes.PROBLEM)
    values = {k: v if k.split(".")[0] in kept else None for k, v in point.values.items()}
    series = ", ".join(filter(None, [name, _series(values, study)]))
    method = AMPI(n=point.method.n, backup=point.method.backup)
    point = replace(point, values=values, series=series, baseline=name, method=method)
    return _tried(point, study.margin)


def _check_names(study: Study, columns: list[str]) -> None:
    if taken := [name for name in study.metrics if name in columns]:
        raise SettingsError(f"The table has a column {taken[0]!r}. Give the metric another name.")
    known = [*table.TARGETS, *study.metrics]
    if unknown := [name for name in study.targets if name not in known]:
        raise SettingsError(
            f"A target cannot be set for {unknown[0]!r}. {suggest(unknown[0], known)}"
        )


def _points(problem: Any, method: AMPI, study: Study) -> list[Point]:
    problems: dict[str, tuple[Any, str]] = {}
    points = []
    for values in axes.combinations(study.over):
        labels = {name: axes.label(value) for name, value in values.items()}
        try:
            own = axes.method_at(method, values)
            which = repr(variants.problem_values(values))
            if which not in problems:
                problems[which] = variants.problem_at(problem, values)
            built, name = problems[which]
            _check_source(built, own, study)
            point = Point(labels, _series(labels, study), built, built.domain, name, own)
            points.append(_tried(point, study.margin))
        except SettingsError as error:
            raise SettingsError(f"With {describe(labels) or 'these settings'}: {error}") from None
    return points


def _check_source(problem: Any, method: AMPI, study: Study) -> None:
    n, whole = method.size, isinstance(problem, Transitions)
    domain = problem.domain if whole else Simulator(problem).domain
    if whole and study.log:
        raise SettingsError("`log` draws logs from a simulator, and this problem is a log itself.")
    if whole and n > problem.n:
        raise SettingsError(f"{problem.name} has only {problem.n:,} transitions.")
    if (whole or study.log) and (domain.horizon or domain.average):
        raise SettingsError(
            f"A study of logs needs a discounted or total reward, not {domain.criterion}."
        )
    if whole or study.log or not Simulator(problem).hints:
        check_supported(method, domain, logged=whole or bool(study.log))


def _reference(point: Point, study: Study, largest: int) -> AMPI | None:
    problem, backup = point.problem, point.method.backup
    if callable(getattr(problem, "optimal_q", None)):
        return None
    most = problem.n if isinstance(problem, Transitions) else math.inf
    reference = study.reference or AMPI(
        n=REFERENCE_FACTOR * largest if most == math.inf else int(most)
    )
    reference = reference.replace(n=min(reference.size, most))
    if reference.backup is None and backup and not backup.accumulates:
        reference = reference.replace(backup=backup)
    check_supported(
        reference, problem.domain, fitted=None if point.fitted == problem.domain else point.fitted
    )
    return scaling.following(reference, point.fitted, study.margin)


def _tried(point: Point, margin: float) -> Point:
    """With what a few steps show of it.

    Only a wrong setting stops the study. Any other fault comes again in the run, and is its row.
    """
    problem = point.problem
    try:
        source, _ = preflight.admit(problem, point.method, 0, "cpu")
        point = replace(point, fitted=source.fitted.domain)
        identity = preflight.identity(source, point.method, 0)
        numbers = np.array(identity.source + identity.answers, dtype=float)
    except SettingsError:
        raise
    except Exception:
        return replace(point, method=scaling.following(point.method, point.fitted, margin))
    seconds = 0.0
    with suppress(Exception):
        simulator, started = Simulator(problem), time.perf_counter()
        simulator.transitions(_TIMED_STEPS, np.random.default_rng(0))
        seconds = (time.perf_counter() - started) / _TIMED_STEPS
    weights = 2 + np.cos(np.outer(np.arange(1, 5), np.arange(len(numbers))))
    return replace(
        point,
        method=scaling.following(point.method, point.fitted, margin),
        fingerprint=[*(weights @ np.nan_to_num(numbers)).tolist(), problem.domain.gamma],
        step_seconds=seconds,
        code=identity.code,
        repeatable=getattr(source, "repeatable", True),
    )
