"""The grid of a study: from names and values to validated methods, and labels."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from distampi.core.errors import SettingsError
from distampi.core.spec import Spec, suggest
from distampi.evaluation import LSTD, Rollout
from distampi.logs.transitions import Transitions
from distampi.method import AMPI, PaperRidge
from distampi.rkhs.kernels import Matern

#: What a swept name such as "kernel.nu" is a part of, if the method leaves that out.
_PARENTS: dict[str, type[Spec]] = {"evaluation": Rollout, "kernel": Matern, "ridge": PaperRidge}
PROBLEM = "problem"


def names_of(axis: str) -> list[str]:
    return [name.strip().removeprefix("method.") for name in axis.split(",")]


def _listed(values: Any) -> list[Any] | None:
    if isinstance(values, str | Mapping | Spec) or not isinstance(values, Iterable):
        return None
    return [value.item() if isinstance(value, np.generic) else value for value in values]


def _steps(axis: str, values: Any) -> list[dict[str, Any]]:
    names, listed = names_of(axis), _listed(values)
    if not listed:
        raise SettingsError(f"over[{axis!r}] must be a list of one value or more; got {values!r}.")
    rows = [[value] if len(names) == 1 else _listed(value) or [] for value in listed]
    if any(len(row) != len(names) for row in rows):
        raise SettingsError(f"Each step of over[{axis!r}] must list {len(names)} values.")
    return [dict(zip(names, row, strict=True)) for row in rows]


def combinations(over: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each point of the grid, as the value of every swept name."""
    names = [name for axis in over for name in names_of(axis)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise SettingsError(f"{twice[0]!r} is swept twice. List all its values in one place.")
    for parts in itertools.product(*(_steps(axis, values) for axis, values in over.items())):
        yield {name: value for part in parts for name, value in part.items()}


def label(value: Any) -> Any:
    """A swept value as the table holds it: a number, a flag or text, the same in every process."""
    if value is None or isinstance(value, str | numbers.Real):
        return value
    if isinstance(value, Transitions):
        return value.name
    if isinstance(value, Mapping):
        rest = ", ".join(f"{key}={label(part)}" for key, part in value.items() if key != "kind")
        return f"{value.get('kind', '')}({rest})"
    if isinstance(value, Spec):
        return label(
            value.model_dump(mode="json", exclude_none=True, exclude_unset=True) | kind_of(value)
        )
    if (parts := _listed(value)) is not None:
        return f"[{', '.join(str(label(part)) for part in parts)}]"
    if " at 0x" in (shown := repr(value)):
        plain = {k: v for k, v in getattr(value, "__dict__", {}).items() if np.isscalar(v)}
        return label({"kind": getattr(value, "__name__", type(value).__name__), **plain})
    return shown


def kind_of(spec: Spec) -> dict[str, str]:
    """A user's subclass goes by its own name."""
    ours = type(spec).__module__.startswith("distampi.")
    return {"kind": getattr(spec, "kind", type(spec).__name__) if ours else type(spec).__name__}


def _with(spec: Spec, path: list[str], value: Any) -> Any:
    name, *rest = path
    if rest and name in type(spec).model_fields:
        part = getattr(spec, name)
        if part is None and name in _PARENTS:
            part = _PARENTS[name]()
        if not isinstance(part, Spec):
            raise SettingsError(
                f"{name} is {part!r}, which has no setting {rest[0]!r}. Give the method a {name} "
                f"that has one, or sweep {name} as a whole."
            )
        value = _with(part, rest, value)
    return spec.replace(**{name: value})


def _with_horizon(method: AMPI, m: Any) -> AMPI:
    """The paper's m. The evaluation stays the method's own if that can do this m."""
    own, infinite = method.evaluation, m == math.inf
    if own is None or infinite != (own.horizon == math.inf):
        own = LSTD() if infinite else Rollout()
    return method.replace(evaluation=own if infinite else own.replace(steps=m))


def method_at(method: AMPI, values: Mapping[str, Any]) -> AMPI:
    """The method with these values. Whole settings go first, so that their parts can follow."""
    for name in sorted(values, key=lambda name: (name.count("."), name == "m")):
        path = name.split(".")
        if name == "m":
            method = _with_horizon(method, values[name])
        elif path[0] in AMPI.model_fields:
            method = _with(method, path, values[name])
        elif path[0] != PROBLEM:
            known = [*(field for field in AMPI.model_fields if field != "kind"), "m", PROBLEM]
            raise SettingsError(
                f"There is no setting {name!r} to sweep. {suggest(path[0], known)} A parameter of "
                f"the problem is written 'problem.{name}', and seeds are given as `seeds`."
            )
    return method
