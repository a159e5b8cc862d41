"""A study's settings: the [study] table of a config file, and the options of `sweep`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from distampi.config import Config
from distampi.errors import SettingsError
from distampi.method import AMPI
from distampi.spec import FROM_NUMPY, Spec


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
        The sup error for which the report gives the n needed.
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
    target: PositiveFloat | None = None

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
