"""What a policy earns from the starts, beside what its Q claims there."""

import math
from dataclasses import replace

import numpy as np

from distampi.assessment.comparison import Estimate
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, act, values
from distampi.core.batch import Batch
from distampi.core.spaces import Box
from distampi.data.episodes import Played
from distampi.diagnostics.draws import Sampler

#: The starts at which V is read, with finite and with continuous actions, and the visited states.
_FINITE, _CONTINUOUS, _VISITED = 2**15, 2**12, 4096


def claims(sampler: Sampler, *policies: Policy) -> list[Estimate]:
    """The mean value of each at the starts."""
    source = sampler.source
    count = _CONTINUOUS if isinstance(source.domain.actions, Box) else _FINITE
    mask = source.feasible(states := source.simulator.starts(count, sampler.rng))
    return [Estimate.of(values(policy, states, mask)) for policy in policies]


def gap(sampler: Sampler, policy: Policies, played: Played, budget: float) -> Estimate:
    """The return less the claim: by the episodes, or by the sum of the residuals along them.

    That is far less noisy where Q is good. Its states are taken to be worth no more than one for
    each episode, and it is used only if the episodes agree.
    """
    direct, rng = Estimate.of(played.gaps), sampler.rng
    if isinstance(policy, tuple):
        return direct
    mask = sampler.source.feasible(states := rng.choice(played.visited, _VISITED))
    pairs = Batch(states, act(policy, states, mask, rng)[0])
    targets = sampler.means(policy, pairs, budget / _VISITED).of(1, 1, 0)[0]
    clipped = values(policy, states, mask) - values(replace(policy, limits=None), states, mask)
    residuals = targets - policy.at(states, pairs.actions) - clipped - (policy.gain or 0)
    sums = played.length(sampler.source.domain.criterion) * residuals
    error = float(sums.std()) / math.sqrt(min(len(played.gaps), _VISITED))
    found = Estimate.around(float(np.mean(sums)), 1.96 * error)
    agrees = abs(found.mean - direct.mean) < 1.5 * direct.margin
    return found if agrees and found.margin < direct.margin else direct
