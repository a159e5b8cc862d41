"""Saving and harvesting."""

import numpy as np

import distampi as da
from families.lattice import GAMMAS, OnLattice


class Saving(OnLattice):
    """Consume a share of the cash, with CRRA utility. Rewards span several decades."""

    shape = (1501,)

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 8])
        self.aversion, self.risk = rng.choice([2, 3, 5]), rng.uniform(0.15, 0.35)
        self.interest, cash = rng.uniform(1, 1.04), da.Box([rng.choice([0.1, 0.3])], [10])
        self.domain = da.Domain(cash, da.Discrete(10), rng.choice([0.9, 0.95, 0.97]))

    def initial_states(self, n, rng):
        return rng.uniform(0.7, 4, (n, 1))

    def move(self, states, actions, shocks):
        spent = states[:, 0] * (actions + 1) / 10
        cash = self.interest * (states - spent[:, None]) + np.exp(self.risk * shocks)
        utility = spent ** (1.0 - self.aversion) / (1 - self.aversion)
        return np.clip(cash, self.domain.states.low, 10), utility, np.zeros(len(spent), bool)


class Fishery(OnLattice):
    """Harvest a stock that collapses for good below a threshold. The price reverts to a mean."""

    shape = (201, 41)

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 14])
        self.growth, self.threshold = rng.uniform(0.5, 1.2), rng.uniform(0.1, 0.3)
        self.noise, self.cost = (0.05, 0, 0.1)[seed % 3], rng.uniform(0.05, 0.3)
        self.domain = da.Domain(da.Box([0, 0.5], [1.3, 1.5]), da.Discrete(6), rng.choice(GAMMAS))

    def initial_states(self, n, rng):
        return rng.uniform([0.5, 0.8], [1, 1.2], (n, 2))

    def move(self, states, actions, shocks):
        (stock, price), effort, box = states.T, 0.08 * actions, self.domain.states
        left = stock * (1 - effort)
        grown = left * np.exp(self.growth * (1 - left) * (left - self.threshold))
        following = np.column_stack([grown, 0.2 + 0.8 * price]) * np.exp(self.noise * shocks)
        profit = effort * (price * stock - self.cost)
        return np.clip(following, box.low, box.high), profit, following[:, 0] < 0.03
