"""Regions of the states, as the leaves of a full binary tree over the unit cube."""

from dataclasses import dataclass

import numpy as np

from distampi.spaces import Array, Box


def leaves(box: Box, normals: Array, cuts: Array, states: Array) -> Array:
    """The leaf of each state, counted from 0. Node i has the children 2i + 1 and 2i + 2.

    A state goes to the second if its product with `normals[i]` is above `cuts[i]`.
    """
    node = np.zeros(len(states), np.int64)
    unit = box.to_unit(states) if len(cuts) else states
    for _ in range(len(cuts).bit_length()):
        heights = np.einsum("nd,nd->n", unit, normals.take(node, axis=0))
        node = 2 * node + 1 + (heights > cuts[node])
    return node - len(cuts)


@dataclass(frozen=True, eq=False)
class Ceiling:
    """The most that the states of each leaf can be worth."""

    box: Box
    normals: Array
    cuts: Array
    heights: Array

    def __call__(self, states: Array) -> Array:
        return self.heights[leaves(self.box, self.normals, self.cuts, states)]
