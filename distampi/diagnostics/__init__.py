"""How good a solution is, judged with the simulator alone. docs/diagnostics.md has the methods.

These are statistical statements, not proofs: a search can miss a narrow peak of the residual.
"""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distampi.assessment.comparison import Estimate
from distampi.assessment.players import shape_of
from distampi.batch import Batch
from distampi.bellman.backups import Given, Greedy, MirrorDescent
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, act, in_period, values
from distampi.data.episodes import Played
from distampi.data.simulated import Simulated
from distampi.diagnostics import dual, loss
from distampi.diagnostics.bounds import Bounds, bounds_of
from distampi.diagnostics.diagnosis import Diagnosis
from distampi.diagnostics.draws import Sampler
from distampi.diagnostics.error import beyond_noise, likely_error
from distampi.diagnostics.residual import Peaks, Search
from distampi.errors import SettingsError
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import open_pool
from distampi.solution import Solution
from distampi.spaces import Array, Box

__all__ = ["Diagnosis", "diagnose"]

#: The share of a solve's steps that its diagnosis takes, and the least and the usual most of them.
_SHARE, _LEAST, _MOST = 0.3, 200_000, 4_000_000
#: A stopping problem's takes that share of the solve's time instead, or so many seconds.
_SECONDS = 1.0
#: The shares of the steps for episodes, the return, the search, the long rollouts and the loss.
_EPISODES, _GAP, _SEARCH, _SUMS, _LOSS = 0.1, 0.15, 0.35, 0.1, 0.3
#: Rollouts stop where the rest has this weight, or after so many steps.
_REST, _LONGEST = 0.01, 1000
#: The most periods that are searched, and the starts at which V is read.
_PERIODS, _STARTS = 8, 2**15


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
    code = [problem, getattr(solution.policy.backup, "reference", None)]
    with open_pool(cluster, source, code, solution.device) as pool:
        return _Diagnoser(Sampler(source, pool, seed), solution, budget).diagnosis(samples)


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
    plain = replace(policy, limits=None, support=None)
    mirrored = isinstance(plain.backup, MirrorDescent)
    return replace(plain, backup=Greedy(), earlier=None) if mirrored else plain


