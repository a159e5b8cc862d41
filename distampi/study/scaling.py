"""How a run's settings must grow with n if the error is to keep falling at the theory's rate."""

import math

import numpy as np

from distampi.core.spaces import Domain
from distampi.method import AMPI, PaperRidge
from distampi.rkhs.grid import Grid
from distampi.rkhs.nystrom import Nystrom
from distampi.tuning import rules

#: About how often the m = ∞ evaluations go through their samples.
_FIXED_POINT_PASSES = 8
#: Stands in for K where no discount gives one.
_UNDISCOUNTED = 30


def exponent(method: AMPI, domain: Domain) -> float:
    """α/(2α + d) of equation 12, with α = ν + d/2. It is ½ for the Gaussian kernel."""
    dim = rules.kernel_axes(domain)
    return 0.5 - dim / (4 * (rules.kernel(method.kernel, domain).smoothness + dim))


def iterations(method: AMPI, domain: Domain, margin: float) -> int:
    """The least K at which γᴷ is `margin` times below (log n / n)^(α/(2α + d))."""
    if not domain.criterion.discounted:
        return 1 if domain.horizon else _UNDISCOUNTED
    decay = math.log(margin) + exponent(method, domain) * math.log(
        method.size / math.log(method.size)
    )
    return max(1, math.ceil(decay / -math.log(domain.gamma)))


def _centers(method: AMPI, domain: Domain) -> int:
    """In proportion to the effective dimension, n^(d/(2α + d)), and with no ceiling."""
    grown = 24 * domain.states.dim * method.size ** (1 - 2 * exponent(method, domain))
    return int(max(rules.centers(domain, method.size), min(grown, method.size / 2)))


def following(method: AMPI, domain: Domain, margin: float) -> AMPI:
    """Fill in what a literal run leaves out and would not otherwise grow enough.

    A grid's cells and both solvers' tolerances follow n already, and the default scheme decides
    its own sizes as it runs.
    """
    if not method.literal:
        return method
    method = method.replace(iterations=method.iterations or iterations(method, domain, margin))
    if method.basis and method.basis.centers:
        return method
    if not rules.completed(method, domain).basis.regular:
        basis = method.basis or Nystrom()
        return method.replace(basis=basis.replace(centers=_centers(method, domain)))
    return method


def held_back(method: AMPI, domain: Domain) -> list[str]:
    """The given settings that fall short of what this n calls for."""
    basis, used = method.basis, rules.completed(method, domain)
    m = used.evaluation.horizon
    backups = (method.iterations or math.inf) * (m if m < math.inf else 1)
    short = {
        "iterations": method.literal and backups < iterations(method, domain, 1),
        "ridge": isinstance(method.ridge, float)
        and method.ridge
        > PaperRidge()(method.size, used.kernel.smoothness, rules.kernel_axes(domain)),
        "basis.tolerance": (getattr(basis, "tolerance", None) or 0) > 1,
    }
    if basis and basis.centers:
        short["basis.centers"] = basis.count < _centers(method, domain)
    if isinstance(basis, Grid) and basis.cells:
        free = rules.completed(method.replace(basis=Grid()), domain).basis
        assert isinstance(free, Grid)
        short["basis.cells"] = bool(np.any(np.less(basis.cells, free.cells or 0)))
    return [name for name, is_short in short.items() if is_short]


def cost(method: AMPI, domain: Domain, step_seconds: float) -> float:
    """The order of a run's core seconds."""
    used, count = rules.completed(method, domain), iterations(method, domain, 10.0)
    count, horizon = method.iterations or count, used.evaluation.horizon
    fitting = used.basis.seconds(domain, method.size)
    if horizon == math.inf:
        horizon, fitting = 1, fitting * _FIXED_POINT_PASSES
    return count * (method.size * horizon * step_seconds + fitting)
