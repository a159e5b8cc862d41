"""Choosing a kernel by its held-out error on a small sample.

The score is the marginal likelihood: the log loss of predicting each target from those before it.
It tells kernels apart with far fewer samples than a squared error does. One eigendecomposition
gives it for every λ, so a kernel costs one trial.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from distampi.core.batch import Batch
from distampi.core.spaces import Array, Box, Domain
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.kernels import Gaussian, Kernel, Matern
from distampi.system import budget
from distampi.tuning.designs import Designs

_RIDGES = np.geomspace(1e-12, 1, 49)
#: The range of length scales. An axis at the top is as good as ignored.
_SHORTEST, _LONGEST = 0.02, 32.0
_MOST_GROUPS, _MOST_TRIALS = 6, 48
#: A smaller gain in the loss than this is luck.
_MARGIN = 2.0
_BLIND = 1e9


class Trial(NamedTuple):
    kernel: Kernel
    #: Twice the held-out log loss, at the best λ.
    loss: float
    #: n·λ at the best λ: the noise's variance over the signal's.
    ratio: float
    #: The degrees of freedom for one action, at that λ.
    freedom: float
    #: The fit at that λ, as a function of points.
    fit: Callable[[Array], Array]


class Search:
    """Trials on the rows of one sample. Continuous actions count as further axes."""

    def __init__(self, domain: Domain, sample: Batch) -> None:
        box, actions = domain.states, domain.actions
        if isinstance(actions, Box):
            self._box = Box.of_axes(box.axes + actions.axes)
            self._points = np.hstack([sample.states, sample.actions])
            self._groups = [np.arange(sample.n)]
        else:
            self._box, self._points, index = box, sample.states, actions.index(sample.actions)
            counts, targets = np.bincount(index), sample.targets
            if len(targets) and (varies := np.bincount(index, targets != 0) > 0).any():
                counts *= varies  # an action that is worth just its known reward shows no kernel
            common = np.argsort(-counts, kind="stable")[
                : min(_MOST_GROUPS, np.count_nonzero(counts))
            ]
            self._groups = [np.flatnonzero(index == action) for action in common]
        self._n = sample.n
        self._designs: dict[Kernel, Designs] = {}
        self.size = max(2, min(24 * self._box.dim + 40, 200, len(self._groups[0]) // 4))

    def trial(self, kernel: Kernel, targets: Array, expected: float = 0.0) -> Trial:
        """`expected` is a similar kernel's ratio. If it is large enough, the quick way is tried."""
        budget.check()
        if kernel not in self._designs:
            features = KernelFeatures(self._box, kernel, self._points[: self.size])
            self._designs[kernel] = Designs(features, self._points, self._groups)
        designs = self._designs[kernel]
        if expected > 4 * designs.floor:
            found = self._trial(designs, targets, quick=True)
            if found.ratio > 2 * designs.floor:  # so the next λ down was tried too
                return found
        return self._trial(designs, targets, quick=False)

    def _trial(self, designs: Designs, targets: Array, *, quick: bool) -> Trial:
        kernel, y = designs.features.kernel, (targets - targets.mean()) / targets.std()
        seen, moments = designs.project(y, quick=quick)
        count, total = sum(map(len, self._groups)), sum(y[rows] @ y[rows] for rows in self._groups)
        ratios = self._n * _RIDGES[:, None]
        kept, explained = seen / (seen + ratios), moments**2 / (seen + ratios)
        freedom, least = kept.sum(axis=1), 1e-13 * total
        squares = np.maximum(total - (explained * (2 - kept)).sum(axis=1), least)
        errors = squares / count / np.maximum(1 - freedom / count, 1e-9) ** 2
        surprise = count * np.log(np.maximum(total - explained.sum(axis=1), least))
        losses = surprise + np.log1p(seen / ratios).sum(axis=1)
        # Where a few rare events make up the targets, each could get a bump of its own by luck.
        losses[:-1][freedom[:-1] > len(y) ** 2 / np.sum(y**4)] = np.inf
        losses[:-1][quick & (ratios[:-1, 0] < designs.floor)] = np.inf
        likeliest = int(losses.argmin())
        ratio = float(ratios[likeliest, 0])
        weights = designs.weights(moments / (seen + ratio), quick=quick)
        each = freedom[likeliest] / len(self._groups)
        # With every centre in use, what is left is detail that they cannot show. A rough kernel
        # finds it once it has more; the Gaussian never does.
        blind = (
            kernel.smoothness == math.inf and each > 0.6 * self.size and errors[likeliest] > 1e-8
        )
        loss = float(losses[likeliest]) + _BLIND * blind
        return Trial(kernel, loss, ratio, each, designs.features.evaluator(weights))

    def _slopes(self, evaluate: Callable[[Array], Array]) -> Array:
        """The mean squared slope along each axis of the unit cube."""
        some = self._points[-256:]
        steps = 0.01 * np.diag(self._box.width)
        return np.array([np.mean((evaluate(some + h) - evaluate(some - h)) ** 2) for h in steps])

    def improve(
        self, start: Kernel, targets: Array, *, scales: bool, orders: list[float], caution: float
    ) -> Trial:
        """A pattern search from `start`, over the length scales if asked, and these values of ν.

        A smoother kernel must gain `caution` more: it may miss what only a larger sample shows.
        """
        trials: dict[Kernel, Trial] = {}

        def attempt(kernel: Kernel, expected: float = 0.0) -> Trial:
            if kernel not in trials:
                trials[kernel] = self.trial(kernel, targets, expected)
            return trials[kernel]

        best, moved = attempt(start), True
        if orders and best.loss > _BLIND / 2:
            best = attempt(Matern(nu=2.5, lengthscale=start.lengthscale))
        moves = list(self._moves(best, scales, orders))
        while moved and len(trials) < _MOST_TRIALS:
            moved = False
            for move in range(len(moves)):
                while len(trials) < _MOST_TRIALS:  # go on for as long as this move pays
                    found = attempt(moves[move], best.ratio)
                    margin = max(_MARGIN, 0.05 * best.freedom)
                    if found.kernel.smoothness > best.kernel.smoothness:
                        margin += caution
                    if not found.loss < best.loss - margin:
                        break
                    best, moved = found, True
                    moves = list(self._moves(best, scales, orders))
                    self._keep(best.kernel, *moves)
        self._keep(best.kernel, *moves)
        return best

    def _keep(self, *kernels: Kernel) -> None:
        """The next search starts where this one ends, so it meets only those kernels again."""
        self._designs = {k: self._designs[k] for k in kernels if k in self._designs}

    def _moves(self, at: Trial, scales: bool, orders: list[float]) -> Iterator[Kernel]:
        """The neighbours of a kernel, the most promising first. Their number never changes."""
        lengths, nu = at.kernel.lengthscales(self._box.dim), at.kernel.smoothness
        if scales:
            if self._box.dim > 1:  # in proportion to the distance over which the fit changes
                slopes = self._slopes(at.fit)
                even = np.maximum(slopes / (slopes.max() or 1), 1e-6) ** -0.5
                yield scaled(at.kernel, even * lengths[slopes.argmax()])
            yield from (scaled(at.kernel, factor * lengths) for factor in (0.6, 1 / 0.6))
        if orders:
            for step in (1, -1):
                other = orders[int(np.clip(orders.index(nu) + step, 0, len(orders) - 1))]
                family = Gaussian() if other == math.inf else Matern(nu=other)
                if scales and other != nu:  # a smoother kernel reaches as far with a shorter one
                    yield scaled(family, lengths * 0.6**step)
                else:
                    yield family.replace(lengthscale=at.kernel.lengthscale)
        if scales and self._box.dim > 1:
            for axis in np.eye(self._box.dim):
                yield from (scaled(at.kernel, lengths * factor**axis) for factor in (2.5, 0.4))


def scaled(kernel: Kernel, lengths: Array) -> Kernel:
    """Not all length scales may be long: the fit would be the same, but would need a tiny λ."""
    root = math.sqrt(len(lengths))
    most = 0.3 * root if kernel.smoothness < 2 else max(1, 0.6 * root)
    lengths = np.clip(lengths * min(1, most / lengths.min()), _SHORTEST, _LONGEST)
    return kernel.replace(lengthscale=[float(f"{length:.2g}") for length in lengths])
