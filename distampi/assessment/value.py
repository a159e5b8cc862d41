"""What a given policy is worth: by episodes in a simulator, or by fitting its Q to a log."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

from distampi.assessment import off_policy
from distampi.assessment.players import as_function, play, playable, playing, require_count
from distampi.bellman.backups import Given
from distampi.core.errors import SettingsError
from distampi.data.simulated import Simulated
from distampi.logs.source import Logged
from distampi.logs.transitions import Transitions
from distampi.method import AMPI
from distampi.runtime.clusters import Local, Ray
from distampi.solutions.solution import Solution
from distampi.solver.ampi import solve


@dataclass(frozen=True)
class PolicyValue:
    #: The mean discounted return from the starts, its standard error, and a 95% interval.
    value: float
    standard_error: float
    interval: tuple[float, float]
    #: The share of the policy's choices along its paths, discounted, that the log holds rows for.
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
    if isinstance(source, Transitions):
        return _from_log(source, policy, method, starts, seed=seed, cluster=cluster)
    if starts is not None:
        raise SettingsError(
            "`starts` is for logs. Give the problem initial_states(n, rng) instead."
        )
    data, count = Simulated(source), require_count("episodes", episodes, 30)
    with playing(data, [player := playable(policy, data)], cluster) as pool:
        returns = play(pool, data, player, count, seed).rewards
    mean, error = float(returns.mean()), float(returns.std(ddof=1)) / math.sqrt(count)
    solution = None
    if method:
        if data.masked and isinstance(policy, Solution):  # a log's solution knows no mask
            policy = replace(policy, feasible=data.feasible)
        method = method.replace(backup=Given(reference=as_function(policy)))
        solution = solve(source, method, seed=seed, cluster=cluster)
    return PolicyValue(mean, error, (mean - 1.96 * error, mean + 1.96 * error), 1.0, solution)


def _from_log(
    log: Transitions, policy: Any, method: AMPI | None, starts: Any, **how: Any
) -> PolicyValue:
    if not log.domain.criterion.discounted:
        raise SettingsError(
            f"From a log, a policy's value needs a discount, and this is {log.domain.criterion}."
        )
    method = method or AMPI(n=max(log.n, 2))
    value, error, down, up, covered, solution = off_policy.from_log(
        Logged(log.rescaled), policy, method, starts, **how
    )
    if covered < 0.99:
        warnings.warn(
            f"{log.name} has no support for {1 - covered:.0%} of the policy's choices, or "
            "about where they lead, so the value is in part a guess. The interval is wider for "
            "that, but assumes that no rewards lie beyond the logged ones.",
            stacklevel=3,
        )
    interval = value - 1.96 * error - down, value + 1.96 * error + up
    return PolicyValue(value, error, interval, covered, solution)
