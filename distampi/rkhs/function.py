"""Action-value functions: a fitted one, or the user's Q₀."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from distampi.core.spaces import Array
from distampi.problems.answers import checked
from distampi.rkhs import devices
from distampi.rkhs.actions import ActionFeatures, OneHot, classes, contract
from distampi.rkhs.features import Features, KernelFeatures
from distampi.rkhs.limiter import Limiter


@dataclass(frozen=True, eq=False)
class QFunction:
    """Q(s, a) = offset + ψ(a)ᵀ·weights·φ(s), with weights of shape (J, M).

    A `limiter` clips the second term. A sum keeps that of its first function. With hints, this is
    a function of their coordinates, and the known reward is added `known` times.
    """

    features: Features
    actions: ActionFeatures
    weights: Array
    offset: float = 0.0
    limiter: Limiter | None = None
    known: float = 1.0

    def __reduce__(self) -> Any:  # leave the cached evaluators behind
        return type(self), tuple(getattr(self, entry.name) for entry in fields(self))

    @cached_property
    def _evaluators(self) -> dict[devices.Device, Callable[[Array], Array]]:
        return {}

    def _evaluator(self) -> Callable[[Array], Array]:
        if not self.weights.any():
            return lambda states: np.zeros((len(states), len(self.weights)))
        return self.features.evaluator(self.weights)

    def unlimited(self, states: Array) -> Array:
        """(n, J): the functions qⱼ, without the offset."""
        if (device := devices.active()) not in self._evaluators:
            self._evaluators[device] = self._evaluator()
        return self._evaluators[device](states)

    def rows(self, states: Array) -> Array:
        """The same, but limited if they are the values of finite actions."""
        rows = self.unlimited(states)
        return self.limiter(rows, states) if self.limiter and self._finite else rows

    @property
    def _finite(self) -> bool:
        return isinstance(self.actions, OneHot)

    def __call__(self, states: Array, actions: Array) -> Array:
        values = self.actions.at(self.unlimited(states), actions)
        if self.limiter:
            taken = classes(self.actions.space, actions)
            values = self.limiter(values[:, None], states, taken[:, None])[:, 0]
        return self.offset + values

    def widened(self) -> "QFunction":
        """The same function, computed in float64."""
        return replace(self, features=self.features.widened())

    def __add__(self, other: "QFunction") -> "QFunction":
        weights, offset = self.weights + other.weights, self.offset + other.offset
        return replace(self, weights=weights, offset=offset, known=self.known + other.known)

    def __mul__(self, factor: float) -> "QFunction":
        weights, offset = factor * self.weights, factor * self.offset
        return replace(self, weights=weights, offset=offset, known=factor * self.known)

    def __sub__(self, other: "QFunction") -> "QFunction":
        return self + other * -1.0


def blend(new: QFunction, old: QFunction, share: float) -> QFunction:
    """share·new + (1 − share)·old, with no limiter. Of one kernel, they may differ in centres."""
    features, weights = new.features, [share * new.weights, (1 - share) * old.weights]
    offset = share * new.offset + (1 - share) * old.offset
    if features.spans(old.features):
        return QFunction(features, new.actions, weights[0] + weights[1], offset)
    assert isinstance(features, KernelFeatures)
    assert isinstance(old.features, KernelFeatures)
    features = replace(features, centers=np.vstack([features.centers, old.features.centers]))
    return QFunction(features, new.actions, np.hstack(weights), offset)


@dataclass(frozen=True)
class GivenQ:
    """Q₀ as the user's function: of states for finite actions, of states and actions for a box."""

    function: Callable[..., Any]
    actions: ActionFeatures
    offset: float = 0.0
    limiter, known = None, 0.0

    def rows(self, states: Array) -> Array:
        n, actions = len(states), self.actions
        if isinstance(actions, OneHot):
            given = self.function(states.copy())
            return checked(given, (n, *actions.space.shape), "initial_q", "Q", states).reshape(
                n, -1
            )
        # Interpolate it between the centres of the action kernel.
        nodes = [axis.features.centers.T for axis in actions.axes]
        grid = np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1).reshape(-1, len(nodes))
        pairs = np.repeat(states, len(grid), axis=0), np.tile(grid, (n, 1))
        values = checked(self.function(*pairs), (n * len(grid),), "initial_q", "Q", pairs[0])
        return contract(values.reshape(n, -1), [np.linalg.pinv(m) for m in actions.on_nodes(nodes)])

    def __call__(self, states: Array, actions: Array) -> Array:
        return self.actions.at(self.rows(states), actions)
