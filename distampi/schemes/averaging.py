"""The mean of the last iterates, and an honest look at how far it can still be from its limit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.schemes.settling import rms
from distampi.spaces import Array


def blend(a: QFunction | None, b: QFunction, share: float) -> QFunction:
    """(1 − share)·a + share·b."""
    return b if a is None else b + (a - b) * (1 - share)


def joined_mean(members: list[QFunction]) -> QFunction:
    """The mean of functions that differ in nothing but their weights and centres."""
    last, features = members[-1], [q.features for q in members]
    assert isinstance(last.features, KernelFeatures)
    centers = np.vstack([each.centers for each in features if isinstance(each, KernelFeatures)])
    weights = np.hstack([q.weights for q in members]) / len(members)
    offset = float(np.mean([q.offset for q in members]))
    return QFunction(replace(last.features, centers=centers), last.actions, weights, offset)


@dataclass
class Average:
    """Two running means, of the older iterates and of the newer ones.

    Their gap measures the error that is left, whether it is noise, a cycle or drift. If it is
    more than the iterates' scatter explains, Q was still moving, and the older ones are dropped.
    """

    older: QFunction | None = None
    newer: QFunction | None = None
    older_count: int = 0
    newer_count: int = 0
    #: How many newer iterates the next comparison waits for.
    due: int = 3
    #: The last iterate at the probes, and a running mean of the iterates' variance about theirs.
    last: Array | None = None
    scatter: float = 0.0

    @property
    def count(self) -> int:
        return self.older_count + self.newer_count

    @property
    def mean(self) -> QFunction | None:
        if self.newer is None:
            return self.older
        return blend(self.older, self.newer, self.newer_count / self.count)

    def add(self, q: QFunction, at: Callable[[QFunction], Array], least: float) -> float | None:
        """Take in an iterate. Now and then, return an estimate of the mean's error in sup norm.

        `least` is the number of iterations over which iterates stay alike.
        """
        values = at(q)
        if self.last is not None:
            self.scatter += (rms(values - self.last) ** 2 / 2 - self.scatter) / min(self.count, 8)
        self.last, self.newer_count = values, self.newer_count + 1
        self.newer = blend(self.newer, q, 1 / self.newer_count)
        if self.newer_count < max(self.due, least):
            return None
        error, kept, count = None, self.newer, self.newer_count
        if self.older is not None:
            gap, weight = at(self.newer - self.older), 1 / self.older_count + 1 / self.newer_count
            if rms(gap) ** 2 > 4 * max(least, 1) * self.scatter * weight:
                error, self.due = float(np.abs(gap).max()), math.ceil(1.5 * count)
            else:
                error = float(np.abs(gap).max()) / math.sqrt(weight * self.count)
                kept, count = blend(self.older, kept, count / self.count), self.count
                self.due = max(2, count // 4)
        self.older, self.older_count, self.newer, self.newer_count = kept, count, None, 0
        return error
