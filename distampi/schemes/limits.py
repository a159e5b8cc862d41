"""The range of values that the mean rewards allow."""

import numpy as np

from distampi.batch import Batch
from distampi.bellman.policy import Policy
from distampi.schemes.local import Local
from distampi.spaces import Domain


def value_limits(
    domain: Domain, policy: Policy, rows: Batch, local: Local, seen: list[float]
) -> tuple[float, float]:
    """`seen` holds the lowest and the highest reward of the run so far, if there are any."""
    horizon = 1 / (1 - domain.gamma)
    if domain.reward_range:
        spans = np.outer(domain.reward_range, [horizon, horizon if rows.discounts.all() else 1])
        low, high = spans.min(), spans.max()
    else:
        low, high = _by_cells(rows, local)
        if seen:  # a reward that these rows lack may still come three times in as many
            low += 3 / rows.n * min(0, seen[0] * horizon - low)
            high += 3 / rows.n * max(0, seen[1] * horizon - high)
    down, up = policy.bonus_range()
    return float(low + min(down, 0) * horizon), float(high + max(up, 0) * horizon)


def _by_cells(rows: Batch, local: Local) -> tuple[float, float]:
    """E rewards / E (1 − discounts): what a cell would be worth if it always led to itself.

    Each end moves out by the range of its neighbours, which allows for noise and for a peak within
    a cell, but hardly beyond what single rows show.
    """
    leaks = local.sums(local.index, 1 - rows.discounts)
    worth = local.sums(local.index, rows.rewards) / np.where(leaks, leaks, np.nan)
    low, high = (end.reduce(worth[local.near]) for end in (np.fmin, np.fmax))
    single = np.quantile(rows.rewards / (1 - rows.discounts), [0, 0.002, 0.998, 1])
    return (
        max(np.nanmin(2 * low - high), 2 * single[0] - single[1]),
        min(np.nanmax(2 * high - low), 2 * single[3] - single[2]),
    )
