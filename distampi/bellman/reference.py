"""KL's reference policy ρ: asking the user's function for it, and checking the answer."""

import numpy as np

from distampi.bellman.backups import KL
from distampi.bellman.quadrature import Nodes, focus
from distampi.errors import ProblemError
from distampi.problems.protocol import checked
from distampi.spaces import Actions, Array, Box


def check(backup: KL, actions: Actions, states: Array, mask: Array | None) -> None:
    """Raise unless the reference is a distribution at these states."""
    if not isinstance(actions, Box):
        log_probabilities(backup, states, actions.n, mask)
        return
    nodes = focus(actions, lambda at: log_density(backup, states, at), 1.0, detail=2)
    mass = np.exp(log_density(backup, states, nodes) + nodes.log_weights()).sum(axis=1)
    _check_mass(mass, states, 0.05, "integrates")


def log_probabilities(backup: KL, states: Array, count: int, mask: Array | None) -> Array:
    """(n, A): log ρ for finite actions."""
    probs = _ask(backup, (len(states), count), "probabilities", states)
    _check_mass(probs @ np.ones(count), states, 1e-4, "sums")
    return _log(probs if mask is None else probs * mask, states)


def log_density(backup: KL, states: Array, nodes: Nodes) -> Array:
    """(n, nodes): log ρ for continuous actions."""
    points = nodes.points()
    n, count, k = len(states), *points.shape[1:]
    actions = np.broadcast_to(points, (n, count, k)).reshape(-1, k).copy()
    density = _ask(backup, (n * count,), "densities", np.repeat(states, count, axis=0), actions)
    return _log(density.reshape(n, count), states)


def _ask(backup: KL, shape: tuple[int, ...], what: str, states: Array, *actions: Array) -> Array:
    if callable(backup.reference):
        answer = backup.reference(states.copy(), *actions)
    else:
        answer = np.tile(np.array(backup.reference), (len(states), 1))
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
