"""Where a log has support for each action.

Q at an action that was never tried near a state is the kernel's guess, and a maximum would seek out
such guesses. So the states are cut into regions wherever the logged actions change, and each region
keeps the actions that it has seen enough of.
"""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.spatial import KDTree

from distampi.bellman.support import Support
from distampi.core.spaces import Array, Joint
from distampi.logs.transitions import Transitions
from distampi.rkhs.actions import class_count, classes
from distampi.system.compiling import compiled, reads, writes

#: `_CUTS` must be a power of two.
_DEPTH, _CUTS, _SLANTS, _LEAST_ROWS = 12, 32, 4, 16
#: Down to here it also cuts where no single cut shows anything, as on a chessboard.
_BLIND_DEPTH = 4
#: An action has support if it is this common beside the region's commonest, or if at its share the
#: whole log would hold so many rows for each axis. Either way it needs a few rows in the region.
_COMMON, _FOR_EACH_AXIS, _FEWEST = 0.1, 128, 8
#: One is common unless it has clearly less than this share of the commonest one's rows.
_USUAL = 0.25
#: The rows whose neighbours are compared, and the standard errors by which they must agree.
_NEIGHBOURS, _SURE = 2048, 3


class Supports(NamedTuple):
    #: None if every action has support everywhere.
    support: Support | None
    #: Whether the actions look uniform, whatever the state.
    uniform: bool
    #: The actions that are common where they are taken. None if all with support are.
    common: Support | None


_WEIGHED: WeakKeyDictionary[Transitions, Supports] = WeakKeyDictionary()


def _likelihood(counts: Array) -> Array:
    """The log likelihood of counts under their own shares, along the last axis."""
    total = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    return np.sum(counts * np.log(np.maximum(counts, 1) / total), axis=-1)


def _directions(unit: Array, taken: Array, whole: Array) -> Array:
    """The axes, and the least-squares direction of each of the commonest actions."""
    dim, common = unit.shape[1], np.argsort(-whole, kind="stable")[:_SLANTS]
    common = common[: np.count_nonzero(whole) - 1]
    if dim == 1 or len(taken) < 8 * dim:
        return np.eye(dim)
    centred = unit - np.einsum("nd->d", unit) / len(unit)  # `mean` is slow on narrow arrays
    slants = np.linalg.lstsq(centred.T @ centred, centred.T @ (taken[:, None] == common))[0]
    return np.vstack([np.eye(dim), slants.T])


@compiled(reads("f8", 2), reads("f8", 2), reads("i8", 1), writes("i8", 3))
def _count(heights: Array, cuts: Array, taken: Array, out: Array) -> None:
    """For each direction, count the rows of each class between one cut and the next."""
    for k in range(len(heights)):
        for i in range(len(taken)):
            height, cell, step = heights[k, i], 0, _CUTS // 2
            while step:  # a bisection without branches, which random heights would mispredict
                cell += step * (cuts[k, cell + step - 1] < height)
                step //= 2
            out[k, cell, taken[i]] += 1


def _patchy(unit: Array, taken: Array) -> bool:
    """Whether nearest neighbours share their action clearly more often than chance explains."""
    unit, taken = unit[:_NEIGHBOURS], taken[:_NEIGHBOURS]
    if (n := len(taken)) < _FEWEST:
        return False
    pairs = KDTree(unit).query(unit, 2)[1]
    other = np.where(pairs[:, 0] == np.arange(n), pairs[:, 1], pairs[:, 0])
    chance = np.sum(np.bincount(taken) ** 2 - np.bincount(taken)) / (n * (n - 1))
    excess = np.mean(taken[other] == taken) - chance
    mutual = np.mean(other[other] == np.arange(n))  # such pairs count twice
    return bool(excess > _SURE * math.sqrt(chance * (1 - chance) * (1 + mutual) / n))


