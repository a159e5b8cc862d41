"""Backward induction over a finite horizon. An iteration is one sweep, from the last period back.

Each period has one regression on fresh samples. With `initial_states` those lie where paths can be:
at first under random actions, and then mostly under the best policy so far.
"""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

from distampi.bellman.policy import Policy
from distampi.core.spaces import Array
from distampi.data.design import Design, paired_actions
from distampi.data.paths import Paths, by_period
from distampi.data.simulated import Simulated
from distampi.data.source import Draw
from distampi.data.viewed import Viewed
from distampi.evaluation import Rollout
from distampi.method import Settings
from distampi.rkhs.basis import Fit
from distampi.runtime.pool import Ledger
from distampi.schemes import check, growth, stages
from distampi.schemes.base import Iteration, Run
from distampi.schemes.check import Check
from distampi.schemes.choosing import choose
from distampi.schemes.regression import Regression
from distampi.schemes.stages import ACCURATE, GAIN, Score
from distampi.schemes.state import Answer
from distampi.schemes.verdict import Figures, complaint, figures_of, gain_over, scale_of
from distampi.solutions.solution import Status
from distampi.tuning import rules, selection
from distampi.tuning.building import zero_q
from distampi.tuning.selection import Prior

#: Q is smoother further from the end, so settings are chosen anew at so many times the distance.
FURTHER = 4
#: They are also chosen anew once the residuals' share of the targets has grown so many times.
WORSE = 2
#: The samples of a first sweep that only finds the paths, or the cost, of a larger one.
_FIRST = 4096
#: The most paths, and the most numbers in all of their states.
_PATHS, _NUMBERS = 2**15, 2**24


@dataclass
class BackwardState:
    iteration: int = 0
    status: Status = "unfinished"
    noisy: bool = False
    #: The next sweep's samples for each period, and why it is made.
    n: int = 0
    reason: str | None = "start"
    #: The best sweep, period by period, and its check. The checks have so many episodes.
    best: list[Answer] = field(default_factory=list)
    best_score: Score | None = None
    episodes: int = 0
    random: Check | None = None
    #: The sweeps with all n samples.
    full: int = 0
    #: What the search found, by the period, so that later sweeps need none.
    priors: dict[str, dict[str, Any]] = field(default_factory=dict)


