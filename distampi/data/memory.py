"""What a worker remembers of the blocks that it simulated."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Self

from distampi.batch import Batch, Tally

_BUDGET = 2**28


class Memory:
    """One batch for each slot, up to 256 MiB in all. A process's threads share it."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, tuple[Hashable, Batch, Tally]] = {}

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return Memory, ()

    def recall(
        self, slot: Hashable, stamp: Hashable, make: Callable[[], tuple[Batch, Tally]]
    ) -> tuple[Batch, Tally]:
        """The batch with this stamp, for no steps if the slot holds it. Do not change it."""
        if (held := self._slots.get(slot)) and held[0] == stamp:
            return held[1], replace(held[2], steps=0)
        self._slots.pop(slot, None)
        batch, tally = make()
        if (len(self._slots) + 1) * sum(column.nbytes for column in batch) <= _BUDGET:
            self._slots[slot] = stamp, batch, tally
        return batch, tally
