"""State spaces, action spaces, and the domain that ties them to a discount."""

import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from distampi.errors import SettingsError
from distampi.spec import FROM_NUMPY, Spec

MOST_ACTION_AXES = 3

Array: TypeAlias = NDArray[Any]
Vector = Annotated[tuple[float, ...], BeforeValidator(lambda x: np.atleast_1d(x).tolist())]


def _discount(gamma: float) -> float:
    if not 0 < gamma < 1:
        raise SettingsError(
            f"gamma must lie strictly between 0 and 1; got {gamma:g}. "
            "For a horizon of about H steps, use 1 - 1/H."
        )
    return gamma


Discount = Annotated[float, AfterValidator(_discount)]


class Box(Spec):
    """All points between `low` and `high`. The axes listed in `periodic` wrap around.

    >>> Box([-3.1416, -8], [3.1416, 8], periodic=[0]).dim
    2
    """

    kind: Literal["box"] = "box"
    low: Vector
    high: Vector
    periodic: tuple[int, ...] = ()

    def __init__(self, low: Any = (), high: Any = (), periodic: Any = (), **rest: Any) -> None:
        axes = np.atleast_1d(periodic)
        if axes.dtype == bool:
            if len(axes) != np.size(low):
                raise SettingsError(
                    f"Box.periodic takes a list of axes, or one flag for each of the "
                    f"{np.size(low)}; got {periodic}."
                )
            axes = np.flatnonzero(axes)
        super().__init__(low=low, high=high, periodic=sorted(set(axes.tolist())), **rest)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.low) != len(self.high) or not self.low:
            raise SettingsError(
                f"Box needs one low and one high per axis; got {len(self.low)} and "
                f"{len(self.high)}."
            )
        for axis, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            if low >= high:
                raise SettingsError(
                    f"Box is empty on axis {axis}: low is {low:g} and high is {high:g}. "
                    "Make low smaller than high, or leave a constant axis out of the state."
                )
        if not set(self.periodic) <= set(range(self.dim)):
            raise SettingsError(
                f"Box.periodic lists axes, from 0 to {self.dim - 1}; got {self.periodic}."
            )
        return self

    @property
    def dim(self) -> int:
        return len(self.low)

    @property
    def width(self) -> Array:
        return np.subtract(self.high, self.low)

    @property
    def volume(self) -> float:
        return math.prod(self.width)

    @property
    def wraps(self) -> Array:
        """One flag per axis: is it periodic?"""
        return np.array([axis in self.periodic for axis in range(self.dim)])

    def from_unit(self, points: Array) -> Array:
        """Map (n, d) points of the unit cube into the box, in place."""
        for axis, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            if (low, high) != (0, 1):  # by column: broadcasting over a short axis is far slower
                column = points[:, axis]
                column *= high - low
                column += low
        return points

    def to_unit(self, points: Array, clip: bool = True) -> Array:
        """(n, d) points in the unit cube's terms. Periodic axes wrap, and the others may clip."""
        unit = (points - self.low) / self.width
        return np.where(self.wraps, unit % 1, np.clip(unit, 0, 1) if clip else unit)

    def holds(self, points: Array) -> Array:
        """One flag per point: is it in the box, up to rounding?"""
        return np.abs(self.to_unit(points, clip=False) - 0.5).max(axis=1) <= 0.5 + 1e-9

    def among(self, points: Array, others: Array) -> Array:
        """One flag per point: is it in the box, and about as near to `others` as those are?"""
        from scipy.spatial import KDTree

        tree = KDTree(self.to_unit(others))
        usual = np.quantile(tree.query(tree.data, 2)[0][:, 1], 0.99, method="lower")
        return self.holds(points) & (tree.query(self.to_unit(points))[0] <= 2 * usual + 1e-9)

    @cached_property
    def walls(self) -> tuple[Array, Array]:
        """`low` and `high`, but infinite on periodic axes."""
        return np.where(self.wraps, -np.inf, self.low), np.where(self.wraps, np.inf, self.high)

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        """(n, d) uniform points."""
        return self.from_unit(rng.random((n, self.dim)))

    def spread(self, n: int, rng: np.random.Generator) -> Array:
        """(n, d) points that cover the box more evenly than random ones (scrambled Sobol)."""
        from scipy.stats import qmc  # slow to import, and only a solve needs it

        points = qmc.Sobol(self.dim, rng=rng).random_base2(math.ceil(math.log2(n)))
        return self.from_unit(points[:n])


class Discrete(Spec):
    """The actions 0, …, n − 1, as (n,) integers."""

    kind: Literal["discrete"] = "discrete"
    n: Annotated[PositiveInt, FROM_NUMPY]

    def __init__(self, n: Any = None, **rest: Any) -> None:
        super().__init__(n=n, **rest)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return rng.integers(self.n, size=n)

    def index(self, actions: Array) -> Array:
        """The column of each action in a row of Q values."""
        return actions

    def action(self, index: Array) -> Array:
        """The inverse of `index`."""
        return index


_Count = Annotated[PositiveInt, FROM_NUMPY, BeforeValidator(lambda x: getattr(x, "n", x))]


class Joint(Spec):
    """A zero-sum game's actions, as (n, 2) integers: `a` for the maximiser, `b` the minimiser."""

    kind: Literal["joint"] = "joint"
    a: _Count
    b: _Count

    def __init__(self, a: Any = None, b: Any = None, **rest: Any) -> None:
        super().__init__(a=a, b=b, **rest)

    @property
    def n(self) -> int:
        return self.a * self.b

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.a, self.b)

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return self.action(rng.integers(self.n, size=n))

    def index(self, actions: Array) -> Array:
        return actions[:, 0] * self.b + actions[:, 1]

    def action(self, index: Array) -> Array:
        return np.column_stack(np.divmod(index, self.b))


Actions: TypeAlias = Discrete | Joint | Box


class Domain(Spec):
    """What the solver must know about a problem. `gamma` is the discount γ.

    `reward_range` bounds the expected reward of one step. Left out, it is the range seen so far.
    """

    states: Box
    actions: Actions = Field(discriminator="kind")
    gamma: Discount
    reward_range: Annotated[tuple[float, float] | None, FROM_NUMPY] = None

    def __init__(
        self,
        states: Any = None,
        actions: Any = None,
        gamma: Any = None,
        reward_range: Any = None,
        **rest: Any,
    ) -> None:
        super().__init__(
            states=states, actions=actions, gamma=gamma, reward_range=reward_range, **rest
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.reward_range and self.reward_range[0] > self.reward_range[1]:
            raise SettingsError(f"Domain.reward_range is (low, high); got {self.reward_range}.")
        return self
