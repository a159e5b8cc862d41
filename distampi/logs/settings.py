"""How a log is to be read."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from distampi.core.errors import SettingsError
from distampi.core.spaces import MOST_PERIODS, Actions, Box, Discrete, Domain, Gamma, Hybrid, Joint
from distampi.core.spec import FROM_NUMPY, Spec


def _names(given: Any) -> Any:
    if isinstance(given, list | tuple) and {isinstance(name, str) for name in given} != {True}:
        raise ValueError(f"list the columns by name, as in ['x', 'v']; got {given}.")
    return given


def _axes(given: Any) -> Any:
    if isinstance(given, list | tuple) and any(isinstance(axis, bool) for axis in given):
        given = [axis for axis, wraps in enumerate(given) if wraps]  # as Box takes them
    if isinstance(given, int):
        return {given: None}
    return dict.fromkeys(given) if isinstance(given, list | tuple) else given


def _codec(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise SettingsError(f"There is no encoding {name!r}. Try 'cp1252' or 'utf-16'.") from None


def _space(given: Any) -> Any:
    """Build a config file's table here, so that a fault in it is the one that is reported."""
    kinds = {"discrete": Discrete, "joint": Joint, "box": Box, "hybrid": Hybrid}
    if isinstance(given, Mapping) and given.get("kind") in kinds:
        return kinds[given["kind"]](**given)
    return given


Names = Annotated[str | tuple[str, ...], BeforeValidator(_names), FROM_NUMPY]
_Columns = Annotated[
    tuple[NonNegativeInt | str, ...],
    BeforeValidator(lambda x: [x] if isinstance(x, int | str) else x),
    FROM_NUMPY,
]
Label = str | int | float
Periods = dict[NonNegativeInt, tuple[float, float] | None]


def fits(space: Any, labels: tuple[Label, ...]) -> bool:
    return isinstance(space, Discrete) and space.n == len(labels)


class Reading(Spec):
    """The settings of `Log` that hold wherever the rows come from."""

    #: The discount γ. A `domain`, or the run that kept the rollouts, can give it instead.
    gamma: Gamma | None = None
    #: A column of numbers or of lists, the stem of `name_0`, `name_1`, …, or a list of columns.
    state: Names | None = None
    action: Names | None = None
    reward: str | None = None
    #: For these five, False says that the log has no such column.
    next_state: Names | Literal[False] | None = None
    terminated: str | Literal[False] | None = None
    truncated: str | Literal[False] | None = None
    episode: str | Literal[False] | None = None
    time: str | Literal[False] | None = None
    #: How a vector environment logged its resets, if one did. Left out, the rows show it.
    autoreset: Literal["next_step", "same_step", False] | None = None
    #: Whether the solver may spread out an axis whose states crowd into a small part of the box.
    rescale: bool = True
    #: What to do with a step that neither terminates nor has a next state.
    unfinished: Literal["refuse", "drop"] = "refuse"
    #: What the log holds for action 0, action 1, and so on.
    labels: Annotated[tuple[Label, ...] | None, FROM_NUMPY] = None
    #: The space, or only its kind. Left out, it is inferred.
    action_space: Annotated[
        Literal["discrete", "joint", "box"] | Actions | None, BeforeValidator(_space)
    ] = None
    #: The axes of the state that wrap around, each with the ends of its period.
    periodic: Annotated[Periods | None, BeforeValidator(_axes), FROM_NUMPY] = None
    #: The axes of the state that hold whole numbers, by their place or their column.
    integer: _Columns = ()
    categorical: _Columns = ()
    #: The periods of a finite horizon, which `time` tells apart.
    horizon: Annotated[Annotated[int, Field(ge=1, le=MOST_PERIODS)] | None, FROM_NUMPY] = None
    domain: Domain | None = None
    #: For CSV. The first two are detected if they are left out.
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[str, AfterValidator(_codec)] = "utf-8"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.domain and self.gamma not in (None, self.domain.gamma):
            raise SettingsError(
                f"gamma is {self.gamma}, but the domain's is {self.domain.gamma}. Give one of "
                "them, or make them equal."
            )
        given = ("action_space", "periodic", "integer", "categorical", "horizon")
        if self.domain and (twice := [name for name in given if getattr(self, name)]):
            raise SettingsError(
                "`domain` already gives the actions, the kinds of the axes and the horizon. Leave "
                f"out `{twice[0]}`, or leave out `domain`."
            )
        if self.labels is not None:
            if not self.labels or len(set(self.labels)) < len(self.labels):
                raise SettingsError(f"labels must name each action once; got {self.labels}.")
            if self.space not in (None, "discrete") and not fits(self.space, self.labels):
                raise SettingsError(
                    f"{len(self.labels)} labels make the actions Discrete({len(self.labels)}), "
                    f"not {self.space}. Give one label per action, or leave the labels out."
                )
        return self

    @property
    def space(self) -> Actions | str | None:
        """What the settings say about the actions."""
        return self.domain.actions if self.domain else self.action_space

    @property
    def periods(self) -> int | None:
        return self.domain.horizon if self.domain else self.horizon

    @property
    def discount(self) -> float:
        if self.domain:
            return self.domain.gamma
        if self.gamma is None and not self.horizon:
            raise SettingsError("A log needs its discount, as in gamma=0.99, or a `domain`.")
        return self.gamma or 1.0
