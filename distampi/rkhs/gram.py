"""The workers' part of the preconditioner: Σ φφᵀ over a sample.

Both products involve a triangle, so they go a panel at a time and skip the other half. SciPy's
triangular BLAS would hold the GIL.
"""

from collections.abc import Iterable
from typing import Any

from distampi.core.batch import Batch
from distampi.core.spaces import Array
from distampi.rkhs.actions import OneHot
from distampi.rkhs.dense import active_dense
from distampi.rkhs.features import KernelFeatures


def _panels(size: int) -> list[slice]:
    width = max(128, size // 16)
    return [slice(start, start + width) for start in range(0, size, width)]


def _add(gram: Any, rows: Any, unwhiten: Any) -> None:
    if unwhiten is not None:
        for panel in reversed(_panels(len(gram))):
            rows[:, panel] = rows[:, : panel.stop] @ unwhiten[: panel.stop, panel]
    for panel in _panels(len(gram)):
        gram[panel, panel.start :] += rows[:, panel].T @ rows[:, panel.start :]


def grams(
    batches: Iterable[Batch],
    features: KernelFeatures,
    unwhiten: Array | None,
    by_action: OneHot | None,
) -> tuple[Array, ...]:
    """Σ φφᵀ over all rows, or over those of each action. Only the upper triangle is filled in.

    `unwhiten`, an upper triangle, first multiplies each row φᵀ.
    """
    dense, size = active_dense(), features.size
    chunk = max(1024, size // 8)

    def sums() -> list[Any]:
        totals = [dense.xp.zeros((size, size)) for _ in range(by_action.size if by_action else 1)]
        transform = None if unwhiten is None else dense.xp.asarray(unwhiten)
        for batch in batches:
            for j, total in enumerate(totals):
                states = batch.states
                if by_action:
                    states = states[by_action.space.index(batch.actions) == j]
                for start in range(0, len(states), chunk):
                    _add(total, dense.matrix(features, states[start : start + chunk]), transform)
        return totals

    with dense.summing():  # the matrices of `sums` are gone when it ends
        return tuple(dense.to_host(total) for total in sums())
