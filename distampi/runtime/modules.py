"""The user's own modules, which travel with their objects so that workers need not have them."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from distampi.core.extending import users_classes
from distampi.problems.contents import is_installed


def _root(module: ModuleType) -> Path | None:
    """The folder that a module of the user's own was imported from. None for installed ones."""
    file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    path = Path(file).resolve()
    if module.__name__.partition(".")[0] == "distampi" or is_installed(path):
        return None
    depth = module.__name__.count(".") + (path.name == "__init__.py")
    return path.parents[min(depth, len(path.parents) - 1)]


def own_modules(objects: Iterable[Any]) -> list[ModuleType]:
    """The modules that define these objects or any kernel or backup, and all from their folders."""
    things = *objects, *users_classes()
    homes = [sys.modules.get(getattr(thing, "__module__", None) or "") for thing in things]
    # A notebook's classes have no file, but its imports come from the current folder.
    roots = {
        _root(home) if hasattr(home, "__file__") else Path.cwd().resolve() for home in homes if home
    } - {None}
    if not roots:
        return []
    return [
        module
        for name, module in list(sys.modules.items())
        if name != "__main__" and _root(module) in roots and module.__name__ == name
    ]


@contextmanager
def by_value(objects: Iterable[Any], cloudpickle: ModuleType) -> Iterator[None]:
    """For a while, pickle the code of these objects itself instead of its name.

    Ray has its own copy of `cloudpickle`.
    """
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in own_modules(objects) if module.__name__ not in already]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
