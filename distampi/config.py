"""Config files: TOML whose tables are the API's own objects."""

import inspect
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt

from distampi.core.errors import SettingsError
from distampi.core.spec import Spec, resolve
from distampi.data.folder import Location
from distampi.logs import Log, Transitions
from distampi.method import AMPI
from distampi.problems import (
    BusEngines,
    Capital,
    CarOnHill,
    CrissCross,
    Growth,
    Gymnasium,
    HydroThermal,
    Inventory,
    LostSales,
    Manufactured,
    MaxCall,
    Perishables,
    Pursuit,
    Put,
    Replacement,
    Retirement,
    Saving,
)
from distampi.rkhs.devices import Device, named
from distampi.runtime.clusters import Cluster, Ray
from distampi.solutions.loading import load
from distampi.solutions.solution import Solution


def is_factory(given: Any) -> bool:
    """Whether it is a class or a function that makes a problem, and not a problem itself."""
    return isinstance(given, type) or (callable(given) and not hasattr(given, "step"))


class Imported(Spec):
    """The user's own problem, named as "module:attribute".

    If the attribute is a class or a function, it is called with `arguments`.
    """

    kind: Literal["python"] = "python"
    simulator: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    def build(self) -> Any:
        found = resolve(self.simulator)
        if is_factory(found):
            try:
                inspect.signature(found).bind(**self.arguments)
            except TypeError as error:
                raise SettingsError(
                    f"problem.arguments do not fit {self.simulator}{inspect.signature(found)}: "
                    f"{error}."
                ) from None
            except ValueError:  # compiled code may have no signature to check
                pass
            return found(**self.arguments)
        if self.arguments:
            raise SettingsError(f"{self.simulator} is an object, so it takes no `arguments`.")
        return found


#: The tables that only describe a source, which `build` then makes.
Built = Imported | Gymnasium | Log


def _tagged(table: Any) -> Any:
    return {"kind": "python"} | table if isinstance(table, dict) and "simulator" in table else table


ProblemTable = Annotated[
    Built
    | Replacement
    | Manufactured
    | Inventory
    | Growth
    | Pursuit
    | CarOnHill
    | BusEngines
    | Capital
    | CrissCross
    | HydroThermal
    | LostSales
    | MaxCall
    | Perishables
    | Put
    | Retirement
    | Saving,
    Field(discriminator="kind"),
    BeforeValidator(_tagged),
]


def read_tables(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {path} as TOML in UTF-8: {error}") from None


class Config(Spec):
    """One run: the arguments of `solve`."""

    problem: ProblemTable
    method: AMPI = AMPI()
    seed: NonNegativeInt = 0
    cluster: Cluster | None = None
    device: Device = "cpu"
    keep_rollouts: bool = False
    same_problem: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file. Modules that it names are looked for beside it, then in this folder."""
        tables = read_tables(path)
        sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
        try:
            config = cls(**tables)
        except SettingsError as error:
            raise SettingsError(f"{path}: {error}") from error.__cause__
        if isinstance(config.problem, Log):
            return config.replace(problem=config.problem.beside(path.resolve().parent))
        return config

    def source(self) -> Any:
        """What `solve` takes as its first argument."""
        return self.problem.build() if isinstance(self.problem, Built) else self.problem

    def load(self, path: Location, problem: Any, device: Device = "cpu") -> Solution:
        """A stored solution, with the code that this config names. `problem` is its `source`."""
        return load(
            path,
            problem=None if isinstance(problem, Transitions) else problem,
            reference=getattr(self.method.backup, "reference", None),
            device=device,
            **self.method.extensions(),
        )

    def device_with(self, device: str | None) -> Device:
        """The file's device, or the command line's."""
        return self.device if device is None else named(device)

    def cluster_with(self, **options: Any) -> Cluster | None:
        """The file's cluster, changed by the command line. Any option that is set means Ray."""
        given = {name: value for name, value in options.items() if value is not None}
        if not given:
            return self.cluster
        return (self.cluster if isinstance(self.cluster, Ray) else Ray()).replace(**given)
