"""The worker: it loads blocks, applies a function to them on several threads, and drops them.

It is the whole pool when there is no cluster, and the inside of each Ray actor when there is one.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from typing import Any, Self

from distampi import machine
from distampi.batch import Batch, Tally
from distampi.data.source import Source
from distampi.rkhs import devices
from distampi.rkhs.devices import Device
from distampi.rkhs.shelf import Shelf
from distampi.runtime.pool import Order, add
from distampi.runtime.store import Store


class ThreadPool:
    """Each thread has its own copy of the source, and the calling thread has the original."""

    recoveries = 0

    def __init__(
        self, source: Source, threads: int | None, budget: int, spill: str | None, device: Device
    ) -> None:
        with devices.using(device):
            gpu = devices.gpu()
        self.threads, self.device = threads or machine.cores(), device
        self.store, self._key = Store(budget, spill, Shelf(gpu.room) if gpu else None), 0
        self._source = source
        self._copies = [source.fork() for _ in range(self.threads - 1)]
        self._helpers = [ThreadPoolExecutor(1, "distampi") for _ in self._copies]
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(machine.blas_threads(1))
        self._exits.callback(self.store.clear)
        for helper in self._helpers:
            self._exits.enter_context(helper)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def capacity(self) -> int:
        return sum(self.store.capacity())

    def sum(
        self,
        order: Order,
        blocks: Iterable[int],
        function: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> tuple[Any, Tally]:
        if order.key and order.key != self._key:
            self.store.clear()
            self._key = order.key
        blocks = blocks if isinstance(blocks, range) else list(blocks)
        helpers = list(zip(self._helpers, self._copies, strict=True))[: len(blocks) - 1]
        if order.draw.simulates and None in self._copies and not self._holds(order, blocks):
            helpers = []
        queue = iter(blocks)  # shared: each thread takes the next block when it is free

        def work(source: Source | None) -> Any:
            try:
                with devices.using(self.device):
                    return self._apply(source, order, queue, function, args)
            finally:
                for _ in queue:  # after an error or Ctrl-C, leave the others nothing to do
                    pass

        futures = [helper.submit(work, source) for helper, source in helpers]
        try:
            total = work(self._source)
        finally:
            wait(futures)
        return reduce(add, (future.result() for future in futures), total)

    def _holds(self, order: Order, blocks: Iterable[int]) -> bool:
        """Whether the blocks are ready, so that none of the user's code has to run."""
        return bool(order.key) and all(self.store.stamp(block) == order.stamp for block in blocks)

    def _apply(
        self,
        source: Source | None,
        order: Order,
        queue: Iterator[int],
        function: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> tuple[Any, Tally] | None:
        first = next(queue, None)
        if first is None:
            return None
        seen = Tally()

        def batches(block: int | None) -> Iterator[Batch]:
            nonlocal seen
            while block is not None:
                batch, tally = self._fetch(source, order, block)
                seen += tally
                yield batch
                block = next(queue, None)

        return function(batches(first), *args), seen

    def _fetch(self, source: Source | None, order: Order, block: int) -> tuple[Batch, Tally]:
        stamp, started = self.store.stamp(block) if order.key else None, time.perf_counter()
        if stamp == order.stamp:
            return self.store.get(block)
        batch, tally = order.draw.load(source, block) if stamp is None else self.store.get(block)
        if order.labelling:
            batch = order.labelling(batch, (source or self._source).feasible, block)
        if stamp is None:
            tally = replace(tally, samples=batch.n, seconds=time.perf_counter() - started)
        if order.key:
            self.store.put(block, batch, tally, order.stamp)
            if self.store.shelf:  # the GPU keeps only what it gets from the store
                return self.store.get(block)
        return batch, tally
