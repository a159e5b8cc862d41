"""A study's settings: the [study] table of a config file, and the options of `sweep`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from distampi import baselines
from distampi.config import Config
from distampi.core.errors import SettingsError
from distampi.core.spec import FROM_NUMPY, Function, Spec, suggest
from distampi.method import AMPI


def _dotted(table: Any) -> Any:
    """TOML reads `kernel.nu = [...]` as a table within a table."""
    if not isinstance(table, Mapping):
        return table
    flat: dict[str, Any] = {}
    for name, values in table.items():
        if isinstance(values, Mapping) and "kind" not in values:
            flat |= {f"{name}.{rest}": inner for rest, inner in _dotted(values).items()}
        else:
            flat[name] = values
    return flat


def _shipped(given: Any) -> Any:
    """The package's own baselines go by their names alone, and a list of those will do."""
    if isinstance(given, list | tuple):
        given = {getattr(each, "__name__", each): each for each in given}
    if not isinstance(given, Mapping):
        return given
    names = {k: v for k, v in given.items() if isinstance(v, str) and ":" not in v}
    for unknown in set(names.values()) - set(baselines.__all__):
        raise ValueError(f"there is no baseline {unknown!r}. {suggest(unknown, baselines.__all__)}")
    return {**given, **{name: getattr(baselines, own) for name, own in names.items()}}


class Study(Spec):
    """What to vary, how often to repeat it, and what to measure.

    over
        The values of each swept setting: "n", "m", "kernel.nu", "problem.noise" and so on. Names
        joined by commas move together, and take one tuple per step.
    seeds
        How many, or which.
    sample_budget
        A point gets only as many seeds as keep seeds × n within this, and at least one.
    per_iteration
        Measure after every iteration, not only after the last.
    margin
        C in the bound on K, which sets the iterations of literal runs that leave them out.
    effort
        The simulator steps spent on each estimate of a policy's loss or a one-step error. With 0
        they are not estimated.
    reference
        The run that stands in for Q* if the problem has no `optimal_q`.
    target
        The sup error for which to find the steps needed, or such a figure for each of some columns.
    stop_at_target
        Run each series' sizes from the smallest up, and no further once it meets every target.
    metrics
        Functions of (problem, solution), each of which gives a column.
    baselines
        Functions of (problem, n, seed) that return anything with `q(states)`. Each gets its rows.
    log
        Solve from a log of n rows in the simulator's place: "uniform" for independent pairs from τ,
        or a function of (problem, n, seed) that returns one.
    keep_solutions
        Store each run's solution under `out`.
    """

    title: str | None = None
    over: Annotated[dict[str, Any], BeforeValidator(_dotted)] = Field(default_factory=dict)
    seeds: Annotated[
        PositiveInt | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)], FROM_NUMPY
    ] = 10
    sample_budget: PositiveInt | None = None
    per_iteration: bool = False
    margin: PositiveFloat = 10.0
    effort: NonNegativeInt = 100_000
    reference: AMPI | None = None
    target: PositiveFloat | dict[str, PositiveFloat] | None = None
    stop_at_target: bool = False
    metrics: dict[str, Function] = Field(default_factory=dict)
    baselines: Annotated[dict[str, Function], BeforeValidator(_shipped)] = Field(
        default_factory=dict
    )
    log: Annotated[Literal["uniform"] | Function | None, Field(union_mode="left_to_right")] = None
    keep_solutions: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stop_at_target and not self.target:
            raise SettingsError("stop_at_target needs a `target`.")
        if "" in self.baselines:
            raise SettingsError("A baseline needs a name.")
        return self

    @property
    def targets(self) -> dict[str, float]:
        return {"sup_error": self.target} if isinstance(self.target, float) else self.target or {}

    def functions(self) -> list[Any]:
        """The user's own code among the settings."""
        given = *self.metrics.values(), *self.baselines.values(), self.log
        return [getattr(each, "func", each) for each in given if callable(each)]

    def seeds_for(self, n: int, first: int) -> list[int]:
        seeds = range(first, first + self.seeds) if isinstance(self.seeds, int) else self.seeds
        most = self.sample_budget and max(1, self.sample_budget // n)
        return list(dict.fromkeys(seeds))[:most]


class StudyConfig(Config):
    """An ordinary config and a [study] table. A count of seeds starts at the config's `seed`."""

    study: Study

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keep_rollouts:
            raise SettingsError("A study keeps no rollouts. Leave keep_rollouts out, or use solve.")
        return self
