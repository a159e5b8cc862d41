"""An order of points in which those that follow one another are mostly near: Morton's curve."""

import numpy as np

from distampi.core.spaces import Array
from distampi.system.compiling import compiled, reads, writes

_CUTS = 24


@compiled(reads("f8", 2), reads("i8", 1), reads("f8", 1), writes("i8", 1))
def _keys(points: Array, axes: Array, lengths: Array, out: Array) -> None:
    """Each bit says on which side of a cut the point lies."""
    for i in range(len(points)):
        key = 0
        for cut in range(len(axes)):
            key = 2 * key + (int(points[i, axes[cut]] / lengths[cut]) & 1)
        out[i] = key


def ranks(points: Array) -> Array:
    """Each point's place on the curve, from 0. Each cut halves the cells' longest side."""
    points = np.ascontiguousarray(points - points.min(axis=0), dtype=np.float64)
    halves = np.outer(0.5 ** np.arange(1, _CUTS + 1), points.max(axis=0) * (1 + 1e-9) + 1e-200)
    cuts, (keys, out) = np.argsort(-halves, None, "stable")[:_CUTS], np.empty((2, len(points)), int)
    _keys(points, cuts % points.shape[1], halves.take(cuts), keys)
    out[np.argsort(keys, kind="stable")] = np.arange(len(points))
    return out
