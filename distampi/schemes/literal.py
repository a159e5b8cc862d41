"""The paper's iteration as printed: n fresh samples, one fit, and that fit is the next Q."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distampi.batch import Tally
from distampi.rkhs.basis import Fit
from distampi.schemes.base import Context, Scheme, State, rms
from distampi.solution import Status
from distampi.spaces import Array
from distampi.tuning import rules


@dataclass
class LiteralState(State):
    #: Q at the probes, one and two half-lives ago, and the iterations since the later mark.
    marks: list[Array] = field(default_factory=list)
    since: int = 0


class Literal(Scheme):
    centred = False
    state: LiteralState

    def __init__(self, context: Context, stored: dict[str, Any]) -> None:
        super().__init__(context, LiteralState(**stored))
        self.adopt(rules.completed(context.method, self.domain))

    @property
    def n(self) -> int:
        return self.context.method.n

    @property
    def status(self) -> Status:
        """Given K, it runs all K iterations. The test for convergence only reports."""
        state = self.state
        if state.iteration >= self.limit or (
            state.converged and not self.context.method.iterations
        ):
            return "converged" if state.converged else "iteration_limit"
        return "unfinished"

    def advance(self, fit: Fit, change: Array, tally: Tally) -> None:
        """Take the fit, and test for convergence.

        Over a half-life of γᵐᵏ, Q moves as far as it then has left to go. It has converged when
        that move is within the statistical error, or turns against the move before, as only
        noise does. Single steps must be as small as noise too, which rules out a cycle.
        """
        state = self.state
        state.q, state.since = fit.q, state.since + 1
        now = self.at_probes(fit.q)
        noise = fit.statistical_error + 1e-8 * rms(now)
        calm = rms(change) <= 4 * noise
        state.converged &= calm
        all_end = tally.terminated == tally.samples
        half_life = 0 if all_end else math.log(0.5) / math.log(self.domain.gamma)
        if state.since * self.evaluation.horizon < half_life:
            return
        if state.marks and calm:
            move = now - state.marks[-1]
            turned = len(state.marks) > 1 and np.mean(move * np.diff(state.marks, axis=0)) < 0
            state.converged |= bool(turned or rms(move) <= noise)
        state.marks, state.since = [*state.marks[-1:], now], 0
