"""The problem at each point of a study's grid: built again with the swept "problem.…" values."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from distampi.config import Built, Config, Imported, is_factory
from distampi.core.errors import SettingsError
from distampi.core.spec import Spec, suggest
from distampi.logs.transitions import Transitions
from distampi.method import AMPI
from distampi.study.axes import PROBLEM, kind_of, label


def problem_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name.split(".")[0] == PROBLEM}


def problem_at(problem: Any, values: Mapping[str, Any]) -> tuple[Any, str]:
    """The problem with these values, and a name that tells it from the study's other problems."""
    changes = {name.partition(".")[2]: value for name, value in problem_values(values).items()}
    problem = changes.pop("", problem)
    if isinstance(problem, Transitions):
        if changes:
            raise SettingsError(f"A log that has been read has no parameter {min(changes)!r}.")
        return problem, problem.name
    if isinstance(problem, Mapping):
        problem = Config(problem=problem, method=AMPI(n=2)).problem  # type: ignore[arg-type]
    if isinstance(problem, Imported):
        changes = {name.removeprefix("arguments."): value for name, value in changes.items()}
        problem = problem.replace(arguments=problem.arguments | changes)
        arguments = dict(sorted(problem.arguments.items()), kind=problem.simulator)
        return problem.build(), label(arguments)
    if isinstance(problem, Spec):
        problem = problem.replace(**changes) if changes else problem
        settings = problem.model_dump(mode="json", exclude_defaults=True) | kind_of(problem)
        return problem.build() if isinstance(problem, Built) else problem, label(settings)
    name = getattr(problem, "__name__", type(problem).__name__)
    name = label(values[PROBLEM]) if PROBLEM in values else name
    described = label(dict(sorted(changes.items()), kind=name))
    if is_factory(problem):
        return _call(problem, changes), described
    return (_rebuilt(problem, changes) if changes else problem), described


def _call(factory: Any, arguments: dict[str, Any]) -> Any:
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        name = getattr(factory, "__name__", "the problem")
        raise SettingsError(
            f"It does not fit {name}{inspect.signature(factory)}: {error}."
        ) from None
    return factory(**arguments)


def _rebuilt(problem: Any, changes: dict[str, Any]) -> Any:
    """Build it again where that is possible, since its constructor may derive other attributes."""
    kind = type(problem)
    parameters = inspect.signature(kind).parameters
    known = [*parameters, *(name for name in dir(problem) if not name.startswith("_"))]
    for name in changes.keys() - known:
        raise SettingsError(f"{kind.__name__} has no parameter {name!r}. {suggest(name, known)}")
    built = {name: value for name, value in changes.items() if name in parameters}
    if not built:
        problem = copy.copy(problem)
    elif dataclasses.is_dataclass(kind):
        problem = dataclasses.replace(problem, **built)
    elif hidden := [name for name in parameters.keys() - built if not hasattr(problem, name)]:
        raise SettingsError(
            f"{kind.__name__} cannot be built again, because it does not keep its argument "
            f"{hidden[0]!r} as an attribute. Pass the class, or a function that builds it."
        )
    else:
        problem = kind(**{name: getattr(problem, name, None) for name in parameters} | built)
    for name in changes.keys() - built:
        setattr(problem, name, changes[name])
    return problem
