"""What a problem is, and a wrapper that checks everything that one returns."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from distampi.core.batch import Batch, Tally
from distampi.core.errors import ProblemError
from distampi.core.spaces import Array, Box, Discrete, Domain, Hybrid
from distampi.problems import noise
from distampi.problems.answers import call, checked, flags
from distampi.problems.hints import Hints
from distampi.sampling.noise import Draws
from distampi.system import budget
from distampi.system.compiling import compiled, reads


class Problem(Protocol):
    """A simulator. Any object with these two members will do; no base class is needed.

    It may also have:

    - `sample_states(n, rng)`: (n, d) states, the state part of τ. Uniform by default.
    - `feasible(states)`: an (n, A) mask of the allowed `Discrete` actions, or `Hybrid` choices.
    - `initial_states(n, rng)`: where episodes start, for measuring returns.
    - `optimal_q(states)`: the exact answer, for studies. The solver never reads it.
    - `final_value(states)`: (n,), what a state is worth after a finite horizon's last period.
    - `action_bounds`, `known_reward`, `features` and `afterstate`, as `Hints` describes them.

    With a finite horizon, any method that has a parameter `t` gets the period.
    """

    @property
    def domain(self) -> Domain: ...

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Return next_states (n, d), rewards (n,) and terminated (n,), drawn with `rng`."""


@compiled(reads("f8", 2), reads("?", 1), reads("f8", 1), reads("f8", 1))
def _count_outside(states: Array, terminated: Array, low: Array, high: Array) -> int:
    count = 0
    for i in range(len(states)):
        outside = False
        for axis in range(len(low)):
            outside |= (states[i, axis] < low[axis]) | (states[i, axis] > high[axis])
        count += outside & ~terminated[i]
    return count


def tally_of(box: Box, following: Array, rewards: Array, terminated: Array) -> Tally:
    """What one step from each of some states showed."""
    return Tally(
        steps=len(rewards),
        outside=_count_outside(following, terminated, *box.walls),
        terminated=int(np.count_nonzero(terminated)),
        lowest_reward=float(rewards.min()),
        highest_reward=float(rewards.max()),
    )


class Pace(NamedTuple):
    """What one more row adds to a step: on the wall's clock, and on its thread's."""

    seconds: float = 0.0
    computing: float = 0.0