class _Starts(NamedTuple):
    """The return from the starts, Q's claim there, and an upper limit on V*."""

    earned: Estimate
    claimed: float
    upper: float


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
        self._anywhere = self._source.pilot(1024, sampler.rng)
        self._noise = self._noise_over_signal()

    def _noise_over_signal(self) -> float:
        """The variance of one step's target, over the mean square residual."""
        policy, pairs = in_period(self._plain, None), self._anywhere
        targets, errors = self._sampler.means(self._plain, pairs, 4, sets=4, t=policy.t).of(1, 1, 0)
        history = self._solution.history.to_pylist()
        last = max(reversed(history), key=lambda row: row["samples"])  # the last fit at full size
        seen = beyond_noise(targets - policy.at(*pairs[:2]) - (policy.gain or 0), errors)
        return (
            4 * float(np.mean(errors**2)) / max(seen, (2 * last["statistical_error"]) ** 2, 1e-300)
        )

    def _search(self) -> dict[int | None, Peaks]:
        last, visited, found = self._criterion.periods, self._played.visited, {}
        periods = (
            np.unique(np.linspace(0, last - 1, _PERIODS, dtype=int)).tolist() if last else [None]
        )
        reach = None
        if isinstance(self._own, tuple) and self._source.steerable:  # Q was fitted only there
            count = int(np.clip(_EPISODES * self._budget / len(self._own), 256, 8192))
            reach = self._sampler.reach(self._own, count)
        for t in periods:
            states = visited if t is None else visited[visited[:, -1] == t, :-1]
            search = Search(self._sampler, self._plain, states, reach[t or 0] if reach else None, t)
            found[t] = search.peaks(_SEARCH * self._budget / len(periods), self._noise + 1)
        return found

    def _widened(self, bounds: Bounds) -> Bounds:
        """The range of values, with a regulariser's bonuses."""
        down, up = self._solution.policy.bonus_range()
        length = 1 if self._criterion.average else self._criterion.length
        down, up = (
            x * (math.inf if self._criterion.total else length) if x else 0
            for x in (min(down, 0), max(up, 0))
        )
        return bounds._replace(low=bounds.low + down, high=bounds.high + up)

    def _starts(
        self, periods: dict[int | None, Peaks], bounds: Bounds, samples: int | None
    ) -> _Starts:
        sampler, first = self._sampler, self._solution.policy
        states = self._source.simulator.starts(
            _STARTS // (8 if isinstance(first.space, Box) else 1), sampler.rng
        )
        mask = self._source.feasible(states)
        claim, level = (
            Estimate.of(values(policy, states, mask))
            if first.gain is None
            else Estimate(gain, gain, gain)
            for policy, gain in ((first, first.gain or 0.0), (_plain(first), 0.0))
        )
        excess = math.inf if isinstance(first.backup, Given) else bounds.excess
        earned = self._gap().plus(claim)
        upper = min(level.high + excess, bounds.high)
        if found := self._dual(periods, excess, samples):
            own, best = (Estimate.of(each).plus(level) for each in found)
            earned, upper = earned if first.support else own, min(upper, best.high)
        return _Starts(earned, claim.mean, max(upper, earned.mean))

    def _gap(self) -> Estimate:
        """The return less the claim: by the episodes, or by the residuals of the states on them.

        Those states are taken to be worth no more than one for each episode.
        """
        played, policy, rng = self._played, self._own, self._sampler.rng
        direct, count = Estimate.of(played.gaps), min(len(played.gaps), 4096)
        if isinstance(policy, tuple):
            return direct
        states = rng.choice(played.visited, 4096)
        mask = self._source.feasible(states)
        pairs = Batch(states, act(policy, states, mask, rng)[0])
        targets = self._sampler.means(policy, pairs, _GAP * self._budget / pairs.n).of(1, 1, 0)[0]
        ours = (
            policy.at(*pairs[:2])
            + values(policy, states, mask)
            - values(replace(policy, limits=None), states, mask)
        )
        length = played.length(self._criterion)
        residuals = length * (targets - ours - (policy.gain or 0))
        mean, margin = float(residuals.mean()), 1.96 * float(residuals.std()) / math.sqrt(count)
        wide = direct.high - direct.mean
        if margin < wide and abs(mean - direct.mean) < 1.5 * wide:
            return Estimate(mean, mean - margin, mean + margin)
        return direct

    def _dual(
        self, periods: dict[int | None, Peaks], excess: float, samples: int | None
    ) -> dual.Dual | None:
        """Unless `samples` is given, it is run again with as many steps as there is time for."""
        if (wait := dual.waiting(self._sampler, self._plain, periods)) is None:
            return None
        started, run = (
            time.perf_counter(),
            partial(dual.dual, self._sampler, self._plain, wait, excess),
        )
        found, now = run(self._budget), time.perf_counter()
        allowed = max(_SHARE * sum(self._solution.history["seconds"].to_pylist()), _SECONDS)
        times = (allowed - (now - self._started)) / (now - started)
        return run(self._budget * times) if found and not samples and times > 2 else found

    def diagnosis(self, samples: int | None) -> Diagnosis:
        periods, sampler, gain = self._search(), self._sampler, self._solution.policy.gain or 0.0
        bounds = self._widened(bounds_of(periods, self._criterion))
        earned, claimed, upper = self._starts(periods, bounds, samples)
        lost = loss.estimate(sampler, self._own, self._plain, self._played, _LOSS * self._budget)
        peaks = max(periods.values(), key=lambda each: np.abs(each.residuals[0] - gain).max())
        residuals, errors = peaks.residuals
        top, span = int(np.abs(residuals - gain).argmax()), bounds.high - bounds.low
        q = np.concatenate([each.q for each in periods.values()])
        bound = bounds.error
        if not self._criterion.average:
            bound = min(bound, max(bounds.high - q.min(), q.max() - bounds.low))
        estimate = max(abs(residuals[top] - gain), abs(claimed - earned.mean))
        if self._criterion.discounted:
            estimate = self._likely_error(peaks)
        return Diagnosis(
            policy_return=earned.mean,
            return_interval=(earned.low, earned.high),
            claimed_value=claimed,
            policy_loss_estimate=min(
                max(lost.total, (claimed - earned.high) / 2, 0.0), upper - earned.mean
            ),
            upper_bound=upper,
            mistakes=lost.mistakes,
            residual=float(abs(residuals[top] - gain)),
            residual_error=float(errors[top]),
            residual_state=peaks.pairs.states[top].tolist(),
            residual_action=peaks.pairs.actions[top].tolist(),
            error_estimate=float(min(estimate, bound)),
            error_bound=float(bound),
            policy_loss_bound=float(min(2 * bound + self._regret(), span)),
            coverage=self._coverage(),
            simulator_steps=sampler.steps,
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
            level_noise=self._solution.history["level_error"][-1].as_py(),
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
