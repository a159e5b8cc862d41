"""The range of values that the mean rewards allow."""

import numpy as np

from distampi.bellman.policy import Policy
from distampi.core.batch import Batch
from distampi.core.spaces import Array, Domain
from distampi.schemes.local import Local

#: A cell that differs from those around it by so many standard errors keeps all of that.
STANDS_OUT = 5
#: The limits allow for what noise could hide in one of so many parts of the states.
_PARTS = 8
#: Stands for no limit, in a form that JSON can hold.
_NONE = 1e100


def value_limits(
    domain: Domain, policy: Policy, rows: Batch, local: Local, seen: list[float]
) -> tuple[float, float]:
    """`seen` holds the lowest and the highest reward of the run so far, if there are any."""
    horizon = domain.criterion.length
    if domain.gamma == 1:
        return _undiscounted(policy, rows)
    if domain.reward_range:
        spans = np.outer(domain.reward_range, [horizon, horizon if rows.discounts.all() else 1])
        low, high = spans.min(), spans.max()
    else:
        low, high = _by_cells(rows, local)
        if len(rows.known):  # a cell's rows may differ in that part, whose peak none may have met
            margin = float(np.ptp(rows.known)) * horizon
            low, high = low - margin, high + margin
        if seen:  # a reward that these rows lack may still come three times in as many
            low += 3 / rows.n * min(0, seen[0] * horizon - low)
            high += 3 / rows.n * max(0, seen[1] * horizon - high)
    down, up = policy.bonus_range()
    return float(low + min(down, 0) * horizon), float(high + max(up, 0) * horizon)


def _undiscounted(policy: Policy, rows: Batch) -> tuple[float, float]:
    """If the steps that go on never cost, or never pay, the last reward bounds the total."""
    ends, others = rows.rewards[rows.discounts == 0], rows.rewards[rows.discounts > 0]
    if not len(ends) or policy.temperature or any(policy.bonus_range()) or len(rows.known):
        return -_NONE, _NONE
    low = ends.min() - np.ptp(ends) / 8 if (others >= 0).all() else -_NONE
    return float(low), float(ends.max() + np.ptp(ends) / 8 if (others <= 0).all() else _NONE)


def _by_cells(rows: Batch, local: Local) -> tuple[float, float]:
    """A cell's mean reward might be paid for ever, and a reward that ends an episode only once.

    Each end moves out by the range of the means nearby, which allows for a peak within a cell, and
    by what noise could hide; but hardly beyond what single rows show.
    """
    worth, goes_on = rows.rewards / (1 - rows.discounts), rows.discounts > 0
    ends = list(worth[~goes_on])
    if goes_on.any():
        means, noise = _denoised(local, local.index[goes_on], worth[goes_on])
        hidden = 3 * noise * np.sqrt(_PARTS * means.shape[1] / goes_on.sum())
        low, high = np.fmin.reduce(means[local.near]), np.fmax.reduce(means[local.near])
        single = np.quantile(worth[goes_on], [0, 0.002, 0.998, 1])
        ends.append(max(np.nanmin(2 * low - high) - hidden, 2 * single[0] - single[1]))
        ends.append(min(np.nanmax(2 * high - low) + hidden, 2 * single[3] - single[2]))
    return min(ends), max(ends)


def _denoised(local: Local, cells: Array, values: Array) -> tuple[Array, float]:
    """Each cell's mean, or NaN if it is empty, and the standard deviation within cells.

    This is Haar shrinkage (Donoho and Johnstone 1994). Down the tree, a node keeps the share of
    its difference from its parent that noise clearly does not explain at its depth.
    """
    counts, sums = (local.sums(cells, each) for each in (np.ones(len(cells)), values))
    own = (sums / np.maximum(counts, 1)).take(cells)
    noise = float(np.sum((values - own) ** 2)) / max(len(cells) - int(np.sum(counts > 0)), 1)
    for depth in range(len(counts).bit_length()):
        rows, total = (x.reshape(2**depth, -1, x.shape[1]).sum(axis=1) for x in (counts, sums))
        means, variances = total / np.maximum(rows, 1), noise / np.maximum(rows, 1)
        if not depth:
            shrunk, above = means, np.stack([means, variances])
            continue
        details, by_noise = np.where(rows, [means, variances] - above.repeat(2, axis=1), 0)
        # Siblings mirror each other, so the squares' sum has the deviation 2·‖by_noise‖.
        chance = by_noise.sum() + 3 * 2 * np.linalg.norm(by_noise)
        share = max(0, 1 - chance / (np.sum(details**2) or 1))
        shrunk, above = shrunk.repeat(2, axis=0) + share * details, np.stack([means, variances])
        shrunk = np.where((means - shrunk) ** 2 > STANDS_OUT**2 * variances, means, shrunk)
    return np.where(counts, shrunk, np.nan), noise**0.5
