"""Local means of the targets, which keep a jump or a huge target from spreading.

A kernel fit is not a contraction in sup norm: it rings around a jump, far and wide. A local mean
is one (Gordon 1995), but it is coarse. So rows that lie far below the fit get little weight, and
local means bound the fit where its rows show that it strays.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from distampi.core.batch import Batch
from distampi.core.spaces import Actions, Array, Box, Domain
from distampi.rkhs.actions import class_count, classes
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.kernels import Gaussian
from distampi.rkhs.limiter import Limiter
from distampi.rkhs.regions import Regions, group_means, partition

#: The rows of an average cell, at least.
ROWS = 6
#: A residual is large beyond so many times the noise, and beyond this share of the targets' spread.
LARGE, SPREAD = 2.0, 0.06
#: Weights are used once one is below this, since uneven noise alone rarely gets there.
JUMP = 0.05
#: Below this weight a cell is at a jump. There the fit may exceed its mean by so many noises.
SLIGHT, FAR = 0.25, 10.0
#: Residuals are one-sided if their sum is this share of the sum of their sizes.
ONE_SIDED = 0.6
#: A bound must take away this share of what it leaves of a cell's squared residuals, and
#: the square of so many noises.
GAIN, SURE = 0.3, 4
#: With so many cells for each of a fit's degrees of freedom, local means are far noisier than it.
CELLS_EACH = 8
#: The share of the targets that makes their lowest value a floor.
_ATOM = 0.01


@dataclass(frozen=True, eq=False)
class Cells:
    """A cell is a region of the states with one class of actions. `weights` has one for each."""

    regions: Regions
    space: Actions
    weights: Array

    def __call__(self, batch: Batch) -> Array:
        """The cell of each row."""
        taken = classes(self.space, batch.actions)
        return self.regions(batch.states) * class_count(self.space) + taken

    def weigh(self, batch: Batch) -> Array:
        return self.weights.take(self(batch))


class Fitted(NamedTuple):
    """Each row's cell, and its target and fit less Q's offset."""

    cells: Array
    targets: Array
    values: Array


def fitted(batches: Iterable[Batch], cells: Cells, q: QFunction) -> list[Fitted]:
    """A worker's part. A sum joins the lists."""
    offset = q.offset
    return [Fitted(cells(b), b.targets - offset, q(b.states, b.actions) - offset) for b in batches]


