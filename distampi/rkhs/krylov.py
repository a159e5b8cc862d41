"""A minimal-residual Krylov method that measures its residuals as functions, not as weights.

SciPy's GMRES knows only the Euclidean norm, which says nothing about the coefficients of kernels.
"""

from collections.abc import Callable

import numpy as np

from distampi.rkhs.basis import inner
from distampi.spaces import Array

#: How far the recurrence may shrink the residual before rounding makes it untrustworthy.
TRUSTED_DROP = 1e-5


def minimal_residual(
    apply: Callable[[Array], Array],
    target: Array,
    measure: Callable[[Array], Array],
    goal: float,
    depth: int,
    patience: int | None = None,
) -> tuple[Array, bool]:
    """Solve apply(x) = target, where `apply` is near the identity, in at most `depth` steps.

    It minimises the norm of the linear map `measure` of the residual (as GMRES does, by
    GCR or Orthodir steps). It returns x, and whether that norm came down to `goal`, or as far as
    can be trusted. It gives up once `patience` steps have not halved the norm.
    """
    x, seen = np.zeros_like(target), measure(target)
    goal = max(goal, TRUSTED_DROP * float(np.linalg.norm(seen)))
    direction = residual = target
    kept: list[tuple[Array, Array, Array]] = []
    norms = [np.linalg.norm(seen)]
    while norms[-1] > goal:
        stalled = patience and len(kept) >= patience and norms[-1] > norms[-1 - patience] / 2
        if stalled or len(kept) == depth:
            return x, False
        image = apply(direction)
        shadow = measure(image)
        for old_direction, old_image, old_shadow in kept:
            overlap = inner(shadow, old_shadow)
            direction = direction - overlap * old_direction
            image, shadow = image - overlap * old_image, shadow - overlap * old_shadow
        norm = float(np.linalg.norm(shadow))
        if not norm > 0:
            return x, False
        kept.append((direction / norm, image / norm, shadow / norm))
        length = inner(seen, kept[-1][2])
        x += length * kept[-1][0]
        seen = seen - length * kept[-1][2]
        norms.append(np.linalg.norm(seen))
        residual = residual - length * kept[-1][1]
        # Both extend the same Krylov space. Each is nearly in the old one when the other is not.
        direction = residual if norms[-1] < 0.9 * norms[-2] else kept[-1][1]
    return x, True
