"""What a problem is, and a wrapper that checks everything that one returns."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from distampi import budget
from distampi.batch import Tally
from distampi.compiling import compiled, reads
from distampi.errors import ProblemError
from distampi.problems import noise
from distampi.sampling.noise import Draws
from distampi.spaces import Array, Box, Discrete, Domain


class Problem(Protocol):
    """A simulator. Any object with these two members will do; no base class is needed.

    It may also have:

    - `sample_states(n, rng)`: (n, d) states, the state part of τ. Uniform by default.
    - `feasible(states)`: an (n, A) mask of the allowed `Discrete` actions.
    - `initial_states(n, rng)`: where episodes start, for measuring returns.
    - `optimal_q(states)`: the exact answer, for studies. The solver never reads it.
    """

    @property
    def domain(self) -> Domain: ...

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Return next_states (n, d), rewards (n,) and terminated (n,), drawn with `rng`."""


def checked(values: Any, shape: tuple[int, ...], who: str, what: str, states: Any = None) -> Array:
    """A float64 copy of what a user's function returned, if it is finite and of this shape.

    It is a copy because the function may reuse its buffer.
    """
    try:
        if np.iscomplexobj(values):  # NumPy would only warn, and drop the imaginary part
            raise TypeError("they are complex")
        array = np.array(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ProblemError(f"{who} returned {what} that are not numbers: {error}") from None
    _check_shape(array, shape, who, what)
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0, 0]
        at = "" if states is None else f" for the state {states[row].tolist()}"
        raise ProblemError(
            f"{who} returned NaN or infinity in {what}: {array[row].tolist()}{at}. "
            "Return finite numbers at every state of the box, terminal ones included."
        )
    return array


def _check_shape(array: Array, shape: tuple[int, ...], who: str, what: str) -> None:
    if array.shape != shape:
        repair = (
            "one row per state, for example with np.column_stack"
            if len(shape) > 1
            else "one entry per state, for example with np.full or ravel()"
        )
        raise ProblemError(
            f"{who} returned {what} of shape {array.shape}, expected {shape}. Return {repair}."
        )


def _flags(values: Any, shape: tuple[int, ...], who: str, what: str) -> Array:
    array = np.asarray(values)
    _check_shape(array, shape, who, what)
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise ProblemError(f"{who} returned {what} with values other than True and False.")
    return np.array(array, dtype=bool, order="C")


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


class Simulator:
    """A user's problem, with the optional methods filled in and every answer checked."""

    #: Whether the problem draws from other generators, which `rng` then seeds. `check` sets it.
    reseeds = False
    #: How its step draws from `rng`. `check` sets this too.
    draws = Draws()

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
        if self.masked and not isinstance(self.domain.actions, Discrete):
            raise ProblemError(
                f"{self.name}.feasible needs Discrete actions. Otherwise let `step` map each "
                "action into what is allowed, for example as a share of the limit."
            )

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
            drawn = getattr(self.problem, method)(n, rng)
        return checked(drawn, (n, box.dim), f"{self.name}.{method}", "states")

    def actions(self, states: Array, rng: np.random.Generator) -> Array:
        """The action part of τ: uniform over the feasible actions."""
        mask = self.feasible(states)
        if mask is None:
            return self.domain.actions.sample(len(states), rng)
        counts = mask.cumsum(axis=1)
        return (counts > rng.integers(counts[:, -1])[:, None]).argmax(axis=1)

    def feasible(self, states: Array) -> Array | None:
        """The (n, A) mask, or None if every action is always allowed."""
        if not self.masked:
            return None
        assert not isinstance(self.domain.actions, Box)
        who, shape = f"{self.name}.feasible", (len(states), self.domain.actions.n)
        mask = _flags(self.problem.feasible(states.copy()), shape, who, "a mask")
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
            answer = self.problem.step(states.copy(), actions.copy(), rng)
        if not isinstance(answer, tuple | list) or len(answer) != 3:
            got = f"{len(answer)} values" if isinstance(answer, tuple) else type(answer).__name__
            raise ProblemError(f"{who} returned {got}. Return (next_states, rewards, terminated).")
        following = checked(answer[0], states.shape, who, "next_states", states)
        rewards = checked(answer[1], (n,), who, "rewards", states)
        terminated = _flags(answer[2], (n,), who, "terminated")
        tally = tally_of(self.domain.states, following, rewards, terminated)
        return following, rewards, terminated, tally
