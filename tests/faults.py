"""A problem that misbehaves on a worker when told to, and what the tests of faults share."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

import distampi as da

STATES = np.linspace(0, 10, 41)[:, None]
#: Eight blocks, and a solver so tight that the order of a sum cannot hide a miscounted one.
METHOD = da.AMPI(
    n=16_384,
    iterations=3,
    evaluation=da.Rollout(steps=1),
    kernel=da.Matern(nu=2.5, lengthscale=0.3),
    basis=da.Nystrom(centers=24, tolerance=1e-7, precision="float64"),
    ridge=1e-5,
    literal=True,
)


class Trapped:
    """Optimal replacement. Once armed, it sends a signal to the next worker that steps it."""

    def __init__(self, folder):
        self._problem, self._trap = da.problems.Replacement(), str(Path(folder, "trap"))
        self.domain = self._problem.domain

    def arm(self, number):
        Path(f"{self._trap}.draft").write_text(str(int(number)))
        os.rename(f"{self._trap}.draft", self._trap)

    def victim(self):
        (sprung,) = Path(self._trap).parent.glob("trap-*")
        return int(sprung.name.partition("-")[2])

    def step(self, states, actions, rng):
        sprung = Path(f"{self._trap}-{os.getpid()}")
        with suppress(FileNotFoundError):
            os.rename(self._trap, sprung)  # only one worker can win this
            os.kill(os.getpid(), int(sprung.read_text()))
        return self._problem.step(states, actions, rng)


def calm(method=METHOD):
    return da.solve(da.problems.Replacement(), method, cluster=da.Local(threads=1))


def assert_calm(solution, method=METHOD):
    """It took the calm run's samples, each once, and has its Q."""
    expected = calm(method)
    for column in ("iteration", "samples", "simulator_steps"):
        assert solution.history[column].equals(expected.history[column])
    np.testing.assert_allclose(solution.q(STATES), expected.q(STATES), rtol=0, atol=1e-5)


def after(iteration, action):
    """A callback that acts once so many iterations are done."""
    return lambda solution: action() if solution.history.num_rows == iteration else None


def eventually(condition, seconds=90):
    """Wait for a condition and return it. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def started(start, *args, **options):
    """Start a Ray node. Ray allows that a fixed time, which a busy machine can overrun."""
    for _ in range(2):
        try:
            return start(*args, **options)
        except Exception as error:
            if "timed out" not in str(error).lower():
                raise
    return start(*args, **options)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def contents(folder):
    """Every file under a folder, to show that nothing was touched."""
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in folder.rglob("*") if p.is_file()}


def environment(**extra):
    """For a child that finds this file, and this interpreter's commands."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": path, "PYTHONPATH": str(Path(__file__).parent)} | extra


@contextmanager
def running(*command, **options):
    """A child process. Afterwards it is ended, with all that it started."""
    options.setdefault("env", environment())
    # A test run in the background of a shell would pass on that it ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(list(map(str, command)), text=True, **options)
    signal.signal(signal.SIGINT, before)
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for member in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
