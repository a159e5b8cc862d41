"""Telling drift from noise in a sequence of iterates, from their values at fixed probes."""

import math
from dataclasses import dataclass, field

import numpy as np

from distampi.core.spaces import Array


def rms(values: Array) -> float:
    return math.sqrt(float(np.mean(np.square(values))))


def half_life(gamma: float, steps: float) -> float:
    """The iterations in which γᵐᵏ halves."""
    return math.log(0.5) / math.log(gamma) / steps


@dataclass
class Settling:
    """Over a half-life, Q moves as far as it then has left to go.

    So it has settled when that move is within the noise, or turns against the move before, as
    noise does and drift does not.
    """

    #: The values one and two half-lives ago, and the iterations since the later.
    marks: list[Array] = field(default_factory=list)
    since: int = 0

    def settled(self, now: Array, noise: float, window: float) -> bool:
        self.since += 1
        if self.since < window:
            return False
        marks, self.marks, self.since = self.marks, [*self.marks[-1:], now], 0
        if not marks:
            return False
        move = now - marks[-1]
        return rms(move) <= noise or (len(marks) > 1 and float(move @ (marks[1] - marks[0])) < 0)
