"""A monotone map of the crowded axes of a log's states, under which a kernel can tell them apart.

The solver sees only mapped states. Its answer, and the user's functions, take the user's own.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar, cast

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.support import Support
from distampi.core.batch import Batch
from distampi.core.errors import StorageError
from distampi.core.spaces import Array, Box
from distampi.rkhs.features import Features
from distampi.rkhs.function import QFunction
from distampi.rkhs.regions import Regions

#: An axis is crowded if a quarter of its values lie within this share of the box.
_CROWDED = 1 / 40
_SEGMENTS = 64


@dataclass(frozen=True, eq=False)
class Scale:
    """Maps the box onto itself. For each axis, `knots` has two rising rows or is None.

    The first row goes to the second, and what lies between two knots moves linearly.
    """

    knots: tuple[Array | None, ...]

    @classmethod
    def spreading(cls, states: Array, box: Box) -> Self | None:
        """The map that spreads these states out, if any axis needs it.

        The quantile (1 − cos πu)/2 goes to the point u of the axis. So the map depends only on
        ranks, and the tails, where values change fastest with rank, get more of the room.
        """
        knots: list[Array | None] = []
        fixed = box.wraps | np.isin(np.arange(box.dim), box.categorical)
        for column, low, high, stays in zip(states.T, box.low, box.high, fixed, strict=True):
            # Values that repeat count once: no map could spread them.
            values = np.unique(column[(low <= column) & (column <= high)])
            span = max(len(values) // 4, 1)
            if (
                stays
                or len(values) < 4
                or min(values[span:] - values[:-span]) > _CROWDED * (high - low)
            ):
                knots.append(None)
                continue
            values = np.unique([low, *values.tolist(), high])
            levels = (1 - np.cos(np.linspace(0, np.pi, _SEGMENTS + 1))) / 2
            ranks = np.unique(np.rint(levels * (len(values) - 1)).astype(int))
            images = low + (high - low) * np.arccos(1 - 2 * ranks / ranks[-1]) / np.pi
            knots.append(np.array([values[ranks], [*images[:-1], high]]))
        return cls(tuple(knots)) if any(pair is not None for pair in knots) else None

    @classmethod
    def restore(cls, stored: list[Array | None] | None, box: Box) -> Self | None:
        if stored is None:
            return None
        pairs = [pair for pair in stored if pair is not None]
        if len(stored) != box.dim or not all(
            pair.ndim == len(pair) == 2 and (np.diff(pair) >= 0).all() for pair in pairs
        ):
            raise StorageError("The stored scale does not match its domain.")
        return cls(tuple(stored))

    def __call__(self, states: Array) -> Array:
        """(n, d) states in the user's units, as the solver sees them."""
        return self._through(states, np.interp)

    def inverse(self, states: Array) -> Array:
        return self._through(states, _back)

    def _through(self, states: Array, move: Callable[..., Array]) -> Array:
        moved = np.array(states, dtype=np.float64, order="C")
        for column, pair in zip(moved.T, self.knots, strict=True):
            if pair is not None:
                inside = (pair[0, 0] < column) & (column < pair[0, -1])
                np.copyto(column, move(column, *pair), where=inside)
        return moved

    def batch(self, batch: Batch, back: bool = False) -> Batch:
        move = self.inverse if back else self
        return batch._replace(states=move(batch.states), next_states=move(batch.next_states))

    def outside(self, policy: Policy) -> Policy:
        """The solver's policy, as one that takes the user's units."""
        support = policy.support and _ScaledSupport(**_fields(policy.support), scale=self)
        q, earlier = (
            self._outside(q) if isinstance(q, QFunction) else None
            for q in (policy.q, policy.earlier)
        )
        return replace(policy, q=q or policy.q, earlier=earlier, support=support)

    def _outside(self, q: QFunction) -> QFunction:
        limiter = q.limiter
        if limiter:
            limiter = replace(
                limiter, regions=_ScaledRegions(**_fields(limiter.regions), scale=self)
            )
        features = cast(Features, _ScaledFeatures(q.features, self))
        return replace(q, features=features, limiter=limiter)


def _back(images: Array, values: Array, knots: Array) -> Array:
    """Rounded, so that a logged 100 or 0.1 is just that again when a user's function tests it."""
    widths = np.diff(values)[np.clip(np.searchsorted(knots, images) - 1, 0, len(knots) - 2)]
    unit = 10.0 ** np.clip(11 - np.ceil(np.log10(widths)), -300, 300)
    return np.rint(np.interp(images, knots, values) * unit) / unit


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


@dataclass(frozen=True, eq=False)
class _ScaledFeatures:
    """As much of `Features` as evaluates a Q."""

    inner: Features
    scale: Scale

    def evaluator(self, weights: Array) -> Callable[[Array], Array]:
        evaluate = self.inner.evaluator(weights)
        return lambda states: evaluate(self.scale(states))


@dataclass(frozen=True, eq=False)
class _ScaledSupport(Support):
    scale: Scale

    def mask(self, states: Array, feasible: Array | None = None) -> Array:
        return super().mask(self.scale(states), feasible)


@dataclass(frozen=True, eq=False)
class _ScaledRegions(Regions):
    scale: Scale

    def __call__(self, states: Array) -> Array:
        return super().__call__(self.scale(states))


_Q = TypeVar("_Q")


def scale_of(q: Any) -> Scale | None:
    features = getattr(q, "features", None)
    return features.scale if isinstance(features, _ScaledFeatures) else None


def unscaled(q: _Q) -> _Q:
    """A Q function as the solver had it."""
    inner: Any = q
    if not scale_of(q):
        return q
    if limiter := inner.limiter:
        scaled = limiter.regions
        limiter = replace(limiter, regions=Regions(scaled.box, scaled.normals, scaled.cuts))
    return replace(inner, features=inner.features.inner, limiter=limiter)
