"""The dense linear algebra of the preconditioner, through cuBLAS and cuSOLVER."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from distampi.core.spaces import Array
from distampi.cuda.products import Products
from distampi.cuda.runtime import Runtime
from distampi.rkhs.dense import Dense
from distampi.rkhs.features import KernelFeatures

#: cuSOLVER's is reported to fail above about 25,000 rows, so the host takes larger matrices.
LARGEST_EIGH = 24_000


class GpuDense(Dense):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.xp = runtime, runtime.xp
        self._turn = threading.Lock()

    def solving(self) -> AbstractContextManager[None]:
        return self._runtime.selected()

    @contextmanager
    def summing(self) -> Iterator[None]:
        """Threads take turns, because each would hold several M × M matrices."""
        with self._turn, self._runtime.selected():
            try:
                yield
            finally:
                self._runtime.release()

    def factoring(self, size: int) -> AbstractContextManager[None]:
        return self.summing()

    def to_host(self, array: Any) -> Array:
        return self._runtime.get(array)

    def matrix(self, features: KernelFeatures, states: Array) -> Any:
        return Products(self._runtime, features).matrix(states).array

    def cholesky(self, matrix: Any) -> Any:
        # CuPy returns it in row order, and would then copy it for every triangular solve.
        return self.xp.asfortranarray(self.xp.linalg.cholesky(self.symmetric(matrix)))

    def eigh(self, matrix: Any) -> tuple[Any, Any]:
        if len(matrix) <= LARGEST_EIGH:
            return self.xp.linalg.eigh(matrix, UPLO="L")
        spectrum, vectors = super().eigh(self.to_host(matrix))
        return self.xp.asarray(spectrum), self.xp.asarray(vectors)

    def product(self, left: Any, right: Any) -> Any:
        return self.xp.asfortranarray((right.T @ left.T).T)

    def inverse(self, factor: Any) -> Any:
        return self.solve(factor, self.xp.eye(len(factor)))

    def solve(self, factor: Any, side: Any, *, transposed: bool = False) -> Any:
        return self._runtime.linalg.solve_triangular(
            factor, side, lower=True, trans="T" if transposed else "N", check_finite=False
        )
