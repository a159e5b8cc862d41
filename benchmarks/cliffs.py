"""The default beside jumps in Q, with and without its ceiling, against tabular value iteration.

python benchmarks/cliffs.py
"""

from unittest.mock import patch

import numpy as np
from distampi.tuning.sketch import Sketcher
from harness import table
from logs import columns

import distampi as da

GAMMA, N = 0.99, 12_000


def hills(states, actions):
    """Two hills of rewards on a line, and an ending just past the second."""
    following = np.clip(states + 0.04 * actions[:, None] - 0.02, 0, 1)
    return following, np.sin(6 * states[:, 0]) / 2 + states[:, 0], following[:, 0] > 0.97


def pit(states, actions):
    """A walk on a square, with a round pit in it."""
    following = np.clip(states + 0.05 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[actions], 0, 1)
    hill = np.exp(-8 * np.sum((states - [0.2, 0.7]) ** 2, axis=1))
    rewards = 0.3 + 0.7 * hill + 0.4 * states[:, 0] ** 2
    return following, rewards, np.sum((following - [0.8, 0.3]) ** 2, axis=1) < 0.041


def cart(states, actions):
    """A cart on a short track. From some states it can no longer stop in time."""
    speed = np.clip(states[:, 1] + 0.1 * (actions - 1), 0, 1)
    place = states[:, 0] + 0.1 * (speed - 0.5)
    rewards = 0.6 + 0.4 * np.cos(7 * (states[:, 0] - 0.3)) + 0.5 * (states[:, 1] - 0.5) ** 2
    return np.column_stack([place.clip(0, 1), speed]), rewards, (place > 0.905) | (place < 0.045)


class Problem:
    def __init__(self, move, actions, shape, noise):
        self.move, self.shape, self.noise = move, np.array(shape), noise
        box = da.Box([0] * len(shape), [1] * len(shape))
        self.domain = da.Domain(box, da.Discrete(actions), GAMMA)

    def step(self, states, actions, rng):
        following, rewards, ended = self.move(states, actions)
        return following, rng.normal(rewards, self.noise), ended

    def log(self):
        rng = np.random.default_rng(0)
        pairs = self.domain.states.sample(N, rng), rng.integers(self.domain.actions.n, size=N)
        return da.read_transitions(columns(*pairs, *self.step(*pairs, rng)), GAMMA)

    def tabular(self):
        """Q* on a lattice whose states lead to each other."""
        states = np.indices(self.shape).reshape(len(self.shape), -1).T / (self.shape - 1)
        moves = [self.move(states, np.full(len(states), a)) for a in range(self.domain.actions.n)]
        following, rewards, ended = map(np.stack, zip(*moves, strict=True))
        nodes = np.ravel_multi_index(
            np.rint(following * (self.shape - 1)).astype(int).T, self.shape
        )
        q = np.zeros(nodes.shape)
        for _ in range(1200):
            q = rewards.T + GAMMA * ~ended.T * q.max(axis=1)[nodes]
        return states, q


def errors(source, states, exact):
    """The median and the 90th percentile, in percent of the largest Q*."""
    gaps = np.abs(da.solve(source, da.AMPI(n=N)).q(states) - exact)
    return "{:.1f}, {:.1f}".format(*np.quantile(100 * gaps / exact.max(), [0.5, 0.9]))


if __name__ == "__main__":
    row = table("problem", "noise", "simulator", "without the ceiling", "log", "without")
    for move, actions, shape in (hills, 2, [1001]), (pit, 4, [101, 101]), (cart, 3, [201, 51]):
        for noise in (0, 0.5):
            problem, figures = Problem(move, actions, shape, noise), []
            truth = problem.tabular()
            for source in problem, problem.log():
                figures.append(errors(source, *truth))
                with patch.object(Sketcher, "ceiling", return_value=None):
                    figures.append(errors(source, *truth))
            row(move.__name__, noise, *figures)
