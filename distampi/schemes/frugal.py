"""The default iteration: few samples while Q is far off, a shortcut through γᵏ, then averaging.

It climbs a ladder of sample sizes, eight times larger each, and leaves a rung when noise is all
that still moves Q. On the top rung it averages the iterates until their mean is clearly better
than any single one. Over a long horizon, a last iteration sets the level of Q.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distampi.batch import Tally
from distampi.bellman.backups import MirrorDescent
from distampi.bellman.policy import Policy
from distampi.data.replay import Design, Replayed
from distampi.data.simulated import Simulated
from distampi.data.source import Fixed, Source, generator
from distampi.evaluation import Evaluation
from distampi.evaluation.level import Level
from distampi.rkhs.actions import OneHot
from distampi.rkhs.basis import Fit
from distampi.rkhs.function import QFunction
from distampi.runtime.pool import Pooled
from distampi.schemes.acceleration import Accelerated, AcceleratedState
from distampi.schemes.averaging import Average, blend
from distampi.schemes.base import Context
from distampi.schemes.settling import Settling, half_life, rms
from distampi.solution import Status
from distampi.spaces import Array
from distampi.tuning import coarseness
from distampi.tuning.tuner import Tuner

#: The fits that λ is chosen to suit together, on the top rung.
_POOLED = 5
_FEWEST_ROLLOUTS = 1024


@dataclass
class FrugalState(AcceleratedState):
    #: The rungs below the top: there are n / 8^rung samples. It is −1 before the first is chosen.
    rung: int = -1
    #: Whether it has yet to leave its first rung, on which the kernel is chosen.
    learning: bool = True
    #: Whether the settings must be revised before the next iteration.
    stale: bool = True
    average: dict[str, Any] = field(default_factory=dict)
    #: The iterations on the top rung, and a running mean of how far their fits moved Q.
    averaged: int = 0
    typical_change: float = 0.0
    #: The long rollouts for the last iteration, once the averaging is over.
    rollouts: int = 0


class Frugal(Accelerated):
    state: FrugalState

    def __init__(self, context: Context, stored: dict[str, Any]) -> None:
        super().__init__(context, FrugalState(**stored))
        state, method = self.state, context.method
        self._tuner = Tuner(method, context.source, context.seed, state.choices)
        self._average = Average(**state.average)
        self._built = self._was_fixed = False
        if not state.iteration:
            state.rung = self._lowest_rung()
            self.observe(self._tuner.tally)
            self.extra_steps = self._tuner.tally.steps
            # Off its own policy, and with nothing to smooth the errors, extrapolation runs wild.
            state.choices = vars(self._tuner.choices)
            logged = context.source.rows is not None and self._tuner.choices.deterministic
            state.coarse = logged and self._may_refine and not callable(method.initial_q)

    @property
    def n(self) -> int:
        return self.state.rollouts or self._size(self.state.rung)

    @property
    def status(self) -> Status:
        if self.state.converged:
            return "converged"
        hopeless = self.state.averaged > 60 + 8 * half_life(self.domain.gamma, self._steps)
        spent = self.state.iteration >= self.limit
        return (
            "iteration_limit"
            if spent or (hopeless and not self.context.method.iterations)
            else "unfinished"
        )

    @property
    def source(self) -> Source:
        _, source, _, seed = self.context
        replays = self._tuner.choices.exact and self.context.method.evaluation is None
        if replays and isinstance(source, Simulated):
            return Replayed(source, Design(seed, 0, self.n), None, exact=True)
        return source

    @property
    def answer(self) -> Policy:
        return self.policy_of(self._average.mean or self.start)

    def prepare(self) -> None:
        """Revise the settings if they are stale, and build their basis if it is not there."""
        state, tuner = self.state, self._tuner
        if self._hurried and (state.learning or state.rung):
            state.stale |= state.learning  # a short run must still end on the top rung
            self._climb(0)
        if state.stale:
            self.extra_steps += tuner.study(self._studied)
            state.stale = self._built = False
        if self._built:
            return
        alone = state.learning or state.rung or self.fixed
        used = tuner.settings(self._size(state.rung), 1 if alone else _POOLED)
        current = getattr(self, "used", None)
        if used != current or self.fixed or self._was_fixed:
            self._was_fixed = self.fixed
            self.adopt(used)
            self._extrapolation = None
            self._carry_over()
        self._built = True

    def _carry_over(self) -> None:
        """Fit the iterates in a new basis, where they will be mixed with functions of it."""
        state, basis, (_, source, pool, seed) = self.state, self.basis, self.context
        mixes = isinstance(self.backup, MirrorDescent) or (
            self._steps == math.inf and not isinstance(basis.actions, OneHot)
        )
        if not (state.q and mixes) or basis.features.spans(state.q.features):
            return
        sample = source.pilot(int(40 * basis.freedom) + 4096, generator(seed, "carry"))

        def refit(q: QFunction) -> QFunction:
            batch = sample._replace(targets=q(sample.states, sample.actions))
            return basis.regress(Pooled(pool, Fixed(batch)), q, centred=True).q

        state.q, state.earlier = refit(state.q), state.earlier and refit(state.earlier)

    def advance(self, fit: Fit, change: Array, tally: Tally) -> None:
        state, before = self.state, self.policy
        if state.rollouts:
            if not state.ends:  # or else these rollouts were the first to end, and it goes on
                state.q, state.level_error, state.converged = fit.q, fit.statistical_error, True
            state.rollouts = 0
            return
        proposal = self._extrapolated(before, fit)
        excesses = state.excesses
        self._mind_overshoot(fit)
        if self._may_jump and self.evaluation.horizon == 1:  # cliffs grow after the last study
            self._tuner.weigh_noise(before, fit.noise**2)
        self._mind_progress(rms(self._shape(change)), fit)
        if not state.learning and self._tuner.surprised_by(fit):  # a rare event, at last
            self._tuner.learn(self.basis, fit)
            self._built, self._average, state.averaged = False, Average(), 0
            state.q = proposal
            self._tuner.choices.exact &= state.stalls > 0  # or else the surprise is an overshoot
        elif state.learning or state.rung:
            state.q = proposal
            single, leak = self.level_noise(fit, self.domain.gamma)
            state.level_error = single / (1 - leak)
            self._mind_rung(fit)
        elif self.fixed:
            self._mind_distance(proposal, fit)
        else:  # half a step keeps the policy's noise down, and breaks cycles of length two
            state.q = blend(state.q if state.averaged else None, proposal, 0.5)
            self._mind_average(proposal, fit, change)
        if state.excesses > excesses:  # the targets may be about to change
            state.converged, state.rollouts = False, 0
            if self.policy.ceiling:
                self._average, state.averaged = Average(), 0
        state.settling, state.average = vars(self._settling), vars(self._average)
        state.choices = vars(self._tuner.choices)

    def _mind_rung(self, fit: Fit) -> None:
        state, now = self.state, self.at_probes(self.start)
        noise = 2 * fit.statistical_error + self._floor(fit, now)
        if state.stale:
            return
        if self._settling.settled(self._shape(now), noise, self._window):
            if not state.learning:
                self._tuner.learn(self.basis, fit)
            state.stale = state.learning
            cliffs = self._may_jump and self.context.source.rows is None
            if (self._steers or cliffs) and self._may_refine:
                state.coarse |= coarseness.misses_much(fit.noise, now)
                state.fallback = fit.q
            self._climb(max(state.rung - 1, 0))
        elif state.learning and state.iteration in (1, 4, 16, 64):  # Q is still taking shape
            state.stale = True

    def _climb(self, rung: int) -> None:
        self.state.rung, self.state.learning, self._built = rung, False, False
        self.state.least_change, self._settling = None, Settling(self._settling.marks[-1:])

    def _floor(self, fit: Fit, values: Array) -> float:
        """A move too small to matter: beside what the basis misses, or beside rounding."""
        missed = fit.noise / 2 if self._tuner.choices.deterministic else 0.0
        return missed + self._rounding(values)

    def _mind_distance(self, proposal: QFunction, fit: Fit) -> None:
        """On fixed samples there is no noise to average. Stop well within the statistical error."""
        state, goal = self.state, self.at_probes(proposal)
        left = (goal - self.at_probes(self.start)) * max(1, self._window / math.log(2))
        single, leak = self.level_noise(fit, float(self._tuner.sketch.discounts.mean()))
        state.level_error, floor = single / (1 - leak), self._floor(fit, goal)
        state.converged = (
            rms(left - left.mean()) <= fit.statistical_error / 2 + floor
            and abs(float(left.mean())) <= (state.level_error + fit.statistical_error) / 2 + floor
        )
        whole = state.converged or state.averaged < 2  # later, half steps break cycles
        state.q = proposal if whole else blend(state.q, proposal, 0.5)
        state.averaged += 1

    def _mind_average(self, proposal: QFunction, fit: Fit, change: Array) -> None:
        """Stop when the mean's error is half of what a single fit moves Q by."""
        state, levels = self.state, self._levels
        size = float(np.abs(change).max())  # the first still shows the noise of the rung below
        if state.averaged > 1 and size < state.typical_change / 3:  # it had not settled after all
            self._average, state.averaged = Average(), 0
        state.averaged += 1
        state.typical_change += (size - state.typical_change) / min(max(state.averaged - 1, 1), 8)

        def at(q: QFunction) -> Array:
            values = self.at_probes(q)
            return values - levels * values.mean()

        error = self._average.add(proposal, at, 2 * self._window)
        # The level has only one degree of freedom, so its error is computed and not observed.
        single, leak = self.level_noise(fit, float(self._tuner.sketch.discounts.mean()))
        # Parts of a log share its noise, which no mean of them removes.
        shared = single / (1 - leak) * math.sqrt(self.n / self.source.population(self.n))
        drawn = single / (1 - leak) / math.sqrt(self._average.count)
        state.level_error = math.hypot(shared, drawn)
        floor = self._floor(fit, self.at_probes(proposal))
        if error is None or rms(change) > 6 * fit.statistical_error + 2 * floor:
            return
        goal = state.typical_change / 2 + floor
        level_goal = max(goal, single / math.sqrt(1 - leak**2))  # the printed algorithm's
        if not levels:
            level_goal = max(level_goal, shared / 3)
            state.converged = drawn <= level_goal and error <= 2 * level_goal
        elif error <= goal:
            steps = (fit.noise / (1 - leak) / level_goal) ** 2 if level_goal else 0.0
            state.q, self._average = self._average.mean, Average()
            # In coarse steps, so that rounding on another cluster draws the same rollouts.
            octaves = round(2 * math.log2(max(steps / self._long, _FEWEST_ROLLOUTS))) / 2
            state.rollouts = min(int(2**octaves), self.n - 1)

    @property
    def _levels(self) -> bool:
        """Whether the level of Q is left to a last iteration of long rollouts."""
        state, method = self.state, self.context.method
        free = method.evaluation is None and not isinstance(self.backup, MirrorDescent)
        free &= self.context.source.rows is None  # a log holds no long rollouts
        return free and not state.ends and self._long >= 6 and state.iteration < self.limit

    @property
    def _long(self) -> int:
        return min(math.ceil(half_life(self.domain.gamma, 1)), 100_000)

    @property
    def evaluation(self) -> Evaluation | Level:
        if self.state.rollouts:
            return Level(steps=self._long, gamma=self.domain.gamma)
        return super().evaluation
