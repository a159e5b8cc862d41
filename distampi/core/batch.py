"""The records that pass between the layers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from distampi.core.spaces import Array

ABSENT = np.empty(0)


def rows_of(columns: Iterable[Array], rows: Array | slice) -> list[Array]:
    """By a slice, a mask or indices. For narrow arrays, `take` is far faster than indexing."""
    if isinstance(rows, slice):
        return [column[rows] if len(column) else column for column in columns]
    index = np.flatnonzero(rows) if rows.dtype == bool else rows
    return [column.take(index, axis=0) if len(column) else column for column in columns]


class Batch(NamedTuple):
    """A block of samples, one per row. A column that nothing needs is `ABSENT`.

    A row stands for a whole rollout: `rewards` is its discounted sum of rewards and bonuses,
    `next_states` is where it ended, and `discounts` is the weight of the value there (0 after a
    termination). So the regression target of equation 7 is rewards + discounts · v(next_states).
    """

    states: Array
    actions: Array
    rewards: Array = ABSENT
    discounts: Array = ABSENT
    next_states: Array = ABSENT
    targets: Array = ABSENT
    #: The policy at `next_states`, as weights on the action features. For m = ∞.
    next_policy: Array = ABSENT
    #: Each row's weight in the regression, from 0 to 1. They are all 1 if it is absent.
    weights: Array = ABSENT
    #: With hints, `states` and `actions` are in the regression's coordinates, and `targets` leave
    #: out the `known` reward. The last two are the same for the policy's pairs at `next_states`.
    known: Array = ABSENT
    next_points: Array = ABSENT
    next_known: Array = ABSENT

    @property
    def n(self) -> int:
        return len(self.states)

    def at(self, rows: Array | slice) -> "Batch":
        """Some of its rows."""
        return Batch(*rows_of(self, rows))

    @staticmethod
    def joined(batches: "Iterable[Batch]") -> "Batch":
        columns = zip(*batches, strict=True)
        return Batch(*(np.concatenate(parts) if len(parts[0]) else ABSENT for parts in columns))

    @property
    def total_weight(self) -> float:
        return float(self.weights.sum()) if len(self.weights) else self.n


class Decision(NamedTuple):
    """What a backup makes of rows of Q values: value = Σ probs · Q + bonus."""

    probs: Array
    bonus: Array
    value: Array


@dataclass(frozen=True)
class Tally:
    """What was seen while blocks were made. Tallies add."""

    samples: int = 0
    steps: int = 0
    outside: int = 0
    terminated: int = 0
    seconds: float = 0.0
    lowest_reward: float = math.inf
    highest_reward: float = -math.inf

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.samples + other.samples,
            self.steps + other.steps,
            self.outside + other.outside,
            self.terminated + other.terminated,
            self.seconds + other.seconds,
            min(self.lowest_reward, other.lowest_reward),
            max(self.highest_reward, other.highest_reward),
        )


class Samples(Protocol):
    """Blocks of samples, wherever they are. The mathematics reaches them only through `sum`."""

    @property
    def n(self) -> int: ...

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add up `function(batches, *args)` over the workers; tuples add element by element.

        Each worker calls it with an iterator over its share of the batches, so that it can
        prepare once and accumulate in place. The result must not depend on how they are shared.
        """

    def head(self, n: int) -> "Samples":
        """The first blocks, holding at least `n` samples if there are so many."""
