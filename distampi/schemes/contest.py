"""Which turn's Q is the answer, by scores from the same starts, such as its policy's returns."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distampi.method import AMPI
from distampi.rkhs.function import QFunction
from distampi.spaces import Array

#: It takes at least and at most so many entries, and waits so many for a better one.
_FEWEST, _MOST, _PATIENCE = 4, 8, 2
#: A smaller share of the returns is not worth another turn.
_SLIGHT = 0.01


class Goal(NamedTuple):
    #: The most that the rewards allow, and whether Q expects that, so that any shortfall counts.
    ceiling: float
    flat: bool = False
    #: What the size of a return is measured from.
    origin: float = 0.0


@dataclass
class Contest:
    """The first entry was fitted on all of τ. It leads until another is clearly better."""

    q: QFunction | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    settled: bool = False
    returns: Array | None = None
    entries: int = 0
    #: The entry that leads, counted from 1.
    leader: int = 0

    def enter(
        self, q: QFunction, used: AMPI, settled: bool, returns: Array | None, goal: Goal
    ) -> bool:
        """Take in a turn's result. Say whether another turn is worth its cost."""
        ceiling, flat, origin = goal
        self.entries += 1
        wins, tied = True, False
        if returns is not None and self.returns is not None:
            gains = returns - self.returns
            gain, doubt = float(gains.mean()), 2 * float(gains.std()) / math.sqrt(len(gains))
            slight = _SLIGHT * float(np.abs(returns - origin).mean())
            wins = gain > (max(doubt, slight / 10) if self.leader == 1 and not flat else 0)
            tied = abs(gain) + doubt < slight
        if wins:
            self.q, self.settled, self.returns, self.leader = q, settled, returns, self.entries
            chosen = {"evaluation", "kernel", "ridge", "basis"}
            self.settings = used.model_dump(mode="json", include=chosen, exclude_none=True)
        if self.returns is None or self.returns.mean() >= ceiling - 1e-7 * abs(ceiling):
            return False
        last = _MOST if flat else min(max(self.leader + _PATIENCE, _FEWEST), _MOST)
        return (flat or not tied) and self.entries < last
