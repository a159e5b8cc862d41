"""Regions of the states, as the leaves of a full binary tree over the unit cube."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distampi.core.spaces import Array, Box
from distampi.system.compiling import compiled, reads, writes

_CHUNK = 64


@compiled(reads("f8", 2), reads("f8", 2), reads("f8", 2), reads("f8", 1), writes("i8", 1))
def _descend(states: Array, axes: Array, normals: Array, cuts: Array, out: Array) -> None:
    """Many states go down side by side, since each step of one has to wait for its last."""
    unit, nodes = np.empty((_CHUNK, states.shape[1])), np.empty(_CHUNK, np.uint64)
    for start in range(0, len(states), _CHUNK):
        count, inner = min(_CHUNK, len(states) - start), 0
        for i in range(count):
            nodes[i] = 0
            for k in range(states.shape[1]):
                place = (states[start + i, k] - axes[k, 0]) / axes[k, 1]
                unit[i, k] = place % 1 if axes[k, 2] else min(max(place, 0.0), 1.0)
        while inner < len(cuts):
            for i in range(count):
                node, height = nodes[i], 0.0
                for k in range(states.shape[1]):
                    height += unit[i, k] * normals[node, k]
                nodes[i] = 2 * np.int64(node) + 1 + (height > cuts[node])
            inner = 2 * inner + 1
        for i in range(count):
            out[start + i] = np.int64(nodes[i]) - len(cuts)


@dataclass(frozen=True, eq=False)
class Regions:
    """Node i has the children 2i + 1 and 2i + 2.

    A state goes to the second if its product with `normals[i]` is above `cuts[i]`.
    """

    box: Box
    normals: Array
    cuts: Array

    @property
    def count(self) -> int:
        return len(self.cuts) + 1

    @cached_property
    def _axes(self) -> Array:
        return np.column_stack([self.box.low, self.box.width, self.box.wraps])

    def __call__(self, states: Array) -> Array:
        """The leaf of each state, counted from 0."""
        out = np.empty(len(states), np.int64)
        _descend(np.ascontiguousarray(states), self._axes, self.normals, self.cuts, out)
        return out


def group_means(groups: Array, values: Array, count: int) -> Array:
    """The mean of the values in each of `count` groups, or 0 where there are none."""
    return np.bincount(groups, values, count) / np.maximum(np.bincount(groups, None, count), 1)


def partition(box: Box, states: Array, depth: int, scales: Array) -> Regions:
    """A k-d tree. Each cut is at the mean of the axis whose spread, times its scale, is widest."""
    unit, rows = box.to_unit(states).T, np.arange(len(states))
    node, axes, cuts = np.zeros(len(states), np.int64), [np.empty(0, np.int64)], [np.empty(0)]
    for level in range(depth):
        middles = np.stack([group_means(node, axis, 2**level) for axis in unit])
        spreads = [group_means(node, gaps**2, 2**level) for gaps in unit - middles[:, node]]
        axes.append(np.argmax(np.transpose(spreads) * scales**2, axis=1))
        cuts.append(middles[axes[-1], np.arange(2**level)] + 1e-12)
        node = 2 * node + (unit[axes[-1][node], rows] > cuts[-1][node])
    return Regions(box, np.eye(box.dim)[np.concatenate(axes)], np.concatenate(cuts))
