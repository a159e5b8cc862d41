"""What to call axes, states and actions in tables, figures and messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distampi.core.spaces import Actions, Box, Domain, Hybrid, Joint


def state_axes(domain: Domain, columns: Sequence[str] | None = None) -> list[str]:
    """A log's `columns` stand in for the names that the box lacks."""
    box = domain.states
    return list(box.names or columns or (f"state {axis}" for axis in range(box.dim)))


def action_axes(space: Actions) -> list[str]:
    """The name of each number of an action, which is empty if it has none."""
    if not isinstance(space, Box):
        return [""] * len(space.shape)
    return [""] * isinstance(space, Hybrid) + list(
        space.quantity.names or [""] * space.quantity.dim
    )


def choice_names(space: Actions, labels: Sequence[Any] | None = None) -> list[str]:
    """Those of the finite actions, or of a `Hybrid`'s choices. A log's `labels` stand in."""
    names = getattr(getattr(space, "choice", space), "names", ())
    return [] if type(space) is Box else list(map(str, names or labels or ()))


def listing(items: Sequence[str], most: int = 8) -> str:
    rest = f", and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def space(actions: Actions, labels: Sequence[Any] | None = None) -> str:
    words = listing(choice_names(actions, labels))
    if not isinstance(actions, Box):
        return words or " × ".join(map(str, actions.shape))
    box, names = actions.quantity, action_axes(actions)[-actions.quantity.dim :]
    ends = zip(names, box.low, box.high, strict=True)
    amounts = listing([f"{name and name + ' in '}[{a:.4g}, {b:.4g}]" for name, a, b in ends])
    return f"{words or len(actions.choices)}; {amounts}" if box is not actions else amounts


def point(names: Sequence[str], values: Any) -> str:
    """Such as "cash = 2.5, employed = 1", or "(2.5, 1)" without names."""
    numbers = [f"{value:.4g}" for value in np.atleast_1d(values)]
    if names and all(names):
        return ", ".join(map(" = ".join, zip(names, numbers, strict=True)))
    return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"


def action(space: Actions, taken: Any) -> str:
    values, words = np.atleast_1d(taken), choice_names(space)
    if isinstance(space, Joint) or type(space) is Box:
        return point(action_axes(space), values)
    choice = words[int(values[0])] if words else f"{values[0]:g}"
    return ", ".join([choice, *([point(action_axes(space)[1:], values[1:])] * (len(values) > 1))])
