"""FALKON's preconditioner: the inverse of C + λP, with C estimated from a small sample."""

from typing import Any

import numpy as np

from distampi.core.batch import Samples
from distampi.core.spaces import Array
from distampi.rkhs.actions import ActionFeatures, OneHot
from distampi.rkhs.dense import active_dense
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.gram import grams

#: In float32, δ·‖w‖² joins the penalty. Without it, the solver would chase rounding errors into
#: the directions where K is singular.
FLOAT32_FLOOR = 2e-12
_EPSILON = float(np.finfo(np.float64).eps)
#: In float64, so much per centre joins K's diagonal, which rounding may have left indefinite.
JITTER = 8 * _EPSILON


class Preconditioner:
    """The inverse of C + λK + δI in float32, where δ marks what that precision can resolve.

    In float64 the features are first whitened by K's own factor, which stays accurate for any λ.
    Finite actions get one Cholesky factor, or one each if they see different states. The features
    of a box of actions each have their own multiple of C, and share one eigendecomposition.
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
        self._dense, self._ridge, self._features = active_dense(), ridge, features.widened()
        self.dimension = self.freedom = 0.0
        self._factors: list[Any] = []
        with self._dense.factoring(features.size):
            lower, unwhiten = self._whitening() if features.precision == "float64" else (None, None)
        by_action = actions if isinstance(actions, OneHot) and not shared else None
        sums = sample.sum(grams, self._features, unwhiten, by_action)
        del unwhiten
        with self._dense.factoring(features.size):
            if isinstance(actions, OneHot):
                members = actions.size // len(sums)
                for gram in sums:
                    self._factor(self._own(gram, 1 / (members * sample.n)), lower, members)
            else:
                self._decompose(self._own(sums[0], 1 / sample.n), lower, actions.shares)
            del lower  # so that a GPU gets its memory back

    def _own(self, gram: Array, scale: float) -> Any:
        """A multiple of a Gram matrix that may be overwritten: a lower triangle in column order."""
        matrix = self._dense.xp.asarray(np.require(gram, requirements="W")).T  # Ray's are read-only
        matrix *= scale
        return matrix

    def _kernel(self) -> Any:
        features = self._features
        return self._dense.matrix(features, features.centers).T  # symmetric; now in LAPACK's order

    def _cholesky(self, matrix: Any, floor: float) -> Any:
        matrix[self._dense.xp.diag_indices(len(matrix))] += floor
        return self._dense.cholesky(matrix)

    def _whitening(self) -> tuple[Any, Array]:
        """K's factor L, and L⁻ᵀ for the workers."""
        lower = self._cholesky(self._kernel(), JITTER * self._features.size)
        return lower, self._dense.to_host(self._dense.inverse(lower).T)

    def _factor(self, system: Any, lower: Any, members: int) -> None:
        """Add the factor for so many actions, and count their degrees of freedom."""
        dense, xp, size = self._dense, self._dense.xp, len(system)
        floor = 4 * _EPSILON * (float(xp.trace(system)) + self._ridge * size)
        if lower is None:
            floor, penalty = max(floor, FLOAT32_FLOOR), self._kernel()
            penalty *= self._ridge
            system += penalty
        else:  # whitened, K is I
            floor += self._ridge
        factor = self._cholesky(system, floor)
        # Hutchinson's estimates of the traces of L⁻¹CL⁻ᵀ and of its square.
        probes = xp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], (size, 8)))
        spread = dense.solve(factor, probes, transposed=True)
        pull = floor * spread + (penalty @ spread if lower is None else 0.0)
        kept = probes - dense.solve(factor, pull)
        self.dimension += members * float(xp.sum(kept**2)) / probes.shape[1]
        self.freedom += members * float(xp.sum(kept * probes)) / probes.shape[1]
        self._factors.append(factor if lower is None else dense.product(lower, factor))

    def _decompose(self, gram: Any, lower: Any, shares: Array) -> None:
        """With VᵀPV = I and VᵀCV = Λ, the inverse of s·C + λP is V·(sΛ + λ)⁻¹·Vᵀ for any s."""
        dense, xp = self._dense, self._dense.xp
        if lower is None:
            floor = max(FLOAT32_FLOOR / self._ridge, JITTER * len(gram))
            lower = self._cholesky(self._kernel(), floor)
            gram = dense.solve(lower, dense.solve(lower, dense.symmetric(gram)).T)
        spectrum, vectors = dense.eigh(gram)
        self._vectors = dense.solve(lower, vectors, transposed=True)
        seen = np.outer(shares, np.maximum(dense.to_host(spectrum), 0))
        gains = 1 / (seen + self._ridge + 4 * _EPSILON * seen.sum(axis=1, keepdims=True))
        self._gains, kept = xp.asarray(gains), seen * gains
        self.dimension, self.freedom = float(np.sum(kept**2)), float(np.sum(kept))

    def __call__(self, gradient: Array) -> Array:
        dense = self._dense
        with dense.solving():
            rows = dense.xp.asarray(gradient)
            if not self._factors:
                return dense.to_host((rows @ self._vectors * self._gains) @ self._vectors.T)
            steps = [
                dense.solve(factor, dense.solve(factor, part.T), transposed=True).T
                for factor, part in zip(
                    self._factors, dense.xp.split(rows, len(self._factors)), strict=True
                )
            ]
            return dense.to_host(dense.xp.concatenate(steps)).copy(order="C")
