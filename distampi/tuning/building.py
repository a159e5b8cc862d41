"""From complete settings to a basis that is ready to fit, or to a refusal if it would not fit."""

import math
import warnings

import numpy as np

from distampi import machine
from distampi.compiling import INT, compiled, reads
from distampi.data.source import Fixed, Source, generator
from distampi.errors import SettingsError, TooLargeError
from distampi.evaluation import Falkon
from distampi.method import AMPI
from distampi.rkhs import devices
from distampi.rkhs.actions import ActionFeatures, ActionKernel, OneHot
from distampi.rkhs.basis import Basis, Precision
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.grid import Grid, GridBasis
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.nystrom import Nystrom, NystromBasis
from distampi.rkhs.preconditioner import share_groups
from distampi.rkhs.splines import SplineFeatures
from distampi.runtime.pool import Pool, Pooled
from distampi.spaces import Array, Box, Domain
from distampi.tuning import costs, rules
from distampi.tuning.rules import kernel_axes

#: The preconditioner's samples for each centre, and the most blocks that they are cut into.
_PILOT, _PILOT_BLOCKS = 6, 4
#: If they are all that a fit ever sees it takes so many times more, or up to so many products.
_RECURRING, _CHEAP_GRAM = 5, 10**11
_LONGEST_AXIS = 4096


def split_kernel(
    kernel: Kernel, domain: Domain, action_centers: int
) -> tuple[Kernel, ActionFeatures]:
    """The kernel over states, and the features of the actions."""
    if not isinstance(domain.actions, Box):
        return kernel, OneHot(domain.actions)
    of_states, of_actions = np.split(kernel.lengthscales(kernel_axes(domain)), [domain.states.dim])
    kernels = [kernel.replace(lengthscale=scale) for scale in of_actions]
    features = ActionKernel.build(domain.actions, kernels, action_centers)
    return kernel.replace(lengthscale=of_states), features


def zero_q(method: AMPI, domain: Domain) -> QFunction:
    """Q = 0, for use before there is a basis."""
    start = rules.completed(method, domain)
    assert start.kernel is not None
    kernel, actions = split_kernel(start.kernel, domain, getattr(start.basis, "action_centers", 0))
    features = KernelFeatures(domain.states, kernel, np.array([domain.states.low]))
    return QFunction(features, actions, np.zeros((actions.size, 1)))


def _check_grid(spec: Grid, domain: Domain) -> None:
    cells, needed = np.atleast_1d(spec.cells or 0), costs.grid_bytes(spec, domain, machine.cores())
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


def _pilot_blocks(device: devices.Device) -> int:
    """A GPU sums a Gram matrix in less time than a second one would take to travel."""
    return 1 if device == "cuda" else _PILOT_BLOCKS


def check_memory(method: AMPI, source: Source, device: devices.Device | None = None) -> None:
    """Refuse a basis that the head cannot hold. It is quick, so it runs before all else."""
    spec, domain = method.basis, source.domain
    if isinstance(spec, Grid):
        _check_grid(spec, domain)
        return
    assert isinstance(spec, Nystrom)
    assert method.kernel is not None
    assert isinstance(method.ridge, float)
    _, actions = split_kernel(method.kernel, domain, spec.action_centers or 0)
    factors = len(share_groups(actions.shares, method.ridge)) if source.shared else actions.size
    grams = 1 if source.shared else actions.size
    blocks = _pilot_blocks(device or devices.active())
    matrices = factors + 4 + (grams + 2) * min(blocks, machine.cores())
    vectors = actions.size * (16 + 4 * machine.cores())
    assert method.evaluation is not None
    if not method.evaluation.one_pass:
        vectors += 6 * 80 * actions.size + 24 * actions.size**2 // spec.count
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


