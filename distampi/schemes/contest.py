"""Which turn's Q is the answer, by its policy's returns from the same starts."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distampi.method import AMPI
from distampi.rkhs.function import QFunction
from distampi.spaces import Array

_MOST_ENTRIES, _PATIENCE = 6, 2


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

    def enter(self, q: QFunction, used: AMPI, settled: bool, returns: Array | None) -> bool:
        """Take in a turn's result. Say whether another turn is worth its cost."""
        self.entries += 1
        wins, tied = True, False
        if returns is not None and self.returns is not None:
            gains = returns - self.returns
            doubt = 2 * float(gains.std()) / math.sqrt(len(gains))
            slight = 1e-3 * float(np.abs(returns).mean())
            wins = bool(gains.mean() > (doubt + slight if self.leader == 1 else 0))
            tied = abs(float(gains.mean())) + doubt < slight
        if wins:
            self.q, self.settled, self.returns, self.leader = q, settled, returns, self.entries
            chosen = {"evaluation", "kernel", "ridge", "basis"}
            self.settings = used.model_dump(mode="json", include=chosen, exclude_none=True)
        return (
            returns is not None
            and not tied
            and self.entries - self.leader < _PATIENCE
            and self.entries < _MOST_ENTRIES
        )
