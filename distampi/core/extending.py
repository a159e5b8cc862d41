"""Settings that users may subclass: how they are named, found by name, and matched with a file."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import model_serializer

from distampi.core.errors import SettingsError
from distampi.core.spec import Spec, differences, resolve, wrong_kind

#: The context of a dump that says what a run is. There a class is known without its module.
IDENTITY = "identity"


class Extensible(Spec):
    """The `kind` of a user's subclass is "module:attribute", which is how a config names it."""

    subclassable: ClassVar[bool] = True
    kind: str = ""

    @property
    def is_users(self) -> bool:
        return not _is_ours(type(self))

    @model_serializer(mode="wrap")
    def _named(self, handler: Any, info: Any) -> Any:
        if not self.is_users:
            return handler(self)
        module = "" if info.context == IDENTITY else type(self).__module__
        return handler(self) | {"kind": f"{module}:{type(self).__qualname__}"}

    @classmethod
    def kinds(cls) -> dict[str, type[Self]]:
        """The package's own subclasses."""
        ours = (each for each in _subclasses(cls) if _is_ours(each))
        return {kind: each for each in ours if (kind := each.model_fields["kind"].default)}

    @classmethod
    def named(cls, given: Any) -> Self:
        """From an instance, a config's table, or "module:attribute"."""
        table = {"kind": given} if isinstance(given, str) and ":" in given else given
        if isinstance(table, Mapping) and isinstance(kind := table.get("kind"), str):
            settings = {name: value for name, value in table.items() if name != "kind"}
            found = resolve(kind) if ":" in kind else cls.kinds().get(kind)
            if isinstance(found, cls):
                return found.replace(**settings)
            if isinstance(found, type) and issubclass(found, cls):
                return found(**settings)
            if found is not None:
                raise ValueError(f"{kind} is no subclass of da.{cls.__name__}, nor an instance.")
        if not isinstance(given, cls):
            names = {kind: each.__name__ for kind, each in cls.kinds().items()}
            raise SettingsError(f"AMPI.{cls.__name__.lower()} {wrong_kind(names, given)}")
        return given

    @classmethod
    def restored(cls, stored: Mapping[str, Any], own: Self | None) -> Self:
        """From a file's dump, which imports nothing. A user's class is that of their `own` object.

        What that object leaves out was chosen by the run, and so may its length scale have been.
        """
        if not is_users(stored):
            return cls.named(stored)
        if not isinstance(own, cls):
            raise SettingsError(f"This needs an instance of {stored['kind']}; got {own!r}.")
        left_out = {name for name, value in own if value is None or name == "lengthscale"}
        chosen = {k: v for k, v in stored.items() if k in left_out and not isinstance(v, str)}
        whole, name = own.replace(**chosen), stored["kind"].partition(":")[2]
        dump = whole.model_dump(mode="json", context=IDENTITY)
        if found := differences(dump, {**stored, "kind": f":{name}"}):
            raise SettingsError(
                f"This solution was fitted with another {cls.__name__.lower()} than {own!r}: "
                f"there, {'; '.join(found[:3])}."
            )
        return whole


def is_users(stored: Mapping[str, Any]) -> bool:
    """Whether a dump is that of a user's class."""
    return ":" in str(stored.get("kind"))


def users_classes() -> list[type]:
    """All that are defined by now. Workers may meet any of them, inside a policy."""
    found = (each for each in _subclasses(Extensible) if not _is_ours(each))
    return [each for each in found if each.__module__ in sys.modules]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("distampi.")


def _subclasses(base: type) -> Iterator[Any]:
    each: type
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)
