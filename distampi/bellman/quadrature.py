"""Nodes for maximising or integrating over a box of actions.

Fixed nodes fail at a low temperature, where the policy is narrower than their spacing. So each
state gets its own: a tensor rule on a window that shrinks around the actions that matter.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distampi.core.spaces import Array, Box
from distampi.system.compiling import INT, compiled, reads, writes

#: An action matters while its weight is above exp(−_DEPTH) of the best one's.
_DEPTH = 12.0
#: Nodes per axis, by the number of axes: for an integral, and for a maximum.
_SOFT, _HARD = {1: 24, 2: 17, 3: 11}, {1: 13, 2: 9, 3: 7}
#: A maximum is first sought on a finer rule, and then near so many of the peaks that it shows.
_SCAN, _PEAKS = {1: 25, 2: 13, 3: 7}, 3
_HARD_ZOOMS, _SOFT_ZOOMS = 3, 8

#: Gives the (n, orderᵏ) values at nodes, which are those of these rows of the states.
Score = Callable[["Nodes", Any], Array]


@cache
def _lobatto(count: int) -> tuple[Array, Array]:
    """The Gauss–Lobatto rule on [0, 1]. It includes the ends, where many optima lie."""
    legendre = np.polynomial.Legendre.basis(count - 1)
    nodes = np.concatenate([[-1.0], np.sort(legendre.deriv().roots().real), [1.0]])
    return (nodes + 1) / 2, 1 / (count * (count - 1) * legendre(nodes) ** 2)


class Nodes(NamedTuple):
    """A tensor rule with `order` nodes per axis on each state's window.

    The window, and the bounds that no node passes, are (n, k), or (1, k) for all states. A `Hybrid`
    action's `choice` stands before the quantities.
    """

    box: Box
    low: Array
    width: Array
    order: int
    floor: Array
    ceiling: Array
    choice: int | None = None

    def axes(self) -> list[Array]:
        """Each axis's (n, order) nodes."""
        unit = _lobatto(self.order)[0]
        axes = [self.low[:, [k]] + self.width[:, [k]] * unit for k in range(self.box.dim)]
        for k in self.box.integer:
            axes[k] = np.rint(axes[k])
        return axes if self.choice is None else [np.full((1, 1), float(self.choice)), *axes]

    def of(self, rows: Any) -> "Nodes":
        """Those of some of the states."""
        arrays = {name: getattr(self, name) for name in ("low", "width", "floor", "ceiling")}
        return self._replace(**{k: v if len(v) == 1 else v[rows] for k, v in arrays.items()})

    def _digits(self, index: Array) -> Array:
        return np.stack(np.unravel_index(index, (self.order,) * self.box.dim), axis=-1)

    def log_weights(self) -> Array:
        """(n, orderᵏ): the logarithms of the nodes' weights, in the actions' own units."""
        digits = self._digits(np.arange(self.order**self.box.dim))
        unit = np.log(_lobatto(self.order)[1])[digits].sum(axis=1)
        return (
            np.log(np.maximum(self.width, 1e-12 * self.box.width)).sum(axis=1, keepdims=True) + unit
        )

    def points(self) -> Array:
        """(n, orderᵏ, k): every node, as a whole action."""
        unit = _lobatto(self.order)[0][self._digits(np.arange(self.order**self.box.dim))]
        return self._inside(self.low[:, None] + self.width[:, None] * unit)

    def pick(self, index: Array, rng: np.random.Generator | None = None) -> Array:
        """(n, k): one node per state or, with `rng`, a uniform point of the cell that it weighs."""
        digits = self._digits(index)
        nodes, weights = _lobatto(self.order)
        unit = nodes[digits]
        if rng is not None:
            unit = np.cumsum(weights)[digits] - weights[digits] * rng.random(digits.shape)
        return self._inside((self.low + self.width * unit)[:, None])[:, 0]

    def _inside(self, actions: Array) -> Array:
        box = self.box
        inside = np.minimum(np.maximum(actions, self.floor[:, None]), self.ceiling[:, None])
        if box.periodic:
            inside = np.where(box.wraps, box.low + (actions - box.low) % box.width, inside)
        if box.integer:
            inside[..., box.integer] = np.rint(inside[..., box.integer])
        return inside if self.choice is None else np.insert(inside, 0, self.choice, axis=-1)


def order(box: Box, temperature: float) -> int:
    """The nodes on each axis."""
    return (_SOFT if temperature else _HARD)[box.dim]


def covering(box: Box, low: Array, high: Array, choice: int | None) -> Nodes:
    """The windows that hold all actions within these bounds."""
    return Nodes(box, low, high - low, 2, low, high, choice)


def focus(nodes: Nodes, score: Score, temperature: float, detail: int = 1) -> tuple[Nodes, Array]:
    """Nodes for each state that resolve exp(score/temperature), or at temperature 0 its maximum.

    Their scores come with them. `detail` multiplies the final number per axis of an integral, and
    refines a maximum to about 10⁻⁶ of the window.
    """
    if not temperature:
        return _maximise(nodes, score, detail)
    nodes = nodes._replace(order=order(nodes.box, temperature))
    for _ in range(_SOFT_ZOOMS):
        closer = _zoom(nodes, score(nodes, slice(None)), temperature)
        settled = (closer.width >= 0.5 * nodes.width).all()
        nodes = closer
        if settled:
            break
    nodes = nodes._replace(order=nodes.order * detail)
    return nodes, score(nodes, slice(None))


