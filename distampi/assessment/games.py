"""How far a game's solution is from an equilibrium, found by solving the best responses."""

from typing import Any, NamedTuple

import numpy as np

from distampi.assessment.truth import probe_states
from distampi.bellman.rollouts import act
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Discrete, Joint
from distampi.method import AMPI
from distampi.problems.protocol import Problem, Simulator
from distampi.runtime.clusters import Cluster
from distampi.solutions.solution import Solution
from distampi.solver.ampi import solve

_STATES = 4096


class Gain(NamedTuple):
    """Discounted reward to be won by deviating: from the best state to start in, and under τ."""

    sup: float
    mean: float


class Exploitability(NamedTuple):
    """What each player gains by a best response to the other's mixtures.

    `total` is their sum, state by state: the duality gap, which is zero only at an equilibrium.
    They are estimates, so a gain near zero can come out on either side of it.
    """

    maximiser: Gain
    minimiser: Gain
    total: Gain


def exploitability(
    problem: Problem,
    solution: Solution,
    method: AMPI | None = None,
    *,
    seed: int = 0,
    cluster: Cluster | None = None,
) -> Exploitability:
    """Solve each player's best response to a game's solution, and compare it with playing along.

    `method` solves three ordinary MDPs: the two best responses, and the value of the solution's
    own mixtures. Left out, it is `AMPI` with the solution's n. The solution's Q serves only to
    give the mixtures, so an error in its offset is not mistaken for a gain.
    """
    simulator = Simulator(problem)
    ours, theirs = simulator.domain, solution.domain
    if not isinstance(ours.actions, Joint):
        raise SettingsError(
            f"Exploitability is for games, and {simulator.name} has the actions {ours.actions}. "
            "Give it a problem with Joint actions."
        )
    if (ours.actions, ours.states.dim) != (theirs.actions, theirs.states.dim):
        raise SettingsError(
            f"The solution is for {theirs}, but {simulator.name} has {ours}. "
            "Give it the game that was solved."
        )
    if not ours.criterion.discounted:
        raise SettingsError(f"Exploitability needs a discount, and this is {ours.criterion}.")
    method = method or AMPI(n=solution.settings["n"])
    states = probe_states(simulator, _STATES)

    def value(player: int | None) -> Array:
        response = _Response(simulator, solution, player)
        return solve(response, method, seed=seed, cluster=cluster).value(states)

    played = value(None)
    first, second = value(0) - played, value(1) + played
    gains = (first, second, first + second)
    return Exploitability(*(Gain(float(g.max()), float(g[:_STATES].mean())) for g in gains))


class _Response:
    """The MDP of one player, or of neither, while the rest follow a solution's mixtures.

    Player 1 is the minimiser, whose rewards change sign so that it maximises too.
    """

    def __init__(self, game: Simulator, solution: Solution, player: int | None) -> None:
        self._game, self._policy, self._player = game, solution.policy, player
        self._sign = -1.0 if player == 1 else 1.0
        domain = game.domain
        assert isinstance(domain.actions, Joint)
        bounds = domain.reward_range
        self.domain = domain.replace(
            actions=Discrete(1 if player is None else domain.actions.shape[player]),
            reward_range=bounds and sorted(self._sign * bound for bound in bounds),
        )
        self.sample_states: Any = game.states if game.has("sample_states") else None
        # As functools.wraps does, so that a cluster's workers are sent the game's own module.
        self.__module__ = getattr(game.problem, "__module__", __name__)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        pairs, _ = act(self._policy, states, None, rng)
        if self._player is not None:
            pairs[:, self._player] = actions
        following, rewards, terminated, _ = self._game.step(states, pairs, rng)
        return following, self._sign * rewards, terminated
