"""Inventory control, where the warehouse limits what can be ordered."""

from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from distampi.core.spaces import Array, Box, Discount, Discrete, Domain
from distampi.core.spec import Spec


class Inventory(Spec):
    """The state is the stock. Action j orders j lots, if they fit under `capacity`.

    They arrive at once, for `setup` plus `cost` a unit. Demand is exponential with the mean
    `demand`; what the stock covers sells at `price`, and what is left costs `holding` a unit.
    """

    kind: Literal["inventory"] = "inventory"
    gamma: Discount = 0.9
    capacity: PositiveFloat = 10.0
    lot: PositiveFloat = 2.0
    lots: PositiveInt = 3
    demand: PositiveFloat = 2.0
    price: PositiveFloat = 3.0
    cost: NonNegativeFloat = 1.0
    setup: NonNegativeFloat = 2.0
    holding: NonNegativeFloat = 0.2

    @cached_property
    def domain(self) -> Domain:
        states = Box([0], [self.capacity])
        return Domain(states=states, actions=Discrete(self.lots + 1), gamma=self.gamma)

    def _bill(self, actions: Array) -> Array:
        return self.setup * (actions > 0) + self.cost * self.lot * actions

    def feasible(self, states: Array) -> Array:
        orders = self.lot * np.arange(self.lots + 1)
        return (states + orders <= self.capacity) | (orders == 0)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        stock = states[:, 0] + self.lot * actions
        sold = np.minimum(stock, rng.exponential(self.demand, len(stock)))
        rewards = self.price * sold - self._bill(actions) - self.holding * (stock - sold)
        return (stock - sold)[:, None], rewards, np.zeros(len(stock), bool)

    @cached_property
    def _stocked_value(self) -> tuple[Array, Array]:
        """The value of the stock after ordering, on a fine grid, by value iteration."""
        from scipy.signal import lfilter

        stock = np.linspace(0, self.capacity, 20_001)
        sold = -self.demand * np.expm1(-stock / self.demand)
        earned = self.price * sold - self.holding * (stock - sold)
        decay = np.exp(-stock[1] / self.demand)
        allowed, worth = self.feasible(stock[:, None]), earned
        for _ in range(int(np.log(1e-10) / np.log(self.gamma))):
            value = np.where(allowed, self._q(stock, stock, worth), -np.inf).max(axis=1)
            # Exponential demand has no memory, so E V((y − D)⁺) follows a recursion in y.
            half = (1 - decay) / 2
            expected = value[0] + lfilter([half, half], [1, -decay], value - value[0])
            worth = earned + self.gamma * expected
        return stock, worth

    def _q(self, stock: Array, grid: Array, worth: Array) -> Array:
        actions = np.arange(self.lots + 1)
        return np.interp(stock[:, None] + self.lot * actions, grid, worth) - self._bill(actions)

    def optimal_q(self, states: Array) -> Array:
        """Accurate to about 10⁻⁴. The entries of infeasible actions mean nothing."""
        return self._q(np.asarray(states)[:, 0], *self._stocked_value)
