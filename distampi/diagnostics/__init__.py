"""How good a solution is, judged with the simulator alone. docs/diagnostics.md has the methods.

These are statistical statements, not proofs: a search can miss a narrow peak of the residual.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from distampi.assessment.comparison import Estimate
from distampi.assessment.players import shape_of
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, in_period
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.data.episodes import Played
from distampi.data.simulated import Simulated
from distampi.diagnostics import dual, loss, starts
from distampi.diagnostics.bounds import Bounds, bounds_of
from distampi.diagnostics.diagnosis import Diagnosis
from distampi.diagnostics.draws import Sampler
from distampi.diagnostics.error import beyond_noise, likely_error
from distampi.diagnostics.residual import Peaks, Search
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.starting import open_pool
from distampi.solutions.solution import Solution

__all__ = ["Diagnosis", "diagnose"]

#: The share of a solve's steps that its diagnosis takes, and the least and the usual most of them.
_SHARE, _LEAST, _MOST = 0.3, 200_000, 4_000_000
#: A stopping problem's takes that share of the solve's time instead, or so many seconds.
_SECONDS = 1.0
#: The shares of the steps for episodes, the return, the search, the long rollouts and the loss.
_EPISODES, _GAP, _SEARCH, _SUMS, _LOSS = 0.1, 0.15, 0.35, 0.1, 0.3
#: Rollouts stop where the rest has this weight, or after so many steps.
_REST, _LONGEST = 0.01, 1000
#: The most periods that are searched, and the steps from each pair that show the noise.
_PERIODS, _PILOT = 8, 4


def diagnose(
    problem: Any,
    solution: Solution,
    *,
    samples: int | None = None,
    seed: int = 0,
    cluster: Ray | Local | None = None,
) -> Diagnosis:
    """What a solution's policy earns, how much more could be earned, and how far Q is from Q*.

    `samples` is roughly the simulator steps to spend. Left out, it is a share of the solve's.
    """
    source = Simulated(problem)
    source.check()
    _require_match(source, solution)
    if samples is not None and samples < 10_000:
        raise SettingsError(f"diagnose needs at least 10,000 samples; got {samples}.")
    most = max(_MOST, 3 * solution.settings["n"])
    budget = samples or float(np.clip(_SHARE * solution.simulator_steps, _LEAST, most))
    code = [problem, solution.policy.reference]
    with open_pool(cluster, source, code, solution.device) as pool:
        return _Diagnoser(Sampler(source, pool, seed), solution, budget).diagnosis(
            timed=not samples
        )


def _require_match(source: Simulated, solution: Solution) -> None:
    ours, theirs = source.domain, solution.domain
    # A log's box and range of rewards are those of its rows, so they need not be the problem's.
    alike = (shape_of(ours), ours.criterion) == (shape_of(theirs), theirs.criterion)
    if ours != theirs and not (alike and not solution.simulator_steps):
        raise SettingsError(f"This solution is for {theirs}, but {source.name} has {ours}.")
    if theirs.horizon and not solution.periods:
        raise SettingsError(
            "A solution from a log with a horizon cannot be diagnosed. da.compare plays it."
        )


def _plain(policy: Policy) -> Policy:
    """The operator that the bounds are about. Mirror descent aims at the greedy one's Q*."""
    return replace(policy, backup=policy.backup.limit, earlier=None, limits=None, support=None)


