"""Ordinary episodes of an environment, and what they show of its states."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from distampi.core.errors import ProblemError, SettingsError
from distampi.core.spaces import Array, Box
from distampi.problems.gym.actions import Actions
from distampi.problems.gym.hooks import Hooks, refusal
from distampi.problems.gym.making import Env, name_of
from distampi.problems.gym.observations import discrete_box

#: The record has at least the first number of steps. It goes on to the end of its first episode,
#: where a hidden clock shows, but not past the second.
_FEWEST, _MOST = 200, 2048


class Move(NamedTuple):
    state: Array
    action: Array
    #: The state of the random generator before the step.
    luck: Any
    outcome: tuple[Array, float, bool]
    #: What `state_of` makes of the observation that followed, if it can read it.
    seen: Array | None


class Trial:
    """Random episodes in the environment as the user made it, with no state ever set."""

    def __init__(self, env: Env, hooks: Hooks, actions: Actions) -> None:
        self.env, self.hooks, self.actions = env, hooks, actions
        self.rng = np.random.default_rng(0)
        self.moves = self._record()
        self._states = np.array([move.state for move in self.moves])
        self._following = np.array([move.outcome[0] for move in self.moves])
        self._scale = np.abs([self._states, self._following]).max(axis=(0, 1))
        self._largest_reward = np.abs([move.outcome[1] for move in self.moves]).max()
        if np.array_equal(self._states, self._following):
            raise refusal(
                env, "its steps never change the state. Let get_state(env) read the `env` it gets."
            )
        self.box = hooks.bounds or self._observation_box()
        if self.box.dim != len(self._scale):
            raise SettingsError(
                f"{name_of(env)} has states of length {len(self._scale)}, but its bounds have "
                f"{self.box.dim} axes. Pass bounds=da.Box(low, high), with one entry for each."
            )

    def _record(self) -> list[Move]:
        env, hooks, rng = self.env, self.hooks, self.rng
        env.unwrapped.np_random = rng
        env.reset()
        moves, ended = [], False
        for action in self.actions.convert(self.actions.space.sample(_MOST, rng)):
            state, luck = hooks.read(env), rng.bit_generator.state
            answer: Any = env.step(action.copy())
            if len(answer) != 5:
                raise ProblemError(
                    f"{name_of(env)}.step returned {len(answer)} values. Return (observation, "
                    "reward, terminated, truncated, info), so that a time limit is not an end."
                )
            observation, reward, terminated, truncated, _ = answer
            if np.size(reward) != 1 or not np.isfinite(reward):
                raise ProblemError(
                    f"{name_of(env)}.step returned the reward {reward} for the state "
                    f"{state.tolist()}. Return one finite number."
                )
            outcome = hooks.read(env), np.asarray(reward).item(), bool(terminated)
            moves.append(Move(state, action, luck, outcome, self._seen(observation, state.shape)))
            if terminated or truncated:
                ended = True
                env.reset()
            if ended and len(moves) >= _FEWEST:
                break
        return moves

    def _seen(self, observation: Any, shape: tuple[int, ...]) -> Array | None:
        try:
            state = np.array(self.hooks.state_of(observation), dtype=np.float64, ndmin=1)
        except (TypeError, ValueError):
            if self.hooks.guessed:
                return None
            raise
        if state.shape != shape and not self.hooks.guessed:
            raise ProblemError(
                f"state_of returned the shape {state.shape}, expected {shape}. "
                "Return the state of one observation, as get_state does."
            )
        return state if state.shape == shape else None

    def agree(self, ours: Any, theirs: Any) -> bool:
        """Whether states are equal, up to float32's rounding and whole turns of periodic axes."""
        gap, box = np.subtract(ours, theirs), self.hooks.bounds
        if box and box.periodic:
            gap = np.where(box.wraps, (gap + box.width / 2) % box.width - box.width / 2, gap)
        return bool((np.abs(gap) <= 1e-5 * (self._scale + np.abs(theirs))).all())

    def alike(self, ours: Any, theirs: Any) -> bool:
        """Whether two answers of a step are equal."""
        return (
            self.agree(ours[0], theirs[0])
            and np.allclose(ours[1], theirs[1], rtol=1e-4, atol=1e-5 * self._largest_reward)
            and bool(np.equal(ours[2], theirs[2]).all())
        )

    def observed(self) -> bool:
        """Whether `state_of` finds the states in the observations."""
        seen = [move.seen for move in self.moves]
        return all(state is not None for state in seen) and self.agree(seen, self._following)

    def _observation_box(self) -> Box:
        space = self.env.observation_space
        if (box := discrete_box(space)) and self.hooks.guessed and self.observed():
            return box
        if not (self.hooks.guessed and isinstance(space, spaces.Box) and self.observed()):
            cause = "its observations are not its states"
        elif not space.is_bounded() or np.abs([space.low, space.high]).max() > 1e30:
            cause = "its observation space is unbounded"
        else:
            return Box(space.low.ravel(), space.high.ravel())
        states = np.concatenate([self._states, self._following])
        low, high = (
            ", ".join(f"{x:.3g}" for x in end) for end in (states.min(axis=0), states.max(axis=0))
        )
        raise SettingsError(
            f"{name_of(self.env)} needs bounds=da.Box(low, high), because {cause}. "
            f"Random actions reached the states from [{low}] to [{high}]."
        )
