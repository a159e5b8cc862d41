"""The dense linear algebra of the preconditioner, on the CPU. A GPU has its own, in `cuda`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from scipy import linalg

from distampi import machine
from distampi.rkhs.features import KernelFeatures
from distampi.spaces import Array


class Dense:
    """Its matrices are arrays of the library `xp`. Factors are lower triangles in column order."""

    xp: Any = np
    linalg: Any = linalg

    def solving(self) -> AbstractContextManager[Any]:
        """The context for work on vectors."""
        return nullcontext()

    def summing(self) -> AbstractContextManager[Any]:
        """The context for a worker's products of matrices."""
        return nullcontext()

    def factoring(self) -> AbstractContextManager[Any]:
        """The context for the head's."""
        return machine.blas_threads(machine.cores())

    def to_host(self, array: Any) -> Array:
        return array

    def matrix(self, features: KernelFeatures, states: Array) -> Any:
        return features.matrix(states)

    def cholesky(self, matrix: Any) -> Any:
        """It may overwrite the matrix."""
        return linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)

    def product(self, left: Any, right: Any) -> Any:
        """Of two factors. It may overwrite the right one."""
        return linalg.blas.dtrmm(1.0, left, right, lower=True, overwrite_b=True)

    def solve(self, factor: Any, side: Any, *, transposed: bool = False) -> Any:
        return self.linalg.solve_triangular(
            factor, side, lower=True, trans="T" if transposed else "N", check_finite=False
        )
