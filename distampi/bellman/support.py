"""The actions that a log supports, region by region. A policy chooses among those."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from distampi.bellman.quadrature import Nodes
from distampi.core.spaces import Array, Box, Domain
from distampi.rkhs.actions import classes
from distampi.rkhs.regions import Regions


@dataclass(frozen=True, eq=False)
class Support:
    """A tree as `Regions` has it. `allowed` has a row per leaf, and a column per class.

    Each row of `admitted` allows one more of its entries, but only in a part of the leaf. It holds
    the entry's flat index, and that part's lowest and highest corner in the unit cube.
    """

    domain: Domain
    normals: Array
    cuts: Array
    allowed: Array
    admitted: Array | None = field(default=None, kw_only=True)

    @cached_property
    def regions(self) -> Regions:
        return Regions(self.domain.states, self.normals, self.cuts)

    @cached_property
    def entries(self) -> Array:
        """Like `allowed`: the row of `admitted`, or −1."""
        assert self.admitted is not None
        entries = np.full(self.allowed.shape, -1)
        entries.put(self.admitted[:, 0].astype(int), np.arange(len(self.admitted)))
        return entries

    def mask(self, states: Array, feasible: Array | None = None) -> Array:
        """(n, classes): which of the feasible ones the log supports; or all, if it has none."""
        supported = self.allowed[leaves := self.regions(states)]
        if self.admitted is not None:
            rows, columns = np.nonzero((entries := self.entries[leaves]) >= 0)
            low, high = np.hsplit(self.admitted[entries[rows, columns], 1:], 2)
            unit = self.domain.states.to_unit(states[rows])
            supported[rows, columns] |= ((low <= unit) & (unit <= high)).all(axis=1)
        if feasible is None:
            return supported
        both = supported & feasible
        return np.where(both.any(axis=1, keepdims=True), both, feasible)


def on_nodes(mask: Array, space: Box, nodes: Nodes) -> Array:
    """(n, nodes): 0 at the continuous actions that a `Support.mask` allows, and −∞ at the rest."""
    allowed = np.take_along_axis(mask, classes(space, nodes.points()), axis=1)
    return np.where(allowed, 0.0, -np.inf)


def dominated(payoffs: Array, mask: Array) -> Array:
    """(n, A, B) games in which neither player would take an action outside the mask's rectangle."""
    mask = mask.reshape(payoffs.shape)
    low, high = (end(payoffs, axis=(1, 2), keepdims=True) for end in (np.min, np.max))
    margin = high - low + 1e-6 * np.abs(high) + 1e-100
    payoffs = np.where(mask.any(axis=1, keepdims=True), payoffs, high + margin)
    return np.where(mask.any(axis=2, keepdims=True), payoffs, low - margin)
