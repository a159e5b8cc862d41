"""KL's reference policy ρ: asking the user's function for it, and checking the answer."""

from typing import Any

import numpy as np

from distampi.bellman.quadrature import Nodes, covering, focus
from distampi.core.errors import ProblemError
from distampi.core.spaces import Array, Box
from distampi.problems.answers import call, checked
from distampi.problems.hints import Hints


def check(rho: Any, hints: Hints, states: Array, mask: Array | None) -> None:
    """Raise unless the reference is a distribution at these states."""
    if not isinstance(space := hints.domain.actions, Box):
        log_probabilities(rho, states, space.n, mask, hints.t)
        return

    def score(nodes: Nodes, rows: Any = slice(None)) -> Array:
        return log_density(rho, states[rows], nodes, hints.t)

    windows = (covering(space.quantity, *hints.bounds(states), choice) for choice in space.choices)
    found = [focus(window, score, 1.0, detail=2) for window in windows]
    mass = sum(np.exp(scores + nodes.log_weights()).sum(axis=1) for nodes, scores in found)
    _check_mass(np.asarray(mass), states, 0.05, "integrates")


def log_probabilities(
    rho: Any, states: Array, count: int, mask: Array | None, t: int | None
) -> Array:
    """(n, A): log ρ for finite actions."""
    probs = _ask(rho, t, (len(states), count), "probabilities", states)
    _check_mass(probs @ np.ones(count), states, 1e-4, "sums")
    return _log(probs if mask is None else probs * mask, states)


def log_density(rho: Any, states: Array, nodes: Nodes, t: int | None) -> Array:
    """(n, nodes): log ρ for continuous actions."""
    points = nodes.points()
    n, count, k = len(states), *points.shape[1:]
    actions = np.broadcast_to(points, (n, count, k)).reshape(-1, k).copy()
    density = _ask(rho, t, (n * count,), "densities", np.repeat(states, count, axis=0), actions)
    if nodes.choice is not None:  # another choice may have all the weight
        density = np.maximum(density, 1e-300)
    return _log(density.reshape(n, count), states)


def _ask(
    rho: Any, t: int | None, shape: tuple[int, ...], what: str, states: Array, *actions: Array
) -> Array:
    if callable(rho):
        answer = call(rho, "KL.reference", t, states.copy(), *actions)
    else:
        answer = np.tile(np.array(rho), (len(states), 1))
    values = checked(answer, shape, "KL.reference", what, states)
    if (values < 0).any():
        row = np.argwhere(values < 0)[0, 0]
        raise ProblemError(
            f"KL.reference is not a distribution: it has the negative {what} "
            f"{values[row].tolist()} in the state {states[row].tolist()}. Do not return logits."
        )
    return values


def _check_mass(mass: Array, states: Array, slack: float, verb: str) -> None:
    worst = np.abs(mass - 1).argmax()
    if abs(mass[worst] - 1) > slack:
        raise ProblemError(
            f"KL.reference is not a distribution: it {verb} to {mass[worst]:.6g} in the state "
            f"{states[worst].tolist()}. Divide it by its total."
        )


def _log(weights: Array, states: Array) -> Array:
    if not (possible := weights.any(axis=1)).all():
        raise ProblemError(
            "KL.reference gives no weight to any action that can be taken in the state "
            f"{states[possible.argmin()].tolist()}. Widen its support."
        )
    with np.errstate(divide="ignore"):
        return np.log(weights)