def check_capacity(method: AMPI, basis: Basis, domain: Domain, pool: Pool) -> None:
    """Refuse an n whose batches the workers cannot hold, in memory and on disk together."""
    assert method.evaluation is not None
    several_passes = not method.evaluation.one_pass
    if basis.one_pass and not several_passes:
        return
    dim = domain.states.dim
    row = 8 * (kernel_axes(domain) + 3 + (dim + 1 + basis.actions.size) * several_passes)
    if method.n * row > (room := pool.capacity()):
        raise TooLargeError(
            f"n = {method.n:,} needs {machine.size(method.n * row)} for its batches, and the "
            f"workers have {machine.size(room)} of memory and disk for them. Up to "
            f"n = {room // row:,} would fit; or add nodes, or set `spill` to a larger disk."
        )


@compiled(reads("f8", 2), INT)
def farthest_first(axes: Array, count: int) -> Array:
    """Of the points in the columns of `axes`, pick in turn the one farthest from those picked."""
    picked, nearest = np.zeros(count, np.int64), np.full(axes.shape[1], np.inf)
    squares = np.empty(axes.shape[1])
    for turn in range(1, count):
        squares[:] = 0
        for axis in axes:
            last = axis[picked[turn - 1]]
            for i in range(len(axis)):
                squares[i] += (axis[i] - last) ** 2
        for i in range(len(squares)):
            nearest[i] = min(nearest[i], squares[i])
        picked[turn] = nearest.argmax()
    return picked


def _centers(spec: Nystrom, kernel: Kernel, source: Source, seed: int) -> Array:
    if isinstance(spec.centers, int):
        if source.uniform:
            return source.pilot(spec.centers, generator(seed, "centers")).states
        candidates = (32 if source.rows else 8) * spec.centers
        # Random states clump. Thinning them out also covers the rare ones, as a sup norm needs.
        states = source.pilot(candidates, generator(seed, "centers")).states
        points = KernelFeatures(source.domain.states, kernel, states).embed(states)
        return states[
            farthest_first(np.ascontiguousarray(points.T), min(spec.centers, len(states)))
        ]
    centers = np.array(spec.centers)
    if centers.shape[1] != source.domain.states.dim:
        raise SettingsError(
            f"Nystrom.centers has shape {centers.shape}, expected (M, {source.domain.states.dim})."
            " Give one state per row, in the problem's own units."
        )
    return centers


def build(
    method: AMPI, source: Source, pool: Pool, seed: int, precision: Precision, fixed: bool = False
) -> Basis:
    """The basis of a method whose settings are all filled in. `precision` is the first one.

    With `fixed`, every fit has the same pairs.
    """
    spec, domain = method.basis, source.domain
    assert spec is not None
    assert method.kernel is not None
    assert isinstance(method.ridge, float)
    assert spec.tolerance is not None
    if isinstance(spec, Grid):
        if pool.device == "cuda":  # the choice ignores the device, so a run can resume on another
            warnings.warn(
                "The basis was left out and Grid was chosen, which runs on CPUs and leaves the "
                "GPU idle. Give basis=Nystrom() to use the GPU, or device='cpu' to free it.",
                stacklevel=1,
            )
        assert isinstance(spec.cells, tuple)
        assert not isinstance(domain.actions, Box)
        features, sample = (
            SplineFeatures(domain.states, spec.cells),
            source.pilot(4096, generator(seed, "pilot")),
        )
        return GridBasis(
            features, OneHot(domain.actions), method.kernel, method.ridge, sample, spec.tolerance
        )
    kernel, actions = split_kernel(method.kernel, domain, spec.action_centers or 0)
    centers = _centers(spec, kernel, source, seed)
    count = max(_PILOT * len(centers), 2048) * (1 if source.shared else actions.size)
    # With the very pairs that are fitted, the preconditioner is the inverse itself.
    affordable = max(_RECURRING * count, _CHEAP_GRAM // len(centers) ** 2)
    own = source.recurring(affordable) if fixed else None
    pairs = own or source.pilot(count, generator(seed, "pilot"))
    pilot = Fixed(pairs, _pilot_blocks(pool.device))
    return NystromBasis(
        KernelFeatures(domain.states, kernel, centers, spec.precision or precision),
        actions,
        method.ridge,
        Pooled(pool, pilot),
        tolerance=spec.tolerance,
        shared=source.shared,
        may_widen=spec.precision is None,
        recurs=own is not None,
    )
