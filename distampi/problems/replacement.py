"""Optimal replacement, the example of Munos and Szepesvári (2008), with its closed form."""

from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Box, Discount, Discrete, Domain
from distampi.core.spec import Spec


class Replacement(Spec):
    """A machine with wear x. Action 0 keeps it, at the cost `upkeep`·x. Action 1 replaces it.

    Each step adds exponential wear of this `rate`, up to `limit`. With the defaults it is best to
    replace from x̄ = 4.866497 on, and V*(0) = −18.664969.
    """

    kind: Literal["replacement"] = "replacement"
    gamma: Discount = 0.6
    rate: PositiveFloat = 0.5
    upkeep: PositiveFloat = 4.0
    price: PositiveFloat = 30.0
    limit: PositiveFloat = 10.0

    @cached_property
    def domain(self) -> Domain:
        return Domain(states=Box([0], [self.limit]), actions=Discrete(2), gamma=self.gamma)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        wear = states[:, 0] * (actions == 0)
        rewards = -self.upkeep * wear - self.price * actions
        following = np.minimum(wear + rng.exponential(1 / self.rate, len(wear)), self.limit)
        return following[:, None], rewards, np.zeros(len(wear), bool)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        return np.zeros((n, 1))

    def _gain(self, room: Array | float) -> Array:
        """V*(x̄ − room) − V*(x̄)."""
        kappa = self.rate * (1 - self.gamma)
        return (
            self.upkeep / (1 - self.gamma) * (room + self.gamma * np.expm1(-kappa * room) / kappa)
        )

    @cached_property
    def threshold(self) -> float:
        """x̄: the wear at which a new machine is worth its price."""
        from scipy.optimize import brentq

        if self._gain(self.limit) < self.price:
            raise SettingsError("The closed form needs a machine that is replaced before `limit`.")
        return brentq(lambda x: self._gain(x) - self.price, 0, self.limit, xtol=1e-14)

    def optimal_q(self, states: Array) -> Array:
        room = self.threshold - np.asarray(states)[:, 0]
        replace = np.full(len(room), -self.upkeep * self.threshold / (1 - self.gamma))
        keep = replace + np.where(room > 0, self._gain(np.maximum(room, 0)), self.upkeep * room)
        return np.column_stack([keep, replace])
