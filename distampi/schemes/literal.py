"""The paper's iteration as printed: n fresh samples, one fit, and that fit is the next Q."""

import math
from typing import Any

from distampi.batch import Tally
from distampi.rkhs.basis import Fit
from distampi.schemes.base import Context, Scheme, State
from distampi.schemes.settling import half_life, rms
from distampi.solution import Status
from distampi.spaces import Array
from distampi.tuning import rules


class Literal(Scheme):
    centred = False

    def __init__(self, context: Context, stored: dict[str, Any]) -> None:
        super().__init__(context, State(**stored))
        density = rules.peak_density(context.source)
        self.adopt(rules.completed(context.method, self.domain, density=density))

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
        """Take the fit. It has converged if it has settled, with steps too small to be a cycle."""
        state, now = self.state, self.at_probes(fit.q)
        noise = fit.statistical_error + 1e-8 * rms(now)
        all_end = tally.terminated == tally.samples
        window = 0 if all_end else half_life(self.domain.gamma, self.evaluation.horizon)
        settled = self._settling.settled(now, noise, window)
        discount = self.domain.gamma * (1 - tally.terminated / max(tally.steps, tally.samples))
        single, leak = self.level_noise(fit, discount)
        state.level_error = math.hypot(single, leak * state.level_error)
        state.q, state.settling = fit.q, vars(self._settling)
        state.converged = (state.converged or settled) and rms(change) <= 4 * noise