def _maximise(whole: Nodes, score: Score, detail: int) -> tuple[Nodes, Array]:
    """Zoom in on the best node, and then on each other peak that might be higher."""
    box = whole.box
    scan = whole._replace(order=_SCAN[box.dim] * (detail if box.dim == 1 else 1))
    scanned = score(scan, slice(None))

    def climb(rows: Any, start: Array) -> tuple[Nodes, Array]:
        nodes, top = scan.of(rows), start
        for _ in range(_HARD_ZOOMS + 5 * (detail - 1)):
            nodes = _around(nodes, top)._replace(order=_HARD[box.dim])
            top = (scores := score(nodes, rows)).argmax(axis=1)
        return nodes, scores

    top, every = scanned.argmax(axis=1), np.arange(len(scanned))
    (best, scores), hopes = climb(slice(None), top), _hopes(scanned, scan)
    for _ in range(_PEAKS - 1):
        hopes[every, top] = -np.inf
        top, reached = hopes.argmax(axis=1), scores.max(axis=1)
        if not len(rows := np.flatnonzero(hopes[every, top] > reached)):
            break
        nodes, rivals = climb(rows, top[rows])
        wins = rivals.max(axis=1) > reached[rows]
        for kept, new in (best.low, nodes.low), (best.width, nodes.width), (scores, rivals):
            kept[rows[wins]] = new[wins]
    return best, scores


@compiled(reads("f8", 2), INT, INT, writes("f8", 2))
def _peaks(scores: Array, count: int, dim: int, out: Array) -> None:
    for i in range(len(scores)):
        for node in range(scores.shape[1]):
            here, fall, stride, peak = scores[i, node], 0.0, 1, True
            for _ in range(dim):
                digit = node // stride % count
                before = scores[i, node - stride] if digit else -np.inf
                after = scores[i, node + stride] if digit < count - 1 else -np.inf
                peak = peak and here > before and here >= after
                lower = min(before, after) if min(before, after) > -np.inf else max(before, after)
                fall += here - lower if lower > -np.inf else 0.0
                stride *= count
            out[i, node] = here + fall if peak else -np.inf


def _hopes(scores: Array, nodes: Nodes) -> Array:
    """At each node that beats its neighbours, the most that a concave peak there could reach."""
    out = np.empty(scores.shape)
    _peaks(np.ascontiguousarray(scores), nodes.order, nodes.box.dim, out)
    return out


def _around(nodes: Nodes, top: Array) -> Nodes:
    """The windows from the node before this one to the node after it."""
    box, count, unit, at = nodes.box, nodes.order, _lobatto(nodes.order)[0], nodes._digits(top)
    start, stop = unit[np.maximum(at - 1, 0)], unit[np.minimum(at + 1, count - 1)]
    if box.periodic:  # past an end lies the other end
        whole = box.wraps & (nodes.width >= box.width * (1 - 1e-12))
        start = np.where(whole & (at == 0), -unit[1], start)
        stop = np.where(whole & (at == count - 1), 1 + unit[1], stop)
    low, high = nodes.low + nodes.width * start, nodes.low + nodes.width * stop
    for k in box.integer:  # nodes that round to one number say nothing of the next
        low[:, k] = np.maximum(low[:, k] - 1, nodes.floor[:, k])
        high[:, k] = np.minimum(high[:, k] + 1, nodes.ceiling[:, k])
    return nodes._replace(low=low, width=high - low)


def _zoom(nodes: Nodes, scores: Array, temperature: float) -> Nodes:
    """The smallest windows that hold the nodes that matter, and one more on each side."""
    n, box, count = len(scores), nodes.box, nodes.order
    unit = _lobatto(count)[0]
    matters = scores >= scores.max(axis=1, keepdims=True) - _DEPTH * temperature
    matters = matters.reshape(n, *[count] * box.dim)
    others = [tuple(1 + j for j in range(box.dim) if j != k) for k in range(box.dim)]
    seen = np.stack([matters.any(axis=axes) for axes in others], axis=1)
    first, last = seen.argmax(axis=2), count - 1 - seen[..., ::-1].argmax(axis=2)
    start, stop = unit[np.maximum(first - 1, 0)], unit[np.minimum(last + 1, count - 1)]
    if box.periodic:  # where the mass straddles the seam, centre the window on the best node
        seam = box.wraps & (first == 0) & (last == count - 1) & ~seen.all(axis=2)
        seam &= nodes.width >= box.width * (1 - 1e-12)
        centre = unit[nodes._digits(scores.argmax(axis=1))]
        away = np.abs((unit - centre[..., None] + 0.5) % 1 - 0.5)
        reach = np.minimum((away * seen).max(axis=2) + np.diff(unit).max(), 0.5)
        start, stop = np.where(seam, centre - reach, start), np.where(seam, centre + reach, stop)
    return nodes._replace(low=nodes.low + nodes.width * start, width=nodes.width * (stop - start))
