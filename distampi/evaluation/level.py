"""A regression on the constant alone, which the default ends with.

The discount multiplies noise in the level of Q by 1/(1 − γ), and only samples where the policy
goes inform that level. Few of τ's do. Every step of a long rollout does.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from distampi.batch import Batch, Samples
from distampi.evaluation.rollout import Regression
from distampi.rkhs.basis import Basis, Fit, inner
from distampi.rkhs.function import QFunction


class Level(Regression):
    """Shift Q so that it matches its own m-step targets on average. No episode may end."""

    gamma: float

    def fit(
        self, basis: Basis, samples: Samples, start: QFunction, probes: Batch, *, centred: bool
    ) -> Fit:
        mean, square = (total / samples.n for total in samples.sum(_gap_sums, start))
        noise, gain = math.sqrt(max(square - mean**2, 0)), 1 / (1 - self.gamma**self.horizon)
        shifted = replace(start, offset=start.offset + gain * mean)
        return Fit(shifted, noise, gain * noise / math.sqrt(samples.n))


def _gap_sums(batches: Iterable[Batch], q: QFunction) -> tuple[float, float]:
    total = squares = 0.0
    for batch in batches:
        gaps = batch.targets - q(batch.states, batch.actions)
        total, squares = total + float(gaps.sum()), squares + inner(gaps, gaps)
    return total, squares
