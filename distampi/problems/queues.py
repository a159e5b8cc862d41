"""The criss-cross network of queues."""

from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from distampi.core.spaces import Array, Box, Discrete, Domain
from distampi.core.spec import Spec

#: What happens to the three queues: an arrival at the first or the third, a service of the second,
#: and one of the first or the third.
_EVENTS = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0], [-1, 1, 0], [0, 0, -1]])


class CrissCross(Spec):
    """As in Dai and Gluzman (2022). The mean number of jobs is to be least.

    Jobs of classes 1 and 3 each arrive at the rate `arrivals`, and share a server of rate 2. Jobs
    of class 1 go on to a second server of rate 1. The action is the class that goes first if both
    wait. A step is one event of the uniformised chain. A queue with `room` jobs takes no more.
    """

    kind: Literal["criss_cross"] = "criss_cross"
    arrivals: PositiveFloat = 0.6
    room: PositiveInt = 30

    @cached_property
    def domain(self) -> Domain:
        queues = Box(
            [0] * 3, [self.room] * 3, integer=[0, 1, 2], names=["jobs 1", "jobs 2", "jobs 3"]
        )
        return Domain(queues, Discrete(2, names=["class 1", "class 3"]), average=True)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        return np.zeros((n, 3))

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        ends = np.cumsum([self.arrivals, self.arrivals, 1])
        event = np.searchsorted(ends, (ends[-1] + 2) * rng.random(len(states)))
        third = np.where(actions == 1, states[:, 2] > 0, states[:, 0] == 0)
        following = states + _EVENTS[event + (event == 3) * third]
        blocked = ((following < 0) | (following > self.room)) @ np.ones(3, bool)
        following[blocked] = states[blocked]
        return following, self.known_reward(states, actions), np.zeros(len(states), bool)

    def known_reward(self, states: Array, actions: Array) -> Array:
        return -states @ np.ones(3)

    def features(self, states: Array) -> Array:
        """A job more matters most where there are few."""
        return np.sqrt(states)
