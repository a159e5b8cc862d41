"""Calling a user's function, and checking what it returns."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array


@lru_cache(256)
def _period_of(function: Any) -> tuple[int, int] | None:
    """The place of its parameter `t`, and how many parameters it requires."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # compiled code may have no signature
        return None
    named = (p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    required = sum(p.default is p.empty for p in named)
    return (list(parameters).index("t"), required) if "t" in parameters else None


def call(function: Callable[..., Any], who: str, t: int | None, *args: Any) -> Any:
    """Call it with the period too, if it has a parameter `t`."""
    plain = getattr(function, "__func__", function)  # the cache must not hold on to a problem
    found = (_period_of if inspect.isfunction(plain) else _period_of.__wrapped__)(plain)
    if not found:
        return function(*args)
    place, required = (number - (plain is not function) for number in found)
    if t is None and required > len(args):
        raise ProblemError(
            f"{who} takes the period `t`, but the domain has no horizon. Give it horizon=T."
        )
    if t is None:
        return function(*args)
    return function(*args[:place], t, *args[place:]) if place < len(args) else function(*args, t=t)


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


def flags(values: Any, shape: tuple[int, ...], who: str, what: str) -> Array:
    array = np.asarray(values)
    _check_shape(array, shape, who, what)
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise ProblemError(f"{who} returned {what} with values other than True and False.")
    return np.array(array, dtype=bool, order="C")
