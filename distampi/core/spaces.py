"""State spaces, action spaces, and the domain that ties them to a discount."""

import math
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from distampi.core.errors import SettingsError
from distampi.core.horizon import Horizon
from distampi.core.spec import FROM_NUMPY, Spec

MOST_ACTION_AXES = 3
MOST_PERIODS, MOST_CATEGORIES = 100_000, 1024

Array: TypeAlias = NDArray[Any]
Vector = Annotated[tuple[float, ...], BeforeValidator(lambda x: np.atleast_1d(x).tolist())]

_KINDS_OF_AXES = ("periodic", "integer", "categorical")


def _discount(gamma: float) -> float:
    if not 0 < gamma <= 1:
        raise SettingsError(f"gamma must be above 0, and at most 1; got {gamma:g}.")
    return gamma


def _below_one(gamma: float) -> float:
    if not 0 < gamma < 1:
        raise SettingsError(f"gamma must lie strictly between 0 and 1 here; got {gamma:g}.")
    return gamma


#: The discount of a problem whose episodes may end, and that of one whose episodes never do.
Gamma = Annotated[float, AfterValidator(_discount)]
Discount = Annotated[float, AfterValidator(_below_one)]
_Names = Annotated[tuple[str, ...], FROM_NUMPY]


class _Space(Spec):
    """The settings in `_optional` are neither shown nor stored while they are empty."""

    _optional: ClassVar = ("integer", "categorical", "names", "horizon", "average")

    def __init__(self, /, *unnamed: Any, **settings: Any) -> None:
        super().__init__(*unnamed, **settings)

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if v or k not in self._optional}

    def __repr_args__(self) -> Any:
        return [(k, v) for k, v in super().__repr_args__() if v or k not in self._optional]


def _check_names(owner: str, names: tuple[str, ...], count: int, each: str) -> None:
    if names and not len(set(names)) == len(names) == count:
        raise SettingsError(
            f"{owner}.names needs {count} different names, one for each {each}; got {list(names)}."
        )


def _listed_axes(given: Any, name: str, dim: int) -> list[int]:
    axes = np.atleast_1d(given)
    if axes.dtype == bool:
        if len(axes) != dim:
            raise SettingsError(
                f"Box.{name} takes a list of axes, or one flag for each of the {dim}; got {given}."
            )
        axes = np.flatnonzero(axes)
    return sorted(set(axes.tolist()))


class Box(_Space):
    """All points between `low` and `high`. The axes listed in `periodic` wrap around.

    Those in `integer` and `categorical` hold whole numbers, both ends included. An integer axis is
    ordered, as a stock is. On a categorical one, any two values are equally far apart.

    >>> Box([-3.1416, -8], [3.1416, 8], periodic=[0]).dim
    2
    """

    kind: Literal["box"] = "box"
    low: Vector
    high: Vector
    periodic: tuple[int, ...] = ()
    integer: tuple[int, ...] = ()
    categorical: tuple[int, ...] = ()
    names: _Names = ()

    def __init__(self, low: Any = (), high: Any = (), periodic: Any = (), **rest: Any) -> None:
        rest["periodic"] = periodic
        for name in rest.keys() & _KINDS_OF_AXES:
            rest[name] = _listed_axes(rest[name], name, np.size(low))
        super().__init__(low=low, high=high, **rest)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.low) != len(self.high) or not self.low:
            raise SettingsError(
                f"Box needs one low and one high per axis; got {len(self.low)} and "
                f"{len(self.high)}."
            )
        for name in _KINDS_OF_AXES:
            if not set(axes := getattr(self, name)) <= set(range(self.dim)):
                raise SettingsError(f"Box.{name} lists axes, from 0 to {self.dim - 1}; got {axes}.")
        for axis, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            kinds = [name for name in _KINDS_OF_AXES if axis in getattr(self, name)]
            if low >= high:
                raise SettingsError(
                    f"Box is empty on axis {axis}: low is {low:g} and high is {high:g}. "
                    "Make low smaller than high, or leave a constant axis out of the state."
                )
            if len(kinds) > 1:
                raise SettingsError(f"Box lists axis {axis} as {' and '.join(kinds)}. Choose one.")
            if axis in self.whole and (low % 1 or high % 1):
                raise SettingsError(
                    f"Box's axis {axis} is {kinds[0]}, so its ends must be whole numbers; got "
                    f"{low:g} and {high:g}."
                )
            if axis in self.categorical and high - low >= MOST_CATEGORIES:
                raise SettingsError(
                    f"A categorical axis takes up to {MOST_CATEGORIES} values, and axis {axis} has "
                    f"{high - low + 1:.0f}. Number them in a row, or describe them by `features`."
                )
        _check_names("Box", self.names, self.dim, "axis")
        return self

    @property
    def whole(self) -> list[int]:
        """The axes that hold whole numbers."""
        return [*self.integer, *self.categorical]

    @property
    def categories(self) -> Array:
        """For each axis, its values if they have no order, and otherwise 0. Two always have one."""
        counts = np.where(np.isin(np.arange(self.dim), self.categorical), self.width + 1, 0)
        return np.where(counts > 2, counts, 0).astype(int)

    @property
    def quantity(self) -> "Box":
        """As actions, the part that is searched by its size."""
        return self

    @property
    def choices(self) -> list[int | None]:
        """As actions, what may stand before the `quantity`."""
        return [None]

    @staticmethod
    def of_axes(axes: "list[tuple[Box, int]]") -> "Box":
        """The box of these axes of other boxes."""
        kinds = {name: [k in getattr(box, name) for box, k in axes] for name in _KINDS_OF_AXES}
        return Box([box.low[k] for box, k in axes], [box.high[k] for box, k in axes], **kinds)

    @property
    def axes(self) -> "list[tuple[Box, int]]":
        return [(self, k) for k in range(self.dim)]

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
        """Map (n, d) points of the unit cube into the box, in place. Even ones stay even."""
        for axis, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            column = points[:, axis]  # by column: broadcasting over a short axis is far slower
            if axis in self.whole:
                column[:] = np.minimum(np.floor(column * (high - low + 1)) + low, high)
            elif (low, high) != (0, 1):
                column *= high - low
                column += low
        return points

    def moved(self, points: Array, steps: Array, rng: np.random.Generator) -> Array:
        """Points of the box, these steps away. Whole numbers round at random; categories stay."""
        moved = points + steps
        if self.integer:
            axes = list(self.integer)
            moved[:, axes] = np.floor(moved[:, axes] + rng.random((len(moved), len(axes))))
        moved[:, self.categorical] = points[:, self.categorical]
        inside = moved.clip(self.low, self.high)
        return np.where(self.wraps, self.low + (moved - self.low) % self.width, inside)

    def fault(self, points: Array) -> str | None:
        """Words for the first value that an integer or a categorical axis cannot hold, if any."""
        for axis in self.whole:
            wrong, kind = (column := points[:, axis]) != np.rint(column), "integer"
            if axis in self.categorical:
                wrong |= (column < self.low[axis]) | (column > self.high[axis])
                kind = f"categorical, from {self.low[axis]:g} to {self.high[axis]:g}"
            if wrong.any():
                name = f" ({self.names[axis]!r})" if self.names else ""
                return f"{float(column[wrong.argmax()])!r} on axis {axis}{name}, which is {kind}"
        return None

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