class _Diagnoser:
    def __init__(self, sampler: Sampler, solution: Solution, budget: float) -> None:
        self._sampler, self._solution, self._budget = sampler, solution, budget
        self._started = time.perf_counter()
        self._source, self._criterion = sampler.source, sampler.source.domain.criterion
        self._own: Policies = solution.periods or solution.policy
        self._plain: Policies = tuple(map(_plain, solution.periods)) or _plain(solution.policy)
        self._steps = self._criterion.steps(_REST, _LONGEST)
        count = int(np.clip(_EPISODES * budget / self._steps, 64, 20_000))
        self._played: Played = sampler.episodes(self._own, count, self._steps)
        self._anywhere, t = self._source.pilot(1024, sampler.rng), in_period(self._plain, None).t
        self._pilot = sampler.means(self._plain, self._anywhere, _PILOT, sets=_PILOT, t=t)

    @cached_property
    def _noise(self) -> float:
        """The variance of one step's target, over the mean square residual."""
        policy, (targets, errors) = in_period(self._plain, None), self._pilot.of(1, 1, 0)
        history = self._solution.history.to_pylist()
        last = max(reversed(history), key=lambda row: row["samples"])  # the last fit at full size
        seen = beyond_noise(targets - policy.at(*self._anywhere[:2]) - (policy.gain or 0), errors)
        signal = max(seen, (2 * last["statistical_error"]) ** 2, 1e-300)
        return _PILOT * float(np.mean(errors**2)) / signal

    def _search(self) -> dict[int | None, Peaks]:
        sampler, visited, budget = self._sampler, self._played.visited, _SEARCH * self._budget
        if not isinstance(self._own, tuple):
            search = Search(sampler, self._plain, visited, None, None)
            return {None: search.peaks(budget, self._noise + 1)}
        reach: Sequence[Array | None] = [None] * (count := len(self._own))
        if self._source.steerable:  # Q was fitted only where paths can be
            paths = int(np.clip(_EPISODES * self._budget / count, 256, 8192))
            reach = sampler.reach(self._own, paths)
        found: dict[int | None, Peaks] = {}
        for t in (periods := np.unique(np.linspace(0, count - 1, _PERIODS, dtype=int)).tolist()):
            search = Search(sampler, self._plain, visited[visited[:, -1] == t, :-1], reach[t], t)
            found[t] = search.peaks(budget / len(periods), self._noise + 1)
        return found

    def _at_starts(self, bounds: Bounds, timed: bool) -> tuple[Estimate, float, float]:
        """The return, Q's claim, and an upper limit on V*."""
        first = self._solution.policy
        if first.gain is None:
            claim, plain = starts.claims(self._sampler, first, _plain(first))
        else:
            claim, plain = Estimate.around(first.gain, 0), Estimate.around(0, 0)
        gap = starts.gap(self._sampler, self._own, self._played, _GAP * self._budget)
        excess = bounds.excess if first.backup.improves else math.inf
        earned, upper = gap.plus(claim), min(plain.high + excess, bounds.high)
        if found := self._dual(excess, timed):
            own, best = (Estimate.of(each).plus(plain) for each in found)
            earned = own if first.backup.maximises and not first.support else earned
            upper = min(upper, best.high)
        return earned, claim.mean, max(upper, earned.mean)

    def _dual(self, excess: float, timed: bool) -> dual.Dual | None:
        """If it is `timed`, it is run again with as many steps as there is time for."""
        first, started = in_period(self._plain, None), time.perf_counter()
        wait = dual.waiting(self._source.domain, first, self._anywhere, self._pilot)
        if wait is None:
            return None
        run = partial(dual.dual, self._sampler, self._plain, wait, excess)
        found, now = run(self._budget), time.perf_counter()
        allowed = max(_SHARE * sum(self._solution.history["seconds"].to_pylist()), _SECONDS)
        times = (allowed - (now - self._started)) / (now - started)
        return run(self._budget * times) if found and timed and times > 2 else found

    def diagnosis(self, *, timed: bool) -> Diagnosis:
        periods, criterion, first = self._search(), self._criterion, self._solution.policy
        bounds = bounds_of(periods, criterion).with_bonuses(*first.bonus_range(), criterion)
        earned, claimed, upper = self._at_starts(bounds, timed)
        lost, mistakes = loss.estimate(
            self._sampler, self._own, self._plain, self._played, _LOSS * self._budget
        )
        # One better action cannot show what a policy that is stuck loses. V* is then taken to lie
        # halfway between its return and Q's claim.
        lost = min(max(lost, (claimed - earned.high) / 2, 0.0), upper - earned.mean)
        gain = first.gain or 0.0
        peaks = max(periods.values(), key=lambda each: np.abs(each.residuals[0] - gain).max())
        top = int((sizes := np.abs(peaks.residuals[0] - gain)).argmax())
        q = np.concatenate([each.q for each in periods.values()])
        bound = math.inf if criterion.average else bounds.on_error(q)
        estimate = max(float(sizes[top]), abs(claimed - earned.mean))
        return Diagnosis(
            policy_return=earned.mean,
            return_interval=(earned.low, earned.high),
            claimed_value=claimed,
            policy_loss_estimate=lost,
            upper_bound=upper,
            mistakes=mistakes,
            residual=float(sizes[top]),
            residual_error=float(peaks.residuals[1][top]),
            residual_state=peaks.pairs.states[top].tolist(),
            residual_action=peaks.pairs.actions[top].tolist(),
            error_estimate=min(
                self._likely_error(peaks) if criterion.discounted else estimate, bound
            ),
            error_bound=bound,
            policy_loss_bound=min(2 * bound + self._regret(), bounds.high - bounds.low),
            coverage=self._coverage(),
            simulator_steps=self._sampler.steps,
            domain=self._source.domain,
        )

    def _likely_error(self, peaks: Peaks) -> float:
        return likely_error(
            self._sampler,
            in_period(self._plain, None),
            peaks,
            self._anywhere,
            steps=self._steps,
            budget=_SUMS * self._budget,
            noise=self._noise,
            offset_noise=self._solution.history["level_error"][-1].as_py(),
        )

    def _regret(self) -> float:
        """How much of the best Q a policy gives away: mirror descent's, or one held to a log."""
        own, plain = replace(self._solution.policy, limits=None), in_period(self._plain, None)
        if plain.backup == own.backup and not own.support:
            return 0.0
        mask = self._source.feasible(states := self._anywhere.states)
        best, taken = (policy.choose(states, mask).decision for policy in (plain, own))
        each = np.abs(best.value - taken.value + (plain.backup != own.backup) * taken.bonus).max()
        return float(each) * self._criterion.length

    def _coverage(self) -> float:
        source, box = self._source, self._source.domain.states
        visited: Array = self._played.visited[::4, : box.dim]
        if source.uniform:
            return float(box.holds(visited).mean())
        return float(box.among(visited, source.simulator.states(8192, self._sampler.rng)).mean())
