"""Equation 8: kernel ridge regression by preconditioned conjugate gradients, as in FALKON."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distampi.batch import Samples
from distampi.errors import DivergenceError
from distampi.rkhs.basis import Basis, Equations
from distampi.rkhs.function import QFunction
from distampi.spaces import Array

#: How far one run of the recurrence may shrink the residual before it is computed afresh.
_TRUSTED_DROP = 1e-4
#: The share of Q below which float64 resolves nothing.
RESOLUTION = 1e-11
RESTARTS = 10


class Fit(NamedTuple):
    """The next Q, with the root mean square of the noise, and of the error that it causes."""

    q: QFunction
    noise: float
    statistical_error: float


def statistical_error(basis: Basis, variance: float, n: int) -> float:
    return math.sqrt(max(variance, 0.0) * min(basis.dimension / n, 1.0))


def inner(a: Array, b: Array) -> float:
    return float(np.einsum("i,i->", a.ravel(), b.ravel()))  # BLAS would wake its threads


@dataclass
class _Iterate:
    """The weights, and what the recurrence knows of their residuals."""

    weights: Array
    mean: float = 0.0
    mean_square: float = 0.0


def fit_ridge(basis: Basis, samples: Samples, start: QFunction, *, centred: bool) -> Fit:
    """Fit the samples' targets, from `start`, to `basis.tolerance` times the statistical error.

    With `centred`, Q gets a constant that is not penalised, so nothing shrinks towards zero.
    """
    equations = basis.equations(samples, centred=centred)
    iterate = _Iterate(basis.weights(start).copy())
    for _ in range(RESTARTS):
        outcome = _descend(basis, equations, iterate, samples.n)
        error = statistical_error(basis, iterate.mean_square, samples.n)
        if basis.rounding(iterate.weights) > basis.tolerance * error and basis.widen():
            continue
        if outcome == "solved":
            offset = equations.offset + (iterate.mean if centred else 0.0)
            noise = math.sqrt(max(iterate.mean_square, 0.0))
            return Fit(basis.function(iterate.weights, offset), noise, error)
        if outcome == "slow":
            basis.sharpen(samples)
    raise DivergenceError(
        f"The ridge regression with λ = {basis.ridge:.3g} could not be solved to its tolerance. "
        "Use a larger ridge, a shorter length scale or a rougher kernel."
    )


def _descend(basis: Basis, equations: Equations, at: _Iterate, n: int) -> str:
    """Run conjugate gradients from a fresh residual. They end "solved", "stale" or "slow".

    rᵀ(C + λP)⁻¹r is the squared error of the weights in a norm that bounds Q's in L²(τ).
    """
    gradient, at.mean, at.mean_square = equations.residual(at.weights)
    if not math.isfinite(at.mean_square):
        raise DivergenceError("The targets overflowed. Scale the rewards down.")
    pull = basis.ridge * basis.penalty(at.weights)
    objective = at.mean_square + inner(at.weights, pull)
    residual = gradient - pull
    direction = step = basis.precondition(residual)
    first = size = inner(residual, step)
    floor = RESOLUTION * math.sqrt(abs(inner(at.weights, pull)) / basis.ridge + equations.offset**2)
    shortest = 1.0
    for count in range(basis.patience):
        goal = max(basis.tolerance * statistical_error(basis, at.mean_square, n), floor)
        if size < _TRUSTED_DROP**2 * first:
            return "stale"
        if size <= goal**2:
            if count and basis.tolerance >= 0.01:  # one more step is free: it needs no pass
                at.weights += shortest * step
            return "solved"
        product, mean, penalty = equations.product(direction)
        pull_change = basis.ridge * penalty
        product = product + pull_change
        curvature = inner(direction, product)
        if curvature <= 0:  # only rounding is left in this direction
            return "slow"
        length = size / curvature
        shortest = min(shortest, length)
        at.weights += length * direction
        pull += length * pull_change
        residual -= length * product
        objective -= length * size
        at.mean -= length * mean
        at.mean_square = objective - inner(at.weights, pull)
        step = basis.precondition(residual)
        size, previous = inner(residual, step), size
        direction = step + size / previous * direction
    return "slow"
