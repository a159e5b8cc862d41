"""What the two schemes share: the iterate, its policy, and the watch for divergence."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distampi.batch import Tally
from distampi.bellman.backups import Given, Minimax, MirrorDescent
from distampi.bellman.policy import Policy
from distampi.data.replay import Replayed
from distampi.data.source import Source, generator
from distampi.errors import DivergenceError
from distampi.evaluation import Evaluation, Rollout
from distampi.evaluation.level import Level
from distampi.method import AMPI
from distampi.rkhs.actions import OneHot
from distampi.rkhs.basis import Basis, Fit, Precision
from distampi.rkhs.function import GivenQ, QFunction
from distampi.runtime.pool import Pool
from distampi.schemes.guard import Guard
from distampi.schemes.settling import Settling
from distampi.solution import Solution, Status
from distampi.spaces import Array
from distampi.tuning.building import build
from distampi.tuning.capacity import check_capacity, check_memory
from distampi.tuning.costs import action_count

PROBES = 2048
#: A sup norm of noise is about this many times its root mean square, at most.
PEAK = 8.0


class Context(NamedTuple):
    """A run's fixed parts. `method` is as the user gave it."""

    method: AMPI
    source: Source
    pool: Pool
    seed: int


@dataclass
class State:
    """All that the next iteration depends on. A checkpoint stores it."""

    iteration: int = 0
    q: QFunction | None = None
    earlier: QFunction | None = None
    precision: Precision = "float32"
    #: The lowest and highest reward seen, and whether any episode was seen to end.
    rewards: list[float] = field(default_factory=list)
    ends: bool = False
    #: The same two rewards among the steps that did not end one, if there were any.
    ongoing: list[float] = field(default_factory=list)
    #: The largest |Q₀| at the probes.
    start: float = 0.0
    converged: bool = False
    #: The root mean square of the last fit's residuals.
    noise: float = 0.0
    #: The fits in a row that rose above any possible value, until they count as proof of a cliff.
    excesses: int = 0
    #: The standard deviation that noise leaves in the level of Q.
    level_error: float = 0.0
    guard: dict[str, Any] = field(default_factory=dict)
    settling: dict[str, Any] = field(default_factory=dict)


