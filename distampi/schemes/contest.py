"""Which turn's Q is the answer, by scores from the same starts, such as its policy's returns."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distampi.method import AMPI
from distampi.rkhs.function import QFunction
from distampi.spaces import Array

#: It takes at least and at most so many entries, and waits so many for a better one.
_FEWEST, _MOST, _PATIENCE = 4, 8, 2
#: A smaller share of the returns is not worth another turn.
_SLIGHT = 0.01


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
        self, q: QFunction, used: AMPI, settled: bool, returns: Array | None, ceiling: float
    ) -> bool:
        """Take in a turn's result. Say whether another turn is worth its cost."""
        self.entries += 1
        wins, tied, close = True, False, self.is_close(ceiling)
        if returns is not None and self.returns is not None:
            gains = returns - self.returns
            gain, doubt = float(gains.mean()), 2 * float(gains.std()) / math.sqrt(len(gains))
            slight = _SLIGHT * float(np.abs(returns).mean())
            wins = gain > (max(doubt, slight / 10) if self.leader == 1 and not close else 0)
            tied = abs(gain) + doubt < slight
        if wins:
            self.q, self.settled, self.returns, self.leader = q, settled, returns, self.entries
            chosen = {"evaluation", "kernel", "ridge", "basis"}
            self.settings = used.model_dump(mode="json", include=chosen, exclude_none=True)
        if self.returns is None or self.returns.mean() >= ceiling - 1e-7 * abs(ceiling):
            return False
        if self.is_close(ceiling):
            return self.entries < _MOST
        return not tied and self.entries < min(max(self.leader + _PATIENCE, _FEWEST), _MOST)

    def is_close(self, ceiling: float) -> bool:
        """Whether the leader falls short of the most that can be had by only a slight share."""
        return self.returns is not None and self.returns.mean() > ceiling - _SLIGHT * abs(ceiling)
