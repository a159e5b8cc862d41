"""Rules of thumb for the settings that were left out. They never look at rewards."""

import math

import numpy as np

from distampi.core.spaces import Box, Domain
from distampi.data.source import Law, generator
from distampi.evaluation import Evaluation, Rollout
from distampi.method import AMPI, PaperRidge, Settings, grid_obstacle
from distampi.rkhs.actions import action_count
from distampi.rkhs.grid import MOST_AXES, Grid
from distampi.rkhs.kernels import Kernel, Matern, needs_grid
from distampi.rkhs.nystrom import Nystrom

#: A grid that needs more bytes than this is used only when it is asked for.
_AUTOMATIC_GRID = 2**30
#: More centres than this are used only when they are asked for.
MOST_CENTERS = 4000
#: Stands in for an n that is left out.
_SOME = 8192
#: A grid's tolerance in the default, and in the literal algorithm.
_TOLERANCE, _LITERAL_TOLERANCE = 0.1, 0.005


def kernel_axes(domain: Domain) -> int:
    """The axes that the kernel spans: those of the states, then those of continuous actions."""
    return domain.states.dim + (domain.actions.dim if isinstance(domain.actions, Box) else 0)


def kernel(given: Kernel | None, domain: Domain) -> Kernel:
    """Matérn 5/2, with a length scale that keeps pace with the distance between two states."""
    chosen = (given or Matern()).completed()
    if chosen.lengthscale is None:
        return chosen.replace(lengthscale=round(0.3 * math.sqrt(kernel_axes(domain)), 3))
    scales = np.atleast_1d(chosen.lengthscale)
    if len(scales) == domain.states.dim > 1:  # given for the states only
        missing = kernel_axes(domain) - len(scales)
        chosen = chosen.replace(lengthscale=[*scales, *[0.5] * missing])
    chosen.lengthscales(kernel_axes(domain))
    return chosen


def evaluation(given: Evaluation | None) -> Evaluation:
    chosen = given or Rollout()
    return chosen.replace(steps=1) if getattr(chosen, "steps", 1) is None else chosen


def ridge(method: AMPI, domain: Domain, nu: float, n: int) -> float:
    if isinstance(method.ridge, PaperRidge):
        return method.ridge(n, nu, kernel_axes(domain))
    if method.ridge:
        return method.ridge
    # The fixed point of m = ∞ feels a penalty up to 1/(1 − γ)² times as much as one fit does.
    policy_iteration = evaluation(method.evaluation).horizon == math.inf
    return 0.1 / n * (1 / domain.criterion.length if policy_iteration else 1)


def centers(domain: Domain, n: int) -> int:
    """As many as n can support: the effective dimension grows like n^(d/(2α + d))."""
    dim = domain.states.dim
    wanted = 24 * dim * n ** (dim / (2 * dim + 5))
    return int(max(2, min(wanted, n / 2, MOST_CENTERS)))


def peak_density(source: Law) -> float:
    """The highest density of τ, relative to uniform pairs. A fit is that much sharper there."""
    domain = source.domain
    if (source.uniform and source.shared) or domain.states.dim > MOST_AXES:
        return 1.0
    box, states = domain.states, source.pilot(16384, generator(0, "density")).states
    counts = np.histogramdd(box.to_unit(states), (128, 24, 10)[box.dim - 1], [(0, 1)] * box.dim)[0]
    return float(counts.max() / counts.mean()) * (1 if source.shared else action_count(domain))


def completed(
    method: AMPI,
    domain: Domain,
    n: int | None = None,
    size: int | None = None,
    density: float = 1,
    reads: int = 1,
) -> Settings:
    """The method with every setting of the regression filled in. The faster basis is chosen.

    It is for fits to `n` samples, for which `size` centres would do, from a τ of this peak density.
    Q is read at so many points for each target, where there is an afterstate.
    """
    method = method if method.n else method.replace(n=_SOME)
    n, given, chosen = n or method.n or _SOME, method.basis, kernel(method.kernel, domain)
    penalty = ridge(method, domain, chosen.smoothness, n)
    basis: Nystrom | Grid = (given if isinstance(given, Nystrom) else Nystrom()).completed(
        domain, n, size or centers(domain, n), literal=method.literal
    )
    if not (isinstance(given, Nystrom) or grid_obstacle(method, domain)):
        grid = given or Grid()
        tolerance = grid.tolerance or (_LITERAL_TOLERANCE if method.literal else _TOLERANCE)
        grid = grid.replace(tolerance=tolerance).completed(domain, chosen, penalty, n, density)
        rows = n * max(1, reads // 4)
        faster = grid.seconds(domain, rows) < basis.seconds(domain, rows)
        if given or needs_grid(chosen) or (faster and grid.memory(domain) < _AUTOMATIC_GRID):
            basis = grid
    parts = {"evaluation": evaluation(method.evaluation), "kernel": chosen, "basis": basis}
    return Settings.of(method, domain, ridge=penalty, **parts)
