"""Car on the hill, the example of Ernst, Geurts and Wehenkel (2005)."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np
from numba.extending import register_jitable

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array, Box, Discount, Discrete, Domain
from distampi.core.spec import Spec
from distampi.problems.answers import checked
from distampi.system.compiling import compiled, reads

_GRAVITY, _FORCE, _SECONDS = 9.81, 4.0, 0.1
_EDGE, _TOP_SPEED = 1.0, 3.0
#: Runge–Kutta steps in a move, and the pieces of one that crosses the join of the two slopes.
_SUBSTEPS, _PIECES = 12, 32
#: The score's starts per axis, and the moves after which it stops an episode.
_STARTS, _HORIZON = 17, 100


class CarOnHill(Spec):
    """A car of unit mass, too weak to drive straight up. The state is its position p and speed.

    The hill's height is p² + p for p < 0, and p/√(1 + 5p²) beyond. Action 0 pushes with the force
    −4 for 0.1 seconds, and action 1 with +4. Passing p = −1 or the speed ±3 pays −1; otherwise
    passing p = 1 pays 1. Either ends the episode. It may start anywhere, as in `score`.
    """

    kind: Literal["car_on_hill"] = "car_on_hill"
    gamma: Discount = 0.95

    @cached_property
    def domain(self) -> Domain:
        states = Box([-_EDGE, -_TOP_SPEED], [_EDGE, _TOP_SPEED])
        return Domain(states=states, actions=Discrete(2), gamma=self.gamma)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator | None = None
    ) -> tuple[Array, Array, Array]:
        forces = np.where(np.asarray(actions) == 1, _FORCE, -_FORCE)
        following = _drive(np.ascontiguousarray(states, dtype=np.float64), forces)
        position, speed = following.T
        lost = (position < -_EDGE) | (np.abs(speed) > _TOP_SPEED)
        won = (position > _EDGE) & ~lost
        return following, won.astype(float) - lost, won | lost

    def score(self, policy: Callable[[Array], Array]) -> float:
        """The mean discounted return of 100 moves, from a 17 × 17 grid of starts over the box.

        `policy` maps (n, 2) states to (n,) actions, as `solution.act` does.
        """
        axis = np.linspace(0, 1, _STARTS)
        grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
        states, total = self.domain.states.from_unit(grid), 0.0
        for move in range(_HORIZON):
            actions = checked(
                policy(states.copy()), (len(states),), "The policy", "actions", states
            )
            if not (valid := np.isin(actions, (0, 1))).all():
                raise ProblemError(
                    f"The policy chose {actions[valid.argmin()]:g} in the state "
                    f"{states[valid.argmin()].tolist()}. Return 0 to push left, or 1 to push right."
                )
            following, rewards, terminated = self.step(states, actions)
            total += self.gamma**move * rewards.sum()
            if not len(states := following[~terminated]):
                break
        return float(total / _STARTS**2)


@register_jitable
def _slope(position: float) -> tuple[float, float]:
    """The hill's slope, and the cosine of its angle."""
    if position < 0:
        slope = 2 * position + 1
    else:
        base = 1 + 5 * position * position
        slope = 1 / (base * math.sqrt(base))
    return slope, 1 / math.sqrt(1 + slope * slope)


@register_jitable
def _rates(position: float, pace: float, force: float) -> tuple[float, float]:
    """The equation of motion, for the pace along the road.

    For the horizontal speed it would hold the hill's curvature, which jumps at p = 0.
    """
    slope, cosine = _slope(position)
    return pace * cosine, (force - _GRAVITY * slope) * cosine


@register_jitable
def _runge_kutta(position: float, pace: float, force: float, h: float) -> tuple[float, float]:
    p1, w1 = _rates(position, pace, force)
    p2, w2 = _rates(position + h / 2 * p1, pace + h / 2 * w1, force)
    p3, w3 = _rates(position + h / 2 * p2, pace + h / 2 * w2, force)
    p4, w4 = _rates(position + h * p3, pace + h * w3, force)
    return position + h / 6 * (p1 + 2 * (p2 + p3) + p4), pace + h / 6 * (w1 + 2 * (w2 + w3) + w4)


@compiled(reads("f8", 2), reads("f8", 1))
def _drive(states: Array, forces: Array) -> Array:
    following, h = np.empty((len(states), 2)), _SECONDS / _SUBSTEPS
    for i in range(len(states)):
        position = states[i, 0]
        pace = states[i, 1] / _slope(position)[1]
        for _ in range(_SUBSTEPS):
            ahead = _runge_kutta(position, pace, forces[i], h)
            if (ahead[0] < 0) == (position < 0):
                position, pace = ahead
            else:  # the rates have a kink here, which costs the method two orders
                for _ in range(_PIECES):
                    position, pace = _runge_kutta(position, pace, forces[i], h / _PIECES)
        following[i, 0], following[i, 1] = position, pace * _slope(position)[1]
    return following
