"""Episodes in the ordinary environment, as other libraries measure them."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.problems.gym.making import Env, Make, layers, name_of

#: Episodes that run side by side, so that the solution is asked for many actions at once.
_ABREAST = 128
#: The steps after which an episode with no time limit is taken to be endless.
_ENDLESS = 10_000

#: From some environments and their observations to an action for each.
Choose = Callable[[list[Env], list[Any]], Array]


def play(make: Make, choose: Choose, episodes: int, seed: int, max_steps: int | None) -> Array:
    """The undiscounted return of each episode."""
    given = ("episodes", episodes, 1), ("seed", seed, 0), ("max_steps", max_steps, 1)
    for name, value, least in given[: 2 if max_steps is None else 3]:
        if not isinstance(value, numbers.Integral) or value < least:
            raise SettingsError(f"{name} must be a whole number from {least} up; got {value!r}.")
    seeds = range(seed, seed + episodes)
    groups = [seeds[start : start + _ABREAST] for start in range(0, episodes, _ABREAST)]
    return np.concatenate([_abreast(make, choose, group, max_steps) for group in groups])


def _abreast(make: Make, choose: Choose, seeds: range, max_steps: int | None) -> Array:
    envs, totals, steps = [make() for _ in seeds], np.zeros(len(seeds)), 0
    limited = max_steps or any(isinstance(layer, TimeLimit) for layer in layers(envs[0]))
    try:
        seen = {i: env.reset(seed=seeds[i])[0] for i, env in enumerate(envs)}
        while seen and steps != max_steps:
            if steps == _ENDLESS and not limited:
                raise SettingsError(
                    f"{name_of(envs[0])} has no time limit, and an episode has lasted "
                    f"{_ENDLESS:,} steps. Pass max_steps=... to say where episodes stop."
                )
            actions = choose([envs[i] for i in seen], list(seen.values()))
            for i, action in zip(list(seen), actions, strict=True):
                seen[i], reward, terminated, truncated, _ = envs[i].step(action)
                totals[i] += np.asarray(reward).item()
                if terminated or truncated:
                    del seen[i]
            steps += 1
    finally:
        for env in envs:
            env.close()
    return totals
