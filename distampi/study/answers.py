"""A baseline's answer, or a problem's Q*, with as much of a `Solution` as follows from its Q."""

from typing import Any

import numpy as np

from distampi.bellman.backups import Backup
from distampi.bellman.policy import Policy
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.logs.transitions import Transitions
from distampi.method import AMPI
from distampi.problems.answers import call
from distampi.problems.protocol import Simulator
from distampi.rkhs.function import GivenQ
from distampi.tuning.building import zero_q


class Answer:
    """Members that the object has itself come first."""

    def __init__(self, own: Any, q: Any, problem: Any) -> None:
        if not callable(q):
            raise SettingsError(f"A baseline must return an object with q(states); got {own!r}.")
        self._own, self._q, self._problem = own, q, problem
        vars(self).update({k: getattr(own, k) for k in ("act", "value") if hasattr(own, k)})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._own, name)

    def q(self, states: Any, actions: Any = None, *, t: int | None = None) -> Array:
        states, space = np.asarray(states, float), self._problem.domain.actions
        if not hasattr(space, "index"):  # continuous
            return np.asarray(call(self._q, "q", t, states, actions))
        rows = np.asarray(call(self._q, "q", t, states))
        if actions is None:
            return rows
        return rows.reshape(len(rows), -1)[np.arange(len(rows)), space.index(np.asarray(actions))]

    def _allowed(self, states: Any, t: int | None) -> Array:
        logged, states = isinstance(self._problem, Transitions), np.asarray(states, float)
        mask = None if logged else Simulator(self._problem).feasible(states, t)
        return np.where(True if mask is None else mask, self.q(states, t=t), -np.inf)

    def act(self, states: Any, t: int | None = None) -> Array:
        return self._allowed(states, t).argmax(axis=1)

    def value(self, states: Any, t: int | None = None) -> Array:
        return self._allowed(states, t).max(axis=1)

    def backed_up(self, backup: Backup) -> Policy:
        actions = zero_q(AMPI(n=2), self._problem.domain).actions
        return Policy(GivenQ(self.q, actions), backup)
