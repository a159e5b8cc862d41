"""How to read and set a state, and its bounds. Nothing else is known about any environment."""

import numbers
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium.envs import classic_control

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array, Box
from distampi.problems.gym.making import Env, name_of
from distampi.problems.gym.observations import discrete_box


def refusal(env: Env, cause: str) -> ProblemError:
    return ProblemError(
        f"{name_of(env)} cannot be used as a simulator: {cause} If that is not possible, log its "
        "episodes and solve from them with da.read_transitions(path, gamma)."
    )


def _get(env: Any) -> Any:
    return env.state


def _set(env: Any, state: Array) -> None:
    env.state = state


def _set_number(env: Any, state: Array) -> None:
    env.state = state[0]


def _get_cell(env: Any) -> Any:
    return env.s


def _set_cell(env: Any, state: Array) -> None:
    env.s = int(state[0])


def _set_whole(env: Any, state: Array) -> None:
    env.state = state.astype(np.int64) if np.ndim(env.state) else int(state[0])


def _same(observation: Any) -> Any:
    return observation


def _pendulum(observation: Array) -> Any:
    cos, sin, speed = observation
    return np.arctan2(sin, cos), speed


def _acrobot(observation: Array) -> Any:
    cos1, sin1, cos2, sin2, speed1, speed2 = observation
    return np.arctan2(sin1, cos1), np.arctan2(sin2, cos2), speed1, speed2


def _around_zero(*high: float, periodic: tuple[int, ...] = ()) -> Box:
    return Box(np.negative(high), high, periodic)


def _classic(env: Any) -> tuple[Box | None, Callable[[Any], Any]]:
    """The bounds of `env.state`, and how an observation gives it."""
    match env:
        case classic_control.CartPoleEnv():
            # Gymnasium does not bound the speeds. No push can catch a pole that turns faster.
            return _around_zero(env.x_threshold, 3.0, env.theta_threshold_radians, 3.5), _same
        case classic_control.MountainCarEnv() | classic_control.Continuous_MountainCarEnv():
            return Box([env.min_position, -env.max_speed], [env.max_position, env.max_speed]), _same
        case classic_control.PendulumEnv():
            return _around_zero(np.pi, env.max_speed, periodic=(0,)), _pendulum
        case classic_control.AcrobotEnv():
            box = _around_zero(np.pi, np.pi, env.MAX_VEL_1, env.MAX_VEL_2, periodic=(0, 1))
            return box, _acrobot
    return None, _same


@dataclass(frozen=True)
class Hooks:
    """The user's hooks, with the defaults filled in. `Gymnasium` explains them."""

    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Array], Any]
    state_of: Callable[[Any], Any]
    bounds: Box | None
    #: Whether `state_of` is a default, which the environment's observations may not bear out.
    guessed: bool

    @classmethod
    def of(cls, env: Env, get_state: Any, set_state: Any, state_of: Any, bounds: Any) -> Self:
        known, inverse = _classic(env.unwrapped) if get_state is None else (None, _same)
        if set_state is None:
            env.reset(seed=0)  # there may be no state before
            if get_state is None and discrete_box(env.observation_space):
                toy = not hasattr(env.unwrapped, "state") and hasattr(env.unwrapped, "s")
                get_state, set_state = (_get_cell, _set_cell) if toy else (_get, _set_whole)
        if set_state is None:
            number = isinstance(getattr(env.unwrapped, "state", None), numbers.Real)
            set_state = _set_number if number else _set
        return cls(get_state or _get, set_state, state_of or inverse, bounds or known, not state_of)

    def read(self, env: Env) -> Array:
        """A (d,) copy of the state."""
        bare = env.unwrapped
        if self.get_state is _get and not hasattr(bare, "state"):
            raise refusal(
                env,
                "it has no attribute `state`. Pass get_state(env), which returns all of its state "
                "as numbers, and set_state(env, state), which puts it there.",
            )
        given = self.get_state(bare)
        try:
            state = np.array(given, dtype=np.float64, ndmin=1)
            if state.ndim == 1 and state.size and np.isfinite(state).all():
                return state
        except (TypeError, ValueError):
            pass
        raise refusal(
            env,
            f"its state reads as {reprlib.repr(given)}. Pass get_state(env) and "
            "set_state(env, state) that convert it to and from a flat list of finite numbers.",
        )
