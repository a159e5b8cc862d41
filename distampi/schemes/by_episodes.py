"""The judge of a run on a simulator: it checks the policy, and says what the default does next."""

import math
from dataclasses import replace

import numpy as np

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array
from distampi.data.simulated import Simulated
from distampi.data.source import generator
from distampi.evaluation import Rollout
from distampi.schemes import check, growth, stages
from distampi.schemes.base import Run
from distampi.schemes.check import Check
from distampi.schemes.stages import ACCURATE, CLOSE, GAIN, Score
from distampi.schemes.state import Answer, DefaultState
from distampi.schemes.verdict import (
    Figures,
    Outcome,
    complaint,
    figures_of,
    finish,
    gain_over,
    scored,
)


class ByEpisodes:
    """The means that are checked play the same episodes, and the best is kept."""

    def __init__(self, run: Run, state: DefaultState) -> None:
        self.run, self.state = run, state

    def __call__(self, outcome: Outcome) -> Figures:
        run, state, last = self.run, self.state, self.state.score
        if not self._due:
            state.best = state.best if run.seconds else state.current
            return {}
        state.score = score = self._play(outcome)
        self._keep_best(score)
        assert state.best_score
        best, figures = state.best_score, figures_of(score.check)
        leaves = not (state.stage or last) and self._flawed(score)
        if not leaves and self._averages(score, last, outcome):
            return figures
        options = self._may_lengthen or state.follows or not state.stage
        may_go_on = options and state.stage + 1 < stages.MOST_STAGES
        if not (may_go_on and (leaves or self._may_gain(score) or not best.within(ACCURATE))):
            if not (grows := growth.may_grow(run)):  # or else the next round checks it again
                figures |= self._conclude(best, outcome)
            if (accurate := best.within(ACCURATE, 2 * grows)) or not may_go_on:
                return figures | finish(run, state, None if accurate else best)
        self._next_stage(score, outcome)
        return figures

    @property
    def complaint(self) -> str | None:
        score = self.state.best_score
        return complaint(self.run, score) if score and not score.within(ACCURATE) else None

    @property
    def _due(self) -> bool:
        """Between its first and last, a mean over the whole box is checked only in case time ends.

        After n has grown, one iteration is not yet better than the mean before it.
        """
        state = self.state
        if state.stage or not state.noisy or state.count >= stages.MOST or not state.best:
            return True
        return bool(self.run.seconds) and state.count in (2, 4)

    def _check(self, answer: Answer | None, count: int, round: int = 0) -> tuple[Check, Array]:
        policy = answer.policy(self.run) if answer else None
        return check.by_episodes(self.run, policy, count, noisy=self.state.noisy, round=round)

    def _play(self, outcome: Outcome) -> Score:
        """Score the stage's mean. If the number of episodes changes, the best plays again too."""
        run, state, rows = self.run, self.state, outcome.regression.rows
        if run.source.domain.average and not state.longest:
            # A relative value is a sum of rewards over about the time in which a path forgets.
            forgets = (rows.targets.std() + 1e-300) / (rows.rewards.std() + 1e-300)
            doublings = int(np.clip(np.log2(stages.FORGETTINGS * forgets), 8, 12))
            run.longest = state.longest = 2**doublings
        count = self._episodes()
        if run.backup.ranks and not state.random:
            # Their states keep a first policy that is stuck somewhere from being all that is seen.
            state.random, state.visited = self._check(None, check.episodes_for(run, 0))
        if count != state.episodes and state.best_score and run.backup.ranks:
            state.best_score = replace(state.best_score, check=self._check(state.best, count)[0])
        found, visited = self._check(state.current, count)
        score = scored(run, state.stage, found, gain_over(found, state.random), outcome)
        if run.source.domain.criterion.total and found.left > 0.5 and found.gap > found.stakes / 2:
            raise ProblemError(
                f"With gamma=1, {run.source.name}'s episodes must end, but a policy is paid for "
                f"{run.longest:,} steps on end and its total has no limit. Give a gamma below 1, a "
                "horizon, or average=True."
            )
        if not state.episodes:
            state.follows = run.backup.ranks and self._may_follow(score)
        if state.follows:
            rng = generator(run.seed, "visited", state.iteration)
            older = [] if state.visited is None else [rng.choice(state.visited, len(visited))]
            state.visited = np.vstack([visited, *older])
        state.episodes = count
        return score

    def _episodes(self) -> int:
        """On-policy means differ by little, so it takes more episodes to rank them."""
        run, state, n = self.run, self.state, self.run.n
        if not (state.on_policy and state.best_score):
            return check.episodes_for(run, n / 4)
        least, most = (check.episodes_for(run, times * n) for times in (2, 32))
        if state.episodes >= least and (state.stage, state.count) != (1, 1):
            return state.episodes
        return state.best_score.check.needs(2 * CLOSE * state.best_score.scale, least, most)

    def _may_follow(self, score: Score) -> bool:
        """Given starts, it does unless τ is given too. Without, only if Q on τ is inaccurate."""
        source = self.run.source
        assert isinstance(source, Simulated)
        if source.simulator.has("initial_states"):
            return source.steerable
        return not score.within(ACCURATE)

    def _keep_best(self, score: Score) -> None:
        state, best = self.state, self.state.best_score
        if best and self.run.backup.ranks:
            gain, error = score.gain(best)
            state.gained |= best.stage < score.stage and gain > GAIN * score.scale + error
            wins = score.beats(best, on_policy=state.on_policy, noisy=state.noisy)
        else:
            closer = not best or abs(score.check.gap) < abs(best.check.gap)
            wins = closer or bool(best and best.stage == score.stage)
        if wins:
            state.best, state.best_score = state.current, score

    def _flawed(self, score: Score) -> bool:
        """Whether the first stage is left at once, because averaging would not settle the matter.

        If samples may follow the policy they do, unless even a fit's whole error at every step
        would cost nothing.
        """
        if not self.state.follows:
            return self._may_lengthen and not score.within(CLOSE)
        criterion = self.run.source.domain.criterion
        at_stake = score.statistical_error * (1 if criterion.average else criterion.length)
        sure = self.state.noisy and at_stake < GAIN * score.scale
        return not (score.sound and (sure or self._perfect(score)))

    def _perfect(self, score: Score) -> bool:
        """Whether it earns all that the rewards allow."""
        limits = self.state.current.limits
        assert limits
        return score.within(CLOSE) and score.check.earned >= limits[1] - 1e-4 * score.scale

    def _averages(self, score: Score, last: Score | None, outcome: Outcome) -> bool:
        """Whether the stage goes on. Without noise, the first has nothing to average."""
        state = self.state
        if state.on_policy and self._perfect(score):
            return False
        if state.count > 1 and growth.hurries(self.run, outcome.seconds):
            return False
        if not state.stage or state.count >= stages.MOST:
            return state.noisy and state.count < stages.MOST
        if state.count < stages.FEWEST:
            return True
        if state.noisy:
            return True
        leads = self.run.backup.ranks and state.best_score is score
        return bool(leads and last and score.gain(last)[0] > GAIN * score.scale / 3)

    def _may_gain(self, score: Score) -> bool:
        """A stage that gained is followed by another, if there is anything left to mend."""
        open_ = self.state.follows or not score.within(CLOSE)
        return self.state.gained and open_ and not self._perfect(score)

    @property
    def _may_lengthen(self) -> bool:
        """In a game, players who are both frozen for many steps can cycle."""
        free = getattr(self.run.method.evaluation or Rollout(), "steps", 1) is None
        short = self.state.steps < stages.most_steps(self.run.source.domain.criterion)
        return free and short and not self.run.backup.plays_both_sides

    def _next_stage(self, score: Score, outcome: Outcome) -> None:
        """m steps leave γᵐ of a target to Q, so m grows with the gap between claim and return.

        Longer steps also add noise, but hardly to the gaps between paired actions. So with those
        it grows at least once, and until Q settles in a few fits.
        """
        state, close = self.state, score.within(CLOSE)
        factor = 1 if close else 2 if score.within(ACCURATE) else 4
        if outcome.policy.reads > 1 and state.follows and not state.stage:
            factor = 1  # one function has to learn small gaps, so first see what better states do
        elif outcome.draw.paired > 1:
            slow = 2 ** round(math.log2(max(outcome.fits / stages.FEW_FITS, 1)))
            factor = max(factor, slow, 1 if state.stage else 4)
        if self._may_lengthen:
            state.steps = min(
                factor * state.steps, stages.most_steps(self.run.source.domain.criterion)
            )
        state.begin_stage("the policy may still improve" if close else "the claim is off")

    def _conclude(self, score: Score, outcome: Outcome) -> Figures:
        """Check the best policy on fresh luck. Where no episode ends, that also sets Q's offset."""
        run, state = self.run, self.state
        criterion = run.source.domain.criterion
        steps = run.n * max(0.5 * criterion.length * criterion.discounted, 8)
        goal = (GAIN / 3 if criterion.average else 2 * CLOSE) * score.scale
        count = score.check.needs(goal, check.episodes_for(run, 0), check.episodes_for(run, steps))
        found, visited = self._check(state.best, count, state.iteration)
        score.check, figures = replace(found, returns=score.check.returns), figures_of(found)
        endless = criterion.discounted and outcome.regression.rows.discounts.all()
        # Only a gap that noise explains, so that the offset hides nothing.
        if endless and score.noise and score.within(0, 3):
            figures["level_error"] = self._mend_offset(score, visited, int(steps))
        score.noise = 0.0
        return figures

    def _mend_offset(self, score: Score, visited: Array, most: int) -> float:
        """Shift the best Q by its gap, as far as that is known. It returns the error that is left.

        The gap is measured again, with up to `most` steps, if those can halve that error.
        """
        run, state, best = self.run, self.state, self.state.best
        assert best
        policy, least = best.policy(run), max(run.n, 2048)
        found = check.by_residuals(run, policy, visited, least, state.iteration + 1)
        count = found.needs(2 * score.statistical_error, least, most)
        if found.variance / count < min(score.noise, found.error) ** 2 / 4:
            found = check.by_residuals(run, policy, visited, count, state.iteration + 2)
        trust = score.noise**2 / (score.noise**2 + found.error**2)
        state.best, shift = best.shifted(trust * found.gap), trust * found.gap
        score.check.claimed, score.check.gap = score.check.claimed + shift, score.check.gap - shift
        return math.sqrt(trust) * found.error
