"""Sending the user's objects to Ray's workers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ray import cloudpickle

from distampi.core.errors import ProblemError
from distampi.runtime.modules import by_value


def pack(thing: Any, name: str) -> bytes:
    try:
        return cloudpickle.dumps(thing)
    except Exception as error:
        raise ProblemError(
            f"{name}, or a function among the settings, cannot be sent to Ray's workers: {error}. "
            "Open files, locks and connections on first use instead of holding them, or run in "
            "this process with da.Local()."
        ) from error


@contextmanager
def packed(thing: Any, name: str, code: Iterable[Any]) -> Iterator[bytes]:
    """Pack a thing, and for a while send this code by value if it can be, and else by name.

    A module that holds a lock or a C library cannot be copied, but the workers may have its file.
    """
    with ExitStack() as copying:
        copying.enter_context(by_value(code, cloudpickle))
        try:
            data = pack(thing, name)
        except ProblemError:
            copying.close()
            data = pack(thing, name)
        yield data
