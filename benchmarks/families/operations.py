"""Stock and queues, which only pay costs. The states are whole, so the lattice is exact."""

import numpy as np
from scipy import stats

import distampi as da
from families.lattice import OnLattice


class Counts(OnLattice):
    """Episodes start empty. A shock is a whole number, with the probabilities `chances`."""

    def __init__(self, most, actions, gamma, chances):
        self.shape, self.most = np.array(most) + 1, np.array(most)
        self.domain = da.Domain(da.Box([0] * len(most), most), da.Discrete(actions), gamma)
        self.chances = chances / chances.sum()

    def initial_states(self, n, rng):
        return np.zeros((n, len(self.shape)))

    def draw(self, n, rng):
        return np.searchsorted(self.chances.cumsum()[:-1], rng.random((n, 1)))

    def shocks(self):
        return np.arange(len(self.chances))[:, None], self.chances


class LostSales(Counts):
    """The stock and the orders on their way (Zipkin 2008), with a lead time of 2 to 4."""

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 5])
        self.penalty, demand = rng.choice([4, 9, 19]), stats.poisson(rng.uniform(3.5, 5))
        most = [24] + [9] * (1 + seed % 3)
        super().__init__(most, 10, rng.choice([0.95, 0.99]), demand.pmf(np.arange(17)))

    def move(self, states, actions, shocks):
        states = np.rint(states)
        left = states[:, 0] - shocks[:, 0]
        cost = np.maximum(left, 0) + self.penalty * np.maximum(-left, 0)
        stock = np.minimum(np.maximum(left, 0) + states[:, 1], self.most[0])
        return np.column_stack([stock, states[:, 2:], actions]), -cost, np.zeros(len(cost), bool)


class Perishables(Counts):
    """Stock by age, sold oldest first (De Moor et al. 2022), with a life of 2 to 4 days."""

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 6])
        self.shortage, self.waste = rng.uniform(5, 9), rng.uniform(5, 10)
        demand = np.diff(stats.gamma(4, scale=rng.uniform(0.8, 1.1)).cdf(np.arange(17) - 0.5))
        super().__init__([10] * (2 + seed % 3), 11, rng.choice([0.95, 0.99]), demand)

    def move(self, states, actions, shocks):
        stock, demand = np.rint(states), shocks[:, 0].astype(float)
        for age in reversed(range(stock.shape[1])):
            sold = np.minimum(stock[:, age], demand)
            stock[:, age] -= sold
            demand -= sold
        kept = stock[:, :-1]
        cost = 3 * actions + self.shortage * demand + self.waste * stock[:, -1] + kept.sum(axis=1)
        return np.column_stack([actions, kept]), -cost, np.zeros(len(cost), bool)


class Queues(Counts):
    """The criss-cross network (Dai and Gluzman 2022). The shared server takes class 1 or 3."""

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 7])
        arrivals, self.holding = rng.uniform(0.4, 0.7, 2), rng.uniform(0.7, 1.4, 3)
        super().__init__([20] * 3, 2, rng.choice([0.99, 0.997, 0.999]), np.array([*arrivals, 2, 1]))

    def move(self, states, actions, shocks):
        jobs, event = np.rint(states), shocks[:, 0]
        first = (event == 2) & (actions == 0) & (jobs[:, 0] > 0)
        third = (event == 2) & (actions == 1)
        arrive = np.column_stack([event == 0, first, event == 1])
        leave = np.column_stack([first, event == 3, third])
        following = np.clip(jobs + arrive - leave, 0, self.most)
        return following, -jobs @ self.holding, np.zeros(len(jobs), bool)