class Discrete(_Space):
    """The actions 0, …, n − 1, as (n,) integers."""

    kind: Literal["discrete"] = "discrete"
    n: Annotated[PositiveInt, FROM_NUMPY]
    names: _Names = ()

    def __init__(self, n: Any = None, **rest: Any) -> None:
        super().__init__(n=n, **rest)
        _check_names("Discrete", self.names, self.n, "action")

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


class Hybrid(Box):
    """A choice and a quantity, as (n, 1 + k) floats with the choice first.

    It is the box whose first axis is categorical.

    >>> Hybrid(Discrete(2), Box([0], [5])).dim
    2
    """

    kind: Literal["hybrid"] = "hybrid"  # type: ignore[assignment]
    choice: Discrete
    amounts: Box

    def __init__(self, choice: Any = None, amounts: Any = None, **rest: Any) -> None:
        choice = Discrete(**choice) if isinstance(choice, dict) else choice
        amounts = Box(**amounts) if isinstance(amounts, dict) else amounts
        if not (isinstance(choice, Discrete) and choice.n > 1 and type(amounts) is Box):
            raise SettingsError(
                "Hybrid takes a Discrete of two or more choices, and then a Box; got "
                f"{choice!r} and {amounts!r}."
            )
        box = Box.of_axes(Box(0, choice.n - 1, categorical=0).axes + amounts.axes)
        super().__init__(**dict(box) | {"kind": "hybrid"} | rest, choice=choice, amounts=amounts)

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if k in ("kind", "choice", "amounts")}

    def __repr_args__(self) -> Any:
        return [(None, self.choice), (None, self.amounts)]

    @property
    def quantity(self) -> Box:
        return self.amounts

    @property
    def choices(self) -> list[int | None]:
        return list(range(self.choice.n))


Actions: TypeAlias = Annotated[Discrete | Joint | Hybrid | Box, Field(discriminator="kind")]


class Domain(_Space):
    """What the solver must know about a problem. `gamma` is the discount γ.

    With a `horizon` T, decisions are made at t = 0, …, T − 1, and γ is 1 unless given. Without one,
    γ = 1 asks for the total reward until the episode ends. `average=True`, with no γ, asks for the
    long-run mean reward.

    `reward_range` bounds the expected reward of one step. Left out, it is the range seen so far.
    """

    states: Box
    actions: Actions
    gamma: Gamma
    reward_range: Annotated[tuple[float, float] | None, FROM_NUMPY] = None
    horizon: Annotated[Annotated[int, Field(ge=1, le=MOST_PERIODS)] | None, FROM_NUMPY] = None
    average: bool = False

    def __init__(
        self,
        states: Any = None,
        actions: Any = None,
        gamma: Any = None,
        reward_range: Any = None,
        **rest: Any,
    ) -> None:
        if gamma is None and (rest.get("horizon") is not None or rest.get("average")):
            gamma = 1.0
        super().__init__(
            states=states, actions=actions, gamma=gamma, reward_range=reward_range, **rest
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.reward_range and self.reward_range[0] > self.reward_range[1]:
            raise SettingsError(f"Domain.reward_range is (low, high); got {self.reward_range}.")
        if self.average and (self.gamma < 1 or self.horizon):
            raise SettingsError("average=True takes no gamma and no horizon. Leave them out.")
        if isinstance(self.states, Hybrid):
            raise SettingsError("Hybrid is for actions. Give the states a categorical axis.")
        if isinstance(self.actions, Box) and self.actions.quantity.categorical:
            raise SettingsError("A Box of actions has no categorical axes. Use Discrete or Hybrid.")
        return self

    @property
    def clocked(self) -> "Domain":
        """A finite horizon as episodes that end, with the period as the state's last axis."""
        clock = Box(0, max((self.horizon or 1) - 1, 1), integer=0)
        return self.replace(states=Box.of_axes(self.states.axes + clock.axes), horizon=None)

    @property
    def criterion(self) -> Horizon:
        return Horizon(self.gamma, self.horizon, self.average)
