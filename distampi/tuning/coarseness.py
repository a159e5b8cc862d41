"""Settings for a Q that has more detail than any basis within reach can show."""

import math
from typing import Any

import numpy as np

from distampi.batch import Batch
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import with_targets
from distampi.data.source import Source
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.kernels import Gaussian
from distampi.rkhs.nystrom import Nystrom
from distampi.spaces import Array, Domain
from distampi.tuning import rules
from distampi.tuning.costs import action_count

_SAMPLES_EACH = 8
#: A rollout should cross so many times the distance from a state to its nearest centre.
_CROSSINGS = 12


def misses_much(noise: float, values: Array) -> bool:
    """Whether a fit's residuals are large beside the spread of these values of Q."""
    return bool(noise > 0.005 * values.std())


def centers(source: Source, n: int) -> int:
    """As many as the samples can pin down. A log may hold noise too, which supports fewer."""
    domain, times = source.domain, 1 if source.rows else 4
    pinned = n / _SAMPLES_EACH / max(action_count(domain), 3)
    return int(max(2, min(times * rules.centers(domain, n), pinned, rules.MOST_CENTERS)))


def steps_across(sketch: Batch, domain: Domain, count: int) -> int:
    """The m at which a typical rollout has moved far enough for `count` centres to tell."""
    embed = KernelFeatures(domain.states, Gaussian(lengthscale=1), sketch.states).embed
    here, there = embed(sketch.states), embed(sketch.next_states)
    stride = float(np.median(np.linalg.norm(there - here, axis=1)))
    others = here[: min(count, sketch.n // 2)]
    gaps = [np.square(others - point).sum(axis=1).min() for point in here[len(others) :][-128:]]
    return round(min(_CROSSINGS * math.sqrt(np.median(gaps)) / (stride or 1e-9), 1e6))


def where_missed(
    basis: Any, sketch: Batch, policy: Policy, source: Source, rng: np.random.Generator
) -> Array | None:
    """Centres among the sketch's states, each drawn in proportion to its Bellman residual."""
    if (
        not (isinstance(basis, Nystrom) and isinstance(basis.centers, int))
        or basis.count > sketch.n
    ):
        return None
    targets = with_targets(sketch, policy, source.feasible).targets
    missed = np.abs(targets - policy.q(sketch.states, sketch.actions))
    race = rng.exponential(size=sketch.n) / (missed + 0.3 * missed.mean() + 1e-300)
    return sketch.states[np.argsort(race)[: basis.count]]
