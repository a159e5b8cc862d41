"""A run's budget of wall time. Long loops call `check`, so a run ends soon after it is spent."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class OutOfTime(BaseException):
    """The budget is spent. Like Ctrl-C, it passes through code that handles errors."""


@dataclass
class Budget:
    #: The moment at which it is spent, by `time.monotonic`.
    end: float = math.inf
    #: Whether work may be cut off. The first iteration may not, since it leaves no answer.
    binding: bool = False

    @property
    def left(self) -> float:
        return self.end - time.monotonic()


_CURRENT: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def spending(budget: Budget) -> Iterator[Budget]:
    token = _CURRENT.set(budget)
    try:
        yield budget
    finally:
        _CURRENT.reset(token)


def check() -> None:
    if (budget := _CURRENT.get()) and budget.binding and budget.left < 0:
        raise OutOfTime


@contextmanager
def paused() -> Iterator[None]:
    """For work that is done once for a machine, such as compiling."""
    started = time.monotonic()
    yield
    if budget := _CURRENT.get():
        budget.end += time.monotonic() - started
