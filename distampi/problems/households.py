"""Households that choose what to consume."""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from distampi.core.spaces import Array, Box, Discount, Discrete, Domain, Hybrid
from distampi.core.spec import Spec

_Chance = Annotated[float, Field(ge=0, le=1)]
#: The least consumption, at which utility is still finite.
_CRUMB = 0.01


class Saving(Spec):
    """Consume up to the cash on hand, with CRRA utility. The rest earns the gross `interest`.

    The state is the cash and whether one is employed, which pays 1 in place of the `benefit`. A job
    is lost with the chance `firing`, and found with the chance `hiring`.
    """

    kind: Literal["saving"] = "saving"
    gamma: Discount = 0.96
    aversion: PositiveFloat = 2.0
    interest: PositiveFloat = 1.03
    benefit: Annotated[float, Field(ge=0.05, lt=1)] = 0.5
    firing: _Chance = 0.1
    hiring: _Chance = 0.5
    most: Annotated[float, Field(gt=1)] = 16.0

    @cached_property
    def domain(self) -> Domain:
        states = Box([self.benefit, 0], [self.most, 1], categorical=[1], names=["cash", "employed"])
        return Domain(states, Box([_CRUMB], [self.most], names=["consumption"]), self.gamma)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        employed = rng.random(len(states)) < np.where(states[:, 1], 1 - self.firing, self.hiring)
        cash = self.interest * (states[:, 0] - actions[:, 0]) + np.where(employed, 1, self.benefit)
        following = np.column_stack([cash, employed])
        return following, self.known_reward(states, actions), np.zeros(len(cash), bool)

    def action_bounds(self, states: Array) -> tuple[float, Array]:
        return _CRUMB, states[:, :1]

    def known_reward(self, states: Array, actions: Array) -> Array:
        power = 1 - self.aversion
        return actions[:, 0] ** power / power if power else np.log(actions[:, 0])

    def afterstate(self, states: Array, actions: Array) -> Array:
        """Savings count by their ratio to the benefit."""
        return np.column_stack([np.log(states[:, 0] - actions[:, 0] + self.benefit), states[:, 1]])


class Retirement(Spec):
    """The model of Iskhakov, Jørgensen, Rust and Schjerning (2017), in which consumption jumps.

    The state is the wealth and whether one still works. Choice 1 works on, at the `disutility`, for
    a `wage` in the next period. Choice 0 retires for good. Utility is the log of consumption.
    """

    kind: Literal["retirement"] = "retirement"
    gamma: Discount = 0.98
    periods: PositiveInt = 5
    wage: PositiveFloat = 20.0
    disutility: NonNegativeFloat = 1.0
    most: PositiveFloat = 100.0

    @cached_property
    def domain(self) -> Domain:
        states = Box([_CRUMB, 0], [self.most, 1], categorical=[1], names=["wealth", "worker"])
        actions = Hybrid(
            Discrete(2, names=["retire", "work"]), Box([_CRUMB], [self.most], names=["consumption"])
        )
        return Domain(states, actions, self.gamma, horizon=self.periods)

    def _next(self, states: Array, actions: Array) -> Array:
        wealth = states[:, 0] - actions[:, 1] + self.wage * actions[:, 0]
        return np.column_stack([np.clip(wealth, _CRUMB, self.most), actions[:, 0]])

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        rewards = self.known_reward(states, actions)
        return self._next(states, actions), rewards, np.zeros(len(states), bool)

    def feasible(self, states: Array) -> Array:
        return np.column_stack([np.ones(len(states), bool), states[:, 1] == 1])

    def action_bounds(self, states: Array) -> tuple[float, Array]:
        return _CRUMB, states[:, :1]

    def known_reward(self, states: Array, actions: Array) -> Array:
        return np.log(actions[:, 1]) - self.disutility * actions[:, 0]

    def afterstate(self, states: Array, actions: Array) -> Array:
        after = self._next(states, actions)
        after[:, 0] = np.log(after[:, 0])
        return after
