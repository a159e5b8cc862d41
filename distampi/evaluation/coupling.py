"""The preconditioner of the linear system that `fixed_point` solves for LSTD and BRM."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve, lu_factor, lu_solve

from distampi.core.batch import Batch, Samples
from distampi.core.spaces import Array
from distampi.rkhs.actions import ActionFeatures, OneHot
from distampi.rkhs.basis import Basis, inner
from distampi.rkhs.dense import Dense

#: The most functions in the preconditioner's dense system, and the samples for each of them.
_COARSE, _SAMPLES_EACH = 1200, 24
#: One direction, the offset of Q, can hold most of the noise, so a few probes would misjudge it.
_PROBES = 64


class System(NamedTuple):
    """The coefficients of its three rows, as `fixed_point` writes them out."""

    gram: Array
    backed: Array
    pulled: Array


def _coarse_moments(
    batches: Iterable[Batch], values: Callable[[Array], Array], actions: ActionFeatures
) -> tuple[Array, Array]:
    """n·C and n·D in the coarse functions, as dense matrices."""
    gram: Array | float = 0.0
    coupling: Array | float = 0.0
    for batch in batches:
        mix = actions.mix(batch.actions)
        here, there = values(batch.states), values(batch.next_states) * batch.discounts[:, None]
        if isinstance(actions, OneHot):  # most blocks of each row are zero, and are skipped
            own = [np.flatnonzero(mix.first == j) for j in range(actions.size)]
            gram += block_diag(*(here[rows].T @ here[rows] for rows in own))
            coupling += np.vstack(
                [_blocks(here[rows].T, there[rows], batch.next_policy[rows].T) for rows in own]
            )
        else:
            left = np.einsum("nj,nr->njr", mix.weights, here).reshape(batch.n, -1)
            right = np.einsum("nj,nr->njr", batch.next_policy, there).reshape(batch.n, -1)
            gram += left.T @ left
            coupling += left.T @ right
    return np.asarray(gram), np.asarray(coupling)


def _blocks(left: Array, right: Array, weights: Iterable[Array]) -> Array:
    """left·diag(weight)·right for each weight, side by side, skipping the rows of weight zero."""
    kept = ((np.flatnonzero(weight), weight) for weight in weights)
    return np.hstack([left[:, rows] @ (right[rows] * weight[rows, None]) for rows, weight in kept])


class Coupling:
    """A two-level preconditioner for the system.

    The discount slows only the smooth functions down. For a few of those, the whole system is
    built densely from a subsample, whitened so that P = I. For the rest, D is left out.
    """

    def __init__(self, system: System, basis: Basis, samples: Samples) -> None:
        self._system, self._basis = system, basis
        budget = np.clip(round((samples.n * basis.features.size) ** (1 / 3)), 400, _COARSE)
        coarse = basis.coarse(max(1, budget // basis.actions.size))
        size = len(coarse.vectors) * basis.actions.size
        some = samples.head(_SAMPLES_EACH * size)
        gram, coupling = (
            m / some.n for m in some.sum(_coarse_moments, coarse.values, basis.actions)
        )
        dense = np.kron(system.gram, gram)
        dense[np.diag_indices(3 * size)] += basis.ridge
        dense[:, :size] -= np.kron(system.backed[:, None], coupling)
        dense[:size] -= np.kron(system.pulled, coupling.T)
        floor = max(basis.ridge, 1e-14)
        with Dense().factoring(2 * size):  # at the smallest budget, one thread is enough
            self._coupled = lu_factor(dense, overwrite_a=True, check_finite=False)
            self._plain = cho_factor(gram + floor * np.eye(size), lower=True, check_finite=False)
        self._vectors, self._images = coarse.vectors, coarse.images
        self._fine = basis.preconditioner(samples)
        # How noise in b spreads into Q, by Hutchinson's estimate.
        noise = np.tril(self._plain[0]) @ np.random.default_rng(0).normal(size=(size, _PROBES))
        noise = gram @ cho_solve(self._plain, noise)
        spread = lu_solve(self._coupled, np.kron(system.backed[:, None], noise))[:size]
        self.dimension = inner(spread, gram @ spread) / _PROBES

    def _uncoupled(
        self, residual: Array, solve: Callable[[Array], Array], penalty: Callable[[Array], Array]
    ) -> Array:
        """Solve the system with D = 0, where it is triangular in the order h, w, u."""
        x, products = np.zeros_like(residual), np.zeros_like(residual)
        for i in (1, 0, 2):
            side = residual[i] - np.tensordot(self._system.gram[i], products, 1)
            x[i] = solve(side)
            if i != 2:
                products[i] = side - self._basis.ridge * penalty(x[i])  # C·xᵢ
        return x

    def precondition(self, residual: Array) -> Array:
        fine = self._uncoupled(residual, self._fine, self._basis.penalty)
        coarse = (residual @ self._images.T).reshape(3, -1)
        coupled = lu_solve(self._coupled, coarse.ravel(), check_finite=False).reshape(3, -1)
        plain = self._uncoupled(coarse, lambda side: cho_solve(self._plain, side), lambda x: x)
        return fine + (coupled - plain).reshape(3, -1, len(self._vectors)) @ self._vectors
