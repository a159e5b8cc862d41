"""The default iteration: few samples while Q is far off, a shortcut through γᵏ, then averaging.

It climbs a ladder of sample sizes, eight times larger each, and leaves a rung when noise is all
that still moves Q. On the top rung it averages the iterates until their mean is clearly better
than any single one. Over a long horizon, a last iteration sets the level of Q.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distampi.batch import Tally
from distampi.bellman.backups import MirrorDescent
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import with_targets
from distampi.data.source import Fixed, generator
from distampi.evaluation import Evaluation
from distampi.evaluation.level import Level
from distampi.rkhs.actions import OneHot
from distampi.rkhs.basis import Fit
from distampi.rkhs.function import GivenQ, QFunction
from distampi.runtime.pool import Pooled
from distampi.schemes.averaging import Average, blend
from distampi.schemes.base import Context, Scheme, State
from distampi.schemes.extrapolation import Extrapolation
from distampi.schemes.settling import Settling, half_life, rms
from distampi.solution import Status
from distampi.spaces import Array, Box
from distampi.tuning import rules
from distampi.tuning.building import split_kernel
from distampi.tuning.tuner import Tuner

_RUNG = 8
#: The fits that λ is chosen to suit together, on the top rung.
_POOLED = 5
#: Iterations without progress, after which the extrapolation's horizon is cut.
_PATIENCE = 2
_FEWEST_ROLLOUTS = 1024


@dataclass
class FrugalState(State):
    #: The rungs below the top: there are n / 8^rung samples. It is −1 before the first is chosen.
    rung: int = -1
    #: Whether it has yet to leave its first rung, on which the kernel is chosen.
    learning: bool = True
    #: Whether the settings must be revised before the next iteration.
    stale: bool = True
    choices: dict[str, Any] = field(default_factory=dict)
    average: dict[str, Any] = field(default_factory=dict)
    #: The share of the coarse correction that is used, and the record that it is held to.
    damping: float = 1.0
    least_change: float | None = None
    stalls: int = 0
    #: The iterations on the top rung, and a running mean of how far their fits moved Q.
    averaged: int = 0
    typical_change: float = 0.0
    #: The long rollouts for the last iteration, once the averaging is over.
    rollouts: int = 0


class Frugal(Scheme):
    centred = True
    state: FrugalState

    def __init__(self, context: Context, stored: dict[str, Any]) -> None:
        super().__init__(context, FrugalState(**stored))
        state, method = self.state, context.method
        self._tuner = Tuner(method, context.source, context.seed, state.choices)
        self._average = Average(**state.average)
        self._extrapolation: Extrapolation | None = None
        self._built = False
        if not state.iteration:
            state.rung = int(math.log(method.n / self._tuner.sketch.n + 1e-9, _RUNG) + 0.25)
            self.observe(self._tuner.tally)
            self.extra_steps = self._tuner.tally.steps

    @property
    def n(self) -> int:
        return self.state.rollouts or math.ceil(self.context.method.n / _RUNG**self.state.rung)

    @property
    def limit(self) -> int:
        return self.context.method.iterations or 100 + math.ceil(8 / (1 - self.domain.gamma))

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
    def _steps(self) -> float:
        assert self.used.evaluation is not None
        return self.used.evaluation.horizon

    @property
    def _limits(self) -> tuple[float, float]:
        """The values that the rewards allow. Rewards beyond those seen may exist, though.

        So each end moves out, unless the sketch met it many times: then it is a reward's level.
        """
        if self.domain.reward_range:
            return self.value_range(*self.domain.reward_range)
        (low, high), rewards = self.state.rewards, self._tuner.sketch.rewards
        slack = [(high - low) / 2 * (np.sum(rewards == end) < 4) for end in (low, high)]
        return self.value_range(float(low - slack[0]), float(high + slack[1]))

    @property
    def policy(self) -> Policy:
        """Q₀ is left as it is: it may lie outside the limits, and a constant does no harm."""
        return replace(super().policy, limits=self._limits if self.state.q else None)

    @property
    def answer(self) -> Policy:
        return replace(self.policy, q=self._average.mean or self.start)

    def prepare(self) -> None:
        """Revise the settings if they are stale, and build their basis if it is not there."""
        state, tuner = self.state, self._tuner
        left = self.limit - state.iteration
        if left <= max(self.limit // 3, 2) and (state.learning or state.rung):
            state.stale |= state.learning  # a short run must still end on the top rung
            self._climb(0)
        if state.stale:
            self.extra_steps += tuner.study(self.policy if state.q else self._first_policy())
            state.stale = self._built = False
        if self._built:
            return
        used = tuner.settings(
            math.ceil(self.context.method.n / _RUNG**state.rung),
            1 if state.learning or state.rung else _POOLED,
        )
        current = getattr(self, "used", None)
        if current and used == current.replace(evaluation=used.evaluation):
            self.used = used
        else:
            self.adopt(used)
            self._extrapolation = None
            self._carry_over()
        self._built = True

    def _first_policy(self) -> Policy:
        """Q₀'s policy, which the tuner needs before there is a basis."""
        method, space = self.context.method, self.domain.actions
        start = rules.completed(method, self.domain)
        assert start.kernel is not None
        count = getattr(start.basis, "action_centers", 0)
        actions = split_kernel(start.kernel, self.domain, count)[1]
        shape = () if isinstance(space, Box) else space.shape
        given = method.initial_q
        function = given if callable(given) else lambda states, *_: np.zeros((len(states), *shape))
        return Policy(GivenQ(function, actions), self.backup)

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
        self._mind_progress(rms(change - change.mean() * (not state.ends)), fit)
        if not state.learning and self._tuner.surprised_by(fit):  # a rare event, at last
            self._tuner.learn(self.basis, fit)
            self._built, self._average, state.averaged = False, Average(), 0
            state.q = proposal
        elif state.learning or state.rung:
            state.q = proposal
            single, leak = self.level_noise(fit, self.domain.gamma)
            state.level_error = single / (1 - leak)
            self._mind_rung(fit)
        else:  # half a step keeps the policy's noise down, and breaks cycles of length two
            state.q = blend(state.q if state.averaged else None, proposal, 0.5)
            self._mind_average(proposal, fit, change)
        state.settling, state.average = vars(self._settling), vars(self._average)
        state.choices = vars(self._tuner.choices)

    @property
    def _extrapolates(self) -> bool:
        return (
            self.evaluation.horizon == 1 and self.state.damping > 0 and self._tuner.sketch.n > 500
        )

    @property
    def _window(self) -> float:
        """The iterations in which the optimisation error halves."""
        gamma, damping = self.domain.gamma, self.state.damping
        if self._extrapolates:
            return half_life(gamma, 1 / (1 - gamma * damping))
        return half_life(gamma, self._steps)

    def _extrapolated(self, before: Policy, fit: Fit) -> QFunction:
        sketch, feasible = self._tuner.sketch, self.context.source.feasible
        after, steps = replace(before, q=fit.q), self.evaluation.horizon
        if self._extrapolates:
            self._extrapolation = self._extrapolation or Extrapolation(self.basis, sketch, feasible)
            return self._extrapolation(before, after, self.state.damping)
        if self.state.ends or steps == math.inf:
            return fit.q
        # A constant decays exactly like γᵐ, but only as far as the limits let values move.
        old, new = (with_targets(sketch, policy, feasible).targets for policy in (before, after))
        gain = self.domain.gamma ** (steps - 1) / (1 - self.domain.gamma**steps)
        return replace(fit.q, offset=fit.q.offset + gain * float(np.mean(new - old)))

    def _mind_progress(self, change: float, fit: Fit) -> None:
        """The extrapolation can cycle, like policy iteration, or miss what is slow to converge.

        Then take longer steps where those are safe, and otherwise shorten its horizon.
        """
        state = self.state
        if state.least_change is None or change < max(
            state.least_change / 2, 4 * fit.statistical_error
        ):
            state.least_change, state.stalls = change, 0
            return
        state.stalls += 1
        if state.stalls < _PATIENCE + 3 * self._window:
            return
        lost = 1 - self.domain.gamma * state.damping
        if self._tuner.lengthen():  # other targets call for another kernel, and a fresh start
            state.stale, state.learning, state.averaged = True, True, 0
            self._average, self._settling = Average(), Settling()
        else:
            state.damping = (1 - 4 * lost) / self.domain.gamma if lost < 0.04 else 0.0
        state.least_change, state.stalls = None, 0

    def _mind_rung(self, fit: Fit) -> None:
        state, now = self.state, self.at_probes(self.start)
        noise = 2 * fit.statistical_error + self._floor(fit, now)
        if state.stale:
            return
        if self._settling.settled(now - now.mean() * (not state.ends), noise, self._window):
            if not state.learning:
                self._tuner.learn(self.basis, fit)
            state.stale = state.learning
            self._climb(max(state.rung - 1, 0))
        elif state.learning and state.iteration in (1, 4, 16, 64):  # Q is still taking shape
            state.stale = True

    def _climb(self, rung: int) -> None:
        self.state.rung, self.state.learning, self._built = rung, False, False
        self.state.least_change, self._settling = None, Settling(self._settling.marks[-1:])

    def _floor(self, fit: Fit, values: Array) -> float:
        """A move too small to matter: beside what the basis misses, or beside rounding."""
        missed = fit.noise / 2 if self._tuner.choices.deterministic else 0.0
        return missed + 1e-7 * float(np.ptp(values)) + 1e-10 * float(np.abs(values).max())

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
        state.level_error = single / (1 - leak) / math.sqrt(self._average.count)
        floor = self._floor(fit, self.at_probes(proposal))
        if error is None or rms(change) > 6 * fit.statistical_error + 2 * floor:
            return
        goal = state.typical_change / 2 + floor
        level_goal = max(goal, single / math.sqrt(1 - leak**2))  # the printed algorithm's
        if not levels:
            state.converged = state.level_error <= level_goal and error <= 2 * level_goal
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
        return free and not state.ends and self._long >= 6 and state.iteration < self.limit

    @property
    def _long(self) -> int:
        return min(math.ceil(half_life(self.domain.gamma, 1)), 100_000)

    @property
    def evaluation(self) -> Evaluation | Level:
        if self.state.rollouts:
            return Level(steps=self._long, gamma=self.domain.gamma)
        return super().evaluation
