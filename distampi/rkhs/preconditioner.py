"""FALKON's preconditioner: a Cholesky factor of C + λP, with C estimated from a small sample."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from distampi.batch import Batch, Samples
from distampi.rkhs import devices
from distampi.rkhs.actions import ActionFeatures, OneHot
from distampi.rkhs.dense import Dense
from distampi.rkhs.features import KernelFeatures
from distampi.spaces import Array

#: In float32, δ·‖w‖² joins the penalty. Without it, the solver would chase rounding errors into
#: the directions where K is singular.
FLOAT32_FLOOR = 2e-12
_EPSILON = float(np.finfo(np.float64).eps)
#: In float64, so much per centre joins K's diagonal, which rounding may have left indefinite.
JITTER = 8 * _EPSILON
_CHUNK = 1024


def share_groups(shares: Array, ridge: float) -> list[Array]:
    """The action features that can use one factor: those whose E ψ² is about the same."""
    level = np.round(2 * np.log2(np.maximum(shares, ridge / 4)))
    return [np.flatnonzero(level == value) for value in np.unique(level)]


def _dense() -> Dense:
    return gpu.dense if (gpu := devices.gpu()) else Dense()


def _grams(
    batches: Iterable[Batch],
    features: KernelFeatures,
    unwhiten: Array | None,
    by_action: OneHot | None,
) -> tuple[Array, ...]:
    """Σ φφᵀ over all rows, or over those of each action; whitened if `unwhiten` is given."""
    dense = _dense()

    def sums() -> list[Any]:
        grams: list[Any] = [0.0] * (by_action.size if by_action else 1)
        transform = None if unwhiten is None else dense.xp.asarray(unwhiten)
        for batch in batches:
            for j in range(len(grams)):
                states = batch.states
                if by_action:
                    states = states[by_action.space.index(batch.actions) == j]
                for start in range(0, len(states), chunk := max(_CHUNK, features.size)):
                    rows = dense.matrix(features, states[start : start + chunk])
                    if transform is not None:
                        rows = rows @ transform
                    grams[j] += rows.T @ rows
        return grams

    with dense.summing():  # the matrices of `sums` are gone when it ends
        return tuple(dense.to_host(dense.xp.asarray(gram)) for gram in sums())


class Preconditioner:
    """One factor for each group of action features that see the same states.

    In float32 it is the factor of C + λK + δI, where δ marks what that precision can resolve. In
    float64 the features are first whitened by K's own factor, which stays accurate for any λ.
    """

    def __init__(
        self,
        features: KernelFeatures,
        actions: ActionFeatures,
        ridge: float,
        sample: Samples,
        *,
        shared: bool,
    ) -> None:
        """With `shared`, actions are uniform whatever the state, so all rows serve them all."""
        self._dense, self._ridge = _dense(), ridge
        exact, whitened = features.widened(), features.precision == "float64"
        with self._dense.factoring():
            lower, unwhiten = self._whitening(exact) if whitened else (None, None)

        by_action = actions if isinstance(actions, OneHot) and not shared else None
        grams = sample.sum(_grams, exact, unwhiten, by_action)
        if by_action:
            blocks = [(np.array([j]), gram, 1.0) for j, gram in enumerate(grams)]
        else:
            shares = actions.shares
            blocks = [(js, grams[0], shares[js].mean()) for js in share_groups(shares, ridge)]

        self.dimension = self.freedom = 0.0
        with self._dense.factoring():
            penalty = self._dense.xp.eye(exact.size, order="F") if whitened else self._kernel(exact)
            self._factors = [
                (members, self._factor(penalty, lower, gram, share / sample.n, len(members)))
                for members, gram, share in blocks
            ]
            del penalty, lower  # so that a GPU gets their memory back

    def _kernel(self, features: KernelFeatures) -> Any:
        return self._dense.matrix(features, features.centers).T  # symmetric; now in LAPACK's order

    def _whitening(self, features: KernelFeatures) -> tuple[Any, Array]:
        """K's factor L, and L⁻ᵀ for the workers."""
        dense, size, kernel = self._dense, features.size, self._kernel(features)
        kernel[dense.xp.diag_indices(size)] += JITTER * size
        lower = dense.cholesky(kernel)
        return lower, dense.to_host(dense.solve(lower, dense.xp.eye(size)).T)

    def _factor(self, penalty: Any, lower: Any, gram: Array, scale: float, members: int) -> Any:
        """The factor for so many action features, whose degrees of freedom it also counts."""
        dense, xp, ridge, size = self._dense, self._dense.xp, self._ridge, len(penalty)
        system = ridge * penalty
        system += xp.asarray(gram).T * float(scale)
        floor = 4 * _EPSILON * float(xp.trace(system))
        floor = max(floor, FLOAT32_FLOOR) if lower is None else floor
        system[xp.diag_indices(size)] += floor
        factor = dense.cholesky(system)
        # Hutchinson's estimates of the traces of L⁻¹CL⁻ᵀ and of its square.
        probes = xp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], (size, 8)))
        spread = dense.solve(factor, probes, transposed=True)
        kept = probes - dense.solve(factor, ridge * (penalty @ spread) + floor * spread)
        self.dimension += members * float(xp.sum(kept**2)) / probes.shape[1]
        self.freedom += members * float(xp.sum(kept * probes)) / probes.shape[1]
        return factor if lower is None else dense.product(lower, factor)

    def __call__(self, gradient: Array) -> Array:
        dense, out = self._dense, np.empty_like(gradient)
        with dense.solving():
            for members, factor in self._factors:
                half = dense.solve(factor, dense.xp.asarray(gradient[members]).T)
                out[members] = dense.to_host(dense.solve(factor, half, transposed=True).T)
        return out
