"""Twelve problems with exact answers."""

import numpy as np

import distampi as da
from distampi.problems import Inventory, Manufactured, Pursuit, Replacement


class Jackpot:
    """Rare rewards: a prize of 1,000, won with a probability below 1% that depends on the state."""

    domain = da.Domain(states=da.Box([0, 0], [1, 1]), actions=da.Discrete(2), gamma=0.95)
    inner = Manufactured(dim=2, gamma=0.95, noise=0, actions=2)

    def step(self, states, actions, rng):
        following, mean, terminated = self.inner.step(states, actions, rng)
        return following, 1000.0 * (rng.random(len(mean)) < (mean + 3) / 1000), terminated

    def optimal_q(self, states):
        return self.inner.optimal_q(states) + 3 / (1 - self.domain.gamma)


class Slide:
    """Deterministic and slow: step 0.02 left or right, and pay the distance from the middle."""

    domain = da.Domain(states=da.Box([-1], [1]), actions=da.Discrete(2), gamma=0.95)

    def step(self, states, actions, rng):
        following = np.clip(states + 0.04 * actions[:, None] - 0.02, -1, 1)
        return following, -np.abs(following[:, 0]), np.zeros(len(states), bool)

    def optimal_q(self, states):
        """After the first step it is best to head for the middle, always."""
        q = np.zeros((len(states), 2))
        for first in range(2):
            here, actions = states, np.full(len(states), first)
            for t in range(400):
                here, rewards, _ = self.step(here, actions, None)
                q[:, first] += self.domain.gamma**t * rewards
                actions = (here[:, 0] < 0).astype(int)
        return q


DEVELOPMENT = {
    "smooth, d = 2, γ = 0.95": Manufactured(dim=2, gamma=0.95, level=10),
    "rough, d = 1, γ = 0.99": Manufactured(dim=1, smoothness=1, gamma=0.99, level=50),
    "kinked (replacement), γ = 0.6": Replacement(),
    "idle axes, d = 5, γ = 0.5": Manufactured(dim=5, idle=3, gamma=0.5),
    "deterministic, d = 1, γ = 0.95": Slide(),
    "masked (inventory), γ = 0.99": Inventory(gamma=0.99),
}
HELD_OUT = {
    "smooth, d = 1, γ = 0.999": Manufactured(dim=1, gamma=0.999, level=5, seed=1),
    "rough, d = 3, γ = 0.7": Manufactured(dim=3, smoothness=2, gamma=0.7, seed=2),
    "idle axes, d = 8, γ = 0.8": Manufactured(dim=8, idle=4, gamma=0.8, seed=3),
    "deterministic, d = 2, γ = 0.99": Manufactured(
        dim=2, gamma=0.99, noise=0, spread=0, inertia=0.8, level=20, seed=4
    ),
    "rare rewards, d = 2, γ = 0.95": Jackpot(),
    "game (pursuit), γ = 0.9": Pursuit(),
}
