"""Which of a log's rarely tried actions a policy may take.

The Q of an action with few rows is the likeliest to be wrong, and a maximum seeks out such errors.
So a policy keeps to what was commonly done, but where the rows show that another action is better
(as in Laroche, Trichelair and Tachet des Combes 2019). Even then it keeps to the range of the
states in which that action was tried, or step after step could lead it out of the log.
"""

from dataclasses import replace

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import values
from distampi.bellman.support import Support
from distampi.core.batch import Batch
from distampi.rkhs.actions import classes
from distampi.rkhs.regions import group_means

#: An advantage must rest on so many rows, and be so many standard errors.
FEWEST, SURE = 16, 4


def admitted(common: Support, policy: Policy, rows: Batch) -> Support:
    """The common actions, and each other whose targets beat theirs where Q would choose it."""
    width, size = common.allowed.shape[1], common.allowed.size
    usual = values(replace(policy, support=common, limits=None), rows.states, None)
    fitted = policy.q(rows.states, rows.actions)
    chosen, noise = fitted > usual, np.var(rows.targets - fitted)
    entries = common.regions(rows.states) * width + classes(common.domain.actions, rows.actions)
    cells, advantages = entries[chosen], (rows.targets - usual)[chosen]
    counts, means = np.bincount(cells, None, size), group_means(cells, advantages, size)
    variances = group_means(cells, (advantages - means[cells]) ** 2, size)
    np.maximum(variances, noise, out=variances)  # a few rows may all have missed a rare loss
    better = (counts >= FEWEST) & (means * np.sqrt(counts) > SURE * np.sqrt(variances))
    unit, ranges = common.domain.states.to_unit(rows.states), []
    for entry in np.flatnonzero(better & ~common.allowed.ravel()):
        tried = unit[entries == entry]
        ranges.append([entry, *tried.min(axis=0), *tried.max(axis=0)])
    return replace(common, admitted=np.array(ranges) if ranges else None)
