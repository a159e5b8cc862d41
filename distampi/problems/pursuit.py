"""A pursuit-evasion game on a torus, with an answer computed on a grid."""

import itertools
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from distampi.core.spaces import Array, Box, Discount, Domain, Joint
from distampi.core.spec import Spec

_HEADINGS = np.array([[np.cos(angle), np.sin(angle)] for angle in 2 * np.pi / 3 * np.arange(3)])
_GRID = 64


class Pursuit(Spec):
    """The state is the evader's position relative to the pursuer, on the torus [−1, 1)².

    At once, each picks one of three headings and moves at its own speed, with Gaussian `noise`.
    At the new distance r the evader is caught with probability exp(−r²/(2·reach²)), which pays
    the pursuer 1 and ends the game. Near capture, both must mix.
    """

    kind: Literal["pursuit"] = "pursuit"
    gamma: Discount = 0.9
    pursuer_speed: PositiveFloat = 0.3
    evader_speed: PositiveFloat = 0.2
    noise: PositiveFloat = 0.1
    reach: PositiveFloat = 0.2

    @cached_property
    def domain(self) -> Domain:
        states = Box([-1, -1], [1, 1], periodic=[0, 1])
        return Domain(states=states, actions=Joint(3, 3), gamma=self.gamma, reward_range=(0, 1))

    @cached_property
    def _moves(self) -> Array:
        """(3, 3, 2): the change of the state, for each pair of headings."""
        return self.evader_speed * _HEADINGS[None] - self.pursuer_speed * _HEADINGS[:, None]

    def _capture(self, states: Array) -> Array:
        return np.exp(-np.sum(states**2, axis=-1) / (2 * self.reach**2))

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        moved = states + self._moves[actions[:, 0], actions[:, 1]]
        following = (moved + self.noise * rng.standard_normal(states.shape) + 1) % 2 - 1
        caught = rng.random(len(states)) < self._capture(following)
        return following, caught.astype(float), caught

    @cached_property
    def _table(self) -> Array:
        """Q* on the grid, by Shapley's iteration. Moving and blurring are products under an FFT."""
        axis = np.linspace(-1, 1, _GRID, endpoint=False)
        capture = self._capture(np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1))
        waves = 2 * np.pi * np.fft.fftfreq(_GRID, 2 / _GRID)
        omega = np.stack(np.meshgrid(waves, waves, indexing="ij"), axis=-1)
        blur = np.exp(-0.5 * self.noise**2 * np.sum(omega**2, axis=-1))
        transition = blur * np.exp(1j * np.einsum("abk,xyk->abxy", self._moves, omega))
        value, change = np.zeros_like(capture), 1.0
        while True:
            arrival = capture + (1 - capture) * self.gamma * value
            q = np.fft.ifft2(transition * np.fft.fft2(arrival)).real
            if change < 1e-6 * (1 - self.gamma):
                return q
            updated = _values(q.reshape(3, 3, -1).transpose(2, 0, 1)).reshape(value.shape)
            value, change = updated, np.abs(updated - value).max()

    def optimal_q(self, states: Array) -> Array:
        """(n, 3, 3), accurate to about 10⁻⁴."""
        from scipy.ndimage import map_coordinates

        where = (np.asarray(states).T + 1) * _GRID / 2
        planes = self._table.reshape(9, _GRID, _GRID)
        values = [map_coordinates(plane, where, order=3, mode="grid-wrap") for plane in planes]
        return np.transpose(values).reshape(-1, 3, 3)


def _values(games: Array) -> Array:
    """The values of 3 × 3 games, independently of the solver's simplex method.

    Some best mixture is pure, or makes the opponent indifferent between two or three columns.
    Any mixture secures a lower bound, so the best of those candidates secures the value.
    """
    candidates = [np.broadcast_to(row, (len(games), 3)) for row in np.eye(3)]
    gaps = [games[:, :, i] - games[:, :, j] for i, j in itertools.combinations(range(3), 2)]
    candidates += [np.cross(gap, unused) for gap in gaps for unused in np.eye(3)]
    candidates.append(np.cross(gaps[0], gaps[1]))
    mixtures = np.abs(candidates) + 1e-300
    mixtures /= mixtures.sum(axis=2, keepdims=True)
    return np.einsum("cna,nab->bcn", mixtures, games).min(axis=0).max(axis=0)
