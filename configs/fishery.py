"""A simulator of your own needs only a domain and a step. fishery.toml solves this one."""

import numpy as np

import distampi as da

SHARES = np.array([0.0, 0.1, 0.2, 0.4])


class Fishery:
    """The state is the stock of fish. Each season a share is caught, and the rest breeds."""

    domain = da.Domain(states=da.Box([0], [1.2]), actions=da.Discrete(len(SHARES)), gamma=0.9)

    def __init__(self, growth=0.5):
        self.growth = growth

    def step(self, states, actions, rng):
        catch = SHARES[actions] * states[:, 0]
        left = states[:, 0] - catch
        stock = left + self.growth * left * (1 - left) * rng.uniform(0.5, 1.5, len(left))
        collapsed = stock < 0.05
        return stock[:, None], catch, collapsed
