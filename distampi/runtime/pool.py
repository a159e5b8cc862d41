"""What the coordinator needs from its workers, and samples as the mathematics sees them."""

import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from distampi.core.batch import Tally
from distampi.data.source import Draw, Labelling
from distampi.rkhs.devices import Device
from distampi.system import budget

_KEYS = itertools.count(1)


class Order(NamedTuple):
    """A draw as the workers know it. They hold its blocks under `key`, or not at all if it is 0.

    They hold one order at a time: a new key drops the blocks of the last.
    """

    draw: Draw
    key: int
    #: It is applied to each block once for each `stamp`.
    labelling: Labelling | None = None
    stamp: int = 0


def add(a: Any, b: Any) -> Any:
    """a + b, through tuples. None is the empty sum."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, tuple):
        return tuple(add(x, y) for x, y in zip(a, b, strict=True))
    return a + b


class Pool(Protocol):
    @property
    def device(self) -> Device:
        """Where the workers compute kernel values."""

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
    #: The simulator's steps, and the workers' time in making blocks, over all the passes.
    steps: int = 0
    simulating: float = 0.0

    @staticmethod
    def total(ledgers: "list[Ledger]") -> "Ledger":
        """Their times and steps together."""
        return Ledger(
            seconds=sum(each.seconds for each in ledgers),
            steps=sum(each.steps for each in ledgers),
            simulating=sum(each.simulating for each in ledgers),
        )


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
        budget.check()
        started = time.perf_counter()
        total, tally = self._pool.sum(self._order, range(self._blocks), function, args)
        ledger, kept = self.ledger, self._order.key
        ledger.seconds += time.perf_counter() - started
        simulating = tally.seconds / min(self._pool.threads, self._blocks)
        # A block that is kept reports its tally in every pass. Any other is made again.
        ledger.steps = max(ledger.steps, tally.steps) if kept else ledger.steps + tally.steps
        before = ledger.simulating
        ledger.simulating = max(before, simulating) if kept else before + simulating
        if self._blocks == self._order.draw.blocks:
            ledger.tally, ledger.passes = tally, ledger.passes + 1
        return total

    def head(self, n: int) -> "Pooled":
        part, paired = copy.copy(self), self._order.draw.paired
        part._blocks = min(self._blocks, paired * -(-n * self._blocks // (paired * self.n)))
        return part

    def labelled(self, labelling: Labelling) -> "Pooled":
        """The same blocks, with these targets. Those that are kept are not made again."""
        other = copy.copy(self)
        other._order = self._order._replace(labelling=labelling, stamp=next(_KEYS))
        return other
