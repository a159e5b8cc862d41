"""What a GPU keeps of a worker's blocks from one pass to the next.

The mathematics hands the GPU plain arrays. A cache knows which of them are columns of a stored
block, which never change, and holds what was uploaded from each until its room is used up. The
rest is uploaded again in every pass. Passes are cyclic, so evicting would only lose every hit.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from distampi.core.batch import Batch
from distampi.core.spaces import Array

T = TypeVar("T")

#: The cache and the place of each labelled array that is alive, by its id.
_LABELS: dict[int, tuple["GpuCache", tuple[int, str]]] = {}


class _Item(NamedTuple):
    recipe: object
    value: Any
    size: int


class GpuCache:
    """Room for so many bytes. Threads may share it, each with blocks of its own."""

    def __init__(self, room: int) -> None:
        self.room, self.used = room, 0
        self._items: dict[tuple[int, str], _Item] = {}
        self._lock = threading.Lock()

    def label(self, block: int, batch: Batch) -> None:
        """Take note of a block's columns, which must be arrays that nothing else holds."""
        for name, column in zip(batch._fields, batch, strict=True):
            if len(column):
                _LABELS[id(column)] = self, (block, name)
                weakref.finalize(column, _LABELS.pop, id(column), None)

    def forget(self, block: int) -> None:
        """Drop what was uploaded from a block that is being replaced."""
        with self._lock:
            for place in self._items.keys() & {(block, name) for name in Batch._fields}:
                self.used -= self._items.pop(place).size

    def clear(self) -> None:
        self._items, self.used = {}, 0

    def fetch(
        self,
        place: tuple[int, str],
        recipe: object,
        make: Callable[[], T],
        size: Callable[[T], int],
    ) -> T:
        if (old := self._items.get(place)) and old.recipe == recipe:
            return old.value
        value = make()
        with self._lock:
            if old:
                self.used -= self._items.pop(place).size
            if self.used + (needed := size(value)) <= self.room:
                self._items[place] = _Item(recipe, value, needed)
                self.used += needed
        return value


def kept(column: Array, recipe: object, make: Callable[[], T], size: Callable[[T], int]) -> T:
    """`make()`, or what it gave before for this column of a stored block and an equal recipe."""
    if (label := _LABELS.get(id(column))) is None:
        return make()
    cache, place = label
    return cache.fetch(place, recipe, make, size)
