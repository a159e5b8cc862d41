"""The noise of rollouts, in which each row has numbers of its own.

Rollouts that are to be compared then meet the same luck, whichever of them end, and the rows of a
sample can be spread evenly over the states and the noise together.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distampi.core.spaces import Array
from distampi.sampling.generator import RowGenerator

#: The most numbers of one step that are a row's own, and the most axes of a Sobol point.
MOST_COLUMNS, MOST_AXES = 128, 32
#: The rows of a trial: a prime, which no other axis of a draw is likely to equal.
TRIAL_ROWS = 127
#: Fewer rows than this might be taken for another axis of a draw.
_FEWEST_ROWS = 16
_BITS = 30


class Draws(NamedTuple):
    """How a simulator's step uses its generator."""

    #: The numbers that it draws for each row.
    width: int = 0
    #: Whether it draws others too, which a change in the number of rows would shift.
    others: bool = True


class _Trial(RowGenerator):
    """A draw without a row for each state repeats one number, so that its size shifts nothing."""

    others = False

    def take(self, shape: tuple[int, ...]) -> Array | None:
        if (found := super().take(shape)) is not None:
            return found
        self.others = True
        return np.full(shape, np.random.Generator.random(self)) if math.prod(shape) > 1 else None


def draws_of(step: Callable[..., Array]) -> Draws | None:
    """`step(rng)` gives `TRIAL_ROWS` rows. None if some change with the numbers of the others.

    A row that used two numbers of one column would be biased, since those are not independent.
    """
    rng = np.random.default_rng(0)
    first, second = rng.random((2, MOST_COLUMNS, TRIAL_ROWS))
    same = rng.random(TRIAL_ROWS) < 0.5
    trials = [_Trial(np.random.SFC64(0), u) for u in (first, np.where(same, first, second))]
    before = step(trials[0])
    if trials[0].used and not np.allclose(before[same], step(trials[1])[same], 1e-9, 0):
        return None
    untouched = trials[0].bit_generator.random_raw() == np.random.SFC64(0).random_raw()
    return Draws(max(trial.used for trial in trials), trials[0].others or not untouched)


def sobol(axes: int, start: int, n: int, scramble: np.random.Generator) -> Array:
    """(axes, n): the points from `start` on of a randomly scrambled Sobol sequence.

    Each is uniform, and the axes are independent.
    """
    from scipy.stats import qmc  # slow to import, and only a solve needs it

    engine = qmc.Sobol(axes, bits=_BITS, rng=scramble)
    first = (engine.fast_forward(start) if start else engine).random(1)
    points = np.vstack([first, engine.random(n - 1)]).T  # in one call, n must be a power of two
    return points + scramble.uniform(2.0**-50, 2.0**-_BITS - 2.0**-50, (axes, 1))


class Noise:
    """For n rollouts. `leading` is (k, n): their first numbers. The rest are independent."""

    def __init__(
        self, draws: Draws, n: int, rng: np.random.Generator, leading: Array | None = None
    ) -> None:
        self.draws, self.n, self._rng = draws, n, rng
        self._leading = np.empty((0, n)) if leading is None else leading
        self._bits = np.random.SFC64(rng.integers(2**63))

    def next(self, places: Array) -> np.random.Generator:
        """The generator of one more step, of the rollouts at these places."""
        width, rng = self.draws.width, self._rng
        bits = np.random.SFC64(rng.integers(2**63)) if self.draws.others else self._bits
        given, self._leading = self._leading[:width], self._leading[width:]
        if missing := width - len(given):
            given = np.vstack([given, np.maximum(rng.random((missing, self.n)), 2.0**-54)])
        if not width or len(places) < _FEWEST_ROWS:
            return np.random.Generator(bits)
        return RowGenerator(bits, given if len(places) == self.n else given.take(places, axis=1))
