"""Gymnasium's discrete spaces of observations, as axes of whole numbers."""

from typing import Any

import numpy as np

from distampi.core.spaces import MOST_CATEGORIES, Box


def _ends(space: Any) -> list[tuple[int, int] | None]:
    """For each number of an observation, its lowest and highest value if it is discrete."""
    if members := getattr(space, "spaces", None):
        parts = members.values() if hasattr(members, "values") else members
        return [ends for member in parts for ends in _ends(member)]
    if hasattr(space, "start"):
        counts = getattr(space, "nvec" if hasattr(space, "nvec") else "n")
        return [
            (a, a + n - 1) for a, n in zip(np.ravel(space.start), np.ravel(counts), strict=True)
        ]
    return [(0, 1) if hasattr(space, "n") else None] * int(np.prod(space.shape or ()))


def whole_axes(space: Any) -> dict[str, list[int]]:
    """Nothing says that the values have an order, so they are categories unless too many."""
    few = {k: ends[1] - ends[0] < MOST_CATEGORIES for k, ends in enumerate(_ends(space)) if ends}
    return {"integer": [k for k in few if not few[k]], "categorical": [k for k in few if few[k]]}


def discrete_box(space: Any) -> Box | None:
    """The box of a space that is discrete throughout."""
    ends = _ends(space)
    if not (ends and all(ends)):
        return None
    return Box(*np.transpose(np.array(ends)), **whole_axes(space))
