"""Gymnasium's environments as problems. Gymnasium itself is imported only to build one."""

import importlib.util
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PlainSerializer

from distampi.core.errors import SettingsError
from distampi.core.spaces import Box, Gamma
from distampi.core.spec import Function, Spec

if TYPE_CHECKING:
    from distampi.problems.gym.problem import Environment


class Gymnasium(Spec):
    """An environment whose state can be set. `build()` makes the problem.

    The hooks get the environment without its wrappers. The classic-control environments need none.
    """

    kind: Literal["gymnasium"] = "gymnasium"
    #: A registered id, an environment, or a function that makes one, also as "module:attribute".
    env_id: Annotated[Any, PlainSerializer(str, when_used="json")]
    gamma: Gamma = 0.99
    #: `get_state(env)` returns the state as d numbers. By default it reads `env.state`.
    get_state: Function | None = None
    #: `set_state(env, state)` puts the environment there. By default it writes `env.state`.
    set_state: Function | None = None
    #: `state_of(observation)` returns the state. It is needed to act, where the two differ.
    state_of: Function | None = None
    #: The box of states. By default it is the observation space, if that holds the states.
    bounds: Box | None = None
    #: Keywords for `gymnasium.make`, or for the function.
    arguments: dict[str, Any] = Field(default_factory=dict)

    def build(self) -> "Environment":
        """Make the environment, and verify that setting its state takes effect."""
        if importlib.util.find_spec("gymnasium") is None:
            raise SettingsError(
                "Gymnasium is not installed. Install it with: pip install 'distampi[gymnasium]'"
            )
        from distampi.problems.gym.hooks import Hooks
        from distampi.problems.gym.making import recipe
        from distampi.problems.gym.problem import Environment

        make, env = recipe(self.env_id, self.arguments, list(Gymnasium.model_fields))
        hooks = Hooks.of(env, self.get_state, self.set_state, self.state_of, self.bounds)
        return Environment(make, env, hooks, self.gamma)


def from_gymnasium(env_id: Any, gamma: float = 0.99, **settings: Any) -> "Environment":
    """A problem whose states are the environment's `unwrapped.state`.

    `env_id` is a registered id, an environment, or a function that makes one. The keywords
    `get_state`, `set_state`, `state_of` and `bounds` are those of `problems.Gymnasium`. Any others
    go to `gymnasium.make`, or to the function.

    An environment object is reset and stepped here, to verify the copies that the problem uses.
    """
    ours = {name: settings.pop(name) for name in Gymnasium.model_fields if name in settings}
    ours["arguments"] = {**ours.get("arguments", {}), **settings}
    return Gymnasium(env_id=env_id, gamma=gamma, **ours).build()
