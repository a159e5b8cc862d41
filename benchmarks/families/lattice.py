"""The reference: dynamic programming on a fine lattice, with multilinear interpolation."""

import itertools
from functools import cached_property

import numpy as np
from scipy import sparse

GAMMAS = (0.9, 0.95, 0.99, 0.99, 0.997, 0.999)


def interpolation(box, shape, states):
    """The sparse (n, nodes) matrix that reads a table on the lattice at these states."""
    shape = np.array(shape)
    place = np.clip((states - box.low) / box.width, 0, 1) * (shape - 1)
    low = np.minimum((place + 1e-9).astype(int), shape - 2)
    part = (place - low).round(8)
    corners = np.array(list(itertools.product((0, 1), repeat=len(shape))))
    weights = np.stack([np.where(c, part, 1 - part).prod(axis=1) for c in corners], axis=1)
    strides = np.cumprod([1, *shape[:0:-1]])[::-1]
    columns = (low @ strides)[:, None] + corners @ strides
    ends = np.arange(len(states) + 1) * len(corners)
    matrix = sparse.csr_array((weights.ravel(), columns.ravel(), ends), (len(states), shape.prod()))
    matrix.eliminate_zeros()
    return matrix


def normal_shocks(dim):
    """A Gauss–Hermite rule. It reaches far into the tails, which matter beside a cliff."""
    nodes, weights = np.polynomial.hermite_e.hermegauss({1: 61, 2: 8, 3: 3}[dim])
    index = np.indices([len(nodes)] * dim).reshape(dim, -1).T
    chances = (weights / weights.sum())[index].prod(axis=1)
    kept = chances > 1e-5
    return nodes[index[kept]], chances[kept] / chances[kept].sum()


def optimal_values(rewards, moves):
    """Modified policy iteration. `rewards` is (A, nodes), and `moves` is (A·nodes, nodes)."""
    nodes, value = np.arange(rewards.shape[1]), np.zeros(rewards.shape[1])
    for _ in range(1000):
        q = rewards + (moves @ value).reshape(rewards.shape)
        best = q.argmax(axis=0)
        if np.abs(q[best, nodes] - value).max() < 1e-6 * np.median(np.abs(value)):
            break
        paid, chain = rewards[best, nodes], moves[best * len(nodes) + nodes]
        for _ in range(60):
            value = paid + chain @ value
    return q


class OnLattice:
    """A problem that is `move(states, actions, shocks)`, whose shocks are standard normal.

    `shape` counts the lattice's nodes on each axis. Rewards get `reward_noise` on top.
    """

    noise, reward_noise = 1.0, 0.0

    def draw(self, n, rng):
        return rng.standard_normal((n, self.domain.states.dim))

    def shocks(self):
        """The shocks that the reference sums over, and their probabilities."""
        dim = self.domain.states.dim
        return normal_shocks(dim) if self.noise else (np.zeros((1, dim)), [1.0])

    def step(self, states, actions, rng):
        following, rewards, ended = self.move(states, actions, self.draw(len(states), rng))
        if self.reward_noise:
            rewards = rng.normal(rewards, self.reward_noise)
        return following, rewards, ended

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name not in ("model", "table")}

    @property
    def nodes(self):
        box, shape = self.domain.states, np.array(self.shape)
        return box.low + box.width * np.indices(shape).reshape(box.dim, -1).T / (shape - 1)

    @cached_property
    def model(self):
        """The mean rewards and the discounted moves, for each action at each node."""
        space, nodes = self.domain.actions, self.nodes
        states = np.tile(nodes, (space.n, 1))
        actions = space.action(np.repeat(np.arange(space.n), len(nodes)))
        rewards, moves = 0, 0
        for shock, chance in zip(*self.shocks(), strict=True):
            following, paid, ended = self.move(states, actions, np.tile(shock, (len(states), 1)))
            discounts = sparse.diags_array(chance * self.domain.gamma * (1.0 - ended))
            moves = moves + discounts @ interpolation(self.domain.states, self.shape, following)
            rewards = rewards + chance * paid
        return rewards.reshape(space.n, -1), moves.tocsr()

    @cached_property
    def table(self):
        return optimal_values(*self.model).T

    def reference(self, states):
        """The best action. Without noise it looks a step ahead, or a blurred edge could trap it."""
        box, gamma, count = self.domain.states, self.domain.gamma, self.domain.actions.n
        if self.noise:
            return (interpolation(box, self.shape, states) @ self.table).argmax(axis=1)
        pairs = np.repeat(states, count, axis=0), np.tile(np.arange(count), len(states))
        following, rewards, ended = self.move(*pairs, 0 * pairs[0])
        later = (interpolation(box, self.shape, following) @ self.table).max(axis=1)
        return (rewards + gamma * (1.0 - ended) * later).reshape(-1, count).argmax(axis=1)
