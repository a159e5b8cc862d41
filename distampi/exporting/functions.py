"""The formulas of docs/formats.md, as nodes of a graph."""

import math
from typing import Any

import numpy as np

from distampi.bellman.support import Support
from distampi.core.spaces import Array, Box
from distampi.data.scale import Scale
from distampi.exporting.graph import Tensor
from distampi.rkhs import formulas
from distampi.rkhs.actions import BINS, ActionKernel
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.regions import Regions
from distampi.rkhs.splines import SplineFeatures


def scaled(states: Tensor, scale: Scale) -> Tensor:
    columns = [states.column(axis) for axis in range(len(scale.knots))]
    for axis, knots in enumerate(scale.knots):
        if knots is not None:
            shares = ((columns[axis] - knots[0, :-1]) / np.diff(knots[0])).clip(0, 1)
            columns[axis] = knots[1, 0] + shares @ np.diff(knots[1])[:, None]
    return columns[0].beside(*columns[1:])


def unit(points: Tensor, box: Box) -> Tensor:
    shares = (points - box.low) / box.width
    return (shares - box.wraps * shares.floor() if box.periodic else shares).clip(0, 1)


def _kernel(features: KernelFeatures, points: Tensor) -> Tensor:
    """The centres are a new last axis."""
    box, square = features.box, 0.0
    ours, theirs = unit(points, box), box.to_unit(features.centers)
    for axis, scale in enumerate(features.kernel.scales(box.dim)):
        gap: Any = ours.column(axis) - theirs[:, axis]
        if box.wraps[axis]:
            gap = np.sin(math.pi * gap) / math.pi
        elif box.categories[axis]:
            gap = np.minimum(np.abs(gap) * box.width[axis], 1)
        square = square + scale**2 * gap * gap
    return formulas.evaluate(features.kernel.formula, square)


def _outer(left: Any, right: Tensor, size: int, axes: int, combine: Any = np.multiply) -> Tensor:
    """Every pair of entries of two last axes, after so many other `axes`."""
    if left is None:
        return right
    return combine(left.widened(-1), right.widened(-2)).reshape(*[0] * axes, size)


def _splines(features: SplineFeatures, weights: Array, states: Tensor) -> Tensor:
    """Only four splines on each axis are not zero."""
    shares, values, places = unit(states, features.box), None, None
    for axis, cells in enumerate(features.cells):
        x: Any = cells * shares.column(axis)
        nodes = np.minimum(x.floor(), cells - 1) + np.arange(4)
        far, near = (np.maximum(reach - np.abs(x + 1 - nodes), 0) for reach in (2, 1))
        size, stride = 4 ** (axis + 1), math.prod(features.nodes[axis + 1 :])
        values = _outer(values, (far * far * far - 4 * near * near * near) / 6, size, 1)
        places = _outer(places, stride * nodes, size, 1, np.add)
    assert values is not None
    assert places is not None
    return (places.looked_up(weights.T) * values.widened(-1)).sum(1)


def unlimited(q: QFunction, states: Tensor) -> Tensor:
    """(n, J), as `QFunction.unlimited`."""
    if isinstance(q.features, SplineFeatures):
        return _splines(q.features, q.weights, states)
    assert isinstance(q.features, KernelFeatures)
    return _kernel(q.features, states) @ q.weights.T


def leaves(regions: Regions, states: Tensor) -> Tensor:
    """(n,)"""
    shares = unit(states, regions.box)
    node = 0 * shares.sum()
    for _ in range(len(regions.cuts).bit_length()):
        above = (shares * node.looked_up(regions.normals)).sum() > node.looked_up(regions.cuts)
        node = 2 * node + 1 + above.to(float)
    return node - len(regions.cuts)


def bounds(q: QFunction, states: Tensor) -> list[Tensor] | None:
    """The limiter's low and high, as (n, classes)."""
    if not q.limiter:
        return None
    leaf = leaves(q.limiter.regions, states)
    return [leaf.looked_up(table) for table in (q.limiter.low, q.limiter.high)]


def penalties(support: Support, states: Tensor) -> Tensor:
    """(n, classes): 0 where an action is supported, and −∞ elsewhere."""
    leaf = leaves(support.regions, states)
    allowed = leaf.looked_up(support.allowed)
    if support.admitted is not None:
        never = np.full(support.admitted.shape[1] - 1, 2.0)  # the entry −1
        corners = np.hsplit(np.vstack([support.admitted[:, 1:], never]), 2)
        low, high = (leaf.looked_up(support.entries).looked_up(each) for each in corners)
        shares = unit(states, support.domain.states).widened(1)
        misses = (shares < low).to(float) + (shares > high).to(float)
        allowed = allowed + (misses.sum() < 0.5).to(float)
    return (allowed > 0).to(float).looked_up([-np.inf, 0])


def classes(space: Box, actions: Tensor) -> Tensor:
    """(n, p), for (n, p, k) actions."""
    dim, bins = space.quantity.dim, BINS[space.quantity.dim]
    digits = (bins * unit(actions, space)).floor().clip(0, bins - 1)
    found = (digits * [*[0] * (space.dim - dim), *bins ** np.arange(dim)[::-1]]).sum()
    return found if dim == space.dim else found + bins**dim * actions.column(0).sum()


def at_actions(q: QFunction, rows: Tensor, limits: list[Tensor] | None, actions: Tensor) -> Tensor:
    """(n, p): Q less its offset, at (n, p, k) continuous actions."""
    assert isinstance(q.actions, ActionKernel)
    psi, size = None, 1
    for k, axis in enumerate(q.actions.axes):
        size *= len(axis.shares)
        psi = _outer(psi, _kernel(axis.features, actions.column(k)) @ axis.transform, size, 2)
    values = (rows.widened(1) * psi).sum()
    if limits is None:
        return values
    taken = classes(q.actions.space, actions)
    return values.clip(*(each.picked(taken) for each in limits))
