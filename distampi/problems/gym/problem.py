"""An environment as a problem, and a solution as the environment's policy."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from distampi.core.errors import ProblemError, SettingsError
from distampi.core.spaces import Array, Domain
from distampi.problems.gym.actions import Actions
from distampi.problems.gym.hooks import Hooks
from distampi.problems.gym.making import Env, Make, layers, name_of
from distampi.problems.gym.playing import play
from distampi.problems.gym.stepping import Single
from distampi.problems.gym.trial import Trial
from distampi.problems.gym.verifying import vector_form, verify


class Acting(Protocol):
    """What is needed of a `Solution`."""

    def act(self, states: Any, /) -> Array: ...


class Environment:
    """A `Problem` that sets an environment's state and steps it. `from_gymnasium` makes one."""

    def __init__(self, make: Make, env: Env, hooks: Hooks, gamma: float) -> None:
        self.__name__, self._make, self._hooks = name_of(env), make, hooks
        self._actions, self._observation_shape = Actions(env), env.observation_space.shape
        trial = Trial(env, hooks, self._actions)
        verify(trial, self._single)
        self._vector = vector_form(trial, self._single)
        self.domain = Domain(states=trial.box, actions=self._actions.space, gamma=gamma)
        observed = trial.observed()
        self._observed = observed or not hooks.guessed
        if self._observed and not observed:  # noisy observations allow no more than an estimate
            warnings.warn(
                f"state_of(observation) differs from the state of {self.__name__}, so the policy "
                "acts on other states than the true ones.",
                stacklevel=4,
            )
        #: An id does not lead to their code, by which a stored run knows its problem.
        self._classes = [type(layer) for layer in layers(env)]
        # As functools.wraps does, so that a cluster's workers are sent the user's own modules.
        code = hooks.set_state, hooks.get_state, hooks.state_of, getattr(make, "func", make)
        homes = [getattr(thing, "__module__", None) or "copy" for thing in (*code, *layers(env))]
        libraries = "copy", "distampi", "functools", "gymnasium", "numpy", "operator"
        self.__module__ = next((h for h in homes if h.partition(".")[0] not in libraries), __name__)

    def __repr__(self) -> str:
        return f"from_gymnasium({self.__name__}, {self.domain})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own environment."""
        return {name: value for name, value in vars(self).items() if name != "_single"}

    @cached_property
    def _single(self) -> Single:
        return Single(self._make(), self._hooks)

    @property
    def vectorised(self) -> bool:
        """Whether `step` uses the environment's vector form."""
        return self._vector is not None

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        return (self._vector or self._single).step(states, self._actions.convert(actions), rng)

    def initial_states(self, n: int, rng: np.random.Generator) -> Array:
        """(n, d) states, each from the environment's `reset`."""
        states = np.empty((n, self.domain.states.dim))
        for state in states:
            self._single.reset(rng)
            state[:] = self._hooks.read(self._single.env)
        return states

    def state_of(self, observations: Any) -> Array:
        """The (n, d) states of n observations, or the (d,) state of one."""
        self._require_observed()
        shape = self._observation_shape
        if shape is None:
            one = isinstance(observations, dict | tuple)
        elif not (one := np.shape(observations) == shape) and np.shape(observations)[1:] != shape:
            raise SettingsError(
                f"observations has shape {np.shape(observations)}, but one observation of "
                f"{self.__name__} has shape {shape}. Pass one, or a row for each."
            )
        states = self._states([observations] if one else observations)
        return states[0] if one else states

    def policy(self, solution: Acting) -> Callable[[Any], Any]:
        """A function from one observation to the action that `env.step` takes."""
        self._require_observed()
        return lambda observation: self._act(solution, self.state_of(observation)[None])[0]

    def returns(
        self, solution: Acting, episodes: int = 100, seed: int = 0, max_steps: int | None = None
    ) -> Array:
        """The undiscounted return of each episode in the ordinary environment, wrappers and all.

        Episode i starts with `reset(seed=seed + i)`, and lasts until it terminates, is truncated
        or has had `max_steps`. The solution acts on the observations if they give the state, and
        otherwise on `get_state`.
        """

        def choose(envs: list[Env], observations: list[Any]) -> Array:
            if self._observed:
                return self._act(solution, self._states(observations))
            return self._act(solution, np.array([self._hooks.read(env) for env in envs]))

        return play(self._make, choose, episodes, seed, max_steps)

    def _states(self, observations: Any) -> Array:
        states = [np.array(self._hooks.state_of(one), dtype=np.float64) for one in observations]
        return np.reshape(states, (len(states), self.domain.states.dim))

    def _act(self, solution: Acting, states: Array) -> Array:
        if (space := getattr(solution, "domain", self.domain).actions) != self.domain.actions:
            raise SettingsError(
                f"This solution has the actions {space}, but {self.__name__} has "
                f"{self.domain.actions}. Pass a solution of this problem."
            )
        return self._actions.convert(solution.act(states))

    def _require_observed(self) -> None:
        if not self._observed:
            raise ProblemError(
                f"The observations of {self.__name__} are not its states. Give from_gymnasium the "
                "hook state_of(observation), which returns the state."
            )
