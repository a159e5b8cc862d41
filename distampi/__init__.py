"""Distributed approximate modified policy iteration with kernel ridge regression."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distampi.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `distampi --help` need not wait for numba."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "load":  # a process that only predicts has no need of the solver
        return importlib.import_module("distampi.solutions.loading").load
    if not name.startswith("_") or name == "__all__":
        if name != "__all__" and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        api = importlib.import_module("distampi.api")
        if name in (*api.__all__, "__all__"):
            globals()[name] = getattr(api, name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
