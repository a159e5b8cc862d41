"""What the coordinator needs from its workers, and samples as the mathematics sees them."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from distampi.batch import Tally
from distampi.data.source import Draw, Source
from distampi.errors import SettingsError
from distampi.runtime.clusters import Local, Ray

_KEYS = itertools.count(1)


class Order(NamedTuple):
    """A draw as the workers know it. They hold its blocks under `key`, or not at all if it is 0.

    They hold one order at a time: a new key drops the blocks of the last.
    """

    draw: Draw
    key: int


def add(a: Any, b: Any) -> Any:
    """a + b, through tuples. None is the empty sum."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, tuple):
        return tuple(add(x, y) for x, y in zip(a, b, strict=True))
    return a + b


class Pool(Protocol):
    @property
    def recoveries(self) -> int:
        """The workers that were lost so far, and whose blocks were rebuilt."""

    @property
    def threads(self) -> int:
        """How many blocks it works on at once."""

    def capacity(self) -> int:
        """The bytes of batches that it can hold, in memory and on disk."""

    def sum(
        self, order: Order, blocks: range, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> tuple[Any, Tally]:
        """Add up function(batches, *args), and the tallies, counting each block once."""


@dataclass
class Ledger:
    """What an iteration's samples have cost."""

    tally: Tally = field(default_factory=Tally)
    passes: int = 0
    seconds: float = 0.0


class Pooled:
    """`Samples` on a pool. A block is made when a sum first needs it."""

    def __init__(self, pool: Pool, draw: Draw, *, keep: bool = False) -> None:
        self._pool, self._order = pool, Order(draw, next(_KEYS) if keep else 0)
        self._blocks = draw.blocks
        self.ledger = Ledger()

    @property
    def n(self) -> int:
        return self._order.draw.rows(self._blocks)

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        started = time.perf_counter()
        total, tally = self._pool.sum(self._order, range(self._blocks), function, args)
        self.ledger.seconds += time.perf_counter() - started
        if self._blocks == self._order.draw.blocks:
            self.ledger.tally = tally
            self.ledger.passes += 1
        return total

    def head(self, n: int) -> "Pooled":
        part = Pooled(self._pool, self._order.draw)
        part._order, part.ledger = self._order, self.ledger
        part._blocks = min(self._blocks, -(-n * self._blocks // self.n))
        return part


def default_cluster() -> Local | Ray:
    """The Ray cluster that this process is already in, or else this process."""
    ray = sys.modules.get("ray")
    if os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()):
        return Ray()
    return Local()


@contextmanager
def open_pool(cluster: Local | Ray | None, source: Source, code: Any = ()) -> Iterator[Pool]:
    """Start the workers, and stop them afterwards. `code` lists the user's objects to ship."""
    cluster = cluster or default_cluster()
    if isinstance(cluster, Local):
        from distampi.runtime.threads import ThreadPool

        with ThreadPool(source, cluster.threads, cluster.budget(), cluster.spill) as pool:
            yield pool
    elif isinstance(cluster, Ray):
        from distampi.runtime.ray.pool import ray_pool

        with ray_pool(cluster, source, code) as actors:
            yield actors
    else:
        raise SettingsError(f"cluster must be da.Ray(...), da.Local(...) or None; got {cluster!r}.")
