"""What a user's object is made of: its code, and all the values that the code can reach.

Code is known by its instructions, so comments, docstrings and the file's place do not count.
Installed libraries count by name, and their objects by what they would pickle.
"""

import dis
import hashlib
import logging
import random
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
#: The package's own objects that a problem is made of.
_DESCRIBED = ("distampi.problems", "distampi.core.spaces")
_INSTALLED = ("site-packages", "dist-packages")
#: A larger dict gets one digest, and not one for each key. Nothing deeper is followed.
_KEYS, _DEPTH = 64, 40


def is_installed(path: Path) -> bool:
    """Whether a resolved path belongs to Python or to an installed package."""
    stdlib = Path(sysconfig.get_path("stdlib")).resolve()
    return bool(set(_INSTALLED) & set(path.parts)) or path.is_relative_to(stdlib)


@cache
def _is_users(module: str | None) -> bool:
    top = (module or "__main__").partition(".")[0]
    if top == "__main__" or top not in sys.modules:
        return True
    file = vars(sys.modules.get(module or top, sys.modules[top])).get("__file__")
    return top != "distampi" and bool(file) and not is_installed(Path(str(file)).resolve())


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _numbers(array: Any) -> str:
    """Floats count to 30 bits, because machines round differently."""
    digest = hashlib.sha256()
    for start in range(0, array.size, 2**20):
        part = array.flat[start : start + 2**20]
        if array.dtype.kind == "f":
            fraction, power = np.frexp(part.astype(float))
            part = np.ldexp(np.rint(fraction * 2**30), power - 30)
        digest.update(part.tobytes())
    return digest.hexdigest()


def _written(kind: type) -> Iterator[tuple[str, Any]]:
    """The members of a class, but for the data that Python or a base class puts there."""
    for key, member in vars(kind).items():
        automatic = key.startswith(("__", "_abc_")) or key in vars(BaseModel)
        if not automatic or isinstance(member, FunctionType):
            yield key, member.func if isinstance(member, cached_property) else member


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Each operation and its operand, with those of the functions inside it."""
    # Line breaks leave NOPs behind, and a docstring renumbers the constants.
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [step.offset for step in steps]
    for step in steps:
        operand = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if step.opcode in dis.hasjrel:
            operand = bisect_left(offsets, operand)
        elif isinstance(operand, frozenset):  # its order differs from one process to the next
            operand = sorted(map(repr, operand))
        elif isinstance(operand, CodeType):
            yield from _instructions(operand)
            operand = None
        yield step.opname, operand


def _reached(function: FunctionType, steps: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The globals that a function names, and what it names in the user's own modules."""
    names = dict.fromkeys(name for _, name in steps if isinstance(name, str) and name[:2] != "__")
    scope, package = function.__globals__, function.__globals__.get("__package__")
    found = {name: scope[name] for op, name in steps if op == "LOAD_GLOBAL" and name in scope}
    for name in (name for op, name in steps if op == "IMPORT_NAME"):
        found[name] = sys.modules.get(name) or sys.modules.get(f"{package}.{name}".rstrip("."))
    for key, value in (queue := [item for item in found.items() if item[0][:2] != "__"]):
        if not isinstance(value, ModuleType) or "getattr" in names:
            yield key, value
        elif _is_users(value.__name__) and key.count(".") < 8:  # as in constants.PRICE
            queue += [(f"{key}.{name}", vars(value)[name]) for name in names if name in vars(value)]


