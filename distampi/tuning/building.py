"""From complete settings to a basis that is ready to fit."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distampi.core.batch import Batch
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Box, Domain
from distampi.data.source import Fixed, Law, generator
from distampi.method import AMPI, Settings
from distampi.rkhs import devices
from distampi.rkhs.actions import ActionFeatures, ActionKernel, OneHot
from distampi.rkhs.basis import Basis, Precision
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.grid import Grid, GridBasis
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.nystrom import Nystrom, NystromBasis
from distampi.rkhs.splines import SplineFeatures
from distampi.runtime.pool import Pool, Pooled
from distampi.system.compiling import INT, compiled, reads
from distampi.tuning import rules
from distampi.tuning.rules import kernel_axes

#: The preconditioner's samples for each centre, and the most blocks that they are cut into.
_PILOT, _PILOT_BLOCKS = 6, 4
_AMPLE = 24_000
#: If they are all that a fit ever sees it takes so many times more, or up to so many products.
_RECURRING, _CHEAP_GRAM = 5, 10**11
#: The states that show a fit's degrees of freedom, and the samples for each of those.
_FEW, _EACH_FREEDOM = 1024, 48
#: So many times n/M samples cost as much as a few dozen passes.
_WORTH_PASSES = 512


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
    kernel, actions = split_kernel(start.kernel, domain, start.basis.action_centers or 0)
    features = KernelFeatures(domain.states, kernel, np.array([domain.states.low]))
    return QFunction(features, actions, np.zeros((actions.size, 1)))


def pilot_blocks(device: devices.Device) -> int:
    """A GPU sums a Gram matrix in less time than a second one would take to travel."""
    return 1 if device == "cuda" else _PILOT_BLOCKS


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


def spread_centers(box: Box, kernel: Kernel, states: Array, count: int) -> Array:
    """Random states clump. Thinning them out also covers the rare ones, as a sup norm needs."""
    kernel = kernel.replace(lengthscale=np.atleast_1d(np.asarray(kernel.lengthscale))[: box.dim])
    points = KernelFeatures(box, kernel, states).embed(states)
    picked = farthest_first(np.ascontiguousarray(points.T), min(count, len(states)))
    return states[picked[: len(set(picked))]]  # it repeats itself once every state is picked


def _centers(spec: Nystrom, kernel: Kernel, source: Law, seed: int) -> Array:
    if isinstance(spec.centers, int):
        if source.uniform:
            states = source.pilot(spec.centers, generator(seed, "centers")).states
            return np.unique(states, axis=0) if source.domain.states.whole else states
        candidates = (32 if source.rows else 8) * spec.centers
        states = source.pilot(candidates, generator(seed, "centers")).states
        return spread_centers(source.domain.states, kernel, states, spec.centers)
    centers = np.array(spec.centers)
    if centers.shape[1] != source.domain.states.dim:
        raise SettingsError(
            f"Nystrom.centers has shape {centers.shape}, expected (M, {source.domain.states.dim})."
            " Give one state per row, in the problem's own units."
        )
    return centers


def _freedom(source: Law, features: KernelFeatures, ridge: float) -> float:
    """The degrees of freedom of a regression on a few states. With more it has somewhat more."""
    states = source.pilot(_FEW, generator(0, "freedom")).states
    spectrum = np.linalg.eigvalsh(replace(features.widened(), centers=states).matrix(states))
    return float(np.sum(np.abs(spectrum) / (np.abs(spectrum) + len(states) * ridge)))


def pilot_rows(
    source: Law, features: KernelFeatures, actions: ActionFeatures, ridge: float, n: int
) -> int:
    """The size of the preconditioner's sample, for fits to n samples."""
    size = features.size
    # Its cost grows like M³, so many centres get a large sample only if it saves long passes.
    rows = int(np.clip(max(_AMPLE, n // 8), 2 * size, _PILOT * size))
    # It has to resolve only what λ leaves free, unless τ has rare states that it might miss.
    if source.uniform and source.shared and rows * size**2 > _CHEAP_GRAM:
        freedom = _freedom(source, features, ridge / actions.shares.max())
        rows = min(rows, max(int(_EACH_FREEDOM * freedom), _WORTH_PASSES * n // size))
    return max(rows, 2048) * (1 if source.shared else actions.size)


class Pilot(NamedTuple):
    """Pairs like those that will be fitted, which the preconditioner is built from."""

    pairs: Batch
    #: Whether every action has the same states, so that one factor serves all.
    shared: bool
    #: Whether they are the very pairs that are fitted.
    whole: bool


def build(
    method: Settings,
    source: Law,
    pool: Pool,
    seed: int,
    precision: Precision,
    pilot: Pilot | None = None,
) -> Basis:
    """The basis of these settings. `precision` is the first one. Left out, `pilot` is from τ."""
    spec, domain = method.basis, source.domain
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
        features = SplineFeatures(domain.states, spec.cells)
        sample = pilot.pairs if pilot else source.pilot(4096, generator(seed, "pilot"))
        return GridBasis(
            features, OneHot(domain.actions), method.kernel, method.ridge, sample, spec.tolerance
        )
    kernel, actions = split_kernel(method.kernel, domain, spec.action_centers or 0)
    centers = _centers(spec, kernel, source, seed)
    functions = KernelFeatures(domain.states, kernel, centers, spec.precision or precision)
    count = pilot_rows(source, functions, actions, method.ridge, method.n)
    # With the very pairs that are fitted, the preconditioner is the inverse itself.
    affordable = max(_RECURRING * count, _CHEAP_GRAM // len(centers) ** 2)
    if pilot is None:
        own = source.recurring(affordable) if method.n == source.rows else None
        pairs = own or source.pilot(count, generator(seed, "pilot"))
        pilot = Pilot(pairs, source.shared, own is not None)
    elif pilot.pairs.n > affordable:
        count = max(count, _CHEAP_GRAM // len(centers) ** 2)
        pilot = Pilot(pilot.pairs.at(slice(count)), pilot.shared, False)
    return NystromBasis(
        functions,
        actions,
        method.ridge,
        Pooled(pool, Fixed(pilot.pairs, pilot_blocks(pool.device))),
        tolerance=spec.tolerance,
        shared=pilot.shared,
        may_widen=spec.precision is None,
        recurs=pilot.whole,
    )
