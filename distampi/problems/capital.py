"""The stochastic growth model, with the next capital as its action."""

import math
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from distampi.core.spaces import Array, Box, Discount, Domain
from distampi.core.spec import Spec


class Capital(Spec):
    """As in Aruoba and Fernández-Villaverde (2015), but for a continuous productivity z.

    The state is the capital k and log z, which follows an AR(1) within ±3 standard deviations. The
    reward is (1 − γ)·log(z·kᵅ − k′), where α is `capital_share`. It is best to keep k′ = αγ·z·kᵅ.
    """

    kind: Literal["capital"] = "capital"
    gamma: Discount = 0.95
    capital_share: Annotated[float, Field(ge=0.1, le=0.6)] = 1 / 3
    persistence: Annotated[float, Field(ge=0, lt=1)] = 0.95
    shock: PositiveFloat = 0.007

    @cached_property
    def domain(self) -> Domain:
        steady = (self.capital_share * self.gamma) ** (1 / (1 - self.capital_share))
        reach = 3 * self.shock / math.sqrt(1 - self.persistence**2)
        states = Box([steady / 2, -reach], [1.5 * steady, reach], names=["capital", "log z"])
        return Domain(states, Box([steady / 2], [1.5 * steady]), self.gamma)

    def output(self, states: Array) -> Array:
        return np.exp(states[:, 1:]) * states[:, :1] ** self.capital_share

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        reach, moved = (
            self.domain.states.high[1],
            rng.normal(self.persistence * states[:, 1], self.shock),
        )
        following = np.column_stack([actions, moved.clip(-reach, reach)])
        return following, self.known_reward(states, actions), np.zeros(len(states), bool)

    def action_bounds(self, states: Array) -> tuple[float, Array]:
        return 0.0, 0.99 * self.output(states)

    def known_reward(self, states: Array, actions: Array) -> Array:
        return (1 - self.gamma) * np.log(self.output(states) - actions)[:, 0]

    def afterstate(self, states: Array, actions: Array) -> Array:
        return np.column_stack([np.log(actions), states[:, 1]])
