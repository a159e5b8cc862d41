"""An upper limit on the value, region by region, from a sample of transitions.

A fit overshoots beside a jump in Q. The policy goes there, and each fit adds the overshoot again.
A player who may take any sampled transition that starts in its small region does at least as well
as the best policy, unless the sample lacks some luck. Its value needs no fit, so it stops that.
"""

import math
from typing import NamedTuple

import numpy as np

from distampi.batch import Batch
from distampi.bellman.regions import Ceiling, leaves
from distampi.bellman.support import class_count, classes
from distampi.spaces import Array, Box, Domain
from distampi.tuning import rules
from distampi.tuning.search import Search

#: The rows that a region should have of each action.
_EACH = 6
#: Endings come by chance if, where some rows go on, fewer than this share end with them.
_SURE = 0.4
#: Moves are lucky if over this share of the rows land so far from where their neighbours do.
_LUCKY, _FAR = 0.003, 0.1
_MOST_SWEEPS = 20_000


class _Tree(NamedTuple):
    normals: Array
    cuts: Array
    #: (n, d): the corners of each row's region, in the unit cube.
    low: Array
    high: Array


def moves(box: Box, sample: Batch) -> Array:
    """(n, d): each row's move, in shares of the box. A periodic axis takes the shorter way."""
    move = (sample.next_states - sample.states) / box.width
    return np.where(box.wraps, (move + 0.5) % 1 - 0.5, move)


def ceiling(domain: Domain, sample: Batch, bonus: float, *, noisy: bool) -> Ceiling:
    """The rewards may be `noisy`, and each step may add `bonus`.

    Where luck plays a part, a region might lack its share, so all get the height of the highest.
    """
    box, count, ended = domain.states, class_count(domain.actions), sample.discounts == 0
    unit, taken = box.to_unit(sample.states), classes(domain.actions, sample.actions)
    tree, move = _tree(unit, taken, count), moves(box, sample)
    here = leaves(box, tree.normals, tree.cuts, sample.states)
    groups, rewards = here * count + taken, sample.rewards.copy()
    for rows in (ended, ~ended) if noisy else ():
        rewards[rows] = _mean_rewards(domain, sample.at(rows), groups[rows])
    rewards += bonus + _unsampled(2 * here + ended, rewards)

    # If moves are short, no row may happen to leave. So each is also drawn out along each axis.
    reached = unit + move
    outside = np.where(move > 0, tree.high + 1e-9, np.where(move < 0, tree.low - 1e-9, reached))
    outside = np.where((tree.low < reached) & (reached <= tree.high), outside, reached)
    ways = (np.where(axis, outside, reached) for axis in np.eye(box.dim + 1, box.dim, dtype=bool))
    there = np.stack([leaves(box, tree.normals, tree.cuts, box.from_unit(way)) for way in ways])
    size, widths = len(tree.cuts) + 1, tree.high - tree.low
    heights = _best_paths(here, np.where(ended, size, there), rewards, size, domain.gamma)
    if _by_chance(groups, ended) or _lucky(groups[~ended], move[~ended], widths[~ended]):
        return Ceiling(box, tree.normals[:0], tree.cuts[:0], heights.max(keepdims=True))
    return Ceiling(box, tree.normals, tree.cuts, heights)


def _means(groups: Array, values: Array) -> Array:
    """For each row, the mean of its group's rows."""
    sums = np.zeros((groups.max(initial=0) + 1, *values.shape[1:]))
    np.add.at(sums, groups, values)
    return (sums[groups].T / np.bincount(groups)[groups]).T


def _tree(unit: Array, taken: Array, count: int) -> _Tree:
    """Cut each region at the mean of its widest axis, while both sides keep all its actions."""
    rows, node, least = np.arange(len(unit)), np.zeros(len(unit), np.int64), _EACH * count
    depth = max(0, math.ceil(math.log2(len(unit) / least)))
    axes, cuts = np.zeros(2**depth - 1, np.int64), np.full(2**depth - 1, np.inf)
    low, high = np.zeros_like(unit), np.ones_like(unit)
    for _ in range(depth):
        middle = _means(node, unit)
        axis = _means(node, (unit - middle) ** 2).argmax(axis=1)
        cut = middle[rows, axis]
        above = unit[rows, axis] > cut
        share, own = _means(node, above), _means(node * count + taken, above)
        splits = np.minimum(share, 1 - share) * np.bincount(node)[node] >= least
        splits &= _means(node, own % 1 == 0) == 0
        axes[node], cuts[node] = axis, np.where(splits, cut, np.inf)
        for corner, side in (low, splits & above), (high, splits & ~above):
            corner[side, axis[side]] = cut[side]
        node = 2 * node + 1 + (splits & above)
    return _Tree(np.eye(unit.shape[1])[axes], cuts, low, high)


def _mean_rewards(domain: Domain, sample: Batch, groups: Array) -> Array:
    """A smooth fit. Rewards may jump too, so it rises to any group or row beyond noise's reach."""
    rewards = sample.rewards
    if sample.n < 32 or not np.ptp(rewards):
        return rewards
    search, start = Search(domain, sample), rules.kernel(None, domain)
    fit = search.fitted(search.improve(start, rewards, scales=True, orders=[], caution=0), rewards)
    missed = _means(groups, rewards - fit)
    noise = 1.6 * np.median(np.abs(rewards - fit - missed))  # about σ, if it is normal
    reach = 6 * noise / np.sqrt(np.bincount(groups)[groups])
    return np.maximum(fit + np.maximum(missed - reach, 0), rewards - 10 * noise)


def _unsampled(groups: Array, rewards: Array) -> Array:
    """How far a group's best reward may lie above its best row: twice the gap to the fourth."""
    order = np.lexsort((-rewards, groups))
    first = np.searchsorted(groups[order], groups)
    fourth = first + np.minimum(np.bincount(groups)[groups] - 1, 3)
    return 2 * (rewards[order[first]] - rewards[order[fourth]])


def _best_paths(here: Array, there: Array, rewards: Array, size: int, gamma: float) -> Array:
    """The value of each of `size` nodes. Row i leads to any of `there[:, i]`; `size` is the end."""
    edges, which = np.unique((here * (size + 1) + there).ravel(), return_inverse=True)
    pays, (sources, targets) = np.full(len(edges), -np.inf), np.divmod(edges, size + 1)
    np.maximum.at(pays, which, np.tile(rewards, len(there)))
    used, starts = np.unique(sources, return_index=True)
    top = np.where(targets == size, pays, pays / (1 - gamma)).max()
    heights = np.append(np.full(size, top), 0.0)
    for _ in range(_MOST_SWEEPS):  # value iteration from above, so any sweep's result is a ceiling
        before = heights[used]
        heights[used] = np.maximum.reduceat(pays + gamma * heights[targets], starts)
        if (before - heights[used]).max() <= 1e-3 * (1 - gamma) * np.ptp(heights[used]):
            break
    return np.minimum(heights[:-1], heights[used].max())


def _by_chance(groups: Array, ended: Array) -> bool:
    shares = _means(groups, ended)[ended]
    mixed = shares[shares < 1]
    return len(mixed) >= 16 and mixed.mean() < _SURE


def _lucky(groups: Array, move: Array, widths: Array) -> bool:
    strays = np.abs(move - _means(groups, move)) > _FAR + widths
    return bool(strays.any(axis=1).sum() > _LUCKY * len(move))
