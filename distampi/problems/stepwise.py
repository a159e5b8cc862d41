"""Problems made from a function that steps one state at a time."""

import reprlib
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from distampi.core.errors import ProblemError, SettingsError
from distampi.core.spaces import Array, Domain
from distampi.problems.answers import call

#: step(state, action, rng) -> (next_state, reward, terminated)
Step = Callable[[Array, Any, np.random.Generator], tuple[Any, Any, Any]]

#: A deep copy of a function is the function itself, with all that it closes over, so threads take
#: turns. Python runs one of these loops at a time in any case.
_TURN = threading.RLock()


def step_each(
    step: Step, states: Array, actions: Array, rng: np.random.Generator, who: str
) -> tuple[Array, Array, Array]:
    """Step the states one by one. A single integer reaches `step` as an int, the rest as arrays."""
    rows = np.array(states, dtype=np.float64)  # `step` may overwrite its row
    n, dim = rows.shape
    following, rewards, flags = np.empty((n, dim)), [0.0] * n, [False] * n
    moves = actions.tolist() if actions.ndim == 1 and actions.dtype.kind in "iu" else actions.copy()

    def at(row: int) -> str:
        return f"the state {np.asarray(states[row]).tolist()} and action {actions[row].tolist()}"

    with _TURN:
        for row, (state, action) in enumerate(zip(rows, moves, strict=True)):
            try:
                answer = step(state, action, rng)
            except Exception as error:
                error.add_note(f"{who} raised this for {at(row)}.")
                raise
            try:
                after, reward, ended = answer
                # NumPy would repeat one number along the row, and take anything for a flag.
                if (dim > 1 and len(after) != dim) or ended not in (False, True):
                    raise ValueError
                following[row], flags[row] = after, bool(ended)
                rewards[row] = float(reward.item() if type(reward) is np.ndarray else reward)
            except (TypeError, ValueError):
                raise ProblemError(
                    f"{who} returned {reprlib.repr(answer)} for {at(row)}. Return (next_state, "
                    f"reward, terminated): a state of length {dim}, a number, and True or False."
                ) from None
    return following, np.array(rewards), np.array(flags, dtype=bool)


def _rows(answers: Iterable[Any], who: str) -> Array:
    """Join answers as rows. Each is copied as it comes, as the function may reuse its buffer."""
    with _TURN:
        rows = [np.array(answer, ndmin=1) for answer in answers]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ProblemError(f"{who} returned the shapes {sorted(shapes)}. Always return the same.")
    return np.array(rows)


def _in_period(function: Callable[..., Any], who: str, t: int | None) -> Callable[..., Any]:
    return function if t is None else partial(call, function, who, t)


class _Drawn:
    """n states, from a function that draws one."""

    def __init__(self, draw: Callable[[np.random.Generator], Any], who: str) -> None:
        self._draw, self._who = draw, who

    def __call__(self, n: int, rng: np.random.Generator) -> Array:
        return _rows((self._draw(rng) for _ in range(n)), self._who)


class _Masked:
    """A mask for each state, from a function of one."""

    def __init__(self, feasible: Callable[[Array], Any]) -> None:
        self._feasible = feasible

    def __call__(self, states: Array, t: int | None = None) -> Array:
        return _rows(map(_in_period(self._feasible, "feasible", t), states), "feasible")


class Stepwise:
    """A `Problem` that calls a function for each state. `from_function` makes one."""

    sample_states: _Drawn
    initial_states: _Drawn
    feasible: _Masked

    def __init__(self, step: Step, domain: Domain) -> None:
        self._step, self.domain = step, domain
        inner = getattr(step, "func", step)  # of a functools.partial
        self.__name__ = getattr(inner, "__name__", type(inner).__name__)
        # As functools.wraps does, so that a cluster's workers are sent the function's own module.
        self.__module__ = getattr(inner, "__module__", __name__)

    def __repr__(self) -> str:
        return f"from_function({self.__name__}, {self.domain})"

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator, t: int | None = None
    ) -> tuple[Array, Array, Array]:
        step = _in_period(self._step, self.__name__, t)
        return step_each(step, states, np.asarray(actions), rng, self.__name__)


def from_function(
    step: Step,
    domain: Domain,
    *,
    sample_state: Callable[[np.random.Generator], Any] | None = None,
    initial_state: Callable[[np.random.Generator], Any] | None = None,
    feasible: Callable[[Array], Any] | None = None,
) -> Stepwise:
    """A problem from `step(state, action, rng) -> (next_state, reward, terminated)`.

    The state is a (d,) array. The action is an int for `Discrete`, a pair for `Joint` and a (k,)
    array for a `Box`. The keywords are a problem's optional methods, each for one state:
    `sample_state(rng)`, `initial_state(rng)`, and `feasible(state)` with a flag per action. With a
    finite horizon, `step` and `feasible` may take the period as `t`.
    """
    if not isinstance(domain, Domain):
        raise SettingsError(
            "from_function takes the function, then da.Domain(states=da.Box(low, high), "
            f"actions=..., gamma=...); got {reprlib.repr(domain)} as the domain."
        )
    optional = {"sample_state": sample_state, "initial_state": initial_state, "feasible": feasible}
    for name, given in {"step": step, **optional}.items():
        if not callable(given) and (given is not None or name == "step"):
            raise SettingsError(f"from_function's {name} must be a function; got {given!r}.")
    problem = Stepwise(step, domain)
    if sample_state is not None:
        problem.sample_states = _Drawn(sample_state, "sample_state")
    if initial_state is not None:
        problem.initial_states = _Drawn(initial_state, "initial_state")
    if feasible is not None:
        problem.feasible = _Masked(feasible)
    return problem
