"""Fitted Q iteration on one set of samples (Ernst, Geurts and Wehenkel 2005), until it settles."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Feasible, values
from distampi.core.batch import Batch
from distampi.core.spaces import Array
from distampi.rkhs.basis import Fit
from distampi.rkhs.function import QFunction

MOST_FITS = 100
#: A change of Q is taken to go on for at most so many more fits.
REACH = 30
#: Q only wanders if it gets less far than this share of its steps.
WANDERING = 0.4
#: The next states at which the values are watched.
_WATCHED = 2048


class Settled(NamedTuple):
    policy: Policy
    fit: Fit
    fits: int


def settle(
    fit_to: Callable[[Policy], Fit],
    policy: Policy,
    rows: Batch,
    feasible: Feasible,
    *,
    steps: float,
    repeats: int,
    average: bool,
) -> Settled:
    """Fit Q to its own targets until the way that is left is within the statistical error.

    `rows` are some of the samples. `steps` is m, and each call of `fit_to` makes `repeats` fits.
    For the `average` reward this is relative value
    iteration: what a fit adds to the values' mean is m times the gain, and is taken off again.
    """
    states = np.ascontiguousarray(rows.next_states[rows.discounts > 0][:_WATCHED])
    if not len(states):
        fit = fit_to(policy)
        return Settled(replace(policy, q=fit.q), fit, 1)
    assert policy.limits
    mask, kept, (low, high) = (
        feasible(states),
        float(rows.discounts.mean()) ** repeats,
        policy.limits,
    )
    whole = steps == math.inf
    ahead = 0.0 if whole else kept / (1 - kept) if kept < 1 else REACH
    seen, sizes = [values(policy, states, mask)], []
    for count in range(1, max(MOST_FITS // repeats, MOST_FITS // 4) + 1):
        fit, earlier = fit_to(policy), policy.earlier
        if policy.backup.accumulates and isinstance(policy.q, QFunction):
            earlier = policy.q + earlier if earlier else policy.q
        policy = replace(policy, q=fit.q, earlier=earlier)
        free = values(replace(policy, limits=None), states, mask)
        now = np.clip(free, low, high)
        change, middle = now - seen[-1], float(np.median(now))
        exact = bool(rows.discounts.all() and (free == now).all() and not whole)
        shift = np.clip(ahead * _shared(change, count, exact), low - middle, high - middle)
        if average:
            policy, shift = (
                replace(policy, gain=float(change.mean()) / steps / repeats),
                -now.mean(),
            )
        policy = replace(policy, q=replace(fit.q, offset=fit.q.offset + float(shift)))
        seen.append(np.clip(free + shift, low, high))
        sizes.append(_size(change, exact))
        rounding = 1e-7 * np.ptp(now) + 1e-10 * np.abs(now).max()
        if sizes[-1] * (1 if whole else min(ahead, REACH)) <= fit.statistical_error + rounding:
            break
        span = max(4, math.ceil(count / 4))
        if count > span and _size(seen[-1] - seen[-1 - span], exact) < WANDERING * sum(
            sizes[-span:]
        ):
            break
    return Settled(policy, fit, count * repeats)


def _shared(change: Array, count: int, exact: bool) -> float:
    """The part of a change that all states share, and that decays like the discount.

    It is the mean if no episode ends and no limit binds (MacQueen 1966). Otherwise only the least
    change is sure to go on (Porteus 1971), but ever more states may be exceptions as Q takes shape.
    """
    if exact:
        return float(change.mean())
    exceptions = count / MOST_FITS / 4
    return float(np.clip(0, *np.quantile(change, [exceptions, 1 - exceptions])))


def _size(change: Array, exact: bool) -> float:
    return float(np.abs(change - exact * change.mean()).mean())