class Simulator:
    """A user's problem, with the optional methods filled in and every answer checked."""

    #: Whether the problem draws from other generators, which `rng` then seeds. `check` sets it.
    reseeds = False
    #: How its step draws from `rng`, and how long it takes. `check` sets these too.
    draws, pace = Draws(), Pace()

    def __init__(self, problem: Any) -> None:
        self.problem, self.name = problem, getattr(problem, "__name__", type(problem).__name__)
        if isinstance(problem, type):
            raise ProblemError(f"Got the class {self.name}. Pass an instance: {self.name}().")
        if not isinstance(getattr(problem, "domain", None), Domain):
            raise ProblemError(
                f"{self.name} has no `domain`. Give it the attribute "
                "domain = da.Domain(states=da.Box(low, high), actions=..., gamma=...)."
            )
        if hasattr(problem, "shard_sizes"):  # `Transitions`, which this layer may not import
            raise ProblemError(
                "This needs a simulator, and got a log. With a log use da.solve, da.coverage and "
                "da.evaluate_policy."
            )
        if not callable(getattr(problem, "step", None)):
            raise ProblemError(f"{self.name} has no method step(states, actions, rng).")
        self.domain: Domain = problem.domain
        self.masked = self.has("feasible")
        if self.masked and not isinstance(self.domain.actions, Discrete | Hybrid):
            raise ProblemError(
                f"{self.name}.feasible needs Discrete or Hybrid actions. To limit a Box of them, "
                "give the problem action_bounds(states)."
            )
        self.hints = Hints.of(problem, self.name, self.domain)

    def at(self, t: int | None) -> "Simulator":
        """The same problem in period t. A finite horizon's starts in period 0."""
        if t is None or t == self.hints.t:
            return self
        other = copy.copy(self)
        other.hints = self.hints.at(t)
        if self.reseeds:
            other.generators = self.generators
        return other

    def later(self) -> "Simulator":
        """The same problem one step on."""
        return self if self.hints.t is None else self.at(self.hints.t + 1)

    def _call(self, method: str, *args: Any) -> Any:
        return call(getattr(self.problem, method), f"{self.name}.{method}", self.hints.t, *args)

    def _whole(self, states: Array, method: str) -> Array:
        if fault := self.domain.states.fault(states):
            raise ProblemError(f"{self.name}.{method} returned {fault}. Round it, or mend the Box.")
        return states

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds its own generators."""
        return {name: value for name, value in vars(self).items() if name != "generators"}

    @cached_property
    def generators(self) -> list[Any]:
        return noise.generators_of(self.problem)

    def _drawing(self, rng: np.random.Generator) -> AbstractContextManager[None]:
        return noise.seeded_by(rng, self.generators) if self.reseeds else nullcontext()

    def has(self, method: str) -> bool:
        return callable(getattr(self.problem, method, None))

    def states(self, n: int, rng: np.random.Generator, method: str = "sample_states") -> Array:
        """(n, d) states from τ, or from another of the problem's laws."""
        box = self.domain.states
        if not self.has(method):
            return box.sample(n, rng)
        with self._drawing(rng):
            drawn = self._call(method, n, rng)
        return self._whole(checked(drawn, (n, box.dim), f"{self.name}.{method}", "states"), method)

    def starts(self, n: int, rng: np.random.Generator) -> Array:
        """(n, d) states at which episodes start."""
        law = "initial_states" if self.has("initial_states") else "sample_states"
        return self.states(n, rng, law)

    def actions(self, states: Array, rng: np.random.Generator) -> Array:
        """The action part of τ: uniform over the feasible actions."""
        space, mask = self.domain.actions, self.feasible(states)
        if mask is not None:
            counts = mask.cumsum(axis=1)
            chosen = (counts > rng.integers(counts[:, -1])[:, None]).argmax(axis=1)
            if not isinstance(space, Box):
                return chosen
            return np.column_stack([chosen, self._amounts(space.quantity, states, rng)])
        if not self.hints.has("action_bounds"):
            return space.sample(len(states), rng)
        assert isinstance(space, Box)
        first = [space.choice.sample(len(states), rng)] if isinstance(space, Hybrid) else []
        return np.column_stack([*first, self._amounts(space.quantity, states, rng)])

    def transitions(self, n: int, rng: np.random.Generator) -> Batch:
        """One step from each of n independent pairs from τ."""
        actions = self.actions(states := self.states(n, rng), rng)
        following, rewards, ended, _ = self.step(states, actions, rng)
        return Batch(states, actions, rewards, self.domain.gamma * ~ended, following)

    def _amounts(self, box: Box, states: Array, rng: np.random.Generator) -> Array:
        (low, high), whole = self.hints.bounds(states), np.isin(np.arange(box.dim), box.integer)
        drawn = low + (high - low + whole) * rng.random((len(states), box.dim))
        return np.minimum(np.where(whole, np.floor(drawn), drawn), high)

    def feasible(self, states: Array, t: int | None = None) -> Array | None:
        """The (n, A) mask, or None if every action is always allowed."""
        if not self.masked or (t is not None and t == self.domain.horizon):
            return None
        space: Any = self.domain.actions
        who, shape = f"{self.name}.feasible", (len(states), getattr(space, "choice", space).n)
        mask = flags(self.at(t)._call("feasible", states.copy()), shape, who, "a mask")
        if not (allowed := mask.any(axis=1)).all():
            raise ProblemError(
                f"{who} allows no action in the state {states[allowed.argmin()].tolist()}. "
                "Allow at least one everywhere; if the episode ends there, let `step` say so."
            )
        return mask

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array, Tally]:
        """The problem's step, on copies, which it is free to overwrite."""
        who, n = f"{self.name}.step", len(states)
        budget.check()
        with self._drawing(rng):
            answer = self._call("step", states.copy(), actions.copy(), rng)
        if not isinstance(answer, tuple | list) or len(answer) != 3:
            got = f"{len(answer)} values" if isinstance(answer, tuple) else type(answer).__name__
            raise ProblemError(f"{who} returned {got}. Return (next_states, rewards, terminated).")
        following = checked(answer[0], states.shape, who, "next_states", states)
        rewards = checked(answer[1], (n,), who, "rewards", states)
        terminated = flags(answer[2], (n,), who, "terminated")
        if self.domain.states.whole:
            self._whole(following[~terminated] if terminated.any() else following, "step")
        if self.domain.average and terminated.any():
            raise ProblemError(
                f"{who} ended an episode, so there is no long run to average over. Let it start "
                "again instead, or ask for the total reward with gamma=1."
            )
        tally = tally_of(self.domain.states, following, rewards, terminated)
        return following, rewards, terminated, tally
