"""The default method. docs/algorithm.md has its pseudocode, its sources and its constants.

An iteration draws one set of samples, and fits Q to it until Q settles. The iterations of a stage
share their settings, and are averaged. A judge checks each mean, and says what comes next.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from distampi.bellman.policy import Policy
from distampi.core.errors import ProblemError
from distampi.data.design import Design, paired_actions
from distampi.data.simulated import Simulated
from distampi.data.source import Draw
from distampi.evaluation import Evaluation, Rollout
from distampi.logs.source import Logged
from distampi.method import Settings
from distampi.rkhs.function import QFunction
from distampi.rkhs.kernels import Kernel
from distampi.schemes import growth, stages
from distampi.schemes.admission import admitted
from distampi.schemes.base import Iteration, Run
from distampi.schemes.by_episodes import ByEpisodes
from distampi.schemes.by_rows import ByHeldOutRows
from distampi.schemes.choosing import choose
from distampi.schemes.fixed_point import settle
from distampi.schemes.limits import value_limits
from distampi.schemes.regression import Regression
from distampi.schemes.state import Answer, DefaultState
from distampi.schemes.verdict import Outcome
from distampi.solutions.solution import Status
from distampi.tuning import rules, selection


class Default:
    def __init__(self, run: Run, state: DefaultState) -> None:
        self.run, self.state = run, state
        state.n = run.n = n = state.n or growth.first_size(run)
        self._given = run.method.evaluation or Rollout()
        self._warm_up = stages.warm_up(n, selection.pilot_size(run.fitted.domain, n))
        if self._given.horizon > 1:  # as when m is chosen, long steps start from a full-size Q
            self._warm_up.append(n)
        self._judge = (ByHeldOutRows if run.source.rows else ByEpisodes)(run, state)
        if not state.current.settings:
            state.stage, state.noisy = -len(self._warm_up), run.has_noise()

    @property
    def status(self) -> Status:
        return self.run.limited(self.state.status, self.state.iteration)

    @property
    def iterations_left(self) -> int:
        state = self.state
        each = 2 if self.run.n == self.run.source.rows else stages.MOST if state.noisy else 1
        return max(-state.stage, 0) + max(each - state.count, 1)

    @property
    def complaint(self) -> str | None:
        return self._judge.complaint

    @property
    def answer(self) -> tuple[Policy, Settings]:
        answer, score = self.state.best or self.state.current, self.state.best_score
        if score and answer.gain is not None:  # as far as the check clearly knows better
            gap, error = score.check.gap, score.check.error
            trust = max(0, 1 - error**2 / (gap**2 or 1))
            answer = replace(answer, gain=answer.gain + trust * gap)
        return answer.policy(self.run), answer.used(self.run)

    def iterate(self) -> Iteration:
        run, state, evaluation = self.run, self.state, self._evaluation
        run.n, run.longest = state.n, state.longest or run.longest
        before, steps = state.current.policy(run), evaluation.rollout_steps
        phase, reason, left = self._phase, state.reason, run.budget.left

        draw = self._draw(before, steps)
        regression = self._regression(draw, before, evaluation)
        domain, rows = run.source.domain, regression.rows
        if domain.criterion.total and not state.iteration and rows.discounts.all():
            raise ProblemError(
                f"With gamma=1, {run.source.name}'s episodes must end, but none of {rows.n:,} "
                "steps ended one. Give a gamma below 1, a horizon, or average=True."
            )
        limits = value_limits(domain, before, rows, regression.local, state.rewards)
        start = replace(before, limits=limits)
        if run.common and state.current.q:
            start = replace(start, support=admitted(run.common, before, rows))
        if self._mixes and isinstance(start.q, QFunction):
            earlier = start.earlier and regression.carried(start.earlier)
            start = replace(start, q=regression.start_at(start.q), earlier=earlier)
        policy, fit, fits = settle(
            regression.fit,
            start,
            rows,
            run.source.feasible,
            steps=evaluation.horizon,
            repeats=regression.repeats,
            average=domain.average,
        )

        state.iteration, state.count, state.reason = state.iteration + 1, state.count + 1, None
        q, gain, tally = policy.q, policy.gain, regression.samples.ledger.tally
        assert isinstance(q, QFunction)
        if state.count > 1 and draw.n != run.source.rows and state.current.q:
            q = regression.averaged(q, state.current.q, state.count)
            if gain is not None and (earlier_gain := state.current.gain) is not None:
                gain += (earlier_gain - gain) * (1 - 1 / state.count)
        state.current = Answer.of(replace(policy, q=q, gain=gain), regression.settings)
        seen = [*state.rewards, tally.lowest_reward, tally.highest_reward]
        state.rewards = [min(seen), max(seen)]
        independent = min(state.count * draw.n, run.source.population(draw.n))
        leak = (
            steps
            if domain.average
            else max(1 - float(rows.discounts.mean()), 1 / rows.n if domain.gamma == 1 else 0)
        )
        level_error = run.offset_noise(fit, independent) / leak

        figures: dict[str, Any] = {"phase": phase, "reason": reason, "level_error": level_error}
        if state.stage < 0:
            first = state.stage == -len(self._warm_up)
            state.begin_stage("Q has a shape" if first else "more samples")
        else:
            seconds = left - run.budget.left if run.seconds else 0.0
            figures |= self._judge(
                Outcome(draw, regression, policy, fit, level_error, fits, seconds)
            )
            if state.status != "unfinished":
                growth.grow(run, state, seconds)
        change = float(np.abs(run.at_probes(policy.q) - run.at_probes(before.q)).max())
        figures |= {"fits": fits, "change": change}
        ledger = regression.samples.ledger
        return Iteration(ledger, evaluation.horizon, regression.basis, fit, figures)

    @property
    def _phase(self) -> str:
        if self.state.stage < 0:
            return "warm-up"
        return "on-policy" if self.state.on_policy else "whole box"

    @property
    def _evaluation(self) -> Evaluation:
        """The warm-up is value iteration, whatever follows it."""
        if self.state.stage < 0:
            return Rollout(steps=1)
        free = getattr(self._given, "steps", 1) is None
        return self._given.replace(steps=self.state.steps) if free else self._given

    @property
    def _kernel(self) -> Kernel:
        """That of the last iteration."""
        run, current = self.run, self.state.current
        first = rules.kernel(run.method.kernel, run.fitted.domain)
        return current.used(run).kernel if current.settings else first

    @property
    def _mixes(self) -> bool:
        """Whether fits are mixed with earlier functions, which must then be of their basis."""
        return self.run.backup.accumulates or self._evaluation.horizon == math.inf

    def _draw(self, policy: Policy, steps: int) -> Draw:
        run, state, source = self.run, self.state, self.run.source
        n = self._warm_up[state.stage] if state.stage < 0 else run.n
        if isinstance(source, Simulated):
            # LSTD and BRM correct for noise that is independent from row to row.
            paired = paired_actions(source.simulator, n) if self._evaluation.one_pass else 1
            visited = state.visited if state.on_policy else None
            after = state.count if run.quasi_random else None
            which, lengths = (run.seed, state.iteration, n, paired), run.lengths(self._kernel)
            return Design(
                *which, policy, steps, visited, state.noisy, after, lengths, None, run.small(n)
            )
        assert isinstance(source, Logged)
        if state.stage >= 0 and not state.count:  # the check needs rows of its own
            n = min(n, source.rows - source.spare_rows)
        return source.draw(run.seed, state.iteration, n, policy, steps)

    def _regression(self, draw: Draw, policy: Policy, evaluation: Evaluation) -> Regression:
        """A stage's first iteration chooses its settings. On-policy, each has new centres.

        Their mean then has them all, which is too slow where one decision reads Q at many points.
        """
        run, state, on_policy = self.run, self.state, self.state.on_policy
        last = state.current.used(run) if state.current.settings else None
        archive = run.archive(state.iteration, evaluation.rollout_steps)
        regression = Regression(run, draw, policy, self._kernel, archive, state.share)
        if not (last and state.count):
            choose(
                run,
                regression,
                evaluation,
                first=not last,
                full=state.stage >= 0,
                on_policy=on_policy,
            )
            state.share = regression.share
            return regression
        centers = getattr(getattr(policy.q, "features", None), "centers", None)
        moves = on_policy and not self._mixes and policy.reads == 1
        regression.adopt(last, on_policy=on_policy, centers=None if moves else centers)
        return regression
