"""The GPU as the rest of the package sees it, once it has agreed with the CPU on a small tile."""

from collections.abc import Callable, Iterable

import numpy as np

from distampi.core.batch import Batch
from distampi.core.spaces import Array, Box
from distampi.cuda import products, runtime
from distampi.cuda.dense import GpuDense
from distampi.rkhs import devices
from distampi.rkhs.features import KernelFeatures, Mix, Sweep
from distampi.rkhs.function import QFunction
from distampi.rkhs.kernels import Matern

#: How far the GPU may be from the CPU on the small tile, as a share of the largest entry.
_TOLERANCES = {"float32": 1e-4, "float64": 1e-11}


class Gpu(devices.Backend):
    def __init__(self) -> None:
        self._runtime = runtime.start()
        self._dense = GpuDense(self._runtime)
        #: The GPUs that this process sees. It uses the first.
        self.count = self._runtime.count
        #: The bytes for batches. The rest is left to the preconditioner, whose head may be here.
        self.room = self._runtime.memory // 4
        for precision in _TOLERANCES:
            self._check(precision)

    @property
    def dense(self) -> GpuDense:
        return self._dense

    def evaluator(self, features: KernelFeatures, weights: Array) -> Callable[[Array], Array]:
        return products.evaluator(self._runtime, features, weights)

    def sweep(self, features: KernelFeatures, weights: Array, columns: int) -> Sweep:
        return products.GpuSweep(self._runtime, features, weights, columns)

    def residual_sums(
        self, batches: Iterable[Batch], q: QFunction, with_targets: bool
    ) -> tuple[Array, float, float]:
        return products.residual_sums(self._runtime, batches, q, with_targets)

    def _check(self, precision: str) -> None:
        rng, box = np.random.default_rng(0), Box([0, 0, 0], [1, 1, 1])
        kernel = Matern(nu=2.5, lengthscale=0.5)
        features = KernelFeatures(box, kernel, rng.random((37, 3)), precision)
        weights, mix = rng.normal(size=(1, 2, 37)), Mix(np.arange(71) % 2, rng.random((71, 1)))
        block = rng.random((71, 3)), mix, rng.normal(size=(1, 71))
        with devices.using("cpu"):
            sweeps = features.sweep(weights, 1), self.sweep(features, weights, 1)
        expected, found = (np.append(sweep.add(*block), sweep.sums()) for sweep in sweeps)
        gap = np.abs(found - expected).max() / np.abs(expected).max()
        if not gap <= _TOLERANCES[precision]:
            raise devices.GpuError(
                f"The GPU and the CPU differ by {gap:.2g} on a small tile in {precision}, where "
                f"{_TOLERANCES[precision]:g} is allowed, so this GPU is not used. Check its health "
                "with `nvidia-smi -q` and that the driver suits the CUDA packages, or use "
                "device='cpu'."
            )
