"""Time and peak memory of a call or a command, and the table that compares two sizes."""

import ctypes
import gc
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from harness import table, timed
from numba.core import event

MIB = 2**20
#: A call is repeated, up to `REPEATS` times, until it has had so many seconds.
ENOUGH, REPEATS = 0.3, 5
#: A child's peak starts from its parent's, so a command is run by a parent that holds nothing.
LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    peak: float
    result: Any = None


def _resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def once(work):
    """One call, and the most memory that it added. Freed memory is handed back before it."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    with event.install_recorder("numba:compile") as compilations:
        seconds, result = timed(work)
    return once(work) if compilations.buffer else Cost(seconds, _resident("VmHWM") - before, result)


def call(work):
    """The same, with the least time of a few calls if they are short."""
    first = once(work)
    times = [first.seconds]
    while sum(times) < ENOUGH and len(times) < REPEATS:
        times.append(timed(work)[0])
    return first._replace(seconds=min(times))


def seconds(work):
    """A baseline's time. It always gets a second try."""
    times = [timed(work)[0]]
    while len(times) < 2 or (sum(times) < ENOUGH / 3 and len(times) < REPEATS):
        times.append(timed(work)[0])
    return min(times)


def python(*words, repeats=1):
    """A new Python process from start to exit, and its whole peak."""
    costs = []
    for _ in range(repeats):
        command = [sys.executable, "-Sc", LAUNCHER, sys.executable, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{words} failed:\n{done.stderr}")
        took, peak = map(float, done.stdout.split())
        costs.append(Cost(took, 1024 * peak))
    return min(costs)


def fresh(folder):
    """An empty folder, since a run that finds its own results does not repeat them."""
    return Path(tempfile.mkdtemp(dir=folder))


def figure(number):
    """Three digits, with no exponent for a large number."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def growth_table():
    """Print a header, and return the function that measures a row.

    Its `case` takes a size, and returns our `Cost` and the baseline's seconds. Unless `warm`, an
    untimed run at the smaller size loads the code first.
    """
    row = table(
        *("What", "Size", "Baseline", "s", "Baseline, s", "Ratio", "Peak MiB"),
        *("At 10 times: s", "Ratio", "Time grows", "Memory grows"),
    )

    def measure(what, unit, size, baseline, case, warm=False):
        if not warm:
            case(size)
        (small, floor), (large, large_floor) = case(size), case(10 * size)
        peaks = [max(cost.peak / MIB, 1) for cost in (small, large)]  # less is the allocator's whim
        numbers = (
            *(small.seconds, floor, small.seconds / floor, peaks[0]),
            *(large.seconds, large.seconds / large_floor),
            *(large.seconds / small.seconds, peaks[1] / peaks[0]),
        )
        row(what, f"{unit} = {size:,}", baseline, *map(figure, numbers))

    return measure
