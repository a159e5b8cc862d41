"""Products with the kernel matrix on the GPU. They take and return arrays on the host."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from distampi.core.batch import Batch
from distampi.core.spaces import Array
from distampi.cuda import tiles
from distampi.cuda.runtime import Buffer, Runtime
from distampi.cuda.tiles import Tile
from distampi.rkhs import gpu_cache
from distampi.rkhs.actions import OneHot
from distampi.rkhs.features import KernelFeatures, Mix
from distampi.rkhs.function import QFunction

#: Blocks are merged up to so many rows, or entries of their mix: a launch costs the host 0.1 ms.
MERGED = 2**19


class _Rows(NamedTuple):
    """A `Mix`, with its rows sorted and cut so that those of a tile share their action features."""

    pieces: Buffer
    order: Buffer
    mix: Buffer


class _Block(NamedTuple):
    """A batch on the GPU. Its `cuts` are its rows' `pieces`, on the host."""

    points: Buffer
    rows: _Rows
    cuts: Array
    targets: Buffer | None


def _cut(first: Array, side: int) -> Array:
    """(first, start, count) of each run of at most `side` equal entries, once they are sorted."""
    counts = np.bincount(first)
    stops = np.cumsum(counts)
    pieces = [
        (block, start, min(side, stops[block] - start))
        for block in np.flatnonzero(counts)
        for start in range(stops[block] - counts[block], stops[block], side)
    ]
    return np.array(pieces).reshape(-1, 3)


def _size(*buffers: Buffer) -> int:
    return sum(buffer.array.nbytes for buffer in buffers)


