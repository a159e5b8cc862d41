"""What a given policy is worth: by episodes in a simulator, or by fitting its Q to a log."""

import math
import warnings
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distampi.ampi import solve
from distampi.bellman import given
from distampi.bellman.backups import Given
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import unmasked
from distampi.data.episodes import Episodes, gather
from distampi.data.simulated import Simulated
from distampi.errors import AccuracyWarning, ProblemError, SettingsError
from distampi.logs.source import Logged
from distampi.logs.transitions import Transitions
from distampi.matching import for_log
from distampi.method import AMPI
from distampi.rkhs.actions import class_count, classes
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import Pooled, open_pool
from distampi.solution import Solution
from distampi.spaces import Array, Box
from distampi.tuning.building import zero_q

#: A log is cut into so many parts, and Student's t with one less degree of freedom has this 97.5%.
_FOLDS, _STUDENT = 8, 2.365
_LEAST_ROWS = 400
#: The weight of what is left of an episode when it is cut off.
_REST = 1e-6
#: The steps of an episode for the average reward, and the most of one that has to end.
_AVERAGED, _LONGEST = 4000, 100_000


@dataclass(frozen=True)
class PolicyValue:
    #: The mean discounted return from the starts, its standard error, and a 95% interval.
    value: float
    standard_error: float
    interval: tuple[float, float]
    #: The share of the policy's choices, at the logged states, that the log holds evidence about
    #: and that lead to states among its own.
    coverage: float
    #: The policy's own Q and value at any state. From a simulator, only if `method` was given.
    solution: Solution | None


def evaluate_policy(
    source: Any,
    policy: Any,
    method: AMPI | None = None,
    *,
    starts: Any = None,
    episodes: int = 4096,
    seed: int = 0,
    cluster: Ray | Local | None = None,
) -> PolicyValue:
    """The discounted return of a policy, with its uncertainty.

    source
        A problem, in which so many `episodes` are run, or logged transitions.
    policy
        A `Solution`, or a function from (n, d) states to n actions or to (n, A) probabilities.
    method
        How the policy's Q is fitted. Left out, a log's is fitted to all its rows.
    starts
        For a log, the (n, d) states to average over. Left out, they are its episodes' first states
        or, if its rows are independent, its states. A problem has `initial_states` for this.
    """
    if not isinstance(method, AMPI | None) or (method and method.backup):
        raise SettingsError("evaluate_policy takes as its method an AMPI(...) with no backup.")
    data = Logged(source.rescaled) if isinstance(source, Transitions) else Simulated(source)
    if isinstance(source, Transitions) and not source.domain.criterion.discounted:
        raise SettingsError(
            f"From a log, a policy's value needs a discount, and this is {source.domain.criterion}."
        )
    backup = Given(reference=_as_function(policy, data))
    if isinstance(data, Logged):
        method = (method or AMPI(n=max(data.rows, 2))).replace(backup=backup)
        return _from_log(data, method, starts, seed, cluster)
    if starts is not None:
        raise SettingsError(
            "`starts` is for logs. Give the problem initial_states(n, rng) instead."
        )
    returns = _returns(data, backup, episodes, seed, cluster)
    mean, error = float(returns.mean()), float(returns.std(ddof=1)) / math.sqrt(episodes)
    solution = None
    if method:
        solution = solve(source, method.replace(backup=backup), seed=seed, cluster=cluster)
    return PolicyValue(mean, error, (mean - 1.96 * error, mean + 1.96 * error), 1.0, solution)


def _as_function(policy: Any, source: Logged | Simulated) -> Any:
    if not isinstance(policy, Solution):
        if callable(policy):
            return policy
        raise SettingsError(f"policy must be a Solution or a function of states; got {policy!r}.")
    if source.masked and policy.feasible is unmasked:  # as a log's solution, which knows no mask
        policy = replace(policy, feasible=source.feasible)
    return _Drawn(policy) if isinstance(source.domain.actions, Box) else policy.probabilities


@dataclass(frozen=True)
class _Drawn:
    """A solution's continuous actions. The states seed them, so that a run can be repeated."""

    solution: Solution

    def __call__(self, states: Array, t: int | None = None) -> Array:
        return self.solution.act(states, zlib.crc32(states.tobytes()), t=t)


