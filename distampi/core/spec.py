"""The base of all settings. The same objects are the Python API and the schema of config files."""

import difflib
import pkgutil
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
)

from distampi.core.errors import SettingsError

_WRONG_KIND = ("union_tag_not_found", "union_tag_invalid", "model_attributes_type", "model_type")


class Spec(BaseModel):
    """Frozen, validated settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    #: Whether a user's subclass is honoured. Others would be stored and chosen as their parent.
    subclassable: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ours = next(base for base in cls.__mro__ if base.__module__.startswith("distampi."))
        if ours is not cls and not (ours.subclassable or hasattr(ours, "step")):  # type: ignore[attr-defined]
            raise SettingsError(
                f"{cls.__name__} cannot subclass {ours.__name__}. You can subclass da.Kernel, "
                "da.Matern, da.Gaussian, da.Backup, da.Greedy and the catalogue's problems."
            )

    def __init__(self, /, *unnamed: Any, **settings: Any) -> None:
        if unnamed:
            name, first = type(self).__name__, "".join(_settings(type(self))[:1])
            example = first and f"{first}={reprlib.repr(unnamed[0])}"
            raise SettingsError(f"{name} takes keywords, as in {name}({example}).")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SettingsError(_explain(type(self), error)) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some settings changed."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**given | changes)

    def __eq__(self, other: object) -> bool:
        """By the settings alone. Pydantic would also compare cached arrays, which raises."""
        return type(other) is type(self) and all(
            getattr(self, name) == getattr(other, name) for name in type(self).model_fields
        )

    def __repr_args__(self) -> Any:
        return [(k, v) for k, v in super().__repr_args__() if k != "kind" and v is not None]

    def __str__(self) -> str:
        return repr(self)


def _settings(spec: type[Spec]) -> list[str]:
    return [field for field in spec.model_fields if field != "kind"]


def _kinds(annotation: Any) -> dict[str, str]:
    """The class name for each `kind` that a field takes."""
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        tag = annotation.model_fields.get("kind")
        return {tag.default: annotation.__name__} if tag else {}
    return {kind: name for part in get_args(annotation) for kind, name in _kinds(part).items()}


def wrong_kind(kinds: dict[str, str], given: Any) -> str:
    if isinstance(given, type):
        return f"got the class {given.__name__}. Pass an instance: {given.__name__}(...)."
    if isinstance(given, Mapping) and "kind" in given:
        return f"has no kind {given['kind']!r}. {suggest(str(given['kind']).lower(), list(kinds))}"
    if isinstance(given, Mapping):
        return f"needs a 'kind' that says which one is meant: {', '.join(kinds)}."
    example = given if isinstance(given, str) and given in kinds else next(iter(kinds))
    return (
        f"should be one of {', '.join(kinds.values())}, or in a config file a table such as "
        f'{{ kind = "{example}" }}; got {reprlib.repr(given)}.'
    )


def _explain(spec: type[Spec], error: ValidationError) -> str:
    """One sentence on the first fault. A misspelt key comes first: it explains a missing one."""
    faults = error.errors(include_url=False)
    # Of a union's members, the one that took the value's type has the most to say.
    fault = min(faults, key=lambda f: (f["type"] != "extra_forbidden", f["type"].endswith("_type")))
    name = str(fault["loc"][0]) if fault["loc"] else ""
    if fault["type"] == "extra_forbidden":
        return f"{spec.__name__} has no setting {name!r}. {suggest(name, _settings(spec))}"
    if fault["type"] == "missing" or (name and fault["input"] is None):
        return f"{spec.__name__} needs the setting {name!r}."
    if fault["type"] in _WRONG_KIND and (kinds := _kinds(spec.model_fields[name].annotation)):
        return f"{spec.__name__}.{name} {wrong_kind(kinds, fault['input'])}"
    causes = [f["ctx"]["error"] for f in faults if f["type"] == "value_error"]
    if causes:
        if isinstance(causes[0], SettingsError) or not name:
            return str(causes[0])
        return f"{spec.__name__}.{name}: {causes[0]}"
    wanted = re.sub(r"^\w+ (?=should)", "", fault["msg"])
    return f"{spec.__name__}.{name} {wanted}; got {reprlib.repr(fault['input'])}."


def suggest(name: str, known: list[str]) -> str:
    """The likely repair for an unknown name."""
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}." if known else "It takes none."


def plain(name: str) -> str:
    """A column's name without its case and separators: "Next State 0" is next_state_0."""
    return re.sub(r"[\s_.\-\[\]\ufeff]", "", name).casefold()


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


#: Lets a field take NumPy arrays and scalars.
FROM_NUMPY = BeforeValidator(_listed)


def resolve(name: Any) -> Any:
    """Import the object that "module:attribute" names. Anything else passes through."""
    if not isinstance(name, str):
        return name
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"Cannot import {name!r}: {error}. Write it as 'module:attribute', with the module "
            "installed or in the config file's folder."
        ) from error


def _label(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


#: A user's function, or its name as "module:attribute". Stored files keep only a label for it.
Function = Annotated[
    Callable[..., Any], BeforeValidator(resolve), PlainSerializer(_label, when_used="json")
]


def differences(ours: Any, theirs: Any, path: str = "") -> list[str]:
    """The dotted names at which two dumps of settings differ, with both values."""
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        return [
            line
            for key in {**ours, **theirs}
            for line in differences(ours.get(key), theirs.get(key), f"{path}.{key}".lstrip("."))
        ]
    return [] if ours == theirs else [f"{path} is {reprlib.repr(theirs)}, not {reprlib.repr(ours)}"]
