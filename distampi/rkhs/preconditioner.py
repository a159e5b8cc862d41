"""FALKON's preconditioner: a Cholesky factor of C + λP, with C estimated from a small sample."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.linalg import blas, cho_solve, cholesky, solve_triangular

from distampi import machine
from distampi.batch import Batch, Samples
from distampi.rkhs.actions import ActionFeatures, OneHot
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


def _grams(
    batches: Iterable[Batch],
    features: KernelFeatures,
    unwhiten: Array | None,
    by_action: OneHot | None,
) -> tuple[Array, ...]:
    """Σ φφᵀ over all rows, or over those of each action; whitened if `unwhiten` is given."""
    grams: list[Any] = [0.0] * (by_action.size if by_action else 1)
    for batch in batches:
        for j in range(len(grams)):
            states = batch.states
            if by_action:
                states = states[by_action.space.index(batch.actions) == j]
            for start in range(0, len(states), chunk := max(_CHUNK, features.size)):
                rows = features.matrix(states[start : start + chunk])
                if unwhiten is not None:
                    rows = rows @ unwhiten
                grams[j] += rows.T @ rows
    return tuple(grams)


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
        exact = features.widened()
        size = features.size
        penalty = exact.matrix(features.centers).T  # symmetric, and now in LAPACK's order
        lower = unwhiten = None
        if features.precision == "float64":
            penalty[np.diag_indices(size)] += JITTER * size
            with machine.blas_threads(machine.cores()):
                lower = cholesky(penalty, lower=True, overwrite_a=True, check_finite=False)
                unwhiten = solve_triangular(lower, np.eye(size), lower=True, check_finite=False).T
            penalty = np.eye(size, order="F")

        by_action = actions if isinstance(actions, OneHot) and not shared else None
        grams = sample.sum(_grams, exact, unwhiten, by_action)
        if by_action:
            blocks = [(np.array([j]), gram, 1.0) for j, gram in enumerate(grams)]
        else:
            shares = actions.shares
            blocks = [(js, grams[0], shares[js].mean()) for js in share_groups(shares, ridge)]

        self.dimension = self.freedom = 0.0
        self._factors: list[tuple[Array, Array]] = []
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (size, 8))
        with machine.blas_threads(machine.cores()):
            for members, gram, share in blocks:
                system = ridge * penalty
                system += np.transpose(gram) * (share / sample.n)
                floor = 4 * _EPSILON * np.trace(system)
                floor = max(floor, FLOAT32_FLOOR) if lower is None else floor
                system[np.diag_indices(size)] += floor
                factor = cholesky(system, lower=True, overwrite_a=True, check_finite=False)
                # Hutchinson's estimates of the traces of L⁻¹CL⁻ᵀ and of its square.
                spread = solve_triangular(factor, probes, lower=True, trans=1, check_finite=False)
                pulled = ridge * (penalty @ spread) + floor * spread
                kept = probes - solve_triangular(factor, pulled, lower=True, check_finite=False)
                self.dimension += len(members) * float(np.sum(kept**2)) / probes.shape[1]
                self.freedom += len(members) * float(np.sum(kept * probes)) / probes.shape[1]
                if lower is not None:
                    factor = blas.dtrmm(1.0, lower, factor, lower=True, overwrite_b=True)
                self._factors.append((members, factor))

    def __call__(self, gradient: Array) -> Array:
        out = np.empty_like(gradient)
        for members, factor in self._factors:
            out[members] = cho_solve((factor, True), gradient[members].T, check_finite=False).T
        return out
