"""A bounded sample of one-step transitions that the head keeps, and what it shows of the noise."""

from functools import cache, cached_property

import numpy as np

from distampi.batch import Batch
from distampi.bellman.regions import Ceiling
from distampi.data.simulated import Simulated
from distampi.data.source import Source, generator
from distampi.tuning import rules
from distampi.tuning.ceiling import ceiling, moves
from distampi.tuning.costs import action_count
from distampi.tuning.search import Search

#: The rows that are simulated twice, to tell noise from what the basis misses.
TWINS = 1024
#: Moves are nearly certain if less than this share of their variance is noise.
_CERTAIN = 0.25


def sketch_size(source: Source, n: int) -> int:
    domain = source.domain
    wanted = 4096 * min(1 + rules.kernel_axes(domain), 5) * max(1, action_count(domain) / 4)
    return int(min(n, wanted, 65536))


class Sketcher:
    def __init__(self, source: Source, n: int, seed: int) -> None:
        self._source, self._domain, self._seed = source, source.domain, seed
        self._rng = generator(seed, "sketch")
        self.sketch, self.tally = source.transitions(sketch_size(source, n), self._rng)
        self._search = Search(self._domain, self.sketch)
        self._twins = self._again(slice(TWINS))
        self._ceiling = cache(self._new_ceiling)

    def _again(self, rows: slice) -> Batch | None:
        """These rows of the sketch, simulated once more. A log cannot do that."""
        if not isinstance(self._source, Simulated):
            return None
        twins, tally = self._source.follow(self.sketch.at(rows), self._rng)
        self.tally += tally
        return twins

    def _repeats(self) -> bool:
        """Whether all rows come out the same twice. A rare event must not pass for the rule."""

        def same(twins: Batch | None, rows: slice) -> bool:
            return twins is not None and all(
                np.array_equal(twins[k], self.sketch[k][rows]) for k in range(2, 5)
            )

        rest = slice(TWINS, None)
        first = self.sketch.n > 2 * TWINS and same(self._twins, slice(TWINS))
        return first and same(self._again(rest), rest)

    @cached_property
    def _unexplained(self) -> float:
        """The share of the moves' variance that is noise, or in a log that a smooth fit leaves."""
        sketch, box = self.sketch, self._domain.states
        direction = np.random.default_rng(0).uniform(0.5, 1, box.dim)
        move = moves(box, sketch) @ direction
        if sketch.n < 256 or not np.ptp(move):
            return 1.0
        if self._twins:
            noise = np.var(move[:TWINS] - moves(box, self._twins) @ direction) / 2
        else:
            noise = self._search.trial(rules.kernel(None, self._domain), move).error
        return float(noise / move.var())

    def ceiling(self, bonus: float, highest: float) -> Ceiling | None:
        """There is none if a reward as high as `highest` shows that the sample lacks a prize."""
        rewards = self.sketch.rewards
        complete = self._source.rows or highest <= rewards.max() + np.ptp(rewards) / 4
        return self._ceiling(bonus) if complete else None

    def _new_ceiling(self, bonus: float) -> Ceiling | None:
        if self._unexplained >= _CERTAIN:
            return None
        sample, twins = self.sketch, self._twins
        if self._source.rows:  # its rows cost nothing
            sample = self._source.pilot(self._source.rows, generator(self._seed, "ceiling"))
        noisy = not (twins and np.array_equal(twins.rewards, sample.rewards[:TWINS]))
        return ceiling(self._domain, sample, bonus, noisy=noisy)
