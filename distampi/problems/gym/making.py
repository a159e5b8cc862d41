"""Making copies of an environment, and taking off the wrappers that only keep its books."""

import copy
import dataclasses
import difflib
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import load_env_creator

from distampi.core.errors import ProblemError, SettingsError
from distampi.core.spec import resolve

Env: TypeAlias = gymnasium.Env[Any, Any]
Make: TypeAlias = Callable[[], Env]

#: They change no state, action, reward or termination. A subclass might, so it stays on.
_BOOKKEEPERS = (
    wrappers.Autoreset,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
)


def recipe(given: Any, arguments: dict[str, Any], settings: list[str]) -> tuple[Make, Env]:
    """A function that makes the environment in any process, and the one that the user means.

    An argument that it does not take may be a misspelling of one of our `settings`.
    """
    if isinstance(given, str) and ":" in given and given.rpartition(":")[2].isidentifier():
        given = resolve(given)  # not Gymnasium's own "module:Name-v0"
    if isinstance(given, gymnasium.Env):
        if arguments:
            raise SettingsError(
                f"The environment is already made, so it takes no {', '.join(arguments)}. "
                "Pass its id instead, or make it with these keywords."
            )
        env = _checked(given)
        return partial(copy.deepcopy, _copied(env)), env
    if not isinstance(given, str) and not callable(given):
        raise _not_an_environment(given)
    try:
        made = gymnasium.make(given, **arguments) if isinstance(given, str) else given(**arguments)
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        close = [near for name in arguments for near in difflib.get_close_matches(name, settings)]
        hint = f". Did you mean {close[0]!r}?" if close and isinstance(error, TypeError) else ""
        raise SettingsError(f"Cannot make the environment {given!r}: {error}{hint}") from error
    env = _checked(made)
    if not isinstance(given, str):
        return partial(given, **arguments), env
    # A cluster's workers lack this process's registry, so they get the entry itself.
    assert env.unwrapped.spec is not None
    spec = gymnasium.spec(env.unwrapped.spec.id)
    spec = dataclasses.replace(spec, entry_point=loaded(spec.entry_point))
    return partial(gymnasium.make, spec, **arguments), env


def loaded(entry_point: Any) -> Any:
    """The entry point as code, which can be sent to workers that cannot import its name."""
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _not_an_environment(given: Any) -> SettingsError:
    return SettingsError(
        "from_gymnasium takes an id such as 'CartPole-v1', one gymnasium.Env, or a function that "
        f"returns one; got {reprlib.repr(given)}."
    )


def _checked(env: Any) -> Env:
    if not isinstance(env, gymnasium.Env):
        raise _not_an_environment(env)
    if env.render_mode == "human":
        raise SettingsError(
            f"{name_of(env)} would draw every simulated step. Leave render_mode out here, and "
            "watch problem.policy(solution) in a second environment."
        )
    return env


def _copied(env: Env) -> Env:
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise ProblemError(
            f"{name_of(env)} cannot be copied: {error}. Pass a function that makes it instead."
        ) from error


def name_of(env: Env) -> str:
    return getattr(env.unwrapped.spec, "id", type(env.unwrapped).__name__)


def layers(env: Env) -> list[Env]:
    """The wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def stripped(env: Env, observed: bool = False) -> Env:
    """Unlink the wrappers that cannot change a transition, in place.

    One that only changes observations goes too, unless a wrapper outside it has `observed` them.
    """
    if not isinstance(env, gymnasium.Wrapper):
        return env
    plain = gymnasium.ObservationWrapper
    only_observes = type(env).step is plain.step and type(env).reset is plain.reset
    if type(env) in _BOOKKEEPERS or (only_observes and not observed):
        return stripped(env.env, observed)
    env.env = stripped(env.env, observed=True)
    return env
