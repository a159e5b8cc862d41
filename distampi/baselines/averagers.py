"""Regressors whose fit is a weighted mean of the targets, so that iterating them converges."""

import math
from typing import ClassVar

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Box

_TREES = 20


def _means(columns: Array, count: int) -> sparse.csr_array:
    """The matrix whose row i takes the mean of these k of `count` numbers. `columns` is (n, k)."""
    n, k = columns.shape
    entries = np.full(n * k, 1 / k), columns.ravel(), k * np.arange(n + 1)
    return sparse.csr_array(entries, (n, count))


class Averager:
    """For one action's rows. A fit is a table of means over nodes, which a reader then mixes."""

    #: Whether its nodes depend on the targets.
    adapts: ClassVar[bool] = False
    #: The entries of a reader for each state.
    width = 1

    def __init__(self, box: Box, states: Array, targets: Array, size: int, seed: int) -> None:
        self._box, self._states = box, states
        self._prepare(box.to_unit(states), targets, size, seed)
        self._writer: sparse.csr_array | None = None

    def _prepare(self, unit: Array, targets: Array, size: int, seed: int) -> None:
        raise NotImplementedError

    def reader(self, states: Array) -> sparse.csr_array:
        """(n, nodes)"""
        raise NotImplementedError

    def table(self, targets: Array) -> Array:
        """Each node's mean target."""
        if self._writer is None:
            weights = self.reader(self._states).T
            self._writer = (weights / np.maximum(weights.sum(axis=1), 1e-12)[:, None]).tocsr()
        return self._writer @ targets


class Cells(Averager):
    """The cells that hold rows are the nodes. An empty one is read at the nearest of those."""

    def _prepare(self, unit: Array, targets: Array, size: int, seed: int) -> None:
        side = np.full(self._box.dim, max(1, round((len(unit) / size) ** (1 / self._box.dim))))
        whole = self._box.whole
        side[whole] = np.minimum(side[whole], self._box.width[whole] + 1)
        self._side = side
        self._filled = KDTree(np.unique(self._cells(unit), axis=0))

    def _cells(self, unit: Array) -> Array:
        return np.floor(np.minimum(unit * self._side, self._side - 1))

    def reader(self, states: Array) -> sparse.csr_array:
        nearest = self._filled.query(self._cells(self._box.to_unit(states)))[1]
        return _means(nearest[:, None], self._filled.n)


class Neighbours(Averager):
    """Each row is a node."""

    def _prepare(self, unit: Array, targets: Array, size: int, seed: int) -> None:
        self._tree, self.width = KDTree(unit, boxsize=1.0 * self._box.wraps), min(size, len(unit))

    def reader(self, states: Array) -> sparse.csr_array:
        nearest = self._tree.query(self._box.to_unit(states), self.width)[1]
        return _means(nearest.reshape(len(states), -1), self._tree.n)

    def table(self, targets: Array) -> Array:
        return targets


class Trees(Averager):
    """The nodes are the leaves, each with at least `size` rows."""

    adapts, width = True, _TREES

    def _prepare(self, unit: Array, targets: Array, size: int, seed: int) -> None:
        try:
            from sklearn.ensemble import ExtraTreesRegressor
        except ModuleNotFoundError:
            raise SettingsError(
                "extra_trees needs scikit-learn. Run: pip install 'distampi[trees]'"
            ) from None
        forest = ExtraTreesRegressor(
            _TREES, min_samples_split=2 * size + 1, min_samples_leaf=size, random_state=seed % 2**32
        )
        self._trees = [each.tree_ for each in forest.fit(unit, targets)]
        self._first = np.cumsum([0] + [tree.node_count for tree in self._trees])

    def reader(self, states: Array) -> sparse.csr_array:
        unit = self._box.to_unit(states).astype(np.float32)
        leaves = np.column_stack([tree.apply(unit) for tree in self._trees])
        return _means(leaves + self._first[:-1], self._first[-1])


def held_out_size(kind: type[Averager], box: Box, states: Array, targets: Array, seed: int) -> int:
    """The size that best predicts a fifth of the rows from the others. Sizes go up by doubling."""
    count, errors = min(len(states) // 5, 8192), list[float]()
    while 2 ** len(errors) <= count and np.argmin(errors or [math.inf]) >= len(errors) - 2:
        averager = kind(box, states[count:], targets[count:], 2 ** len(errors), seed)
        fitted = averager.reader(states[:count]) @ averager.table(targets[count:])
        errors.append(float(np.mean((fitted - targets[:count]) ** 2)))
    return 2 ** int(np.argmin(errors or [0]))
