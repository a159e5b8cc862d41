"""The GPU of this process: finding it, its memory, and launching kernels on it.

CuPy owns all memory and numba-cuda only borrows it. Both work on the first visible GPU and on the
default stream, so work runs in the order in which it was queued, from whichever thread. Under
CUDA's simulator, NumPy and SciPy stand in for CuPy.
"""

import importlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numba import cuda
from numba.cuda.core.errors import NumbaPerformanceWarning

from distampi.core.errors import TooLargeError
from distampi.core.spaces import Array
from distampi.cuda.tiles import THREADS, Source, Tile
from distampi.rkhs.devices import INSTALL, NoGpuError
from distampi.system import machine

logger = logging.getLogger("distampi")


class Buffer(NamedTuple):
    """A C-ordered array on the GPU, as CuPy sees it and as a kernel takes it."""

    array: Any
    view: Any


class Runtime:
    """The libraries, as the simulator needs them. `Hardware` replaces what a real GPU changes."""

    xp: Any = np
    linalg: Any = scipy.linalg
    #: The GPUs that this process sees, and the bytes of the one that it uses.
    count, memory = 1, machine.GIB
    #: The threads of a block. The simulator starts a Python thread for each.
    threads = 4

    def __init__(self) -> None:
        self._lock = threading.Lock()  # the simulator runs one kernel at a time
        self._compiled = cache(self._compile)

    def selected(self) -> AbstractContextManager[None]:
        """All work on the GPU happens inside this."""
        return nullcontext()

    def release(self) -> None:
        """Give unused memory back, for another process on the same GPU."""

    def get(self, array: Any) -> Array:
        """A copy on the host, once all queued work is done."""
        return np.array(array, order="C")

    def lend(self, array: Any) -> Buffer:
        return Buffer(array, array)

    def put(self, array: Array, dtype: str) -> Buffer:
        return self.lend(self.xp.array(np.ascontiguousarray(array, dtype)))

    def zeros(self, *shape: int) -> Buffer:
        return self.lend(self.xp.zeros(shape))

    def _compile(self, source: Source) -> Any:
        return cuda.jit(source.function)

    def launch(
        self, kernel: Callable[[Tile], Source], tile: Tile, grid: tuple[int, ...], *buffers: Buffer
    ) -> None:
        """Queue a kernel, and compile it first if it is new."""
        with self._lock:
            source = kernel(tile)
            for (array, _), (dtype, ndim) in zip(buffers, source.arguments, strict=True):
                # A kernel with one signature takes any array at its word.
                assert array.dtype == dtype and array.ndim == ndim and array.flags.c_contiguous
            if all(grid):
                self._compiled(source)[grid, tile.threads](*(view for _, view in buffers))


class Hardware(Runtime):
    threads = THREADS

    def __init__(self) -> None:
        super().__init__()
        try:
            self.count = len(cuda.gpus)
            cuda.current_context()
        except Exception as error:  # the driver's errors share no base class
            reason = " ".join(str(error).split()).rstrip(" :.")
            raise NoGpuError(
                f"device='cuda' found no usable GPU: {reason}. Check "
                "`nvidia-smi` and CUDA_VISIBLE_DEVICES, or use device='cpu'."
            ) from error
        try:
            self.xp, self._cupyx = map(importlib.import_module, ("cupy", "cupyx"))
            self.linalg = importlib.import_module("cupyx.scipy.linalg")
        except ImportError as error:
            raise NoGpuError(f"device='cuda' cannot import CuPy: {error}. {INSTALL}") from error
        if not cuda.is_available():
            raise NoGpuError(f"device='cuda' cannot find NVVM, CUDA's compiler. {INSTALL}")
        self.memory = self.xp.cuda.Device(0).mem_info[1]
        # Small grids are meant: the probes and the last block of a pass.
        warnings.filterwarnings("ignore", "(?s).*Grid size", NumbaPerformanceWarning)

    @contextmanager
    def selected(self) -> Iterator[None]:
        cupy = self.xp
        try:
            # Left alone, CuPy returns a Cholesky factor that failed without a word.
            with cupy.cuda.Device(0), cupy.cuda.Stream.null, self._cupyx.errstate(linalg="raise"):
                yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise TooLargeError(
                f"The GPU's {machine.size(self.memory)} of memory ran out: {error} The "
                "preconditioner takes several matrices of 8·M² bytes. Use fewer centres, or a GPU "
                "that no other job holds."
            ) from None

    def release(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    def get(self, array: Any) -> Array:
        return array.get(order="C")

    def lend(self, array: Any) -> Buffer:
        return Buffer(array, cuda.as_cuda_array(array, sync=False))  # they share one stream

    def _compile(self, source: Source) -> Any:
        logger.info("compiling %s for the GPU", source.function.__name__)
        # Without link-time optimisation, the code that runs is the PTX that the tests inspect.
        return cuda.jit(source.signature, lto=False)(source.function)


def start() -> Runtime:
    if not cuda.config.ENABLE_CUDASIM:
        return Hardware()
    logger.warning("NUMBA_ENABLE_CUDASIM is set, so the GPU is simulated, very slowly, on the CPU")
    return Runtime()
