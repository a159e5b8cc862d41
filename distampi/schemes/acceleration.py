"""Extrapolating each fit, and noticing when that does harm."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from distampi.bellman.backups import MirrorDescent
from distampi.bellman.policy import Policy
from distampi.evaluation import Rollout
from distampi.rkhs.basis import Fit
from distampi.rkhs.function import QFunction
from distampi.schemes.base import Scheme, State
from distampi.schemes.extrapolation import Extrapolation
from distampi.schemes.refining import Refining
from distampi.schemes.safe import Safe
from distampi.schemes.settling import half_life

#: Iterations without progress, after which the extrapolation has stalled.
_PATIENCE = 2
#: The iterations that must be left for `Refining` to start afresh.
_LEAST_REFINING = 60


@dataclass
class AcceleratedState(State):
    choices: dict[str, Any] = field(default_factory=dict)
    #: The share of the coarse correction that is used, and the record that it is held to.
    damping: float = 1.0
    least_change: float | None = None
    stalls: int = 0
    #: Whether `Refining` takes over, and the last sound fit, from which it would.
    coarse: bool = False
    fallback: QFunction | None = None


class Accelerated(Safe):
    state: AcceleratedState
    _extrapolation: Extrapolation | None = None

    @property
    def _steps(self) -> float:
        assert self.used.evaluation is not None
        return self.used.evaluation.horizon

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
        if not self._extrapolates:
            return self._levelled(fit, self.evaluation.horizon)
        sketch, feasible = self._tuner.sketch, self.context.source.feasible
        self._extrapolation = self._extrapolation or Extrapolation(self.basis, sketch, feasible)
        return self._extrapolation(before, replace(before, q=fit.q), self.state.damping)

    def _mind_progress(self, change: float, fit: Fit) -> None:
        """The extrapolation can overshoot, cycle like policy iteration, or miss what is slow.

        Then longer steps take over where those are safe. Elsewhere its horizon is cut.
        """
        state = self.state
        if state.least_change is None or change < max(
            state.least_change / 2, 4 * fit.statistical_error
        ):
            state.least_change, state.stalls, state.fallback = change, 0, fit.q
            return
        state.stalls += 1
        wild = self._may_refine and change > 4 * state.least_change > 0
        if state.stalls < _PATIENCE + 3 * self._window and not wild:
            return
        state.coarse = self._may_refine and state.fallback is not None
        lost = 1 - self.domain.gamma * state.damping
        state.damping = (1 - 4 * lost) / self.domain.gamma if lost < 0.04 else 0.0
        state.least_change, state.stalls = None, 0

    @property
    def _may_refine(self) -> bool:
        """Whether m is free, there is time to start afresh, and it is a log or has little noise."""
        state, choices, given = self.state, self._tuner.choices, self.context.method.evaluation
        free = given is None or (isinstance(given, Rollout) and given.steps is None)
        quiet = choices.deterministic or choices.exact or self.context.source.rows is not None
        time = self.limit - state.iteration >= _LEAST_REFINING
        return free and quiet and time and not isinstance(self.backup, MirrorDescent)

    def successor(self) -> Scheme:
        if not self.state.coarse:
            return self
        kept = {entry.name: getattr(self.state, entry.name) for entry in fields(State)}
        fresh = {"q": self.state.fallback, "choices": self.state.choices, "settling": {}}
        successor = Refining(self.context, kept | fresh | {"precision": "float32"})
        successor.extra_steps = self.extra_steps
        return successor
