"""After each full-size iteration a judge checks the policy, and says what the default does next."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from distampi.bellman.backups import Given, Minimax
from distampi.data.simulated import Simulated
from distampi.data.source import Draw, generator
from distampi.evaluation import Rollout
from distampi.logs.source import MOST_HELD_OUT, Logged
from distampi.rkhs.basis import Fit
from distampi.schemes import check, stages
from distampi.schemes.base import Run
from distampi.schemes.check import Check
from distampi.schemes.stages import ACCURATE, CLOSE, GAIN, Score
from distampi.schemes.state import Answer, DefaultState
from distampi.spaces import Array

Figures = dict[str, Any]


def _score(run: Run, state: DefaultState, found: Check, fit: Fit, level_error: float) -> Score:
    """The scale is the policy's gain on random actions, if that is clear and below the stakes."""
    scale = found.stakes
    if random := state.random:
        gain = abs(found.earned - random.earned)
        if gain > 3 * math.hypot(found.error, random.error) + 1e-6 * scale:
            scale = min(gain, scale)
    scale += 1e-3 * float(run.at_probes(fit.q).std())
    noise = math.hypot(level_error, fit.statistical_error)
    return Score(found, state.stage, scale, noise, fit.statistical_error)


def _figures(found: Check) -> Figures:
    return {"claimed": found.claimed, "earned": found.earned}


def _finish(run: Run, state: DefaultState, failed: Score | None) -> Figures:
    state.status = "inaccurate" if failed else "converged"
    if not failed:
        return {}
    found, logged = failed.check, run.source.rows is not None
    repair = "Raise n. If only the returns matter, give `initial_states` and no `sample_states`."
    if logged:
        repair = "Log more rows where the policy goes; `coverage` shows what the log holds."
    elif abs(found.outside) > ACCURATE * failed.scale / 2:
        repair = (
            f"Its paths leave the box, where Q is off by {abs(found.outside):.3g} in all. Widen "
            "the box, or keep the states inside it."
        )
    elif run.source.steerable:
        repair = "Raise n. A thin wall or a sharp edge may be too fine for the basis."
    return {
        "reason": f"The check failed: Q claims {found.claimed:.4g} at the starts, and by "
        f"{'held-out rows' if logged else 'fresh episodes'} its policy earns {found.earned:.4g} ± "
        f"{2 * found.error:.2g}, where {ACCURATE * failed.scale:.2g} is allowed. {repair}"
    }


class ByHeldOutRows:
    """A stage's first iteration holds rows out. If they bear Q out, the stage goes on with all."""

    def __init__(self, run: Run, state: DefaultState) -> None:
        self.run, self.state = run, state

    def __call__(self, draw: Draw, fit: Fit, level_error: float, *, endless: bool) -> Figures:
        run, state, source, figures = self.run, self.state, self.run.source, {}
        assert isinstance(source, Logged)
        if state.count == 1 and source.spare_rows:
            rows, policy = source.held_out(draw), state.current.policy(run)
            found = check.by_held_out(run, policy, rows, source.starts)
            state.score, figures = _score(run, state, found, fit, 0.0), _figures(found)
        score = state.score
        # The claim is about as uncertain as a check by all of the rows would be.
        share = math.sqrt(min(source.spare_rows, MOST_HELD_OUT) / draw.n)
        unsure = score and share * score.check.error > ACCURATE * score.scale
        failed = score if score and (unsure or not score.within(ACCURATE, 3)) else None
        if failed and not state.stage:
            state.begin_stage("the claim is off")
        elif draw.n == source.rows or state.count == stages.MOST:
            figures |= _finish(run, state, failed)
        return figures


