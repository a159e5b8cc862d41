"""Bounds on a fit, region by region, where it strays from the targets nearby."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distampi.core.spaces import Array
from distampi.rkhs.regions import Regions


@dataclass(frozen=True, eq=False)
class Limiter:
    """`low` and `high` bound Q − offset. They have a row per region, and a column per class.

    A class is a finite action, or a bin of continuous ones. Most bounds are infinite.
    """

    regions: Regions
    low: Array
    high: Array

    @cached_property
    def _bounded(self) -> Array:
        return np.asarray((np.isfinite(self.low) | np.isfinite(self.high)).any(axis=1))

    def binds(self, states: Array) -> Array:
        """The indices of the states that have a finite bound."""
        return np.flatnonzero(self._bounded[self.regions(states)])

    def __call__(self, values: Array, states: Array, classes: Array | None = None) -> Array:
        """Clip (n, k) values, which are of these (n or 1, k) classes, or else of all in order."""
        where = self.regions(states)
        if classes is None:
            return np.clip(values, self.low.take(where, axis=0), self.high.take(where, axis=0))
        flat = where[:, None] * self.low.shape[1] + classes
        return np.clip(values, self.low.take(flat), self.high.take(flat))
