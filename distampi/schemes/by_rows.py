"""The judge of a run on a log, whose policy cannot be tried out."""

import math
from dataclasses import replace

import numpy as np

from distampi.bellman.rollouts import act, values
from distampi.core.batch import Batch
from distampi.core.spaces import Array
from distampi.data.source import generator
from distampi.logs.source import Logged
from distampi.schemes import check, stages
from distampi.schemes.base import Run
from distampi.schemes.stages import ACCURATE, Score
from distampi.schemes.state import DefaultState
from distampi.schemes.verdict import Figures, Outcome, complaint, figures_of, finish, scored

#: The refits that show what the log's noise does to the claim.
REFITS = 4
#: The most rows that paths are pieced together from.
_PIECES = 16384


class ByHeldOutRows:
    """A stage's first iteration holds rows out. If they bear Q out, the stage goes on with all."""

    def __init__(self, run: Run, state: DefaultState) -> None:
        assert isinstance(run.source, Logged)
        self.run, self.state, self._source = run, state, run.source

    def __call__(self, outcome: Outcome) -> Figures:
        state, figures = self.state, {}
        if state.count == 1 and self._source.spare_rows:
            state.score = self._score(outcome)
            figures = figures_of(state.score.check)
        failed = state.score if state.score and not _passes(state.score) else None
        if failed and not state.stage and _belied(failed):  # other settings cannot mend noise
            state.begin_stage("the claim is off")
        elif outcome.draw.n == self._source.rows or state.count == stages.MOST:
            state.best, state.best_score = state.current, state.score
            figures |= finish(self.run, state, failed)
        return figures

    @property
    def complaint(self) -> str | None:
        score = self.state.best_score
        return complaint(self.run, score) if score and not _passes(score) else None

    def _score(self, outcome: Outcome) -> Score:
        """The gain over random actions is the sum of the advantages along their paths."""
        run, policy, starts = self.run, outcome.policy, self._source.starts
        found = check.by_held_out(run, policy, self._source.held_out(outcome.draw), starts)
        rows, rng = outcome.regression.rows.at(slice(_PIECES)), generator(run.seed, "paths")
        advantages = values(policy, rows.states, None) - policy.q(rows.states, rows.actions)
        gain = float(check.visits(run, None, rows, starts, rng) @ advantages)
        ranks = run.backup.ranks and gain > 0
        score = scored(run, self.state.stage, found, gain if ranks else math.inf, outcome)
        visits = check.visits(run, policy, rows, starts, rng)
        # The bootstrap cannot see a rare loss that the rows along the paths happen to lack.
        pooled = outcome.fit.noise * visits.sum() / math.sqrt(outcome.draw.n)
        doubt = max(self._doubt(outcome, rows, visits, rng), float(pooled))
        share = outcome.draw.n / self._source.rows  # more rows will be fitted
        return replace(score, noise=doubt * math.sqrt(share))

    def _doubt(
        self, outcome: Outcome, rows: Batch, visits: Array, rng: np.random.Generator
    ) -> float:
        """How far noise moves the claim, by a wild bootstrap.

        A fit to residuals with random signs is a draw of the noise in Q. Its sum along the paths
        is that in the claim. The policy also picks the actions that the noise favours, so the claim
        is too high by what Q plus a draw gains from the draw (a covariance penalty).
        """
        policy, fitted, sums = outcome.policy, replace(outcome.fit.q, limiter=None), []
        for _ in range(REFITS):
            noise = outcome.regression.noise(
                policy, outcome.fit.q, rng.choice([-1.0, 1.0], 2**16)
            ).q
            for q in fitted + noise, fitted - noise:
                taken = act(replace(policy, q=q, earlier=None), rows.states, None, rng)[0]
                sums.append(visits @ noise(rows.states, taken))
        up, down = np.reshape(sums, (REFITS, 2)).T / 2
        return float(abs(np.mean(up - down)) + np.sqrt(np.mean((up + down) ** 2)))


def _belied(score: Score) -> bool:
    return abs(score.check.gap) > ACCURATE * score.scale + 3 * score.check.error


def _passes(score: Score) -> bool:
    return score.noise <= ACCURATE * score.scale and not _belied(score)
