"""Rust's bus engines."""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from distampi.core.spaces import Array, Box, Discount, Discrete, Domain
from distampi.core.spec import Spec


class BusEngines(Spec):
    """Rust's (1987) model. Its choice probabilities are the policy of `Entropy(temperature=1)`.

    The state is the mileage, in bins. Action 1 replaces the engine at the `price`, and action 0
    pays the `upkeep` for each bin. The mileage then rises by 0, 1, … bins, with these `chances`.
    """

    kind: Literal["bus_engines"] = "bus_engines"
    gamma: Discount = 0.9999
    bins: Annotated[int, Field(ge=2)] = 90
    price: PositiveFloat = 10.075
    upkeep: PositiveFloat = 0.002293
    chances: Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)] = (
        0.39189,
        0.59529,
        0.01282,
    )

    @cached_property
    def domain(self) -> Domain:
        mileage = Box([0], [self.bins - 1], integer=[0], names=["mileage"])
        return Domain(mileage, Discrete(2, names=["keep", "replace"]), self.gamma)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        chances = np.divide(self.chances, sum(self.chances))
        driven = rng.choice(len(chances), (len(states), 1), p=chances)
        following = np.minimum(self.afterstate(states, actions) + driven, self.bins - 1)
        return following, self.known_reward(states, actions), np.zeros(len(states), bool)

    def known_reward(self, states: Array, actions: Array) -> Array:
        return -np.where(actions == 1, self.price, self.upkeep * states[:, 0])

    def afterstate(self, states: Array, actions: Array) -> Array:
        return states * (actions == 0)[:, None]
