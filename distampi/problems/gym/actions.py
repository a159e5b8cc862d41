"""Gymnasium's action spaces as ours, and our actions as Gymnasium's."""

import numpy as np
from gymnasium import spaces

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array, Box, Discrete
from distampi.problems.gym.making import Env, name_of


class Actions:
    """Finite actions count from 0, and those of a `MultiDiscrete` in row-major order."""

    def __init__(self, env: Env) -> None:
        self._theirs = theirs = env.action_space
        self.space: Box | Discrete
        if isinstance(theirs, spaces.Discrete):
            self.space = Discrete(theirs.n)
        elif isinstance(theirs, spaces.MultiDiscrete):
            self.space = Discrete(np.prod(theirs.nvec, dtype=object))
        elif (
            isinstance(theirs, spaces.Box)
            and np.issubdtype(theirs.dtype, np.floating)
            and theirs.is_bounded()
        ):
            self.space = Box(theirs.low.ravel(), theirs.high.ravel())
        else:
            raise ProblemError(
                f"{name_of(env)} has the actions {theirs}. They must be Discrete, MultiDiscrete or "
                "a Box of floats with finite bounds. Give it such a space with an ActionWrapper, "
                "and leave out ClipAction, which removes the bounds."
            )

    def convert(self, actions: Array) -> Array:
        """n of our actions as n of the environment's, in its dtype and shape."""
        theirs, actions = self._theirs, np.asarray(actions)
        shape = (len(actions), *(theirs.shape or ()))
        if isinstance(theirs, spaces.Discrete):
            actions = actions + theirs.start
        elif isinstance(theirs, spaces.MultiDiscrete):
            digits = np.column_stack(np.unravel_index(actions, theirs.nvec.ravel().tolist()))
            actions = digits + theirs.start.ravel()
        return actions.astype(theirs.dtype).reshape(shape)
