"""The stochastic growth model of Brock and Mirman, with a continuous saving rate."""

import math
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Box, Discount, Domain
from distampi.core.spec import Spec

_LEAST, _MOST = 0.1, 0.9


class Growth(Spec):
    """The state is output y, and the action the share σ of it that is saved, from 0.1 to 0.9.

    The reward is log((1 − σ)·y). The next output is z·(σy)^`capital_share`, where log z is
    uniform within ±`shock`. The best saving rate is capital_share·gamma, in every state.
    """

    kind: Literal["growth"] = "growth"
    gamma: Discount = 0.95
    capital_share: Annotated[float, Field(gt=0, lt=1)] = 0.36
    shock: NonNegativeFloat = 0.1

    @cached_property
    def domain(self) -> Domain:
        """Output stays between the steady states of the worst and the best luck and thrift."""
        alpha = self.capital_share
        low = (math.exp(-self.shock) * _LEAST**alpha) ** (1 / (1 - alpha))
        high = (math.exp(self.shock) * _MOST**alpha) ** (1 / (1 - alpha))
        return Domain(states=Box([low], [high]), actions=Box([_LEAST], [_MOST]), gamma=self.gamma)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        luck = np.exp(rng.uniform(-self.shock, self.shock, states.shape))
        following = luck * (actions * states) ** self.capital_share
        return following, np.log((1 - actions) * states)[:, 0], np.zeros(len(states), bool)

    def optimal_value(self, states: Array) -> Array:
        saved = self.capital_share * self.gamma
        if not _LEAST <= saved <= _MOST:
            raise SettingsError("The closed form needs capital_share·gamma between 0.1 and 0.9.")
        constant = (math.log(1 - saved) + saved / (1 - saved) * math.log(saved)) / (1 - self.gamma)
        return constant + np.log(np.asarray(states)[:, 0]) / (1 - saved)

    def optimal_q(self, states: Array, actions: Array) -> Array:
        """V* is linear in log y, and log z has mean zero, so the shock drops out."""
        states, actions = np.asarray(states), np.asarray(actions)
        following = self.optimal_value((actions * states) ** self.capital_share)
        return np.log((1 - actions) * states)[:, 0] + self.gamma * following
