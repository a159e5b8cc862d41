"""What a problem may tell the solver about its structure. Each hint is a pure function.

Q(s, a) = known_reward(s, a) + f(x, b), and only f is fitted. x is afterstate(s, a), or features(s),
or s. b is the action, as a share of its action_bounds(s) if there are any. With an afterstate f has
no b, so one function serves all actions.
"""

import reprlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from distampi.core.errors import ProblemError
from distampi.core.spaces import Actions, Array, Box, Discrete, Domain, Hybrid
from distampi.problems.answers import call, checked

#: Those that a solution needs for its Q.
NAMES = ("action_bounds", "known_reward", "features", "afterstate")


@dataclass(frozen=True, eq=False)
class Hints:
    """False if there are none. `t` is the period, and `axes` those of x once they are known."""

    domain: Domain
    name: str = ""
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    t: int | None = None
    axes: int | None = None

    @classmethod
    def of(cls, problem: Any, name: str, domain: Domain) -> Self:
        found = {each: getattr(problem, each, None) for each in (*NAMES, "final_value")}
        functions = {each: function for each, function in found.items() if callable(function)}
        space = domain.actions
        if "final_value" in functions and not domain.horizon:
            raise ProblemError(f"{name} has a final_value, but its domain has no horizon.")
        if "action_bounds" in functions and (not isinstance(space, Box) or space.periodic):
            raise ProblemError(
                f"{name}.action_bounds needs a Box or Hybrid of actions, with no periodic axis. To "
                "rule out Discrete actions, give the problem feasible(states)."
            )
        if "afterstate" in functions and functions.pop("features", None):
            warnings.warn(
                f"{name}.features is not used, since the kernel measures distance between "
                "afterstates. Apply it inside `afterstate`.",
                stacklevel=2,
            )
        return cls(domain, name, functions, 0 if domain.horizon else None)

    @classmethod
    def none(cls, space: Actions) -> Self:
        return cls(Domain.model_construct(actions=space))

    def __bool__(self) -> bool:
        return any(map(self.has, NAMES))

    def has(self, hint: str) -> bool:
        return hint in self.functions

    @property
    def moves(self) -> bool:
        """Whether x is other than the state."""
        return self.has("features") or self.has("afterstate")

    def at(self, t: int | None) -> Self:
        return replace(self, t=t)

    def _call(self, hint: str, *arrays: Array) -> Any:
        copies = (array.copy() for array in arrays)
        return call(self.functions[hint], f"{self.name}.{hint}", self.t, *copies)

    def _numbers(self, hint: str, what: str, states: Array, *actions: Array) -> Array:
        if not (self.has(hint) and len(states)):
            return np.zeros(len(states))
        answer = self._call(hint, states, *actions)
        return checked(answer, (len(states),), f"{self.name}.{hint}", what, states)

    def _points(self, hint: str, states: Array, *actions: Array) -> Array:
        if not len(states) and self.axes:
            return np.empty((0, self.axes))
        answer = self._call(hint, states, *actions)
        shape: tuple[int, ...] = getattr(answer, "shape", ())
        axes = self.axes or (max(shape[1], 1) if len(shape) == 2 and shape[0] == len(states) else 1)
        return checked(answer, (len(states), axes), f"{self.name}.{hint}", "points", states)

    @property
    def is_final(self) -> bool:
        """Whether the last period is over."""
        return self.t is not None and self.t == self.domain.horizon

    def final(self, states: Array) -> Array:
        return self._numbers("final_value", "values", states)

    def known(self, states: Array, actions: Array) -> Array:
        return self._numbers("known_reward", "rewards", states, actions)

    def coordinates(self, states: Array) -> Array:
        return self._points("features", states) if self.has("features") else states

    def afterstates(self, states: Array, actions: Array) -> Array:
        return self._points("afterstate", states, actions)

    def bounds(self, states: Array) -> tuple[Array, Array]:
        """The ends of the actions' quantities, within their box: (n, k), or (1, k) for all."""
        assert isinstance(self.domain.actions, Box)
        box, who = self.domain.actions.quantity, f"{self.name}.action_bounds"
        if not (self.has("action_bounds") and len(states)):
            return np.array([box.low]), np.array([box.high])
        answer, shape = self._call("action_bounds", states), (len(states), box.dim)
        if not (isinstance(answer, tuple | list) and len(answer) == 2):
            raise ProblemError(f"{who} returned {reprlib.repr(answer)}. Return (low, high).")
        low, high = (
            checked(np.full(shape, end) if np.isscalar(end) else end, shape, who, what, states)
            for end, what in zip(answer, ("low", "high"), strict=True)
        )
        whole = list(box.integer)
        low[:, whole], high[:, whole] = (
            np.ceil(low[:, whole] - 1e-9),
            np.floor(high[:, whole] + 1e-9),
        )
        slack = 1e-9 * box.width
        if (
            crossed := (low > high + slack) | (low > box.high + slack) | (high < box.low - slack)
        ).any():
            row = crossed.any(axis=1).argmax()
            raise ProblemError(
                f"{who} leaves no action in the state {states[row].tolist()}: low is "
                f"{low[row].tolist()} and high is {high[row].tolist()}, within {box}. Keep low at "
                "or below high in every state."
            )
        high = high.clip(box.low, box.high)
        return np.minimum(np.maximum(low, box.low), high), high

    @property
    def space(self) -> Actions:
        """That of b."""
        space = self.domain.actions
        if self.has("afterstate"):
            return Discrete(1)
        if not (self.has("action_bounds") and isinstance(space, Box)):
            return space
        unit = Box([0] * space.quantity.dim, [1] * space.quantity.dim)
        return Hybrid(space.choice, unit) if isinstance(space, Hybrid) else unit

    def view(self, states: Array, actions: Array) -> tuple[Array, Array]:
        """x and b."""
        if self.has("afterstate"):
            return self.afterstates(states, actions), np.zeros(len(states), np.int64)
        if self.has("action_bounds"):
            actions = shares(actions, *self.bounds(states))
        return self.coordinates(states), actions


def shares(actions: Array, low: Array, high: Array) -> Array:
    """The actions, with their quantities as shares of the way between these bounds."""
    own, out = slice(-low.shape[-1], None), np.array(actions, dtype=np.float64)
    out[..., own] = (out[..., own] - low) / np.maximum(high - low, 1e-200)
    return out