def _returns(
    source: Simulated, backup: Given, count: int, seed: int, cluster: Ray | Local | None
) -> Array:
    if not isinstance(count, int | np.integer) or count < 30:
        raise SettingsError(f"episodes must be a whole number from 30 up; got {count!r}.")
    source.check()
    criterion, zero = source.domain.criterion, zero_q(AMPI(n=2), source.fitted.domain) * 0
    policy = Policy(zero, backup, hints=source.hints)
    periods = tuple(
        replace(policy, hints=source.hints.at(t)) for t in range(criterion.periods or 0)
    )
    steps = criterion.steps(
        _REST, _AVERAGED if criterion.average else _LONGEST if criterion.total else 10**9
    )
    with open_pool(cluster, source, [source.simulator.problem, backup.reference]) as pool:
        played = gather(Pooled(pool, Episodes(seed, count, periods or policy, steps, 0)))
    if criterion.total and played.left.any():
        raise ProblemError(
            f"With gamma=1, {source.name}'s episodes must end, but under this policy "
            f"{played.left.mean():.1%} of them go on for {steps:,} steps."
        )
    return played.returns


def _from_log(
    source: Logged, method: AMPI, starts: Any, seed: int, cluster: Ray | Local | None
) -> PolicyValue:
    """The error is the scatter of the same fit on separate parts of the log.

    The rows of an episode may be split: their Bellman residuals are uncorrelated.
    """
    log = source.log
    if log.n < _LEAST_ROWS:
        raise SettingsError(
            f"{log.name} has {log.n} rows. An uncertainty needs at least {_LEAST_ROWS}."
        )
    backup = for_log(method, log).backup
    assert isinstance(backup, Given)
    covered = _covered(source, backup)
    solution = solve(source, method, seed=seed, cluster=cluster)
    sampled = starts is None
    if sampled:
        starts = log.sample.states[:16384] if log.starts is None else log.starts
        starts = log.scale.inverse(starts) if log.scale else starts
    values = np.atleast_1d(solution.value(starts))
    same = {name: solution.settings[name] for name in ("kernel", "ridge", "basis")}
    parts = []
    for part in (source.part(k, _FOLDS, seed) for k in range(_FOLDS)):
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            fitted = solve(part, method.replace(n=part.rows, **same), seed=seed, cluster=cluster)
        parts.append(fitted.value(starts).mean())
    error = math.sqrt(np.var(parts, ddof=1) / _FOLDS + sampled * values.var() / len(values))
    # A choice without evidence may lead to any value, and the horizon gives it many chances.
    low, high = solution.policy.limits or (-math.inf, math.inf)
    mean, blind = float(values.mean()), min((1 - covered) * log.domain.criterion.length, 1.0)
    down, up = (blind * (mean - low), blind * (high - mean)) if blind else (0.0, 0.0)
    interval = (mean - _STUDENT * error - down, mean + _STUDENT * error + up)
    return PolicyValue(mean, error, interval, covered, solution)


def _covered(source: Logged, backup: Given) -> float:
    """The share of the policy's choices that have evidence, and lead to states that have some."""
    sample = source.log.sample.at(slice(16384))
    box, space = source.domain.states, source.domain.actions
    if isinstance(space, Box):
        chosen = classes(space, given.actions_within(backup, source.hints, sample.states))
        probs = np.eye(class_count(space))[chosen]
    else:
        probs = given.probabilities(backup, space, sample.states, None, None)
    known = 1.0
    if source.support:
        known = float(np.sum(probs * source.support.mask(sample.states))) / sample.n
    agrees = probs[np.arange(sample.n), classes(space, sample.actions)]
    leaves = (sample.discounts > 0) & ~box.among(sample.next_states, sample.states)
    covered = known * (1 - float(agrees @ leaves) / max(float(agrees.sum()), 1e-300))
    if covered < 0.99:
        warnings.warn(
            f"{source.name} holds no evidence about {1 - covered:.0%} of the policy's choices, or "
            "about where they lead, so the value is in part a guess. The interval is wider for "
            "that, but assumes that no rewards lie beyond the logged ones.",
            stacklevel=4,
        )
    return covered
