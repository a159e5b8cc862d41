"""A zero-sum game. A policy earns what it secures against the opponent's best reply."""

import numpy as np

import distampi as da
from families.lattice import OnLattice, optimal_values


class Duel(OnLattice):
    """Both players push a point about, and each pair of moves has its own wave of payoffs."""

    def __init__(self, seed):
        rng, dim = np.random.default_rng([seed, 12]), 1 + seed % 2
        replies, self.shape = rng.integers(2, 5), [(201,), (41, 41)][dim - 1]
        self.pushes = rng.normal(0, 0.06, (2, 1, dim)) + rng.normal(0, 0.06, (replies, dim))
        self.waves, self.phases = (
            rng.normal(0, 3, (2, replies, dim)),
            rng.uniform(0, 7, (2, replies)),
        )
        self.noise, self.reward_noise = [(0.05, 0.3), (0, 0), (0.02, 0)][seed % 3]
        box, gamma = da.Box([0] * dim, [1] * dim), rng.choice([0.9, 0.95, 0.99])
        self.domain = da.Domain(box, da.Joint(2, replies), gamma)

    def move(self, states, actions, shocks):
        pair = tuple(actions.T)
        following = np.clip(states + self.pushes[pair] + self.noise * shocks, 0, 1)
        rewards = np.sin((states * self.waves[pair]).sum(axis=1) + self.phases[pair])
        return following, rewards + states[:, 0], rewards > 1

    def secured(self, first):
        """The mean value over the nodes, if the first action has these probabilities there."""
        rewards, moves = self.model
        half, weights = moves.shape[0] // 2, np.tile(first, self.domain.actions.b)[:, None]
        mixed = moves[:half].multiply(weights) + moves[half:].multiply(1 - weights)
        paid = first * rewards[: len(rewards) // 2] + (1 - first) * rewards[len(rewards) // 2 :]
        return -optimal_values(-paid, mixed.tocsr()).max(axis=0).mean()

    def equilibrium(self):
        """Shapley's iteration. The best mixture is pure, or where two replies' payoffs cross."""
        rewards, moves = self.model
        value = np.zeros(rewards.shape[1])
        for _ in range(round(8 / (1 - self.domain.gamma))):
            top, bottom = np.split(rewards + (moves @ value).reshape(rewards.shape), 2)
            slopes, (i, j) = top - bottom, np.triu_indices(len(top), 1)
            crossings = np.clip((bottom[j] - bottom[i]) / (slopes[i] - slopes[j] + 1e-300), 0, 1)
            mixtures = np.vstack([crossings, 0 * value, 0 * value + 1])
            secured = (bottom + mixtures[:, None] * slopes).min(axis=1)
            value = secured.max(axis=0)
        return mixtures[secured.argmax(axis=0), np.arange(len(value))]
