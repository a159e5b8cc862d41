"""An upper limit on the value, region by region, from a sample of transitions.

A fit overshoots beside a jump in Q. The policy goes there, and each fit adds the overshoot again.
A player who may take any sampled transition that starts in its small region does at least as well
as the best policy. That player's value needs no fit, so it stops the feedback.
"""

import math

import numpy as np

from distampi.batch import Batch
from distampi.bellman.regions import Ceiling, leaves
from distampi.bellman.support import class_count, classes
from distampi.spaces import Array, Box, Domain
from distampi.tuning import rules
from distampi.tuning.search import Search

#: The rows that a region should have of each action.
_EACH = 6
#: Endings are left to chance if fewer than this share of their neighbours end too.
_SURE = 0.4
_MOST_SWEEPS = 20_000


def moves(box: Box, sample: Batch) -> Array:
    """(n, d): each row's move, in shares of the box. A periodic axis takes the shorter way."""
    move = (sample.next_states - sample.states) / box.width
    return np.where(box.wraps, (move + 0.5) % 1 - 0.5, move)


def ceiling(domain: Domain, sample: Batch, bonus: float, *, noisy: bool) -> Ceiling | None:
    """The moves must be nearly certain, but the rewards may be `noisy`. A step may add `bonus`.

    There is none if endings come by chance, since a region might then lack its lucky ones.
    """
    box, count = domain.states, class_count(domain.actions)
    unit, taken = box.to_unit(sample.states), classes(domain.actions, sample.actions)
    rarest = max(np.bincount(taken, minlength=count).min() / sample.n, 0.1 / count)
    normals, cuts = _tree(unit, _EACH / rarest)
    here, ended = leaves(box, normals, cuts, sample.states), sample.discounts == 0
    groups = here * count + taken
    if ended.all() or (ended.any() and _means(groups, ended)[ended].mean() < _SURE):
        return None

    # No row may happen to leave a region if moves are short, so each is also made long enough to.
    move = moves(box, sample)
    reach = np.sqrt(3 * _means(here, (unit - _means(here, unit)) ** 2))
    further = box.from_unit(unit + np.sign(move) * np.maximum(np.abs(move), reach))
    rewards = sample.rewards.copy()
    if noisy:
        rewards[~ended] = _mean_rewards(domain, sample.at(~ended), groups[~ended])
    rewards += bonus + ~ended * _unsampled(here, rewards, ended)

    order = np.argsort(here, kind="stable")
    used, starts = np.unique(here[order], return_index=True)
    near, far = (leaves(box, normals, cuts, to[order]) for to in (sample.next_states, further))
    top = max(rewards.max(), rewards[~ended].max() / (1 - domain.gamma))
    rewards, discounts, heights = (
        rewards[order],
        sample.discounts[order],
        np.full(len(cuts) + 1, top),
    )
    for _ in range(_MOST_SWEEPS):  # value iteration from above, so any sweep's result is a ceiling
        targets = rewards + discounts * np.maximum(heights[near], heights[far])
        before, heights[used] = heights[used], np.maximum.reduceat(targets, starts)
        if (before - heights[used]).max() <= 1e-3 * (1 - domain.gamma) * np.ptp(heights[used]):
            break
    return Ceiling(box, normals, cuts, heights)


def _means(groups: Array, values: Array) -> Array:
    """For each row, the mean of its group's rows."""
    sums = np.zeros((groups.max() + 1, *values.shape[1:]))
    np.add.at(sums, groups, values)
    return (sums[groups].T / np.bincount(groups)[groups]).T


def _tree(unit: Array, least: float) -> tuple[Array, Array]:
    """Cut each region at the mean of its widest axis, while both sides keep so many rows."""
    rows, node = np.arange(len(unit)), np.zeros(len(unit), np.int64)
    depth = max(0, math.ceil(math.log2(len(unit) / least)))
    axes, cuts = np.zeros(2**depth - 1, np.int64), np.full(2**depth - 1, np.inf)
    for _ in range(depth):
        middle = _means(node, unit)
        axis = _means(node, (unit - middle) ** 2).argmax(axis=1)
        above = unit[rows, axis] > middle[rows, axis]
        share = _means(node, above)
        splits = np.minimum(share, 1 - share) * np.bincount(node)[node] >= least
        axes[node], cuts[node] = axis, np.where(splits, middle[rows, axis], np.inf)
        node = 2 * node + 1 + (splits & above)
    return np.eye(unit.shape[1])[axes], cuts


def _mean_rewards(domain: Domain, sample: Batch, groups: Array) -> Array:
    """A smooth fit. Rewards may jump too, so it yields to any group or row beyond noise's reach."""
    rewards = sample.rewards
    if sample.n < 32 or not np.ptp(rewards):
        return rewards
    search, start = Search(domain, sample), rules.kernel(None, domain)
    fit = search.fitted(search.improve(start, rewards, scales=True, orders=[], caution=0), rewards)
    missed = _means(groups, rewards - fit)
    noise = 1.6 * np.median(np.abs(rewards - fit - missed))  # about σ, if it is normal
    reach = 6 * noise / np.sqrt(np.bincount(groups)[groups])
    fit += missed - np.clip(missed, -reach, reach)
    return np.clip(fit, rewards - 10 * noise, rewards + 10 * noise)


def _unsampled(regions: Array, rewards: Array, ended: Array) -> Array:
    """How far a region's best reward may lie above its best row: twice the gap to the fourth."""
    order = np.lexsort((-rewards, ended, regions))
    first = np.searchsorted(regions[order], regions)
    ongoing = np.bincount(regions, ~ended).astype(np.int64)[regions]
    return 2 * (rewards[order[first]] - rewards[order[first + np.clip(ongoing - 1, 0, 3)]])
