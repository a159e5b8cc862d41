"""Where a log holds evidence about each action.

Q at an action that was never tried near a state is the kernel's guess, and a maximum would seek out
such guesses. So the states are cut into regions wherever the logged actions change, and each region
keeps the actions that it has seen enough of.
"""

import math
from typing import NamedTuple

import numpy as np

from distampi.bellman.support import Support, class_count, classes
from distampi.logs.transitions import Transitions
from distampi.spaces import Array, Joint

_DEPTH, _CUTS, _SLANTS, _LEAST_ROWS = 12, 32, 4, 16
#: Down to here it also cuts where no single cut shows anything, as on a chessboard.
_BLIND_DEPTH = 4
#: An action has evidence if it is this common beside the region's commonest, or if at its share the
#: whole log would hold so many rows for each axis. Either way it needs a few rows in the region.
_COMMON, _FOR_EACH_AXIS, _FEWEST = 0.1, 128, 8


class Evidence(NamedTuple):
    #: None if every action has evidence everywhere.
    support: Support | None
    #: Whether the actions look uniform, whatever the state.
    uniform: bool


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
    centred = unit - unit.mean(axis=0)
    slants = np.linalg.lstsq(centred.T @ centred, centred.T @ (taken[:, None] == common))[0]
    return np.vstack([np.eye(dim), slants.T])


def _best_cut(unit: Array, taken: Array, count: int) -> tuple[Array, float] | None:
    """The plane across which the actions differ most, if chance does not explain it."""
    whole, best = np.bincount(taken, minlength=count), None
    record = (np.count_nonzero(whole) - 1) * math.log(len(taken)) / 2 + 7
    for index, normal in enumerate(_directions(unit, taken, whole)):
        column = unit @ normal
        cuts = np.quantile(column[:4096], np.arange(1, _CUTS) / _CUTS, method="lower")
        cells = np.searchsorted(cuts, column) * count + taken
        below = (
            np.bincount(cells, minlength=_CUTS * count).reshape(_CUTS, count).cumsum(axis=0)[:-1]
        )
        rows = below.sum(axis=1)
        scores = _likelihood(below) + _likelihood(whole - below) - _likelihood(whole)
        if index >= unit.shape[1]:  # a slant was fitted, and leaves thin wedges: it must do better
            scores = 0.7 * (scores - unit.shape[1])
        scores[np.minimum(rows, len(taken) - rows) < _LEAST_ROWS] = -np.inf
        if scores.max() > record:
            record, best = scores.max(), (normal, float(cuts[scores.argmax()]) + 1e-12)
    return best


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


def weigh(log: Transitions) -> Evidence:
    """From the log's sample."""
    domain, sample = log.domain, log.sample
    unit, space = domain.states.to_unit(sample.states), domain.actions
    taken, count = classes(space, sample.actions), class_count(space)
    least_share = _FOR_EACH_AXIS * domain.states.dim / log.n

    def supported(rows: Array) -> Array:
        counts = np.bincount(taken[rows], minlength=count)
        top = counts.max()
        enough = max(min(_COMMON * top, least_share * len(rows)), min(_FEWEST, top / 4))
        allowed = counts >= enough
        if isinstance(space, Joint):
            return _rectangle(allowed.reshape(space.shape), counts.reshape(space.shape)).ravel()
        return allowed

    normals, cuts = np.zeros((2**_DEPTH - 1, domain.states.dim)), np.ones(2**_DEPTH - 1)
    leaves, varies = [], False
    regions = [(0, np.arange(sample.n))]
    for node, rows in regions:  # it grows on the way
        depth = (node + 1).bit_length() - 1
        found = _best_cut(unit[rows], taken[rows], count) if depth < _DEPTH else None
        varies |= found is not None
        if not found and depth < _BLIND_DEPTH:
            found = _middle(unit[rows], depth % domain.states.dim, 2 * _LEAST_ROWS * count)
        if found:
            normals[node], cuts[node] = found
            upper = unit[rows] @ found[0] > found[1]
            regions += [(2 * node + 1, rows[~upper]), (2 * node + 2, rows[upper])]
        else:
            leaves.append((depth, node + 1 - 2**depth, supported(rows)))
    deepest = leaves[-1][0]
    allowed = np.empty((2**deepest, count), bool)
    for depth, place, mask in leaves:
        allowed.reshape(2**depth, -1, count)[place] = mask
    totals = np.bincount(taken, minlength=count)
    uniform = not varies and bool(totals.min() >= 0.5 * totals.max())
    if allowed.all():
        return Evidence(None, uniform)
    if (allowed == allowed[0]).all():
        allowed = allowed[:1]
    inner = len(allowed) - 1
    return Evidence(Support(domain, normals[:inner], cuts[:inner], allowed), uniform)
