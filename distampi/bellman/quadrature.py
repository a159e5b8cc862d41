"""Nodes for maximising or integrating over a box of actions.

Fixed nodes fail at a low temperature, where the policy is narrower than their spacing. So each
state gets its own: a tensor rule on a window that shrinks around the actions that matter.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from distampi.spaces import Array, Box

#: An action matters while its weight is above exp(−_DEPTH) of the best one's.
_DEPTH = 12.0
#: Nodes per axis, by the number of axes: for an integral, and for a maximum.
_SOFT, _HARD = {1: 24, 2: 17, 3: 11}, {1: 13, 2: 9, 3: 7}
_HARD_ZOOMS, _SOFT_ZOOMS = 3, 8


@cache
def _lobatto(count: int) -> tuple[Array, Array]:
    """The Gauss–Lobatto rule on [0, 1]. It includes the ends, where many optima lie."""
    legendre = np.polynomial.Legendre.basis(count - 1)
    nodes = np.concatenate([[-1.0], np.sort(legendre.deriv().roots().real), [1.0]])
    return (nodes + 1) / 2, 1 / (count * (count - 1) * legendre(nodes) ** 2)


class Nodes(NamedTuple):
    """A tensor rule with `order` nodes per axis on each state's window. The ends are (n, k)."""

    box: Box
    low: Array
    width: Array
    order: int

    def axes(self) -> list[Array]:
        """Each axis's (n, order) nodes."""
        unit = _lobatto(self.order)[0]
        return [self.low[:, [k]] + self.width[:, [k]] * unit for k in range(self.box.dim)]

    def of(self, rows: Array) -> "Nodes":
        """Those of some of the states."""
        return self._replace(low=self.low[rows], width=self.width[rows])

    def _digits(self, index: Array) -> Array:
        return np.stack(np.unravel_index(index, (self.order,) * self.box.dim), axis=-1)

    def log_weights(self) -> Array:
        """(n, orderᵏ): the logarithms of the nodes' weights, in the actions' own units."""
        digits = self._digits(np.arange(self.order**self.box.dim))
        unit = np.log(_lobatto(self.order)[1])[digits].sum(axis=1)
        return np.log(self.width).sum(axis=1, keepdims=True) + unit

    def points(self) -> Array:
        """(n, orderᵏ, k): every node."""
        unit = _lobatto(self.order)[0][self._digits(np.arange(self.order**self.box.dim))]
        return self._inside(self.low[:, None] + self.width[:, None] * unit)

    def pick(self, index: Array, rng: np.random.Generator | None = None) -> Array:
        """(n, k): one node per state or, with `rng`, a uniform point of the cell that it weighs."""
        digits = self._digits(index)
        nodes, weights = _lobatto(self.order)
        unit = nodes[digits]
        if rng is not None:
            unit = np.cumsum(weights)[digits] - weights[digits] * rng.random(digits.shape)
        return self._inside(self.low + self.width * unit)

    def _inside(self, actions: Array) -> Array:
        box = self.box
        clipped = np.clip(actions, box.low, box.high)
        if not box.periodic:
            return clipped
        return np.where(box.wraps, box.low + (actions - box.low) % box.width, clipped)


def order(box: Box, temperature: float) -> int:
    """The nodes on each axis."""
    return (_SOFT if temperature else _HARD)[box.dim]


def focus(box: Box, score: Callable[[Nodes], Array], temperature: float, detail: int = 1) -> Nodes:
    """Nodes for each state that resolve exp(score/temperature), or at temperature 0 its maximum.

    `score` gives the (n, orderᵏ) values at nodes. `detail` multiplies the final number per axis.
    """
    count = order(box, temperature)
    nodes = Nodes(box, np.array([box.low]), box.width[None], count)
    for _ in range(_SOFT_ZOOMS if temperature else _HARD_ZOOMS + 2 * (detail - 1)):
        closer = _zoom(nodes, score(nodes), temperature)
        settled = (closer.width > 0.5 * nodes.width).all()
        nodes = closer
        if settled:
            break
    return nodes._replace(order=count * detail if temperature else count)


def _zoom(nodes: Nodes, scores: Array, temperature: float) -> Nodes:
    """The smallest windows that hold the nodes that matter, and one more on each side."""
    n, box, count = len(scores), nodes.box, nodes.order
    unit = _lobatto(count)[0]
    if temperature:
        matters = scores >= scores.max(axis=1, keepdims=True) - _DEPTH * temperature
        matters = matters.reshape(n, *[count] * box.dim)
        others = [tuple(1 + j for j in range(box.dim) if j != k) for k in range(box.dim)]
        seen = np.stack([matters.any(axis=axes) for axes in others], axis=1)
        first, last = seen.argmax(axis=2), count - 1 - seen[..., ::-1].argmax(axis=2)
        if box.periodic:  # where the mass straddles the seam, centre the window on the best node
            seam = box.wraps & (first == 0) & (last == count - 1) & ~seen.all(axis=2)
            centre = unit[nodes._digits(scores.argmax(axis=1))]
    else:
        first = last = nodes._digits(scores.argmax(axis=1))
    start, stop = unit[np.maximum(first - 1, 0)], unit[np.minimum(last + 1, count - 1)]
    if box.periodic:
        whole = box.wraps & (nodes.width >= box.width * (1 - 1e-12))
        if temperature:
            away = np.abs((unit - centre[..., None] + 0.5) % 1 - 0.5)
            reach = np.minimum((away * seen).max(axis=2) + np.diff(unit).max(), 0.5)
            start = np.where(seam & whole, centre - reach, start)
            stop = np.where(seam & whole, centre + reach, stop)
        else:  # past an end lies the other end
            start = np.where(whole & (first == 0), -unit[1], start)
            stop = np.where(whole & (last == count - 1), 1 + unit[1], stop)
    return nodes._replace(low=nodes.low + nodes.width * start, width=nodes.width * (stop - start))