class Contents:
    """`digests` has an entry for each piece, such as "problem.price" or "Machine.step"."""

    def __init__(self, **things: Any) -> None:
        self.digests: dict[str, str] = {}
        self.generators: list[Any] = []
        #: They are held, so that no other object gets the same id.
        self._seen: dict[int, Any] = {}
        for name, thing in things.items():
            self._note(name, thing, 0)

    def _note(self, path: str, thing: Any, depth: int) -> None:
        digest = self._describe(path, thing, depth + 1)
        self.digests[path] = _digest(digest, self.digests.get(path))

    def _describe(self, path: str | None, thing: Any, depth: int) -> Any:
        """Something that `repr` tells apart. With a `path`, named members get their own entries."""
        if isinstance(thing, np.generic):
            thing = thing.item()
        if isinstance(thing, float):
            return f"{thing:.12g}"  # machines round differently
        if thing is None or isinstance(thing, int | str | bytes | complex | PurePath):
            return repr(thing)
        if isinstance(thing, logging.Logger | cached_property) or depth > _DEPTH:
            return None
        if type(thing) in (tuple, list) and all(type(x) in (int, str, bool) for x in thing):
            return _digest(*thing)
        if isinstance(thing, type | ModuleType | FunctionType):
            return self._code(thing, depth)
        if id(thing) in self._seen:
            return self._seen[id(thing)][1]
        self._seen[id(thing)] = thing, type(thing).__name__  # for a cycle that comes back to it
        found = _digest(self._value(path, thing, depth))
        self._seen[id(thing)] = thing, found
        return found

    def _members(self, path: str | None, members: Mapping[Any, Any], depth: int) -> Any:
        if path is None or len(members) > _KEYS or not all(type(key) is str for key in members):
            return sorted(
                _digest(*(self._describe(None, x, depth + 1) for x in pair))
                for pair in members.items()
            )
        for name in sorted(members):
            self._note(f"{path}.{name}", members[name], depth)
        return None

    def _value(self, path: str | None, thing: Any, depth: int) -> Any:
        kind = type(thing)

        def each(things: Any) -> list[Any]:
            return [self._describe(None, member, depth + 1) for member in things]

        if isinstance(thing, GENERATORS):
            self.generators.append(thing)
            return "generator"
        if isinstance(thing, MethodType):
            return each([thing.__func__]), self._describe(path, thing.__self__, depth + 1)
        if isinstance(thing, BuiltinFunctionType):
            return thing.__name__, each([thing.__self__] * isinstance(thing.__self__, GENERATORS))
        if isinstance(thing, property):
            return each([thing.fget])
        if kind is dict:
            return each(thing), self._members(path, thing, depth)
        if kind in (list, tuple, set, frozenset):
            return each(thing) if kind in (list, tuple) else sorted(map(repr, each(thing)))
        module, users = kind.__module__, _is_users(kind.__module__)
        if module.startswith("distampi.") and not module.startswith(_DESCRIBED):
            return each([getattr(thing, "function", None)])  # a solution is known by its numbers
        with suppress(Exception):  # what cannot be read, such as a lock, counts by its class
            if hasattr(kind, "__array__") and (not users or isinstance(thing, np.ndarray)):
                array = np.asarray(thing.detach().cpu() if hasattr(kind, "detach") else thing)
                axes = [each(getattr(thing, axis, ())) for axis in ("columns", "index")]
                return (
                    array.shape,
                    axes,
                    each(array.flat) if array.dtype == object else _numbers(array),
                )
            if not users and hasattr(thing, "__wrapped__"):  # such as numba's and functools'
                return each([thing.__wrapped__])
            rest: list[Any]
            if isinstance(thing, BaseModel):
                state, rest = dict(thing), []
            elif (
                users and hasattr(thing, "__dict__") and not isinstance(thing, dict | list | tuple)
            ):
                state, rest = vars(thing), []
            else:
                _, arguments, state, *items = [*thing.__reduce_ex__(2)] + [None] * 3
                rest = each([*arguments, *(list(part or ()) for part in items)])
            if type(state) is not dict:
                return each([kind, state]), rest
            cached = {k for k in state if isinstance(getattr(kind, k, None), cached_property)}
            kept = {k: v for k, v in state.items() if k not in cached and k != "__module__"}
            return each([kind]), rest, self._members(path, kept, depth)
        return each([kind])

    def _code(self, thing: Any, depth: int) -> str:
        """Its name. The first time, what the user's own code is made of gets entries."""
        name = getattr(thing, "__qualname__", thing.__name__)
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, name
            for path, member in _pieces(thing, name):
                self._note(path, member, depth)
        return name


def _pieces(thing: type | ModuleType | FunctionType, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, type):
        for base in (base for base in thing.__mro__ if _is_users(base.__module__)):
            yield from ((f"{base.__qualname__}.{key}", member) for key, member in _written(base))
    elif isinstance(thing, ModuleType):
        members = vars(thing).items() if _is_users(thing.__name__) else ()
        yield from [(f"{name}.{key}", member) for key, member in members if key[:2] != "__"]
    elif _is_users(thing.__globals__.get("__name__")):
        steps = list(_instructions(thing.__code__))
        yield name, (_digest(steps), thing.__defaults__, thing.__kwdefaults__, vars(thing))
        for key, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                yield f"{name}.{key}", cell.cell_contents
        yield from _reached(thing, steps)
    elif hasattr(thing, "__wrapped__"):
        yield name, thing.__wrapped__


Digests = Mapping[str, str | None]


def steady(before: Digests, after: Digests) -> dict[str, str | None]:
    """With None for what changed as the code ran, such as a counter, a cache or a buffer."""
    return {
        k: v if before.get(k) == v else None for k, v in {**dict.fromkeys(before), **after}.items()
    }


def changes(ours: Digests, theirs: Digests) -> list[str]:
    """The pieces that differ."""
    loose = tuple(f"{k}." for side in (ours, theirs) for k, v in side.items() if v is None)
    differ = [k for k in {**ours, **theirs} if ours.get(k) != theirs.get(k)]
    return [k for k in differ if not f"{k}.".startswith(loose)]
