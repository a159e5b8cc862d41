"""The actions that a log holds evidence about, region by region. A policy chooses among those."""

from dataclasses import dataclass

import numpy as np

from distampi.bellman.quadrature import Nodes
from distampi.bellman.regions import leaves
from distampi.spaces import Actions, Array, Box, Domain

#: The bins on each axis of continuous actions. Each holds a node of the coarsest rule.
_BINS = {1: 6, 2: 4, 3: 3}


def class_count(space: Actions) -> int:
    return _BINS[space.dim] ** space.dim if isinstance(space, Box) else space.n


def classes(space: Actions, actions: Array) -> Array:
    """A number for each action: its own, or that of its bin."""
    if not isinstance(space, Box):
        return space.index(actions)
    bins = _BINS[space.dim]
    digits = np.minimum(space.to_unit(actions) * bins, bins - 1).astype(np.int64)
    return digits @ bins ** np.arange(space.dim)[::-1]


@dataclass(frozen=True, eq=False)
class Support:
    """A tree as `leaves` reads it. `allowed` has a row per leaf, and a column per class."""

    domain: Domain
    normals: Array
    cuts: Array
    allowed: Array

    def mask(self, states: Array, feasible: Array | None = None) -> Array:
        """(n, classes): which of the feasible ones the log supports; or all, if it has none."""
        supported = self.allowed[leaves(self.domain.states, self.normals, self.cuts, states)]
        if feasible is None:
            return supported
        both = supported & feasible
        return np.where(both.any(axis=1, keepdims=True), both, feasible)


def on_nodes(mask: Array, nodes: Nodes) -> Array:
    """(n, nodes): 0 at the continuous actions that a `Support.mask` allows, and −∞ at the rest."""
    allowed = np.take_along_axis(mask, classes(nodes.box, nodes.points()), axis=1)
    return np.where(allowed, 0.0, -np.inf)


def dominated(payoffs: Array, mask: Array) -> Array:
    """(n, A, B) games in which neither player would take an action outside the mask's rectangle."""
    mask = mask.reshape(payoffs.shape)
    low, high = (end(payoffs, axis=(1, 2), keepdims=True) for end in (np.min, np.max))
    margin = high - low + 1e-6 * np.abs(high) + 1e-100
    payoffs = np.where(mask.any(axis=1, keepdims=True), payoffs, high + margin)
    return np.where(mask.any(axis=2, keepdims=True), payoffs, low - margin)
