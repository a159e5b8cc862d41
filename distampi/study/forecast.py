"""What a study will cost, from a few small runs on one core of this machine."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from distampi.assessment import truth
from distampi.core.errors import AccuracyWarning
from distampi.method import AMPI
from distampi.runtime.clusters import Local
from distampi.solutions.solution import Solution
from distampi.solver.ampi import solve
from distampi.study import references
from distampi.study.measure import Bench, measure
from distampi.study.plan import Point, Run, describe
from distampi.study.rates import grouped
from distampi.study.references import Reference
from distampi.study.settings import Study
from distampi.study.sheets import Sheet, number

#: Trials grow by this factor from the first size, until one takes so many seconds.
_FIRST, _GROWTH, _SECONDS = 2000, 4, 1.5
#: More series than this share the seconds of so many.
_SERIES = 4
#: Beyond them, time grows with the power of the work that the last two show, within these limits.
_POWERS = 0.7, 1.0
_ONE = Local(threads=1)


class Cost(NamedTuple):
    """Of one run. Measuring its errors costs the same at any n."""

    steps: float
    solving: float
    measuring: float = 0.0


def _trial(point: Point, method: AMPI) -> Solution:
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        return solve(point.problem, method, cluster=_ONE, progress=False)


def _solved(point: Point) -> Cost:
    solution = _trial(point, point.method)
    return Cost(solution.simulator_steps, sum(solution.history["seconds"].to_pylist()))


def _measured(study: Study, reference: Reference | None, point: Point) -> Cost:
    started = time.perf_counter()
    row = measure(Bench(point, reference, study), 0, False, _ONE)["row"]
    seconds = time.perf_counter() - started
    measuring = row.get("measure_seconds", seconds)
    return Cost(row.get("simulator_steps") or 0, seconds - measuring, measuring)


def _smaller(point: Point, n: int, given: list[Point]) -> Point:
    """With the settings of the nearest size that is planned."""
    nearest = min(given, key=lambda other: abs(math.log(other.method.size / n)))
    return replace(point, method=nearest.method.replace(n=n))


def _work(point: Point) -> float:
    """What the solver's time is in proportion to, once n is large."""
    return point.rough_seconds if point.method.literal and not point.baseline else point.method.size


def _costs(points: list[Point], trial: Callable[[Point], Cost], long: float) -> list[Cost]:
    """For points that differ only in n. The last trial is the first that takes `long` seconds."""
    sizes = [point.method.size for point in points]
    n, tried = min(*sizes, _FIRST), list[tuple[Point, Cost]]()
    trial(_smaller(points[0], n, points))  # it compiles the loops, or loads them
    while True:
        tried.append((small := _smaller(points[0], n, points), trial(small)))
        if n == max(sizes) or (len(tried) > 1 and tried[-1][1].solving > long):
            break
        n = min(_GROWTH * n, max(sizes))
    works, seconds = np.transpose([(_work(point), cost.solving) for point, cost in tried])
    timed = seconds > 0  # a trial that fails takes none
    powers = np.diff(np.log(seconds[timed])) / np.diff(np.log(works[timed]))
    power = np.clip(powers, *_POWERS)[-1:].sum()
    found = []
    for point in points:
        method, times = point.method, max(_work(point) / works[-1], 1) ** power
        near, cost = min(tried, key=lambda each: abs(math.log(each[0].method.size / method.size)))
        more = method.size / near.method.size
        if method.literal and not point.baseline:
            more *= (method.iterations or 1) / (near.method.iterations or 1)
        solving = float(np.interp(_work(point), works, seconds)) * times
        found.append(Cost(cost.steps * more, solving, cost.measuring))
    return found


def _stand_in(point: Point) -> Reference | None:
    """Measuring against it takes about as long as against the reference."""
    if not point.reference:
        return None
    method = point.reference.replace(n=min(point.reference.size, _FIRST), iterations=2)
    return Reference(_trial(point, method), truth.Error(0, 0))


def forecast(runs: list[Run], done: set[str], study: Study) -> Sheet:
    """The runs of a plan and their cost, with the reference runs that they need."""
    counts = {
        point: (sum(run.key not in done for run in own), sum(run.key in done for run in own))
        for point, own in grouped(runs, lambda run: run.point).items()
    }
    waiting, costs = [point for point, (left, _) in counts.items() if left], dict[Point, Cost]()
    series = grouped(waiting, lambda point: (point.series, point.name))
    long = _SECONDS * _SERIES / max(len(series), _SERIES)
    for points in series.values():
        trial = partial(_measured, study, _stand_in(points[0]))
        costs |= zip(points, _costs(points, trial, long), strict=True)
    names = {p: describe({"baseline": p.baseline} | p.values) or "all runs" for p in counts}
    for point in {p.reference_key: p for p in waiting if p.reference}.values():
        assert point.reference
        sizes = point.reference.size, max(point.reference.size // references.SMALLER, 2)
        both = [replace(point, method=point.reference.replace(n=n), baseline=None) for n in sizes]
        costs |= zip(both, _costs(both, _solved, long), strict=True)
        counts |= dict.fromkeys(both, (1, 0))
        names |= {each: f"reference, n = {each.method.n:,}" for each in both}
    rows, totals = [], np.zeros(3)
    for point, (left, stored) in counts.items():
        cost = costs.get(point)
        each = (float(cost.steps), cost.solving + cost.measuring) if cost else (0.0, 0.0)
        rows.append([names[point], left, stored, point.method.iterations, *each])
        totals += left * np.array([1, *each])
    count, steps, seconds = totals.tolist()
    note = f"{count:,.0f} runs to do: about {steps:.2g} steps and {number(seconds)} core seconds."
    note += " Fewer, as series reach their target." * study.stop_at_target
    columns = ["settings", "runs to do", "stored", "K", "steps each", "core seconds each"]
    return Sheet("Estimated cost", columns, rows, [note])
