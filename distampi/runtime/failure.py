"""An exception from the user's code, on its way back from another process."""

import traceback
from contextlib import suppress
from typing import NamedTuple

import cloudpickle

from distampi.core.errors import DistampiError, ProblemError


class Failure(NamedTuple):
    pickled: bytes
    traceback: str

    @staticmethod
    def of(error: Exception) -> "Failure":
        pickled = b""
        with suppress(Exception):  # it holds a lock, say
            pickled = cloudpickle.dumps(error)
        return Failure(pickled, "".join(traceback.format_exception(error)))

    def exception(self) -> BaseException:
        """The original, with a note of where it was raised."""
        try:
            error = cloudpickle.loads(self.pickled)
        except Exception:  # its class has an unusual __init__, say
            return ProblemError(f"A worker raised this exception:\n{self.traceback}")
        if not isinstance(error, DistampiError):
            error.add_note(f"A worker raised it:\n{self.traceback}")
        return error
