"""Two Krylov methods that minimise the residual: as a function, and in the Euclidean norm.

SciPy's GMRES knows only the second, which says nothing about the coefficients of kernels. It also
loops over its vectors in Python at each step, which makes whole solves up to 30% slower.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import qr, solve_triangular

from distampi.core.spaces import Array
from distampi.rkhs.basis import inner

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


def gmres(
    apply: Callable[[Array], Array], target: Array, goal: float, depth: int, restarts: int = 0
) -> Array:
    """Solve apply(x) = target for a flat x, to a residual of `goal` or for `depth` steps.

    If that falls short, it starts again from there, up to `restarts` times.
    """
    if not (norm := float(np.linalg.norm(target))) > goal:
        return 0 * target  # a NaN must not pass for a solution
    columns: list[Array] = []
    vectors = np.empty((depth + 1, len(target)))
    vectors[0] = target / norm
    # The Hessenberg matrix's left null vector, of length one. Its head is the residual's share.
    null = np.ones(1)
    while (k := len(columns) + 1) <= depth and norm * abs(null[0]) > goal:
        image, column = apply(vectors[k - 1]), np.zeros(k + 1)
        for _ in range(2):  # Gram–Schmidt in one product needs a second round
            overlaps = vectors[:k] @ image
            image = image - overlaps @ vectors[:k]
            column[:k] += overlaps
        column[k] = np.linalg.norm(image)
        vectors[k] = image / (column[k] or 1.0)
        null = np.append(column[k] * null, -null @ column[:k])
        null /= np.linalg.norm(null)
        columns.append(column)
    system = np.zeros((k, k))
    system[0, -1] = norm
    for j, column in enumerate(columns):
        system[: j + 2, j] = column
    upper = qr(system, mode="r", check_finite=False)[0][:-1]
    x = solve_triangular(upper[:, :-1], upper[:, -1], check_finite=False) @ vectors[: k - 1]
    if not restarts or norm * abs(null[0]) <= goal:
        return x
    del vectors
    return x + gmres(apply, target - apply(x), goal, depth, restarts - 1)
