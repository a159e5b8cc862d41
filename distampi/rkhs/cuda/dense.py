"""The dense linear algebra of the preconditioner, through cuBLAS and cuSOLVER."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from distampi.rkhs.cuda.products import Products
from distampi.rkhs.cuda.runtime import Runtime
from distampi.rkhs.dense import Dense
from distampi.rkhs.features import KernelFeatures
from distampi.spaces import Array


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

    def product(self, left: Any, right: Any) -> Any:
        return self.xp.asfortranarray((right.T @ left.T).T)

    def inverse(self, factor: Any) -> Any:
        return self.solve(factor, self.xp.eye(len(factor)))

    def solve(self, factor: Any, side: Any, *, transposed: bool = False) -> Any:
        return self._runtime.linalg.solve_triangular(
            factor, side, lower=True, trans="T" if transposed else "N", check_finite=False
        )
