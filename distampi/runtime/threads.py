"""The worker: it loads blocks, applies a function to them on several threads, and drops them.

It is the whole pool when there is no cluster, and the inside of each Ray actor when there is one.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import replace
from functools import partial, reduce
from itertools import takewhile
from queue import SimpleQueue
from typing import Any, Self

from distampi.core.batch import Batch, Tally
from distampi.data.source import Source
from distampi.rkhs import devices
from distampi.rkhs.devices import Device
from distampi.rkhs.gpu_cache import GpuCache
from distampi.runtime.cache import BlockCache
from distampi.runtime.pool import Order, add
from distampi.system import machine
from distampi.system.budget import OutOfTime, check

#: How long an interrupted run waits for its threads to finish the blocks that they are on.
_GRACE_SECONDS = 2.0


class _Helper:
    """One daemon thread. Python would wait at its exit for an executor's, even if it hangs."""

    def __init__(self) -> None:
        self._jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._thread = threading.Thread(target=self._serve, name="distampi", daemon=True)

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((future := Future[Any](), job))
        return future

    def _serve(self) -> None:
        while entry := self._jobs.get():
            try:
                entry[0].set_result(entry[1]())
            except BaseException as error:
                entry[0].set_exception(error)
            del entry  # or it would hold the last result until the next job

    def stop(self, deadline: float) -> None:
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join(max(deadline - time.monotonic(), 0))


class ThreadPool:
    """Each thread has its own copy of the source, and the calling thread has the original."""

    recoveries = 0

    def __init__(
        self, source: Source, threads: int | None, budget: int, spill: str | None, device: Device
    ) -> None:
        with devices.using(device):
            gpu = devices.gpu()
        self.threads, self.device = threads or machine.cores(), device
        self.cache, self._key = BlockCache(budget, spill, GpuCache(gpu.room) if gpu else None), 0
        self._source = source
        self._copies = [source.fork() for _ in range(self.threads - 1)]
        self._helpers = [_Helper() for _ in self._copies]
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(machine.blas_threads(1))
        self._exits.callback(self.cache.clear)
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            deadline = time.monotonic() + _GRACE_SECONDS
            for helper in self._helpers:
                helper.stop(deadline)

    def capacity(self) -> int:
        return sum(self.cache.capacity())

    def sum(
        self,
        order: Order,
        blocks: Iterable[int],
        function: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> tuple[Any, Tally]:
        if order.key and order.key != self._key:
            self.cache.clear()
            self._key = order.key
        blocks = blocks if isinstance(blocks, range) else list(blocks)
        helpers = list(zip(self._helpers, self._copies, strict=True))[: len(blocks) - 1]
        if order.draw.simulates and None in self._copies and not self._holds(order, blocks):
            helpers = []
        # Fixed shares fix the order of the additions, so a seed gives the same answer every time.
        failed, count = threading.Event(), len(helpers) + 1

        def work(source: Source | None, k: int) -> Any:
            share = takewhile(lambda _: not failed.is_set(), blocks[k::count])
            try:
                with devices.using(self.device):
                    return self._apply(source, order, share, function, args)
            except BaseException:  # after an error or Ctrl-C, leave the others nothing to do
                failed.set()
                raise

        futures = [
            helper.submit(partial(copy_context().run, work, source, k))
            for k, (helper, source) in enumerate(helpers, 1)
        ]
        try:
            total = work(self._source, 0)
        except (Exception, OutOfTime):  # but not after Ctrl-C
            wait(futures)
            raise
        try:
            wait(futures)
        finally:
            failed.set()
        return reduce(add, (future.result() for future in futures), total)

    def _holds(self, order: Order, blocks: Iterable[int]) -> bool:
        """Whether the blocks are ready, so that none of the user's code has to run."""
        return bool(order.key) and all(self.cache.stamp(block) == order.stamp for block in blocks)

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
                check()
                batch, tally = self._fetch(source, order, block)
                seen += tally
                yield batch
                block = next(queue, None)

        return function(batches(first), *args), seen

    def _fetch(self, source: Source | None, order: Order, block: int) -> tuple[Batch, Tally]:
        stamp, started = self.cache.stamp(block) if order.key else None, time.perf_counter()
        if stamp == order.stamp:
            return self.cache.get(block)
        batch, tally = order.draw.load(source, block) if stamp is None else self.cache.get(block)
        if order.labelling:
            batch = order.labelling(batch, (source or self._source).feasible, block)
        if stamp is None:
            tally = replace(tally, samples=batch.n, seconds=time.perf_counter() - started)
        if order.key:
            self.cache.put(block, batch, tally, order.stamp)
            if self.cache.on_gpu:  # the GPU keeps only what it gets from the cache
                return self.cache.get(block)
        return batch, tally
