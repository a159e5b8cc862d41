"""Conjugate gradients for (C + λP)·w = b, as in FALKON, stopped by the statistical error."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from distampi.core.errors import DivergenceError
from distampi.core.spaces import Array
from distampi.rkhs.basis import RESOLUTION, Basis, inner, statistical_error

#: How far one run of the recurrence may shrink the residual before it is computed afresh.
_TRUSTED_DROP = 1e-4
#: The steps after which the preconditioner counts as too poor.
_PATIENCE = 25
#: A step that is not checked is taken to leave so many times more of the squared error.
_CAUTION = 2.0
#: The share of Q that rounding may leave unresolved, where the system is nearly singular.
_STUCK = 1e-6


class Residual(NamedTuple):
    """The residuals e = y − Φw of one pass, summed up."""

    gradient: Array  #: Φᵀe/n
    mean: float
    mean_square: float


@dataclass
class Iterate:
    """The weights, and what the recurrence knows of them and of their residuals."""

    weights: Array
    mean: float = 0.0
    mean_square: float = 0.0
    energy: float = 0.0
    #: The squared error of the weights when the residual was last computed afresh.
    checked: float = math.inf


@dataclass
class Inverse:
    """What is known of a preconditioner that was built from the very pairs that every fit has."""

    #: Φᵀ1/n.
    means: Array
    #: The share of the squared error that a whole step was last seen to leave, with a margin.
    leaves: float = 1.0


def descend(
    basis: Basis,
    sweep: Callable[[Array, bool], Residual],
    precondition: Callable[[Array], Array],
    at: Iterate,
    n: int,
    offset: float,
    inverse: Inverse | None = None,
) -> Literal["solved", "stale", "slow"]:
    """Improve `at`, from a fresh residual. `sweep(w, False)` is a pass with zero targets.

    rᵀ(C + λP)⁻¹r is the squared error of the weights in a norm that bounds Q's in L²(τ).
    """
    gradient, at.mean, at.mean_square = sweep(at.weights, True)
    if not math.isfinite(at.mean_square):
        raise DivergenceError("The targets overflowed. Scale the rewards down.")
    pull = basis.ridge * basis.penalty(at.weights)
    at.energy = inner(at.weights, pull) / basis.ridge
    objective = at.mean_square + inner(at.weights, pull)
    residual = gradient - pull
    direction = step = precondition(residual)
    first = size = previous = inner(residual, step)
    stuck, at.checked, shortest = first > at.checked / 4, first, 1.0
    if (
        stuck
        and basis.features.precision == "float64"
        and first < _STUCK**2 * (at.energy + offset**2)
    ):
        return "solved"  # as far as float64 can tell
    if inverse and inverse.leaves < 1:  # the step is the solution, and needs no pass to check it
        weights = at.weights + step
        energy = inner(weights, basis.penalty(weights))
        left = objective - size - basis.ridge * energy
        if inverse.leaves * size < (basis.tolerance * statistical_error(basis, left, n)) ** 2:
            at.weights, at.energy, at.mean_square = weights, energy, left
            at.mean -= inner(inverse.means, step)
            return "solved"
    for count in range(_PATIENCE):
        at.energy = inner(at.weights, pull) / basis.ridge
        at.mean_square = objective - basis.ridge * at.energy
        floor = RESOLUTION * math.sqrt(abs(at.energy) + offset**2)
        if size < _TRUSTED_DROP**2 * first:
            return "stale"
        # One more step is free, since it needs no pass. It gains about as much as the last one.
        free = count and basis.tolerance >= 0.01
        left = size * min(_CAUTION * size / previous, 1) if free else size
        if left <= max(basis.tolerance * statistical_error(basis, at.mean_square, n), floor) ** 2:
            if free:
                at.weights += shortest * step
            return "solved"
        product, mean, _ = sweep(-direction, False)
        pull_change = basis.ridge * basis.penalty(direction)
        product = product + pull_change
        curvature = inner(direction, product)
        if curvature <= 0:  # only rounding is left in this direction
            break
        length = size / curvature
        shortest = min(shortest, length)
        at.weights += length * direction
        pull += length * pull_change
        residual -= length * product
        objective -= length * size
        at.mean -= length * mean
        step = precondition(residual)
        size, previous = inner(residual, step), size
        if inverse and not count:
            inverse.leaves = 10 * (abs(size) / previous + (length - 1) ** 2)
        direction = step + size / previous * direction
    return "slow"
