"""The dense linear algebra of the preconditioner, on the CPU. A GPU has its own, in `cuda`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from scipy import linalg

from distampi.core.spaces import Array
from distampi.rkhs import devices
from distampi.rkhs.features import KernelFeatures
from distampi.system import machine

#: Smaller matrices gain less from BLAS's threads than the workers lose while those go on spinning.
_THREADED = 1200


class Dense:
    """Its matrices are arrays of the library `xp`. Factors are lower triangles in column order."""

    xp: Any = np

    def solving(self) -> AbstractContextManager[Any]:
        """The context for work on vectors."""
        return nullcontext()

    def summing(self) -> AbstractContextManager[Any]:
        """The context for a worker's products of matrices."""
        return nullcontext()

    def factoring(self, size: int) -> AbstractContextManager[Any]:
        """The context for the head's, which have so many rows."""
        return machine.blas_threads(machine.cores()) if size >= _THREADED else nullcontext()

    def to_host(self, array: Any) -> Array:
        return array

    def matrix(self, features: KernelFeatures, states: Array) -> Any:
        return features.matrix(states)

    def symmetric(self, matrix: Any) -> Any:
        """The whole matrix, from its lower triangle."""
        whole = self.xp.tril(matrix)
        whole += self.xp.tril(matrix, -1).T
        return whole

    def cholesky(self, matrix: Any) -> Any:
        """It reads the lower triangle, and may overwrite the matrix."""
        return linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)

    def eigh(self, matrix: Any) -> tuple[Any, Any]:
        """It reads the lower triangle."""
        return np.linalg.eigh(matrix, UPLO="L")

    def product(self, left: Any, right: Any) -> Any:
        """Of two factors. It may overwrite the right one."""
        return linalg.blas.dtrmm(1.0, left, right, lower=True, overwrite_b=True)

    def inverse(self, factor: Any) -> Any:
        return linalg.lapack.dtrtri(factor, lower=True)[0]

    def solve(self, factor: Any, side: Any, *, transposed: bool = False) -> Any:
        if side.shape[1] == 1:  # the routine for matrices would first rearrange the factor
            return linalg.blas.dtrsv(factor, side[:, 0], lower=True, trans=transposed)[:, None]
        return linalg.blas.dtrsm(1.0, factor, side, lower=True, trans_a=transposed)


def active_dense() -> Dense:
    """That of the device in use."""
    return gpu.dense if (gpu := devices.gpu()) else Dense()
