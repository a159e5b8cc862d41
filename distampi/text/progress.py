"""What a run shows while it goes on: a line that is rewritten, or one for each stage in a file."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_TICK = 0.25

#: Takes the last row of the history, and words for the time that is left after so many seconds.
Report = Callable[[dict[str, Any], Callable[[float], str]], None]


def _screen() -> TextIO | None:
    """A notebook shows standard error in red, and does not call itself a terminal."""
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return sys.stdout
    return sys.stderr if sys.stderr and sys.stderr.isatty() else None


def _describe(row: dict[str, Any]) -> str:
    earned = "" if row.get("earned") is None else f", earns {row['earned']:.5g}"
    phase = f" ({row['phase']})" if row.get("phase") else ""
    return f"iteration {row['iteration']}{phase}, n = {row['samples']:,}{earned}"


class _Line:
    """A thread rewrites it, so that the clock goes on through a long iteration."""

    def __init__(self, screen: TextIO) -> None:
        self._screen, self._width, self._started = screen, 0, time.monotonic()
        self._text: Callable[[float], str] = lambda now: "starting"
        self.done = threading.Event()

    def report(self, row: dict[str, Any], left: Callable[[float], str]) -> None:
        words, then = _describe(row), time.monotonic()
        self._text = lambda now: f"{left(now - then)}: {words}"

    def run(self) -> None:
        while not self.done.wait(_TICK):
            now = time.monotonic()
            self._show(f"{now - self._started:.0f} s, {self._text(now)}")
        if self._width:
            self._show("")

    def _show(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        self._screen.write(f"\r{text:<{self._width}}" + ("" if text else "\r"))
        self._screen.flush()
        self._width = len(text)


def _lines() -> Report:
    """A stage's first iteration has a reason. The printed algorithm has no stages."""

    def report(row: dict[str, Any], left: Callable[[float], str]) -> None:
        count = row["iteration"]
        if row["reason"] if row.get("phase") else str(count).strip("0") == "1":
            print(f"{_describe(row)}, {left(0)}", file=sys.stderr, flush=True)

    return report


@contextmanager
def showing(wanted: bool | None) -> Iterator[Report]:
    """Left open, progress is shown only in a terminal or a notebook."""
    if wanted is False or not (screen := _screen()):
        yield _lines() if wanted else lambda row, left: None
        return
    line = _Line(screen)
    thread = threading.Thread(target=line.run, name="distampi progress", daemon=True)
    thread.start()
    try:
        yield line.report
    finally:
        line.done.set()
        thread.join()