class ByEpisodes:
    """Every mean plays the same episodes, and the best is kept."""

    def __init__(self, run: Run, state: DefaultState) -> None:
        self.run, self.state = run, state
        #: Only a lone player's returns rank policies.
        self._ranks = not isinstance(run.backup, Given | Minimax)

    def __call__(self, draw: Draw, fit: Fit, level_error: float, *, endless: bool) -> Figures:
        run, state, last = self.run, self.state, self.state.score
        score, visited = self._play(fit, level_error)
        state.score, figures = score, _figures(score.check)
        self._keep_best(score)
        if state.follows:
            rng = generator(run.seed, "visited", state.iteration)
            older = [] if state.visited is None else [rng.choice(state.visited, len(visited))]
            state.visited = np.vstack([visited, *older])
        assert state.current.limits
        assert state.best_score
        best, close = state.best_score, score.within(CLOSE)
        perfect = close and score.check.earned >= state.current.limits[1] - 1e-4 * score.scale

        # The first stage is left at once if averaging would not mend it.
        flawed = not score.sound if state.follows else self._may_lengthen and not close
        leaves = (state.stage, state.count) == (0, 1) and flawed
        if not (leaves or (perfect and state.on_policy)) and self._averages(score, last):
            return figures
        may_gain = state.gained or (state.follows and not state.stage)
        promising = leaves or (may_gain and not perfect and (state.follows or not close))
        options = self._may_lengthen or state.follows or not state.stage
        may_go_on = options and state.stage + 1 < stages.MOST_STAGES
        if not (may_go_on and (promising or not best.within(ACCURATE))):
            figures |= self._conclude(best, endless)
            if (accurate := best.within(ACCURATE, 0)) or not may_go_on:
                return figures | _finish(run, state, None if accurate else best)
        self._next_stage(score)
        return figures

    def _check(self, answer: Answer | None, count: int, round: int = 0) -> tuple[Check, Array]:
        policy = answer.policy(self.run) if answer else None
        return check.by_episodes(self.run, policy, count, noisy=self.state.noisy, round=round)

    def _play(self, fit: Fit, level_error: float) -> tuple[Score, Array]:
        """The first check finds how many episodes it takes to rank on-policy means."""
        run, state, n = self.run, self.state, self.run.method.n
        count = state.episodes or check.episodes_for(run, n / 4)
        if self._ranks and not state.random:
            state.random = self._check(None, check.episodes_for(run, 0))[0]
        found, visited = self._check(state.current, count)
        score = _score(run, state, found, fit, level_error)
        if not state.episodes:
            state.follows, state.episodes = self._ranks and self._may_follow(score), count
            if state.follows:
                least, most = (check.episodes_for(run, times * n) for times in (2, 32))
                state.episodes = found.needs(2 * CLOSE * score.scale, least, most)
        return (score, visited) if state.episodes == count else self._play(fit, level_error)

    def _may_follow(self, score: Score) -> bool:
        """Given starts, it does unless τ is given too. Without, only if Q on τ is inaccurate."""
        source = self.run.source
        assert isinstance(source, Simulated)
        if source.simulator.has("initial_states"):
            return source.steerable
        return not score.within(ACCURATE)

    def _keep_best(self, score: Score) -> None:
        state, best = self.state, self.state.best_score
        if best and self._ranks:
            gain, error = score.gain(best)
            state.gained |= best.stage < score.stage and gain > GAIN * score.scale + error
            wins = score.beats(best, on_policy=state.on_policy)
        else:
            closer = not best or abs(score.check.gap) < abs(best.check.gap)
            wins = closer or bool(best and best.stage == score.stage)
        if wins:
            state.best, state.best_score = state.current, score

    def _averages(self, score: Score, last: Score | None) -> bool:
        """Whether the stage goes on. Without noise, the first has nothing to average."""
        state = self.state
        if not state.stage or state.count >= stages.MOST:
            return state.noisy and state.count < stages.MOST
        if state.count < stages.FEWEST:
            return True
        assert state.best_score
        if state.noisy:
            return state.best_score.stage > 0 or not state.best_score.sound
        leads = self._ranks and state.best_score is score
        return bool(leads and last and score.gain(last)[0] > GAIN * score.scale / 3)

    @property
    def _may_lengthen(self) -> bool:
        """In a game, players who are both frozen for many steps can cycle."""
        free = getattr(self.run.method.evaluation or Rollout(), "steps", 1) is None
        short = self.state.steps < stages.most_steps(self.run.source.domain.gamma)
        return free and short and not isinstance(self.run.backup, Minimax)

    def _next_stage(self, score: Score) -> None:
        """m steps leave γᵐ of a target to Q, so m grows with the gap between claim and return."""
        state, close = self.state, score.within(CLOSE)
        factor = 4 if not state.stage or not score.within(ACCURATE) else 1 if close else 2
        if self._may_lengthen:
            state.steps = min(factor * state.steps, stages.most_steps(self.run.source.domain.gamma))
        state.begin_stage("the policy may still improve" if close else "the claim is off")

    def _conclude(self, score: Score, endless: bool) -> Figures:
        """Check the best policy on fresh luck. Where no episode ends, that also sets Q's offset."""
        run, state, best = self.run, self.state, self.state.best
        assert best
        goal = min(CLOSE * score.scale, 2 * score.statistical_error if endless else math.inf)
        most = check.episodes_for(run, run.method.n * max(0.5 / (1 - run.source.domain.gamma), 8))
        count = score.check.needs(goal, check.episodes_for(run, 0), most)
        found = self._check(best, count, state.iteration)[0]
        score.check, figures = replace(found, returns=score.check.returns), _figures(found)
        # Only a gap that noise explains, so that the offset hides nothing.
        if endless and score.noise and score.within(0, 3):
            trust = score.noise**2 / (score.noise**2 + found.error**2)
            state.best, shift = best.shifted(trust * found.gap), trust * found.gap
            score.check.claimed, score.check.gap = found.claimed + shift, found.gap - shift
            figures["level_error"] = math.sqrt(trust) * found.error
        score.noise = 0.0
        return figures
