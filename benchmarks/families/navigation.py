"""Walks on the unit square, where Q jumps at pits and walls."""

import numpy as np

import distampi as da
from families.lattice import GAMMAS, OnLattice

COMPASS = np.array([[1, 0], [-1, 0], [0, 1], [0, -1], [0, 0]])


def within(states, centers, radii):
    gaps = np.square(states[:, None] - np.atleast_2d(centers)).sum(axis=2)
    return (gaps < np.square(radii)).any(axis=1)


class Walk(OnLattice):
    """Four moves, and maybe a rest. Episodes start near the lower left corner.

    A stride is a whole number of the reference's cells, so that interpolation does not blur it.
    """

    shape, start = (141, 141), np.array([0.12, 0.12])

    def __init__(self, seed, gammas=GAMMAS[1:]):
        self.rng = rng = np.random.default_rng([seed, *type(self).__name__.encode()])
        self.stride, self.noise = rng.integers(6, 9) / 140, (0.015, 0, 0.025)[seed % 3]
        actions = da.Discrete(rng.integers(4, 6))
        self.domain = da.Domain(da.Box([0, 0], [1, 1]), actions, rng.choice(gammas))

    def initial_states(self, n, rng):
        return self.start + rng.uniform(-0.05, 0.05, (n, 2))

    def moved(self, states, actions, shocks):
        return np.clip(states + self.stride * COMPASS[actions] + self.noise * shocks, 0, 1)


class Pits(Walk):
    """Each step costs 1 until the goal. A pit ends the episode at a high price."""

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        self.pits, self.radii = rng.uniform(0.33, 0.7, (3, 2)), rng.uniform(0.07, 0.14, 3)
        self.goal, self.price = rng.uniform(0.85, 0.92, 2), rng.choice([100, 300])
        self.reward_noise = rng.choice([0.3, 1]) if self.noise else 0

    def move(self, states, actions, shocks):
        following = self.moved(states, actions, shocks)
        fell = within(following, self.pits, self.radii)
        return following, -1.0 - self.price * fell, fell | within(following, self.goal, 0.08)


class Puddles(Walk):
    """Each step costs 1 until the goal, and far more in a puddle."""

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        self.puddles, self.depth = rng.uniform(0.25, 0.85, (4, 2)), rng.uniform(30, 150)
        self.widths = rng.permuted(np.tile([0.03, 0.11], (4, 1)), axis=1)

    def move(self, states, actions, shocks):
        following = self.moved(states, actions, shocks)
        squares = np.square((following[:, None] - self.puddles) / self.widths).sum(axis=2)
        arrived = following.sum(axis=1) > 1.88
        return following, -1 - self.depth * np.exp(-squares / 2).sum(axis=1), arrived


class Maze(Walk):
    """Only the goal pays. Two walls, thinner than a stride, stop any move that would touch them."""

    def __init__(self, seed):
        super().__init__(seed, (0.97, 0.99, 0.997))
        rng = self.rng
        self.walls = np.array([0.33, 0.66]) + rng.uniform(-0.05, 0.05, 2)
        self.half = rng.uniform(0.01, 0.02)
        self.doors = rng.uniform([0.6, 0.15], [0.85, 0.4])
        self.goal = np.array([0.88, rng.uniform(0.5, 0.9)])

    def move(self, states, actions, shocks):
        following = self.moved(states, actions, shocks)
        left, right = (end(states[:, :1], following[:, :1]) for end in (np.minimum, np.maximum))
        crosses = (left < self.walls + self.half) & (right > self.walls - self.half)
        blocked = (crosses & (np.abs(following[:, 1:] - self.doors) > 0.1)).any(axis=1)
        following[blocked] = states[blocked]
        arrived = within(following, self.goal, 0.08)
        return following, 1.0 * arrived, arrived


class Grazing(Walk):
    """The grass is best at the edge of a pit, and a fall ends the episode."""

    def __init__(self, seed):
        super().__init__(seed, GAMMAS)
        rng = self.rng
        self.pit, self.radius = rng.uniform(0.5, 0.7, 2), rng.uniform(0.1, 0.2)
        self.reach, self.reward_noise = rng.uniform(0.2, 0.35), 0.3 * (self.noise > 0)

    def move(self, states, actions, shocks):
        following = self.moved(states, actions, shocks)
        grass = np.exp(-np.square(states - self.pit).sum(axis=1) / (2 * self.reach**2))
        return following, grass, within(following, self.pit, self.radius)