class Products:
    """The centres of some features on the GPU, and the kernels that read them."""

    def __init__(self, runtime: Runtime, features: KernelFeatures) -> None:
        self.runtime, self.features = runtime, features
        self._embedding = features.box, features.kernel, features.precision
        self._centers = runtime.put(features.embed(features.centers), features.precision)

    def tile(self, sums: int) -> Tile:
        features, dim = self.features, self._centers.array.shape[1]
        return Tile.of(features.kernel.formula, features.precision, dim, sums, self.runtime.threads)

    def points(self, states: Array) -> Buffer:
        def upload() -> Buffer:
            return self.runtime.put(self.features.embed(states), self.features.precision)

        return gpu_cache.kept(states, self._embedding, upload, _size)

    def rows(self, mix: Mix, tile: Tile) -> _Rows:
        put = self.runtime.put
        pieces = put(_cut(mix.first, tile.side), "int32")
        return _Rows(pieces, put(mix.order(), "int32"), put(mix.weights, "float64"))

    def apply(
        self,
        kernel: Callable[[Tile], tiles.Source],
        tile: Tile,
        points: Buffer,
        rows: _Rows,
        residuals: Buffer,
        coefficients: Buffer,
    ) -> None:
        """Queue `tiles.forward` with the weights, or `tiles.adjoint` with the sums."""
        sums = len(coefficients.array) * rows.mix.array.shape[1]
        grid = len(rows.pieces.array), -(-self.features.size // tile.side), -(-sums // tile.sums)
        self.runtime.launch(
            kernel, tile, grid, points, self._centers, *rows, residuals, coefficients
        )

    def matrix(self, states: Array) -> Buffer:
        tile, size = self.tile(1), self.features.size
        out = self.runtime.zeros(len(states), size)
        grid = -(-len(states) // tile.side), -(-size // tile.threads)
        self.runtime.launch(tiles.matrix, tile, grid, self.points(states), self._centers, out)
        return out


def evaluator(
    runtime: Runtime, features: KernelFeatures, weights: Array
) -> Callable[[Array], Array]:
    """Each row of weights is a column with one action feature, subtracted from zero targets."""
    with runtime.selected():
        products = Products(runtime, features)
        tile = products.tile(len(weights))
        negated = runtime.put(-weights[:, None], features.precision)

    def evaluate(states: Array) -> Array:
        with runtime.selected():
            out = runtime.zeros(len(weights), len(states))
            rows = products.rows(Mix.dense(np.ones((len(states), 1))), tile)
            products.apply(tiles.forward, tile, products.points(states), rows, out, negated)
            return np.ascontiguousarray(runtime.get(out.array).T)

    return evaluate


class GpuSweep:
    """A `Sweep` whose sums stay on the GPU until they are asked for."""

    def __init__(
        self, runtime: Runtime, features: KernelFeatures, weights: Array, columns: int
    ) -> None:
        self._runtime = runtime
        with runtime.selected():
            self.products = Products(runtime, features)
            self._weights = runtime.put(weights, features.precision)
            self._sums = runtime.zeros(columns, *weights.shape[1:])

    def queue(self, tile: Tile, points: Buffer, rows: _Rows, residuals: Buffer) -> None:
        """`add`, on targets that are on the GPU and become the residuals. It does not wait."""
        self.products.apply(tiles.forward, tile, points, rows, residuals, self._weights)
        self.products.apply(tiles.adjoint, tile, points, rows, residuals, self._sums)

    def add(self, states: Array, mix: Mix, targets: Array) -> Array:
        with self._runtime.selected():
            tile = self.products.tile(len(targets) * mix.weights.shape[1])
            residuals = self._runtime.put(targets, "float64")
            self.queue(tile, self.products.points(states), self.products.rows(mix, tile), residuals)
            return self._runtime.get(residuals.array)

    def sums(self) -> Array:
        with self._runtime.selected():
            return self._runtime.get(self._sums.array)


def _merged(runtime: Runtime, blocks: list[_Block]) -> tuple[Buffer, _Rows]:
    """Their points and rows, one block after another."""
    if len(blocks) == 1:
        return blocks[0].points, blocks[0].rows

    def joined(arrays: Iterable[Any]) -> Buffer:
        return runtime.lend(runtime.xp.concatenate(list(arrays)))

    starts = np.cumsum([0, *(len(block.points.array) for block in blocks[:-1])]).tolist()
    pairs = list(zip(blocks, starts, strict=True))
    pieces = runtime.put(
        np.vstack([block.cuts + np.array([0, start, 0]) for block, start in pairs]), "int32"
    )
    order = joined(block.rows.order.array + start for block, start in pairs)
    mix = joined(block.rows.mix.array for block in blocks)
    return joined(block.points.array for block in blocks), _Rows(pieces, order, mix)


def residual_sums(
    runtime: Runtime, batches: Iterable[Batch], q: QFunction, with_targets: bool
) -> tuple[Array, float, float]:
    """A pass of the regression. For blocks that are kept, no sample moves to or from the host.

    So the host never waits, and queues the next blocks while the GPU works on these.
    """
    assert isinstance(q.features, KernelFeatures)
    sweep, actions, xp = GpuSweep(runtime, q.features, q.weights[None], 1), q.actions, runtime.xp
    tile = sweep.products.tile(1 if isinstance(actions, OneHot) else actions.size)
    layout = actions.space, actions.shares.tobytes(), tile.side

    def laid_out(taken: Array) -> tuple[_Rows, Array]:
        return sweep.products.rows(mix := actions.mix(taken), tile), _cut(mix.first, tile.side)

    def uploaded(batch: Batch) -> _Block:
        rows = gpu_cache.kept(
            batch.actions, layout, lambda: laid_out(batch.actions), lambda both: _size(*both[0])
        )
        targets = None
        if with_targets:
            targets = gpu_cache.kept(
                batch.targets, None, lambda: runtime.put(batch.targets[None], "float64"), _size
            )
        return _Block(sweep.products.points(batch.states), *rows, targets)

    def queue(blocks: list[_Block]) -> Any:
        points, rows = _merged(runtime, blocks)
        residuals = runtime.zeros(1, len(points.array))
        if targets := [block.targets.array for block in blocks if block.targets]:
            residuals = runtime.lend(xp.concatenate(targets, axis=1) - float(q.offset))
        sweep.queue(tile, points, rows, residuals)
        return xp.stack([residuals.array.sum(), xp.square(residuals.array).sum()])

    sums, waiting, count = 0.0, list[_Block](), 0
    for batch in batches:  # this runs the user's simulator, which may have its own use for CuPy
        with runtime.selected():
            waiting.append(uploaded(batch))
            if (count := count + waiting[-1].rows.mix.array.size) >= MERGED:
                sums, waiting, count = sums + queue(waiting), [], 0
    with runtime.selected():
        total, squares = runtime.get(sums + (queue(waiting) if waiting else xp.zeros(2))).tolist()
        return sweep.sums()[0], total, squares