class Local:
    """The cells of one iteration's rows. Arrays have a row per region, and a column per class."""

    #: The usual size of a residual.
    noise = 0.0

    def __init__(self, domain: Domain, rows: Batch, lengths: Array) -> None:
        """`lengths` are the kernel's length scales, in which regions are about round."""
        box, width = domain.states, class_count(domain.actions)
        depth = max(0, int(math.log2(rows.n / width / ROWS)))
        regions = partition(box, rows.states, depth, 1 / lengths)
        self.cells = Cells(regions, domain.actions, np.ones((regions.count, width)))
        self.index = self.cells(rows)
        self.counts = self.sums(self.index, np.ones(rows.n))
        # An action that is worth just its known reward would make all other noise look large.
        if (varies := self.sums(self.index, rows.targets != 0).any(axis=0)).any():
            self.counts *= varies
        points = KernelFeatures(box, Gaussian(lengthscale=tuple(lengths)), rows.states).embed(
            rows.states
        )
        self.near = _neighbours(
            points, self.index // width, regions.count, min(3 * box.dim + 3, 16)
        )

    def sums(self, index: Array, values: Array) -> Array:
        weights = self.cells.weights
        return np.bincount(index, values, weights.size).reshape(weights.shape)

    @property
    def jumps(self) -> bool:
        return bool(self.cells.weights.min() < 1)

    def unweigh(self) -> None:
        self.cells = replace(self.cells, weights=np.ones_like(self.cells.weights))

    def reweigh(self, rows: Fitted) -> None:
        """Where the targets nearby lie far below the fit, weigh by 1/(their mean square residual).

        A cell's own rows play no part, so the weights bias nothing: a rare event keeps its weight
        and counts as noise, while the rows along a jump mark each other. Targets above the fit keep
        theirs too, since a prize has to spread.
        """
        residuals, counts, others = rows.targets - rows.values, self.counts, self.near[1:]
        residuals -= np.median(residuals)
        below = 2 * self.sums(rows.cells, np.minimum(residuals, 0) ** 2)
        nearby = below[others].sum(axis=0) / np.maximum(counts[others].sum(axis=0), 1) + 1e-300
        usual = float(np.median(nearby[counts > 0]))
        spread = SPREAD * np.subtract(*np.quantile(rows.targets, [0.99, 0.25]))
        for _ in range(5):  # the usual mean square is that of the cells which keep their weight
            weights = np.minimum(max(LARGE**2 * usual, spread**2), nearby) / nearby
            shares = weights**2 / np.sum(weights**2 * counts)
            usual = max(usual, float(np.sum(shares * below)))
        self.noise = math.sqrt(max(usual, np.sum(shares * self.sums(rows.cells, residuals**2))))
        weights[counts == 0] = 1
        self.cells = replace(
            self.cells, weights=weights if weights.min() < JUMP else 0 * weights + 1
        )

    def limiter(self, rows: Fitted, freedom: float, *, wary: bool) -> Limiter | None:
        """The range of the means nearby, in each cell whose rows that fits clearly better.

        If it is `wary`, it also keeps a policy from the edge of a jump, whose place is unsure.
        """
        (index, targets, values), counts = rows, self.counts
        means = self.sums(index, targets) / np.maximum(counts, 1)
        noise = self.noise * max(0, 1 - CELLS_EACH * freedom / counts.size)
        margin = noise / np.sqrt(np.maximum(counts, 1))
        low = np.where(counts, means - margin, np.inf)[self.near].min(axis=0)
        high = np.where(counts, means + margin, -np.inf)[self.near].max(axis=0)
        if isinstance(self.cells.space, Box):  # Q varies within a bin of actions too
            low[:], high[:] = low.min(axis=1, keepdims=True), high.max(axis=1, keepdims=True)
        # The fit passes over rows of little weight, so their own mean has to keep a policy out.
        # Mere noise, however large, lies on both sides of the fit.
        excess, size = (
            self.sums(index, each) for each in (values - targets, abs(values - targets))
        )
        around = excess[self.near].sum(axis=0)
        edge = (self.cells.weights < SLIGHT) & (around > ONE_SIDED * size[self.near].sum(axis=0))
        high = np.where(edge & (excess > FAR * self.noise * counts), means, high)
        low = np.minimum(low, high)
        clipped = np.clip(values, low.take(index), high.take(index))
        before, after = (self.sums(index, (targets - each) ** 2) for each in (values, clipped))
        applies = before > (1 + GAIN) * after + (SURE * noise) ** 2
        low, high = np.where(applies, low, -np.inf), np.where(applies, high, np.inf)
        if wary:  # as if each cell at the edge had one more row, as bad as those around it
            risk = around / np.maximum(counts[self.near].sum(axis=0), 1) / (counts + 1)
            risky = edge & (counts > 0) & (risk > self.noise)
            high = np.where(risky, np.minimum(high, means - risk), high)
            low, applies = np.minimum(low, high), applies | risky
        return Limiter(self.cells.regions, low, high) if applies.any() else None

    def floored(self, limiter: Limiter | None, targets: Array) -> Limiter | None:
        """If many targets of a class share its lowest value, its means lie just above that.

        So an option that may still pay is worth more than one that is given up for nothing.
        """
        taken, floors = self.index % self.counts.shape[1], np.full(self.counts.shape[1], -np.inf)
        for each in np.unique(taken):
            own = targets[taken == each]
            if np.count_nonzero(own == own.min()) > max(_ATOM * len(own), 1):
                floors[each] = own.min() + 1e-9 * np.ptp(own)
        if not np.isfinite(floors).any():
            return limiter
        box = self.cells.regions.box
        if limiter is None:
            whole = Regions(box, np.empty((0, box.dim)), np.empty(0))
            return Limiter(whole, floors[None], np.full((1, len(floors)), np.inf))
        low, high = (np.maximum(bound, floors) for bound in (limiter.low, limiter.high))
        return replace(limiter, low=low, high=high)


def _neighbours(points: Array, regions: Array, count: int, wanted: int) -> Array:
    """(wanted, count): each region itself, then those with the nearest centroids."""
    centroids = np.column_stack([group_means(regions, axis, count) for axis in points.T])
    filled = np.unique(regions)
    ranks = np.arange(min(wanted, len(filled))) + 1
    near = np.tile(np.arange(count), (len(ranks), 1))
    near[:, filled] = filled[KDTree(centroids[filled]).query(centroids[filled], ranks)[1].T]
    return near
