"""A policy that the user gives: asking it what it does, and checking the answer."""

from typing import Any

import numpy as np

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array, Box, Discrete, Joint
from distampi.problems.answers import call, checked
from distampi.problems.hints import Hints

_WHO = "The policy"


def actions_within(policy: Any, hints: Hints, states: Array) -> Array:
    """(n, k): its continuous actions."""
    answer, box = (
        np.asarray(call(policy, _WHO, hints.t, states.copy())),
        hints.domain.actions,
    )
    assert isinstance(box, Box)
    answer = answer[:, None] if answer.ndim == 1 else answer
    actions = checked(answer, (len(states), box.dim), _WHO, "actions", states)
    slack = 1e-6 * box.width  # a bound in float32 differs from its float64
    inside = box.wraps | ((actions >= box.low - slack) & (actions <= box.high + slack))
    inside[:, box.whole] &= actions[:, box.whole] % 1 == 0
    _require(inside.all(axis=1), actions, states, f"which is not an action of {box}")
    if hints.has("action_bounds"):
        (low, high), own = hints.bounds(states), slice(-box.quantity.dim, None)
        inside = (actions[:, own] >= low - slack[own]) & (actions[:, own] <= high + slack[own])
        _require(inside.all(axis=1), actions, states, "but `action_bounds` rules that out")
        actions[:, own] = actions[:, own].clip(low, high)
    return actions


def probabilities(
    policy: Any, space: Discrete | Joint, states: Array, mask: Array | None, t: int | None
) -> Array:
    """(n, A): its probabilities, whether it gives those or one action per state."""
    n, answer = len(states), call(policy, _WHO, t, states.copy())
    if isinstance(space, Joint) and isinstance(answer, tuple) and len(answer) == 2:
        first, second = (_mixture(*part, states) for part in zip(answer, space.shape, strict=True))
        return np.einsum("na,nb->nab", first, second).reshape(n, space.n)
    if isinstance(space, Discrete) and np.ndim(answer) == 2:
        probs = _mixture(answer, space.n, states)
    else:
        shape = (n, 2) if isinstance(space, Joint) else (n,)
        actions = checked(answer, shape, _WHO, "actions", states)
        valid = (
            (actions == np.floor(actions)) & (actions >= 0) & (actions < np.squeeze(space.shape))
        )
        _require(
            valid.all(axis=tuple(range(1, valid.ndim))),
            actions,
            states,
            f"which is not an action of {space}",
        )
        probs = np.zeros((n, space.n))
        probs[np.arange(n), space.index(actions.astype(np.int64))] = 1
    if mask is not None:
        _require(~((probs > 0) & ~mask).any(axis=1), probs, states, "but `feasible` rules that out")
    return probs


def _mixture(answer: Array, count: int, states: Array) -> Array:
    probs = checked(answer, (len(states), count), _WHO, "probabilities", states)
    valid = (probs >= 0).all(axis=1) & (np.abs(probs.sum(axis=1) - 1) <= 1e-4)
    _require(valid, probs, states, "which is not a distribution. Do not return logits")
    return probs / probs.sum(axis=1, keepdims=True)


def _require(valid: Any, answers: Array, states: Array, fault: str) -> None:
    if not valid.all():
        row = valid.argmin()
        raise ProblemError(
            f"{_WHO} gave {answers[row].tolist()} in the state {states[row].tolist()}, {fault}."
        )
