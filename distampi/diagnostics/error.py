"""The likely size of ‖Q − Q*‖∞. Along a rollout the residuals add up to Q^π − Q."""

import math

import numpy as np

from distampi.bellman.policy import Policy
from distampi.core.batch import Batch
from distampi.core.spaces import Array
from distampi.diagnostics.draws import Sampler
from distampi.diagnostics.residual import FINALISTS, Peaks


def beyond_noise(means: Array, errors: Array) -> float:
    """The part of the means' mean square that their own noise clearly does not explain."""
    noise = float(np.mean(errors**2))
    return max(float(np.mean(means**2)) - noise * (1 + 2 * math.sqrt(2 / len(means))), 0.0)


def likely_error(
    sampler: Sampler,
    policy: Policy,
    peaks: Peaks,
    anywhere: Batch,
    *,
    steps: int,
    budget: float,
    noise: float,
    offset_noise: float,
) -> float:
    """From the first residual of each rollout, and the sum of the later ones.

    The first is measured well and the sum badly. So the sum's mean over the starts, and each
    start's own part of it, count only as far as they stand out from their noise. What cannot be
    seen of the mean is taken from the `offset_noise` that the solver's samples are known to leave.
    `noise` is the variance of one step over the mean square residual.
    """
    gamma, residuals = sampler.source.domain.gamma, peaks.residuals[0]
    top, wanted = np.argsort(-np.abs(residuals))[:FINALISTS], 2 + noise / (1 - gamma**2)
    others = int(np.clip(budget / steps / wanted, FINALISTS, anywhere.n))
    starts = Batch.joined([peaks.pairs.at(top), anywhere.at(slice(others))])
    repeats = min(max(budget / steps / starts.n, 4 if noise > 1e-9 else 2), 100 * wanted)
    found, first = (
        sampler.means(policy, starts, repeats, sets=4, steps=steps),
        np.pad(residuals[top], (0, others)),
    )
    sums, errors = found.of(1, 1, 0)
    gain = 1 / (1 - float(found.means[:, 2].mean()))  # what is cut off is like the rest
    later, errors = gain * (sums - policy.at(*starts[:2]) - first), gain * errors
    seen, noise = float(later.mean()), float(np.mean(errors**2))
    unsure = noise / len(later)
    prior = max(offset_noise**2, seen**2 - 4 * unsure)
    trust = prior / (prior + unsure) if unsure else 1.0
    spread = beyond_noise(later - seen, errors)
    own = (later - seen) * (spread / (spread + noise) if noise else 1.0)
    hidden = 0.8 * math.sqrt(trust * unsure)  # the mean size of a normal error
    return float(np.abs(first + trust * seen + own).max()) + hidden
