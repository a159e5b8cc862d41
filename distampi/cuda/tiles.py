"""The CUDA kernels. Each block of threads makes one square tile of the kernel matrix and uses it.

The points along one side of the tile lie in shared memory with their weights, and those along the
other in the threads' registers. So one read of shared memory serves several kernel values, and
the hot loop touches nothing else. The kernel is symmetric, so evaluation and its adjoint are the
same loop with the sides exchanged. A block has one barrier, and writes nothing shared after it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from distampi.core.errors import SettingsError
from distampi.cuda.profiles import on_device
from distampi.rkhs.formulas import Formula

THREADS = 128
#: Terms summed in the working precision before their sum moves into float64.
FLUSH = 32
#: The most sums that share one kernel value. More take further blocks, which compute it again.
MOST_SUMS = 8
#: The bytes of registers that a thread gives to its points and their sums, and a block's limit.
_REGISTER_BYTES, _SHARED_BYTES = 384, 48 * 2**10


class Tile(NamedTuple):
    """What is fixed when a kernel is compiled."""

    formula: Formula
    dtype: str
    dim: int
    sums: int
    threads: int

    @staticmethod
    def of(formula: Formula, dtype: str, dim: int, sums: int, threads: int = THREADS) -> "Tile":
        """The largest tile that fits in shared memory, for a block of at most so many threads."""
        sums = sums if sums <= MOST_SUMS // 2 else MOST_SUMS
        for count in (threads, threads // 2, threads // 4):
            if (tile := Tile(formula, dtype, dim, sums, count)).shared_bytes <= _SHARED_BYTES:
                return tile
        raise SettingsError(
            f"States of {dim} dimensions, with periodic axes counted twice, do not fit in a GPU's "
            "shared memory. Use fewer, or device='cpu'."
        )

    @property
    def pitch(self) -> int:
        """The numbers that a point takes in shared memory: whole 16-byte reads."""
        each = 16 // np.dtype(self.dtype).itemsize
        return -(-(self.dim + self.sums) // each) * each

    @property
    def own(self) -> int:
        """The points in each thread's registers."""
        each = (self.dim + self.sums) * np.dtype(self.dtype).itemsize + 8 * self.sums
        return next((count for count in (4, 2) if count * each <= _REGISTER_BYTES), 1)

    @property
    def shared_bytes(self) -> int:
        return self.side * self.pitch * np.dtype(self.dtype).itemsize

    @property
    def side(self) -> int:
        return self.threads * self.own


class Source(NamedTuple):
    """A kernel before it is compiled, with the type and the axes of each C-ordered argument."""

    function: Callable[..., None]
    arguments: tuple[tuple[str, int], ...]

    @property
    def signature(self) -> tuple[Any, ...]:
        return tuple(cuda.types.Array(getattr(cuda, t), n, "C") for t, n in self.arguments)


def _pass_arguments(dtype: str, coefficients: str) -> tuple[tuple[str, int], ...]:
    """points, centers, pieces, order, mix, residuals, and the weights or the sums.

    Row i of Φ is k(points[i], centers)·mix[i, j] in the block first + j. Each of the `pieces` is
    (first, start, count): so many rows from order[start] on, all with that first block.
    """
    rows = ("int32", 2), ("int32", 1), ("float64", 2), ("float64", 2)
    return (dtype, 2), (dtype, 2), *rows, (coefficients, 3)


def _allocator(tile: Tile) -> Any:
    """Shared memory that is aligned can be read 16 bytes at once. The simulator cannot align."""
    side, pitch, real = tile.side, tile.pitch, np.dtype(tile.dtype).type

    def aligned() -> Any:
        return cuda.shared.array((side, pitch), real, alignment=16)

    def simulated() -> Any:
        return cuda.shared.array((side, pitch), real)

    return cuda.jit(device=True, inline="always")(
        simulated if cuda.config.ENABLE_CUDASIM else aligned
    )


def _multiplier(tile: Tile) -> Any:
    profile, real = on_device(tile.formula), np.dtype(tile.dtype).type
    own, dim, sums = tile.own, tile.dim, tile.sums

    @cuda.jit(device=True, inline="always")
    def multiply(mine: Any, shared: Any, count: int, totals: Any) -> None:
        """totals[r, s] = Σₜ k(mine[r], shared[t, :dim])·shared[t, dim + s], over t < count."""
        partial = cuda.local.array((own, sums), real)
        for r in range(own):
            for s in range(sums):
                totals[r, s] = 0.0
        for start in range(0, count, FLUSH):
            for r in range(own):
                for s in range(sums):
                    partial[r, s] = 0.0
            t, stop = np.uint32(start), np.uint32(min(start + FLUSH, count))
            while t < stop:  # a range would count in 64 bits, and test each index for a sign
                for r in range(own):
                    square = real(0)
                    for axis in range(dim):
                        gap = mine[r, axis] - shared[t, axis]
                        square += gap * gap
                    value = profile(square)
                    for s in range(sums):
                        partial[r, s] += value * shared[t, dim + s]
                t = np.uint32(t + 1)
            for r in range(own):
                for s in range(sums):
                    totals[r, s] += partial[r, s]

    return multiply


