"""An order of points in which those that follow one another are mostly near: Morton's curve."""

import numpy as np

from distampi.compiling import compiled, reads, writes
from distampi.spaces import Array

_CUTS = 24


@compiled(reads("f8", 2), writes("i8", 1))
def _keys(points: Array, out: Array) -> None:
    """The bits say on which side of each cut a point lies. Each cut halves the longest side."""
    low, sides, axes = (
        np.empty(points.shape[1]),
        np.empty(points.shape[1]),
        np.empty(_CUTS, np.int64),
    )
    for k in range(len(low)):
        low[k] = points[:, k].min()
        sides[k] = points[:, k].max() - low[k]
    halves = np.empty(_CUTS)
    for cut in range(_CUTS):
        axes[cut] = sides.argmax()
        halves[cut] = sides[axes[cut]] = sides[axes[cut]] / 2
    for i in range(len(points)):
        key = 0
        for cut in range(_CUTS):
            place = (points[i, axes[cut]] - low[axes[cut]]) / (halves[cut] * (1 + 1e-9) + 1e-300)
            key = 2 * key + (int(place) & 1)
        out[i] = key


def ranks(points: Array) -> Array:
    """Each point's place on the curve, from 0."""
    keys, out = np.empty((2, len(points)), np.int64)
    _keys(np.ascontiguousarray(points, dtype=np.float64), keys)
    out[np.argsort(keys, kind="stable")] = np.arange(len(points))
    return out