class Backward:
    iterations_left = 1

    def __init__(self, run: Run, state: BackwardState) -> None:
        source = run.source
        assert isinstance(source, Simulated)
        self.run, self.state, self._source = run, state, source
        self._periods = source.domain.horizon or 1
        state.status = "unfinished"  # it may have been given more time
        if not state.n:
            most, several = run.method.n or math.inf, source.steerable or run.seconds
            first = max(_FIRST, selection.pilot_size(run.fitted.domain, 2**62) // 2)
            if run.seconds:
                first = min(first, growth.affordable(run, self._periods / 20))
            state.n = run.n = int(min(first, most) if several else most)
            state.noisy = any(map(run.has_noise, {0, self._periods // 2, self._periods - 1}))

    @property
    def status(self) -> Status:
        return self.run.limited(self.state.status, self.state.iteration)

    @property
    def complaint(self) -> str | None:
        score = self.state.best_score
        return complaint(self.run, score) if score and not score.within(ACCURATE) else None

    @property
    def answer(self) -> tuple[tuple[Policy, ...], Settings]:
        return self._policies(self.state.best), self.state.best[0].used(self.run)

    def _policies(self, answers: list[Answer]) -> tuple[Policy, ...]:
        return tuple(answer.policy(self.run, t) for t, answer in enumerate(answers))

    def iterate(self) -> Iteration:
        run, state, started = self.run, self.state, time.perf_counter()
        run.n, paths = state.n, self._paths()
        if paths:
            run.fitted = Viewed(self._source.simulator, paths)
        answers, regression, fit, level_error = self._sweep(paths)
        state.iteration += 1
        figures: Figures = {"phase": "on paths" if paths else "whole box", "reason": state.reason}
        figures |= self._judge(answers, fit, level_error, time.perf_counter() - started)
        figures |= {"fits": self._periods, "level_error": level_error}
        return Iteration(regression.samples.ledger, 1, regression.basis, fit, figures)

    def _paths(self) -> list[Array] | None:
        run, dim = self.run, self._source.domain.states.dim
        if not self._source.steerable:
            return None
        count = max(256, min(run.n // 2, _PATHS, _NUMBERS // (self._periods * dim)))
        draw = Paths(
            run.seed, self.state.iteration, count, self._policies(self.state.best), run.small(count)
        )
        return by_period(run.samples(draw), self._periods)

    def _sweep(self, paths: list[Array] | None) -> tuple[list[Answer], Regression, Fit, float]:
        """Also the first period's regression and fit, and the noise in the offset of its Q."""
        run, state, answers = self.run, self.state, []
        following = run.policy(zero_q(run.method, run.fitted.domain), t=self._periods)
        kernel, last = rules.kernel(run.method.kernel, run.fitted.domain), None
        due, misfit, variance = 1, math.inf, 0.0
        for distance, t in enumerate(reversed(range(self._periods)), 1):
            draw = self._draw(t, paths[t] if paths else None, run.lengths(kernel))
            share = last.share if last else 1.0
            regression = Regression(run, draw, following, kernel, None, share, t, once=True)
            stored, fit, spread = state.priors.get(str(t)), None, regression.rows.targets.std()
            if last and distance < due and not stored:
                regression.follow(last)
                fit = regression.solve()
            if not fit or fit.noise > WORSE * misfit * spread:
                prior, fit = self._anew(
                    regression, Prior.of(stored, run.method.kernel) if stored else None
                )
                due = distance * FURTHER if prior.searched else distance + 1
                state.priors = state.priors | {str(t): prior.plain()}
                misfit = fit.noise / (spread or 1) + 1e-6
            following, kernel = run.policy(fit.q, t=t), regression.settings.kernel
            answers.append(Answer.of(following, regression.settings))
            last, run.ledgers = regression, [Ledger.total(run.ledgers)]
            variance = run.offset_noise(fit, draw.n) ** 2 + run.source.domain.gamma**2 * variance
        assert fit
        return answers[::-1], regression, fit, math.sqrt(variance)

    def _anew(self, regression: Regression, stored: Prior | None) -> tuple[Prior, Fit]:
        """Choose and solve. If that shows a jump, the search is repeated with its weights."""
        regression.local.unweigh()
        for _ in range(2):
            prior = choose(self.run, regression, Rollout(steps=1), prior=stored)
            fit = regression.solve()
            if stored or not regression.local.jumps:
                break
        return prior, fit

    def _draw(self, t: int, visited: Array | None, lengths: Array) -> Draw:
        run, state = self.run, self.state
        which = run.seed, state.iteration * self._periods + t, run.n
        paired = paired_actions(self._source.simulator, run.n)
        after = 0 if run.quasi_random else None
        policy = state.best[t].policy(run, t) if state.best else None
        return Design(
            *which, paired, policy, 1, visited, state.noisy, after, lengths, t, run.small(run.n)
        )

    def _judge(
        self, answers: list[Answer], fit: Fit, level_error: float, seconds: float
    ) -> Figures:
        """A later sweep has more samples or better paths, so it wins unless it is clearly worse."""
        run, state, best = self.run, self.state, self.state.best_score

        def played(sweep: list[Answer], count: int) -> Check:
            policies = self._policies(sweep) or None
            return check.by_episodes(run, policies, count, noisy=state.noisy)[0]

        count = check.episodes_for(run, self._periods * run.n / 4)
        if run.backup.ranks and not state.random:
            state.random = played([], check.episodes_for(run, 0))
        if best and count != state.episodes:
            best = replace(best, check=played(state.best, count))
        found = played(answers, count)
        scale = scale_of(run, found, gain_over(found, state.random), fit)
        score = Score(found, 0, scale, level_error, fit.statistical_error)
        gain, error = score.gain(best) if best and run.backup.ranks else (0.0, 0.0)
        moved = abs(found.claimed - best.check.claimed) / scale if best else math.inf
        if not (best and run.backup.ranks) or score.beats(best, on_policy=False, noisy=state.noisy):
            state.best, best = answers, score
        state.best_score, state.episodes = best, count
        state.full += run.n == run.method.n
        gained = gain > GAIN * scale + error or not best.within(ACCURATE) or state.iteration == 1
        follows = self._source.steerable or self._source.hints.has("afterstate")
        if (n := growth.next_sweep(run, seconds, moved)) > run.n:
            state.n, state.reason = n, "more samples"
        elif follows and gained and 0 < state.full < stages.MOST_STAGES:
            state.reason = "the samples may still improve"
        else:
            ended: Status = "converged" if state.full or not n else "time_limit"
            state.status = "inaccurate" if self.complaint and ended == "converged" else ended
            return figures_of(best.check) | {"reason": self.complaint}
        return figures_of(found)