@cache
def forward(tile: Tile) -> Source:
    """residuals[c] −= Φ·weights[c]. The grid is (pieces, tiles of centres, groups of sums)."""
    real, multiply = np.dtype(tile.dtype).type, _multiplier(tile)
    own, dim, sums, threads = tile.own, tile.dim, tile.sums, tile.threads
    side, allocate = tile.side, _allocator(tile)

    def subtract_values(
        points: Any, centers: Any, pieces: Any, order: Any, mix: Any, residuals: Any, weights: Any
    ) -> None:
        piece, thread = cuda.blockIdx.x, cuda.threadIdx.x
        first, start, rows = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2]
        base, group, width = cuda.blockIdx.y * side, cuda.blockIdx.z * sums, mix.shape[1]
        count, used = min(side, len(centers) - base), min(sums, len(weights) * width - group)
        shared = allocate()
        for t in range(thread, count, threads):
            for axis in range(dim):
                shared[t, axis] = centers[base + t, axis]
            for s in range(sums):
                c, j = _split(group + min(s, used - 1), width)
                shared[t, dim + s] = weights[c, first + j, base + t]
        cuda.syncthreads()
        if thread * own >= rows:
            return
        mine = cuda.local.array((own, dim), real)
        totals = cuda.local.array((own, sums), np.float64)
        for r in range(own):
            i = order[start + min(thread * own + r, rows - 1)]
            for axis in range(dim):
                mine[r, axis] = points[i, axis]
        multiply(mine, shared, count, totals)
        for r in range(own):
            for s in range(sums):
                if thread * own + r < rows and s < used:
                    i = order[start + thread * own + r]
                    c, j = _split(group + s, width)
                    cuda.atomic.add(residuals, (c, i), -mix[i, j] * totals[r, s])

    return Source(subtract_values, _pass_arguments(tile.dtype, tile.dtype))


@cache
def adjoint(tile: Tile) -> Source:
    """out[c] += Φᵀ·residuals[c], on the same grid as `forward`."""
    real, multiply = np.dtype(tile.dtype).type, _multiplier(tile)
    own, dim, sums, threads = tile.own, tile.dim, tile.sums, tile.threads
    side, allocate = tile.side, _allocator(tile)

    def add_adjoint(
        points: Any, centers: Any, pieces: Any, order: Any, mix: Any, residuals: Any, out: Any
    ) -> None:
        piece, thread = cuda.blockIdx.x, cuda.threadIdx.x
        first, start, rows = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2]
        base, group, width = cuda.blockIdx.y * side, cuda.blockIdx.z * sums, mix.shape[1]
        used = min(sums, len(out) * width - group)
        shared = allocate()
        for t in range(thread, rows, threads):
            i = order[start + t]
            for axis in range(dim):
                shared[t, axis] = points[i, axis]
            for s in range(sums):
                c, j = _split(group + min(s, used - 1), width)
                shared[t, dim + s] = residuals[c, i] * mix[i, j]
        cuda.syncthreads()
        m = base + thread * own
        if m >= len(centers):
            return
        mine = cuda.local.array((own, dim), real)
        totals = cuda.local.array((own, sums), np.float64)
        for r in range(own):
            for axis in range(dim):
                mine[r, axis] = centers[min(m + r, len(centers) - 1), axis]
        multiply(mine, shared, rows, totals)
        for r in range(own):
            for s in range(sums):
                if m + r < len(centers) and s < used:
                    c, j = _split(group + s, width)
                    cuda.atomic.add(out, (c, first + j, m + r), totals[r, s])

    return Source(add_adjoint, _pass_arguments(tile.dtype, "float64"))


@cuda.jit(device=True, inline="always")
def _split(index: int, width: int) -> tuple[Any, Any]:
    """A sum's column and action feature. Division is slow, and slower on 64 bits or with a sign."""
    column = np.uint32(np.uint32(index) // np.uint32(width))
    return column, np.uint32(index - column * width)


@cache
def matrix(tile: Tile) -> Source:
    """out = k(points, centers). A thread takes one centre and a tile's rows, so writes coalesce."""
    profile, real = on_device(tile.formula), np.dtype(tile.dtype).type
    dim, side = tile.dim, tile.side

    def fill_matrix(points: Any, centers: Any, out: Any) -> None:
        start = cuda.blockIdx.x * side
        m = cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        if m >= len(centers):
            return
        mine = cuda.local.array(dim, real)
        for axis in range(dim):
            mine[axis] = centers[m, axis]
        for i in range(start, min(start + side, len(points))):
            square = real(0)
            for axis in range(dim):
                gap = mine[axis] - points[i, axis]
                square += gap * gap
            out[i, m] = profile(square)

    return Source(fill_matrix, ((tile.dtype, 2), (tile.dtype, 2), ("float64", 2)))
