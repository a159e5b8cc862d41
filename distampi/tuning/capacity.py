"""Refusing a basis or an n that would not fit, before anything is built."""

import math

import numpy as np

from distampi.core.errors import TooLargeError
from distampi.core.spaces import Domain
from distampi.data.source import Law
from distampi.evaluation import Falkon
from distampi.evaluation.fixed_point import DEPTH
from distampi.method import Settings
from distampi.rkhs import devices
from distampi.rkhs.actions import OneHot
from distampi.rkhs.basis import Basis
from distampi.rkhs.grid import Grid
from distampi.runtime.pool import Pool
from distampi.system import machine
from distampi.tuning.building import pilot_blocks, split_kernel
from distampi.tuning.rules import kernel_axes

_LONGEST_AXIS = 4096


def _check_grid(spec: Grid, domain: Domain) -> None:
    cells, needed = np.atleast_1d(spec.cells or 0), spec.memory(domain, machine.cores())
    too_long = len(cells) > 1 and cells.max() > _LONGEST_AXIS
    if needed > (free := machine.free_memory()) or too_long:
        shrink = min(
            (free / needed) ** (1 / len(cells)), _LONGEST_AXIS / cells.max() if too_long else 1
        )
        fewer = np.maximum(0.9 * shrink * cells, 1).astype(int).tolist()
        raise TooLargeError(
            f"A grid of {' × '.join(map(str, cells))} cells is too large: it needs "
            f"{machine.size(needed)} of memory, of which {machine.size(free)} are free, and one of "
            f"several axes may have {_LONGEST_AXIS} cells. Use Nystrom; or a larger ridge, a "
            f"smoother kernel, or Grid(cells={fewer})."
        )


def check_memory(method: Settings, source: Law, device: devices.Device | None = None) -> None:
    """Refuse a basis that the head cannot hold. It is quick, so it runs before all else."""
    spec, domain = method.basis, source.domain
    if isinstance(spec, Grid):
        _check_grid(spec, domain)
        return
    _, actions = split_kernel(method.kernel, domain, spec.action_centers or 0)
    finite = isinstance(actions, OneHot)
    grams = actions.size if finite and not source.shared else 1
    blocks = pilot_blocks(device or devices.active())
    matrices = (2 if finite else 5) + grams + (grams + 1) * min(blocks, machine.cores())
    vectors = actions.size * (16 + 4 * machine.cores())
    if not method.evaluation.one_pass:
        vectors += 6 * DEPTH * actions.size + 24 * actions.size**2 // spec.count
    if isinstance(method.evaluation, Falkon):
        vectors += 4 * method.n * (domain.states.dim + 2) // spec.count
    free = machine.free_memory()
    needed = 8 * spec.count * (matrices * spec.count + vectors)
    if needed > free:
        most = (math.sqrt(vectors**2 + matrices * free / 2) - vectors) / (2 * matrices)
        raise TooLargeError(
            f"{spec.count:,} centres need {machine.size(needed)} of memory here, and "
            f"{machine.size(free)} are free. Up to {int(0.95 * most):,} centres would fit."
        )


def row_bytes(domain: Domain, *, relabelled: bool) -> int:
    """What a worker keeps of one sample. To give it new targets, it keeps the whole transition."""
    return 8 * (kernel_axes(domain) + 3 + (domain.states.dim + 2) * relabelled)


def check_capacity(method: Settings, basis: Basis, domain: Domain, pool: Pool) -> None:
    """Refuse an n whose batches the workers cannot hold, in memory and on disk together."""
    several_passes = not method.evaluation.one_pass
    if basis.one_pass and not several_passes:
        return
    row = row_bytes(domain, relabelled=several_passes or not method.literal)
    row += 8 * basis.actions.size * several_passes
    if method.n * row > (room := pool.capacity()):
        raise TooLargeError(
            f"n = {method.n:,} needs {machine.size(method.n * row)} for its batches, and the "
            f"workers have {machine.size(room)} of memory and disk for them. Up to "
            f"n = {room // row:,} would fit; or add nodes, or set `spill` to a larger disk."
        )
