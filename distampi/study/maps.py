"""Value, policy and error on a line or on planes through the states, as plain lists."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distampi.solution import Solution
from distampi.spaces import Array, Box, Joint

_LINE, _SIDE = 512, 64
#: Above two dimensions: the planes of the first two axes at these shares of all the others.
_SLICES = (0.25, 0.75)


def _policy(solution: Solution, states: Array) -> tuple[str, Array]:
    if isinstance(solution.domain.actions, Box):
        return "first axis of the action", solution.act(states)[:, 0]
    probabilities = solution.probabilities(states)
    if isinstance(solution.domain.actions, Joint):
        return "maximiser's P(action 0)", probabilities[0][:, 0]
    if solution.policy.temperature:
        return "P(action 0)", np.asarray(probabilities)[:, 0]
    return "action", solution.act(states)


def _error(solution: Solution, exact: Callable[..., Any], states: Array) -> Array:
    """The largest |Q − Q*| over finite actions, or that at the policy's continuous action."""
    pairs = [states]
    if isinstance(solution.domain.actions, Box):
        pairs.append(solution.act(states))
    gaps = np.abs(solution.q(*pairs) - exact(*pairs)).reshape(len(states), -1)
    mask = solution.feasible(states)
    return np.where(True if mask is None else mask, gaps, 0.0).max(axis=1)


def survey(solution: Solution, exact: Callable[..., Any] | None) -> dict[str, Any]:
    """Each plane lists its values with the first axis running fastest."""
    box = solution.domain.states
    shown = min(box.dim, 2)
    ticks = np.linspace(0, 1, _LINE if shown == 1 else _SIDE)
    planes = []
    for share in _SLICES if box.dim > 2 else (0.0,):
        unit = np.full((len(ticks) ** shown, box.dim), share)
        unit[:, :shown] = np.stack(np.meshgrid(*[ticks] * shown), axis=-1).reshape(-1, shown)
        states = box.from_unit(unit)
        meaning, policy = _policy(solution, states)
        layers = {"value": solution.value(states), "policy": policy}
        if exact:
            layers["error"] = _error(solution, exact, states)
        listed = {name: [float(f"{x:.6g}") for x in layer] for name, layer in layers.items()}
        planes.append({"at": states[0, shown:].tolist(), "layers": listed})
    return {"low": box.low[:shown], "high": box.high[:shown], "policy": meaning, "planes": planes}