class Scheme(ABC):
    #: Whether a fit has a constant that is not penalised.
    centred: ClassVar[bool]
    #: The method with every setting of the regression filled in, and the basis built from it.
    used: AMPI
    basis: Basis

    def __init__(self, context: Context, state: State) -> None:
        self.context, self.state = context, state
        self.domain = context.source.domain
        self.backup = context.method.backup_for(self.domain)
        self.probes = context.source.pilot(PROBES, generator(context.seed, "probes"))
        self.guard = Guard(**state.guard)
        self._settling = Settling(**state.settling)
        #: Simulator steps besides the iterations' own, which the history has yet to count.
        self.extra_steps = 0

    def prepare(self) -> None:  # noqa: B027
        """Get ready for the next iteration."""

    def successor(self) -> "Scheme":
        """The scheme that takes the next iteration."""
        return self

    def adopt(self, used: AMPI, centers: Array | None = None) -> None:
        """Build the basis of these settings, with these centres in place of their count."""
        (*_, pool, seed), source, placed = self.context, self.source, used
        check_memory(used, source, pool.device)
        if centers is not None:
            assert used.basis is not None
            placed = used.replace(basis=used.basis.replace(centers=centers))
        self.used = used
        self.basis = build(placed, source, pool, seed, self.state.precision, self.fixed)
        check_capacity(used, self.basis, self.domain, pool)

    @property
    def source(self) -> Source:
        """Where the next iteration's samples come from."""
        return self.context.source

    @property
    def fixed(self) -> bool:
        """Whether the next iteration has the same pairs as the one after it."""
        return self.n == self.source.rows or isinstance(self.source, Replayed)

    @property
    @abstractmethod
    def n(self) -> int:
        """The samples for the next iteration."""

    @property
    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def advance(self, fit: Fit, change: Array, tally: Tally) -> None:
        """Take the next iterate from a fit, which moved Q by `change` at the probes."""

    @property
    def limit(self) -> int:
        """K. Left out, it is enough for γᴷ to pass 10⁻⁸."""
        return self.context.method.iterations or 200 + math.ceil(20 / (1 - self.domain.gamma))

    @property
    def evaluation(self) -> Evaluation | Level:
        assert self.used.evaluation is not None
        return Rollout(steps=1) if self.guard.owed else self.used.evaluation

    @property
    def start(self) -> QFunction:
        """The iterate, or before the first one the constant part of Q₀."""
        if self.state.q:
            return self.state.q
        given = self.context.method.initial_q
        shape = (self.basis.actions.size, self.basis.features.size)
        return self.basis.function(np.zeros(shape), given if isinstance(given, float) else 0.0)

    def policy_of(self, q: QFunction | GivenQ) -> Policy:
        support = None if isinstance(self.backup, Given) else self.context.source.support
        return Policy(q, self.backup, self.state.earlier, support=support)

    @property
    def policy(self) -> Policy:
        """The policy that the next iteration evaluates."""
        given = self.context.method.initial_q
        if self.state.q or not callable(given):
            return self.policy_of(self.start)
        owner = getattr(given, "__self__", None)
        finite = isinstance(self.basis.actions, OneHot)
        if finite and isinstance(owner, Solution) and owner.domain == self.domain:
            return self.policy_of(owner.policy.q)  # it needs no checks, and no threads
        return self.policy_of(GivenQ(given, self.basis.actions))

    @property
    def answer(self) -> Policy:
        """What the run would return if it stopped now."""
        return self.policy

    @property
    def reported(self) -> AMPI:
        """The settings of the answer."""
        return self.used

    def at_probes(self, q: QFunction | GivenQ) -> Array:
        return q(self.probes.states, self.probes.actions)

    def value_range(self, low: float, high: float) -> tuple[float, float]:
        """The values that are possible if each step's reward lies between `low` and `high`."""
        down, up = Policy(self.start, self.backup).bonus_range()
        horizon = 1 / (1 - self.domain.gamma)
        lengths = (1.0, horizon) if self.state.ends else (horizon,)
        return min((low + down) * h for h in lengths), max((high + up) * h for h in lengths)

    def level_noise(self, fit: Fit, discount: float) -> tuple[float, float]:
        """The noise that one fit adds to the level of Q, and the share that the next one keeps.

        Only the samples where the policy goes count: one action's, in part of the states.
        """
        steps = self.evaluation.horizon
        useful = self.n / (1.5 * max(action_count(self.domain), 2))
        single = fit.noise / math.sqrt(useful)
        return (single / (1 - discount) if steps == math.inf else single), discount**steps

    def observe(self, tally: Tally) -> None:
        state = self.state
        seen = [*state.rewards, tally.lowest_reward, tally.highest_reward]
        state.rewards, state.ends = [min(seen), max(seen)], state.ends or tally.terminated > 0
        if tally.lowest_ongoing <= tally.highest_ongoing:
            seen = [*state.ongoing, tally.lowest_ongoing, tally.highest_ongoing]
            state.ongoing = [min(seen), max(seen)]

    def absorb(self, fit: Fit, tally: Tally) -> dict[str, Any]:
        """Finish an iteration. Return its figures for the history."""
        state, steps = self.state, self.evaluation.horizon
        before, after = self.at_probes(self.policy.q), self.at_probes(fit.q)
        if not state.iteration:
            state.start = float(np.abs(before).max())
        self.observe(tally)
        state.iteration, state.noise = state.iteration + 1, fit.noise
        state.precision = "float64" if self.basis.features.precision == "float64" else "float32"
        size = float(np.abs(after - before).max())
        long = steps > 1 and not isinstance(self.evaluation, Level)
        guarded = isinstance(self.backup, Minimax) and (long or self.guard.owed)
        noise = PEAK * fit.statistical_error
        if not guarded or self.guard.admits(size, noise, self.domain.gamma, steps):
            self._watch(after)
            if isinstance(self.backup, MirrorDescent) and state.q:
                state.earlier = state.q + state.earlier if state.earlier else state.q
            self.advance(fit, after - before, tally)
            if state.q is not fit.q:
                self._watch(self.at_probes(self.start), leeway=1 / (1 - self.domain.gamma))
        state.guard = asdict(self.guard)
        return {
            "change": size,
            "q_min": float(after.min()),
            "q_max": float(after.max()),
            "level_error": state.level_error,
        }

    def _watch(self, values: Array, leeway: float = 1.0) -> None:
        """An extrapolation gets leeway: it may overshoot, and the next fit brings it back."""
        low, high = self.value_range(*(self.domain.reward_range or self.state.rewards))
        allowed = max(abs(low), abs(high), self.state.start, *map(abs, self.state.rewards))
        if not (reached := float(np.abs(values).max())) <= 10 * leeway * allowed:
            repair = "leave out literal=True" if self.context.method.literal else "use more samples"
            raise DivergenceError(
                f"The run diverged: in iteration {self.state.iteration}, |Q| reached "
                f"{reached:.3g}, though the rewards allow only [{low:.3g}, {high:.3g}]. Kernel "
                "regression can expand the sup norm. Use a larger ridge, a rougher kernel or more "
                f"rollout steps, or {repair}."
            )
