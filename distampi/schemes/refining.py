"""The default where the basis limits the error: turns, until another is not worth its cost.

Rollouts judge each turn's result. If the problem says where episodes start, later turns sample
where the policy goes, and the best returns pick the answer.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import values, with_targets
from distampi.data import episodes
from distampi.data.simulated import Simulated
from distampi.data.source import generator
from distampi.method import AMPI
from distampi.runtime.pool import Pooled
from distampi.schemes.averaging import joined_mean
from distampi.schemes.base import Context
from distampi.schemes.contest import Contest, Goal
from distampi.schemes.turns import Turns, TurnState
from distampi.solution import Status
from distampi.spaces import Array

_EPISODES, _ANCHORS = 512, 16384
#: The focused turns that are averaged. Each has other centres, and so other errors.
_MEMBERS = 6
#: The long rollouts that check a turn, the weight that they leave to Q, and the share of its spread
#: by which they may differ from it.
_CHECKS, _LEFT, _BELIED = 256, 0.1, 0.1
#: Q is flat within this share of its range from its limit.
_FLAT = 0.01


@dataclass
class RefiningState(TurnState):
    finished: bool = False


class Refining(Turns):
    state: RefiningState

    def __init__(self, context: Context, stored: dict[str, Any]) -> None:
        super().__init__(context, RefiningState(**stored))
        self._contest = Contest(**self.state.contest)

    @property
    def status(self) -> Status:
        if self.state.finished or self.state.iteration >= self.limit:
            return "converged" if self._contest.settled else "iteration_limit"
        return "unfinished"

    @property
    def answer(self) -> Policy:
        return self.policy_of(self._contest.q or self.start)

    @property
    def reported(self) -> AMPI:
        return self.used.replace(**self._contest.settings)

    def _enter(self, settled: bool) -> None:
        state, method = self.state, self.context.method
        if state.centers is not None and getattr(method.basis, "centers", None) is None:
            state.members = [*state.members[1 - _MEMBERS :], self.start]
            state.q = joined_mean(state.members)
        gaps = None if self.context.source.rows else self._check()
        scores: Array | None
        if self._steers:
            scores, ceiling = self._play(), self._limits[1]
        else:
            scores, ceiling = (None if gaps is None else -np.abs(gaps)), 0.0
        # Where no episode ends, a constant in the rewards must change nothing.
        endless = self._steers and not state.ends
        origin = state.rewards[1] / (1 - self.domain.gamma) if endless else 0.0
        goal = Goal(ceiling, state.flat, origin)
        goes_on = self._contest.enter(self.start, self.used, settled, scores, goal)
        if goes_on and not self._steers:
            goes_on = gaps is not None and self._lengthen(gaps)
        state.contest, state.finished = vars(self._contest), not goes_on
        if goes_on:
            self._begin_turn(0)

    def _play(self) -> Array:
        """The policy's returns. The next turn samples near the states that it visits."""
        state, (_, source, pool, seed) = self.state, self.context
        steps = episodes.horizon(self.domain.gamma, 0.001)
        samples = Pooled(pool, episodes.Episodes(seed, _EPISODES, self.policy, steps, _ANCHORS))
        returns, visited = episodes.gather(samples)
        self.extra_steps += samples.ledger.tally.steps
        if not state.contest:  # a focus would show nothing where Q is flat at its limit
            assert isinstance(source, Simulated)
            starts = source.simulator.states(64, generator(seed, "starts"), "initial_states")
            expected = np.median(values(self.policy, starts, source.feasible(starts)))
            state.flat = bool(self._limits[1] - expected <= _FLAT * np.ptp(self._limits))
        if state.flat:
            return returns
        known = visited if state.anchors is None else np.vstack([state.anchors, visited])
        state.anchors = generator(seed, "anchors", state.turn).permutation(known)[: 2 * _ANCHORS]
        return returns

    def _check(self) -> Array:
        """What long rollouts earn beyond Q. Where no episode ends, they also set its level."""
        state, (_, source, _, seed) = self.state, self.context
        assert isinstance(source, Simulated)
        pairs, policy = (
            self._tuner.sketch.at(slice(_CHECKS)),
            replace(self.policy, limits=None, ceiling=None),
        )
        steps = episodes.horizon(self.domain.gamma, _LEFT)
        batch, tally = source.follow(pairs, generator(seed, "level"), policy, steps)
        gaps = with_targets(batch, policy, source.feasible).targets - policy.q(*pairs[:2])
        self.extra_steps += tally.steps
        if state.ends:
            return gaps
        shift = float(gaps.mean()) / (1 - float(batch.discounts.mean()))
        state.level_error = float(gaps.std()) / math.sqrt(len(gaps)) / (1 - _LEFT)
        if abs(shift) > 2 * state.level_error:
            state.q = replace(self.start, offset=self.start.offset + shift)
        return gaps - gaps.mean()

    def _lengthen(self, gaps: Array) -> bool:
        """Raise m if the rollouts belie Q. Say whether it did.

        A fit overshoots beside a cliff, the policy stays there, and each fit adds that again.
        """
        spread, steps = self.at_probes(self.start).std(), int(self.evaluation.horizon)
        if np.abs(gaps).mean() <= _BELIED * spread or steps >= self._most_steps:
            return False
        self.state.least_steps = 4 * steps
        return True
