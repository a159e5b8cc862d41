"""Stepping an environment from given states: one at a time, or many in its vector form."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from distampi.core.spaces import Array
from distampi.problems.gym.hooks import Hooks
from distampi.problems.gym.making import Env, name_of, stripped
from distampi.problems.stepwise import step_each

#: The fewest and the most states that a vector environment is made for.
_NARROWEST, _WIDEST = 64, 4096


class Single:
    """Steps one environment, through those of its wrappers that can change a transition."""

    def __init__(self, env: Env, hooks: Hooks) -> None:
        self.env, self._bare = stripped(env), env.unwrapped
        self._get, self._set = hooks.get_state, hooks.set_state

    def reset(self, rng: np.random.Generator) -> None:
        """Start an episode. From here on, the environment draws from `rng`."""
        self._bare.np_random = rng
        self.env.reset()

    def one(self, state: Array, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        self._set(self._bare, state)
        _, reward, terminated, truncated, _ = self.env.step(action)
        following = self._get(self._bare)
        if terminated or truncated:
            # An environment may remember that it ended: CartPole pays nothing for a second fall.
            following = np.array(following)
            self.reset(rng)
        return following, reward, terminated

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        self.reset(rng)
        return step_each(self.one, states, actions, rng, name_of(self.env))


class Vector:
    """Steps the vector form that an environment registers. The same hooks set all its states.

    It may hold them as the rows or as the `columns` of an array.
    """

    def __init__(self, spec: EnvSpec, hooks: Hooks, columns: bool) -> None:
        self._spec, self._hooks, self._columns = spec, hooks, columns
        self._envs: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Vector, (self._spec, self._hooks, self._columns)

    def env(self, n: int = 1) -> Any:
        """One for at least n states. Rollouts ask for every n, so widths are powers of two."""
        width = max(_NARROWEST, 1 << (n - 1).bit_length())
        if width not in self._envs:
            self._envs[width] = gymnasium.make_vec(self._spec, width, "vector_entry_point")
        return self._envs[width]

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        n = len(states)
        answer = np.empty(np.shape(states)), np.empty(n), np.empty(n, bool)
        for start in range(0, n, _WIDEST):
            size = min(_WIDEST, n - start)
            env = self.env(size)
            env.unwrapped.np_random = rng
            env.reset()  # or it would restart, instead of step, the rows that ended last time
            rows = start + np.minimum(np.arange(env.num_envs), size - 1)
            padded = np.take(states, rows, axis=0).astype(np.float64, copy=False)
            self._hooks.set_state(env.unwrapped, padded.T if self._columns else padded)
            _, rewards, terminated, _, _ = env.step(actions[rows])
            held = np.asarray(self._hooks.get_state(env.unwrapped))
            parts = held.T if self._columns else held, rewards, terminated
            for whole, part in zip(answer, parts, strict=True):
                whole[start : start + size] = part[:size]
        return answer