def _best_cut(unit: Array, taken: Array, count: int, *, sure: bool) -> tuple[Array, float] | None:
    """The plane across which the actions differ most, if chance does not explain it or they are
    `sure` to vary.
    """
    (n, dim), whole = unit.shape, np.bincount(taken, minlength=count)
    normals = _directions(unit, taken, whole)
    heights = normals @ unit.T
    ranked = np.sort(heights[:, :4096])
    cuts = ranked.take(np.arange(1, _CUTS) * (ranked.shape[1] - 1) // _CUTS, axis=1)
    cells = np.zeros((len(normals), _CUTS, count), np.int64)
    _count(heights, cuts, taken, cells)
    below = cells.cumsum(axis=1)[:, :-1]
    rows = below.sum(axis=2)
    scores = _likelihood(below) + _likelihood(whole - below) - _likelihood(whole)
    # A slant was fitted, and leaves thin wedges: it must do better.
    scores[dim:] = 0.7 * (scores[dim:] - dim)
    scores[np.minimum(rows, n - rows) < (_FEWEST // 2 if sure else _LEAST_ROWS)] = -np.inf
    best = np.unravel_index(scores.argmax(), scores.shape)
    if scores[best] <= (0 if sure else (np.count_nonzero(whole) - 1) * math.log(n) / 2 + 7):
        return None
    return normals[best[0]], float(cuts[best]) + 1e-12


def _middle(unit: Array, axis: int, least: int) -> tuple[Array, float] | None:
    """The cut that halves the rows, if it leaves so many on each side."""
    cut = float(np.median(unit[:, axis]))
    above = np.count_nonzero(unit[:, axis] > cut)
    return (np.eye(unit.shape[1])[axis], cut) if min(above, len(unit) - above) >= least else None


def _rectangle(allowed: Array, counts: Array) -> Array:
    """In a game, drop the actions with the most gaps until every pair that is left is allowed."""
    sides = [np.ones(size, bool) for size in allowed.shape]
    while (gaps := (kept := np.outer(*sides)) & ~allowed).any():
        # The commonest pair always stays.
        shares = [gaps.sum(axis=1 - k) / sides[1 - k].sum() for k in (0, 1)]
        for share, top in zip(shares, np.unravel_index(counts.argmax(), counts.shape), strict=True):
            share[top] = 0
        k = int(shares[1].max() > shares[0].max())
        sides[k][shares[k].argmax()] = False
    return kept


def weigh(log: Transitions) -> Supports:
    """From the log's sample, once for each log."""
    if log not in _WEIGHED:
        _WEIGHED[log] = _grow(log)
    return _WEIGHED[log]


def _grow(log: Transitions) -> Supports:
    domain, sample = log.domain, log.sample
    unit, space = domain.states.to_unit(sample.states), domain.actions
    taken, count = classes(space, sample.actions), class_count(space)
    least_share = _FOR_EACH_AXIS * domain.states.dim / log.n

    def supported(rows: Array) -> Array:
        """(2, classes): which have support, and which of those are common."""
        counts = np.bincount(taken[rows], minlength=count)
        top = counts.max()
        enough = max(min(_COMMON * top, least_share * len(rows)), min(_FEWEST, top / 4))
        allowed = counts >= enough
        if isinstance(space, Joint):
            allowed = _rectangle(allowed.reshape(space.shape), counts.reshape(space.shape)).ravel()
        return np.stack([allowed, allowed & (counts + 2 * np.sqrt(counts + 1) >= _USUAL * top)])

    normals, cuts = np.zeros((2**_DEPTH - 1, domain.states.dim)), np.ones(2**_DEPTH - 1)
    leaves, varies = [], False
    regions = [(0, np.arange(sample.n))]
    for node, rows in regions:  # it grows on the way
        depth, points = (node + 1).bit_length() - 1, unit.take(rows, axis=0)
        found = _best_cut(points, taken[rows], count, sure=False) if depth < _DEPTH else None
        varies |= found is not None
        # Only where some action lacks support: a random policy that repeats itself is patchy too.
        directed = not found and depth < _DEPTH and not supported(rows)[1].all()
        if directed and _patchy(points, taken[rows]):
            found = _best_cut(points, taken[rows], count, sure=True)
        if not found and depth < _BLIND_DEPTH:
            found = _middle(points, depth % domain.states.dim, 2 * _LEAST_ROWS * count)
        if found:
            normals[node], cuts[node] = found
            upper = points @ found[0] > found[1]
            regions += [(2 * node + 1, rows.compress(~upper)), (2 * node + 2, rows.compress(upper))]
        else:
            leaves.append((depth, node + 1 - 2**depth, supported(rows)))
    deepest = leaves[-1][0]
    masks = np.empty((2**deepest, 2, count), bool)
    for depth, place, mask in leaves:
        masks.reshape(2**depth, -1, 2, count)[place] = mask
    totals = np.bincount(taken, minlength=count)
    uniform = not varies and bool(totals.min() >= 0.5 * totals.max())

    def tree(allowed: Array) -> Support:
        inner = len(allowed) - 1
        return Support(domain, normals[:inner], cuts[:inner], np.ascontiguousarray(allowed))

    allowed, common = masks.swapaxes(0, 1)
    support = tree(allowed[:1] if (allowed == allowed[0]).all() else allowed)
    rare = (allowed != common).any()
    return Supports(None if allowed.all() else support, uniform, tree(common) if rare else None)
