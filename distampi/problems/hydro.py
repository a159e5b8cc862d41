"""Hydro-thermal scheduling."""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from distampi.core.spaces import Array, Box, Discount, Domain
from distampi.core.spec import Spec

_Weather = Annotated[tuple[tuple[NonNegativeFloat, PositiveFloat], ...], Field(min_length=2)]


class HydroThermal(Spec):
    """The example of SDDP.jl. With the defaults, the least cost from the middle level is 119.167.

    The state is a reservoir's level, and which pair of inflow and demand in `weather` has come. The
    action is the hydro power. The rest of the demand costs 1 a unit, and an overflow `spill`.
    """

    kind: Literal["hydro_thermal"] = "hydro_thermal"
    gamma: Discount = 0.9
    levels: tuple[float, float] = (5.0, 15.0)
    weather: _Weather = ((0.0, 7.5), (5.0, 5.0), (10.0, 2.5))
    spill: NonNegativeFloat = 10.0

    @cached_property
    def domain(self) -> Domain:
        (low, high), last = self.levels, len(self.weather) - 1
        states = Box([low, 0], [high, last], categorical=[1], names=["level", "weather"])
        return Domain(states, Box([0], [max(demand for _, demand in self.weather)]), self.gamma)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        return np.column_stack(
            [np.full(n, np.mean(self.levels)), rng.integers(len(self.weather), size=n)]
        )

    def _water(self, states: Array) -> tuple[Array, Array]:
        """The level after the inflow, and the demand."""
        inflow, demand = np.transpose(self.weather).take(states[:, 1].astype(int), axis=1)
        return states[:, 0] + inflow, demand

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        weather = rng.integers(len(self.weather), size=len(states))
        following = np.column_stack([self.afterstate(states, actions), weather])
        return following, self.known_reward(states, actions), np.zeros(len(states), bool)

    def action_bounds(self, states: Array) -> tuple[float, Array]:
        water, demand = self._water(states)
        return 0.0, np.minimum(demand, water - self.levels[0])[:, None]

    def known_reward(self, states: Array, actions: Array) -> Array:
        (water, demand), hydro = self._water(states), actions[:, 0]
        return hydro - demand - self.spill * np.maximum(water - hydro - self.levels[1], 0)

    def afterstate(self, states: Array, actions: Array) -> Array:
        return np.clip(self._water(states)[0][:, None] - actions, *self.levels)
