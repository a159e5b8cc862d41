"""Stock that takes time to arrive. The action is the order, and all amounts are whole."""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy import special

from distampi.core.spaces import Array, Box, Discount, Discrete, Domain
from distampi.core.spec import Spec


def _left_over(below: Array) -> Array:
    """E (x − D)⁺ for x = 0, 1, …, from P(D ≤ x)."""
    return np.concatenate([[0], np.cumsum(below)])


class LostSales(Spec):
    """Zipkin's (2008) problem. The state is the stock, then the orders on their way, oldest first.

    Order, meet a Poisson demand, and pay 1 for each unit left and `penalty` for each one lost. Then
    the oldest order arrives. The mean cost of a period is to be least.
    """

    kind: Literal["lost_sales"] = "lost_sales"
    lead_time: Annotated[int, Field(ge=1, le=50)] = 4
    penalty: PositiveFloat = 4.0
    demand: PositiveFloat = 5.0
    largest_order: PositiveInt = 10
    #: What arrives beyond this stock is turned away.
    capacity: PositiveInt = 30

    @cached_property
    def domain(self) -> Domain:
        high = [self.capacity] + [self.largest_order] * (self.lead_time - 1)
        names = ["stock", *(f"due in {k}" for k in range(1, len(high)))]
        states = Box([0] * len(high), high, integer=range(len(high)), names=names)
        return Domain(states, Discrete(self.largest_order + 1), average=True)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        return np.zeros((n, self.lead_time))

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        left = states[:, 0] - rng.poisson(self.demand, len(states))
        following = np.column_stack([states[:, 1:], actions])
        following[:, 0] = np.minimum(following[:, 0] + np.maximum(left, 0), self.capacity)
        return following, np.minimum(-left, self.penalty * left), np.zeros(len(left), bool)

    @cached_property
    def _costs(self) -> Array:
        left = _left_over(special.pdtr(np.arange(self.capacity), self.demand))
        return left + self.penalty * (left + self.demand - np.arange(len(left)))

    def known_reward(self, states: Array, actions: Array) -> Array:
        return -self._costs[states[:, 0].astype(int)]

    def afterstate(self, states: Array, actions: Array) -> Array:
        """The stock there would be after each arrival, if nothing were sold."""
        orders = np.column_stack([states, actions])
        return orders @ np.triu(np.ones((self.lead_time + 1,) * 2))


class Perishables(Spec):
    """The problem of De Moor, Gijsbrechts and Boute (2022), with the oldest stock sold first.

    The state is the stock by age, oldest first, and then the orders on their way. Demand is a
    rounded gamma of mean `demand` and coefficient of variation `variation`.
    """

    kind: Literal["perishables"] = "perishables"
    gamma: Discount = 0.99
    life: Annotated[int, Field(ge=1, le=50)] = 2
    lead_time: Annotated[int, Field(ge=1, le=50)] = 1
    largest_order: PositiveInt = 10
    demand: PositiveFloat = 4.0
    variation: PositiveFloat = 0.5
    price: NonNegativeFloat = 3.0
    shortage: NonNegativeFloat = 5.0
    waste: NonNegativeFloat = 7.0
    holding: NonNegativeFloat = 1.0

    @cached_property
    def domain(self) -> Domain:
        dim = self.life + self.lead_time - 1
        states = Box([0] * dim, [self.largest_order] * dim, integer=range(dim))
        return Domain(states, Discrete(self.largest_order + 1), self.gamma)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        return np.zeros((n, self.domain.states.dim))

    def _bill(self, actions: Array, short: Array, expired: Array, left: Array) -> Array:
        kept = self.holding * (left - expired)
        return self.price * actions + self.shortage * short + self.waste * expired + kept

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        shape, stock = self.variation**-2, states[:, : self.life].cumsum(axis=1)
        demand = np.rint(rng.gamma(shape, self.demand / shape, len(states)))
        left = np.maximum(stock - demand[:, None], 0)
        cost = self._bill(actions, demand - stock[:, -1] + left[:, -1], left[:, 0], left[:, -1])
        following = np.column_stack([np.diff(left, axis=1), states[:, self.life :], actions])
        return following, -cost, np.zeros(len(cost), bool)

    @cached_property
    def _expected(self) -> tuple[Array, float]:
        """What is left of each stock, and the mean of the rounded demand."""
        shape, most = self.variation**-2, self.life * self.largest_order
        amounts = np.arange(most + int(100 * self.demand * (1 + self.variation**2)))
        below = special.gammainc(shape, (amounts + 0.5) * shape / self.demand)
        return _left_over(below[:most]), float(np.sum(1 - below))

    def known_reward(self, states: Array, actions: Array) -> Array:
        (left, demand), stock = self._expected, states[:, : self.life] @ np.ones(self.life)
        unsold, expired = left[stock.astype(int)], left[states[:, 0].astype(int)]
        return -self._bill(actions, demand - stock + unsold, expired, unsold)

    def afterstate(self, states: Array, actions: Array) -> Array:
        """The stock up to each age, counting that on its way."""
        orders = np.column_stack([states, actions])
        return orders @ np.triu(np.ones((orders.shape[1],) * 2))
