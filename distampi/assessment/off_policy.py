"""A policy's value from a log: doubly robust, and cross-fitted by episode.

The estimate is the fitted value at the starts, plus the Bellman residuals of rows that the fit has
not seen, each weighed by how often the policy would take that row (Kallus and Uehara 2022). An
error of the fit then counts only as far as those weights are wrong too.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from distampi.assessment.players import as_function
from distampi.bellman import given
from distampi.bellman.backups import Given
from distampi.core.batch import Batch
from distampi.core.errors import AccuracyWarning, SettingsError
from distampi.core.spaces import Array, Box
from distampi.data.stitching import Stitcher
from distampi.logs.source import Logged
from distampi.method import AMPI
from distampi.rkhs.actions import class_count, classes
from distampi.solutions.solution import Solution
from distampi.solver.ampi import solve
from distampi.solver.matching import for_log

FOLDS, _LEAST_ROWS = 4, 400
#: The most rows whose residuals count, and those that stand for each step of a path.
_ROWS, _BRANCHES = 2**17, 8
#: A choice is a guess if the policy would have made it so many times in the rows that lie nearer
#: than the log's nearest one with that action.
_MISSED = 10
#: Paths are followed until the rest has this weight, or for so many steps.
_REST, _STEPS = 0.01, 1000


class Estimate(NamedTuple):
    value: float
    error: float
    #: How much lower and higher what the log does not show could make it.
    down: float
    up: float
    coverage: float
    solution: Solution


def from_log(source: Logged, policy: Any, method: AMPI, starts: Any, **how: Any) -> Estimate:
    """`how` is passed on to `solve`. A policy that was learnt from this log is learnt again."""
    log = source.log
    if log.n < _LEAST_ROWS:
        raise SettingsError(
            f"{log.name} has {log.n} rows. An uncertainty needs at least {_LEAST_ROWS}."
        )
    method = method.replace(backup=Given(reference=as_function(policy)))
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the interval says it
        solution = solve(source, method, **how)
    sampled, own = starts is None, log.scale.inverse if log.scale else np.asarray
    if sampled:
        starts = own(log.sample.states[:16384] if log.starts is None else log.starts)
    starts = solution.states(starts)
    parts = [source.without(k, FOLDS, how["seed"]) for k in range(FOLDS)]
    held = [part.left_out(_ROWS // FOLDS) for part in parts]
    paths = _Paths(source, Batch.joined(held), log.scale(starts) if log.scale else starts)
    learnt = isinstance(policy, Solution) and policy.log == tuple(log.fingerprint)
    method = method.replace(initial_q=solution)  # a fixed point forgets where it started
    claims, terms, seen, course, first = [], [], [], None, 0
    for part, rows in zip(parts, held, strict=True):
        if learnt:
            again = _refitted(policy, part, AMPI(n=2, backup=policy.policy.backup), how)
            method = method.replace(backup=Given(reference=as_function(again)), initial_q=again)
        if learnt or not course:
            course = paths.course(method)
        fitted = _refitted(solution, part, method, how)
        targets = rows.rewards + rows.discounts * fitted.value(own(rows.next_states))
        residuals = targets - fitted.q(own(rows.states), rows.actions)
        visits, first = course.visits[first : first + rows.n], first + rows.n
        terms.append(visits * residuals)
        seen.append(targets)
        claims.append(fitted.value(starts))
    assert course
    values, corrections = np.mean(claims, axis=0), np.concatenate(terms)
    variance = corrections @ corrections + sampled * values.var() / len(values)
    if learnt:  # the folds' policies are not quite this one: a jackknife says by how much
        variance += (FOLDS - 1) * np.mean(claims, axis=1).var()
    down, up = _reach(solution, own(paths.places), course.guesses)
    covered = 1 - float(course.guesses.sum() / (course.guesses.sum() + course.visits.sum()))
    value = float(values.mean() + corrections.sum())
    # The log may lack a rare turn of events. So two more episodes count, as bad or as good as any
    # of its rows (as in Agresti and Coull 1998).
    episodes = course.visits.sum() / (course.visits @ course.visits or 1)
    share = 2 / (2 + (min(episodes, len(values)) if sampled else episodes))
    turns = np.concatenate([[value], values, *seen]) - value
    down, up = down - share * float(turns.min()), up + share * float(turns.max())
    return Estimate(value, math.sqrt(variance), down, up, covered, solution)


def _refitted(like: Solution, part: Logged, method: AMPI, how: dict[str, Any]) -> Solution:
    same = {name: like.settings[name] for name in ("kernel", "ridge", "basis", "evaluation")}
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        return solve(part, method.replace(n=min(like.settings["n"], part.rows), **same), **how)


def _reach(solution: Solution, states: Array, guesses: Array) -> tuple[float, float]:
    """What the guesses take away if they lead to the lowest value, and add with the highest."""
    if not len(rows := np.flatnonzero(guesses.any(axis=1))):
        return 0.0, 0.0
    low, high = solution.policy.limits or (-math.inf, math.inf)
    read = solution.value if isinstance(solution.domain.actions, Box) else solution.q
    weights, q = guesses[rows], read(states[rows]).reshape(len(rows), -1)
    total, guessed = float(weights.sum()), float(np.sum(weights * q))
    return max(guessed - total * low, 0.0), max(total * high - guessed, 0.0)


class _Course(NamedTuple):
    """The discounted visits to each row, and to each choice at the `places` that has no row."""

    visits: Array
    guesses: Array


class _Paths:
    """Stitched paths, which end where the log says nothing of the policy's choice."""

    def __init__(self, source: Logged, rows: Batch, starts: Array) -> None:
        self._source, self._rows, self._starts, box = source, rows, starts, source.domain.states
        self._stitcher = Stitcher(source.domain, rows, _BRANCHES)
        self.places = np.vstack([starts, rows.next_states])
        self._tree, self._among = (
            KDTree(box.to_unit(rows.states)),
            box.among(self.places, rows.states),
        )

    def course(self, method: AMPI) -> _Course:
        chances, count = self._chances(method), len(self._starts)
        guesses = chances * self._unknown(chances)
        steps = self._source.domain.criterion.steps(_REST, _STEPS)
        first, later = np.split(chances - guesses, [count])
        visits = self._stitcher.visits(self._starts, first, later, steps)
        arrivals = np.append(np.full(count, 1 / count), visits * self._rows.discounts)
        return _Course(visits, arrivals[:, None] * guesses)

    def _chances(self, method: AMPI) -> Array:
        source, backup = self._source, for_log(method, self._source.log).backup
        assert isinstance(backup, Given)
        if not isinstance(space := source.domain.actions, Box):
            return given.probabilities(backup.reference, space, self.places, None, None)
        chosen = classes(space, given.actions_within(backup.reference, source.hints, self.places))
        return np.eye(class_count(space))[chosen]

    def _unknown(self, chances: Array) -> Array:
        """Choices away from the logged states, and those with no support and no row nearby."""
        source, places = self._source, self.places
        unknown = np.tile(~self._among[:, None], chances.shape[1])
        if not source.support:
            return unknown
        doubtful = (chances > 0) & ~source.support.mask(places)
        for each in np.flatnonzero(doubtful.any(axis=0)).tolist():
            asking = np.flatnonzero(doubtful[:, each])
            wanted = np.ceil(_MISSED / chances[asking, each]).clip(max=self._rows.n)
            radii = self._stitcher.distances(places[asking], each)
            unit = source.domain.states.to_unit(places[asking])
            nearer = self._tree.query_ball_point(unit, radii * (1 - 1e-9), return_length=True)
            unknown[asking, each] |= (nearer >= wanted) & (radii > 0)
        return unknown
