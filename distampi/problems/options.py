"""Bermudan options on geometric Brownian motions. Action 1 exercises, and action 0 waits."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from distampi.core.spaces import Array, Box, Discrete, Domain
from distampi.core.spec import Spec

#: The box reaches so many standard deviations of the last log price.
_REACH = 6


class _Option(Spec):
    """It may be exercised now, or on so many `dates` up to its `maturity` in years."""

    spot: PositiveFloat
    strike: PositiveFloat
    rate: NonNegativeFloat
    dividend: NonNegativeFloat
    volatility: PositiveFloat = 0.2
    maturity: PositiveFloat
    dates: PositiveInt

    @abstractmethod
    def final_value(self, states: Array) -> Array:
        """The payoff."""

    def _domain(self, assets: int) -> Domain:
        reach = _REACH * self.volatility * math.sqrt(self.maturity)
        factor = math.exp(reach + abs(self.rate - self.dividend) * self.maturity)
        names = [f"price {k + 1}" for k in range(assets)] if assets > 1 else ["price"]
        prices = Box([self.spot / factor] * assets, [self.spot * factor] * assets, names=names)
        gamma = math.exp(-self.rate * self.maturity / self.dates)
        return Domain(prices, Discrete(2, names=["wait", "exercise"]), gamma, horizon=self.dates)

    def _grown(self, prices: Array, rng: np.random.Generator) -> Array:
        years = self.maturity / self.dates
        drift = (self.rate - self.dividend - self.volatility**2 / 2) * years
        return prices * rng.lognormal(drift, self.volatility * math.sqrt(years), prices.shape)

    def known_reward(self, states: Array, actions: Array) -> Array:
        return actions * self.final_value(states)


class Put(_Option):
    """The put of Longstaff and Schwartz (2001). With the defaults it is worth 4.478."""

    kind: Literal["put"] = "put"
    spot: PositiveFloat = 36.0
    strike: PositiveFloat = 40.0
    rate: NonNegativeFloat = 0.06
    dividend: NonNegativeFloat = 0.0
    maturity: PositiveFloat = 1.0
    dates: PositiveInt = 50

    @cached_property
    def domain(self) -> Domain:
        return self._domain(1)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        return np.full((n, 1), self.spot)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        return self._grown(states, rng), self.known_reward(states, actions), actions == 1

    def final_value(self, states: Array) -> Array:
        return np.maximum(self.strike - states[:, 0], 0)

    def features(self, states: Array) -> Array:
        return np.log(states)


class MaxCall(_Option):
    """Broadie and Glasserman's call on the dearest of so many independent `assets`.

    The assets are alike, so `step` sorts them before they move. The kernel sees the log prices of
    the `leading` ones, and a soft maximum of the rest.
    """

    kind: Literal["max_call"] = "max_call"
    assets: PositiveInt = 5
    leading: PositiveInt = 3
    spot: PositiveFloat = 100.0
    strike: PositiveFloat = 100.0
    rate: NonNegativeFloat = 0.05
    dividend: NonNegativeFloat = 0.1
    maturity: PositiveFloat = 3.0
    dates: PositiveInt = 9

    @cached_property
    def domain(self) -> Domain:
        return self._domain(self.assets)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        return np.full((n, self.assets), self.spot)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        following = self._grown(-np.sort(-states, axis=1), rng)
        return following, self.known_reward(states, actions), actions == 1

    def final_value(self, states: Array) -> Array:
        return np.maximum(np.ascontiguousarray(states.T).max(axis=0) - self.strike, 0)

    def features(self, states: Array) -> Array:
        ranked = np.sort(states, axis=1)[:, ::-1] / self.strike
        if self.assets <= self.leading:
            return np.log(ranked)
        squares = np.square(ranked[:, self.leading :])
        rest = np.einsum("nk,nk->n", squares, squares * squares)
        return np.column_stack([np.log(ranked[:, : self.leading]), np.log(rest) / 6])
