"""Inverse distribution functions. Each has the name and the parameters of NumPy's own method.

`u` holds numbers strictly between 0 and 1. None is returned for parameters that NumPy should deal
with itself, because they are invalid or extreme.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special

from distampi.core.spaces import Array
from distampi.system.compiling import compiled, reads, writes

#: Beyond this mean, the probability of one count is lost in rounding.
_LARGEST_COUNT = 1e7
#: Up to this standard deviation, the search for a count starts at the mean.
_NARROW = 16
#: The normal scores at which a slow quantile is tabulated. Doubles reach no further.
_SCORES = np.linspace(-8.3, 8.3, 513)


def _within(value: Any, low: float, high: float = 1e300) -> bool:
    return bool(np.all((value >= low) & (value <= high)))


def random(u: Array) -> Array:
    return u


def uniform(u: Array, low: Any = 0.0, high: Any = 1.0) -> Array | None:
    return low + (high - low) * u if _within(high - low, 0) else None


def standard_normal(u: Array) -> Array:
    return special.ndtri(u)


def normal(u: Array, loc: Any = 0.0, scale: Any = 1.0) -> Array | None:
    return loc + scale * special.ndtri(u) if _within(scale, 0) else None


def lognormal(u: Array, mean: Any = 0.0, sigma: Any = 1.0) -> Array | None:
    return np.exp(mean + sigma * special.ndtri(u)) if _within(sigma, 0) else None


def standard_exponential(u: Array) -> Array:
    return -np.log1p(-u)


def exponential(u: Array, scale: Any = 1.0) -> Array | None:
    return -scale * np.log1p(-u) if _within(scale, 0) else None


def gumbel(u: Array, loc: Any = 0.0, scale: Any = 1.0) -> Array | None:
    return loc - scale * np.log(-np.log(u)) if _within(scale, 0) else None


def logistic(u: Array, loc: Any = 0.0, scale: Any = 1.0) -> Array | None:
    return loc + scale * special.logit(u) if _within(scale, 0) else None


@lru_cache(64)
def _spline(*shapes: float) -> Callable[[Array], Array]:
    """Over the normal score: the log of a gamma's quantile, or the logit of a beta's."""
    from scipy.interpolate import CubicSpline

    below, above = special.ndtr(_SCORES), special.ndtr(-_SCORES)
    if len(shapes) == 1:
        tails = special.gammaincinv(*shapes, below), special.gammainccinv(*shapes, above)
        return CubicSpline(_SCORES, np.log(np.where(_SCORES < 0, *tails)))
    low, high = special.betaincinv(*shapes, below), special.betaincinv(*shapes[::-1], above)
    return CubicSpline(_SCORES, np.where(_SCORES < 0, special.logit(low), -special.logit(high)))


def _tabulated(*shapes: Any) -> bool:
    """Whether all rows share these shapes, and the far tails do not underflow."""
    return all(np.ndim(shape) == 0 and 0.2 <= shape <= 1e3 for shape in shapes)


def standard_gamma(u: Array, shape: Any) -> Array | None:
    if _tabulated(shape):
        return np.exp(_spline(float(shape))(special.ndtri(u)))
    return special.gammaincinv(shape, u) if _within(shape, 1e-3, 1e6) else None


def gamma(u: Array, shape: Any, scale: Any = 1.0) -> Array | None:
    found = standard_gamma(u, shape) if _within(scale, 0) else None
    return found if found is None else scale * found


def beta(u: Array, a: Any, b: Any) -> Array | None:
    if _tabulated(a, b) and min(a, b) >= 0.5:
        return special.expit(_spline(float(a), float(b))(special.ndtri(u)))
    return special.betaincinv(a, b, u) if _within(a, 0.01, 1e6) and _within(b, 0.01, 1e6) else None


@compiled(reads("f8", 1), reads("f8", 2), writes("i8", 1))
def _search(u: Array, laws: Array, out: Array) -> None:
    """Walk from a count k to the quantile, where P(k)/P(k − 1) = a + b/k.

    The columns of `laws` are k, P(k), P(≤ k), a and b. One row may serve all.
    """
    for i in range(len(u)):
        law = laws[i * (len(laws) > 1)]
        k, chance, total, a, b = law[0], law[1], law[2], law[3], law[4]
        while k > 0 and total - chance >= u[i] and chance > 0:
            total, chance, k = total - chance, chance / (a + b / k), k - 1
        while total < u[i] and chance > 1e-18:
            k += 1
            chance *= a + b / k
            total += chance
        out[i] = k


def _start(u: Array, mean: Any, variance: Any) -> Array:
    if np.max(variance) > _NARROW**2:
        mean = np.maximum(mean + np.sqrt(variance) * np.clip(special.ndtri(u), -3, 3), 0)
    return np.floor(mean)


def _counts(u: Array, *law: Any) -> Array:
    shape = u.shape if any(map(np.ndim, law)) else (1,)
    laws = np.stack([np.broadcast_to(column, shape).ravel() for column in law], axis=1, dtype=float)
    out = np.empty(u.size, np.int64)
    _search(u.ravel(), laws, out)
    return out.reshape(u.shape)


def poisson(u: Array, lam: Any = 1.0) -> Array | None:
    if not _within(lam, 0, _LARGEST_COUNT):
        return None
    if np.ndim(lam) and np.max(lam) < _NARROW:  # from 0, which needs no special function
        return _counts(u, 0, first := np.exp(-1.0 * lam), first, 0, lam)
    k = _start(u, lam, lam)
    chance = np.exp(special.xlogy(k, lam) - lam - special.gammaln(k + 1))
    return _counts(u, k, chance, special.pdtr(k, lam), 0, lam)


def binomial(u: Array, n: Any, p: Any) -> Array | None:
    if not (_within(n, 0, _LARGEST_COUNT) and _within(p, 0, 1) and n.dtype.kind in "iu"):
        return None
    n, flipped = n.astype(np.int64), p > 0.5  # count the rarer outcome, whose odds are finite
    u, p = np.where(flipped, 1 - u, u), np.minimum(p, 1 - p)
    k, odds = np.minimum(_start(u, n * p, n * p * (1 - p)), n), p / (1 - p)
    ways = -np.log1p(n) - special.betaln(k + 1, n - k + 1)
    chance = np.exp(ways + special.xlogy(k, p) + special.xlog1py(n - k, -p))
    found = np.minimum(_counts(u, k, chance, special.bdtr(k, n, p), -odds, (n + 1) * odds), n)
    return np.where(flipped, n - found, found)


QUANTILES = (
    *(random, uniform, standard_normal, normal, lognormal, standard_exponential, exponential),
    *(gumbel, logistic, standard_gamma, gamma, beta, poisson, binomial),
)
