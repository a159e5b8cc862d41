"""Rough costs of one iteration in each basis, on one core. They only need to rank the two."""

import math

import numpy as np

from distampi.rkhs.grid import Grid
from distampi.rkhs.nystrom import Nystrom
from distampi.spaces import Box, Domain

#: A grid that needs more than this is used only when it is asked for.
AUTOMATIC_GRID_BYTES = 2**30


def action_count(domain: Domain) -> int:
    return 1 if isinstance(domain.actions, Box) else domain.actions.n


def _nodes(grid: Grid, domain: Domain) -> float:
    return action_count(domain) * math.prod(float(c + 3) for c in np.atleast_1d(grid.cells or 0))


def grid_bytes(grid: Grid, domain: Domain, threads: int = 2) -> float:
    """Each thread's moments, their sums, and the FFTs."""
    dim = domain.states.dim
    return 8 * _nodes(grid, domain) * ((threads + 3) * 8 * 7 ** (dim - 1) + 8 * 2**dim + 20)


def grid_seconds(grid: Grid, domain: Domain, n: int) -> float:
    dim = domain.states.dim
    return 1e-9 * (n * (15, 30, 200)[dim - 1] + _nodes(grid, domain) * (1000, 3000, 6000)[dim - 1])


def nystrom_seconds(nystrom: Nystrom, domain: Domain, n: int) -> float:
    """Four passes, and the head's triangular solves."""
    return 1e-9 * (n * (100 + nystrom.count) + 6 * nystrom.count**2)
