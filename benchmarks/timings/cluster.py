"""Ray and submitted jobs, on a head of this benchmark's own that stays on 127.0.0.1."""

import os
import site
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event
from unittest import mock

import psutil
from harness import timed

import distampi as da
from distampi.system import machine
from timings.commands import ROOT, distampi, solve_here
from timings.inputs import PROBLEM, config, literal, solve
from timings.measuring import Cost, call, fresh, growth_table
from timings.using import study


def _free_ports(count):
    with ExitStack() as exits:
        servers = [
            exits.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _environment(home):
    """No cluster or token of the user's, no LAN address, and no calls to metadata services."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "AWS_"))}
    return (
        {"XDG_CACHE_HOME": str(Path.home() / ".cache")}
        | kept
        | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_MODE": "token",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "no_proxy": "127.0.0.1,localhost",
        }
    )


@contextmanager
def head():
    """The addresses of a new head and of its dashboard."""
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported."
    with ExitStack() as exits:
        # Ray's sockets live here, and their paths may hold only 107 bytes.
        home = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="da", dir="/tmp")))
        exits.enter_context(mock.patch.dict(os.environ, _environment(home), clear=True))
        names = "port", "dashboard-port", "dashboard-agent-listen-port", "ray-client-server-port"
        ports, log = _free_ports(len(names)), home / "log"
        command = [
            ROOT / "cluster" / "local.sh",
            *(f"--{name}={port}" for name, port in zip(names, ports, strict=True)),
            *("--min-worker-port=0", "--max-worker-port=0", f"--num-cpus={machine.cores()}"),
            f"--object-store-memory={2**28}",
        ]
        file = exits.enter_context(log.open("w"))
        process = exits.enter_context(subprocess.Popen(command, stdout=file, stderr=file))
        exits.callback(process.terminate)
        deadline = time.monotonic() + 120
        while "block forever" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield f"127.0.0.1:{ports[0]}", f"http://127.0.0.1:{ports[1]}"


def _held():
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def watched(work):
    """One call, and the most that this process and all under it held, read every 0.2 s."""
    done = Event()

    def watch():
        peak = _held()
        while not done.wait(0.2):
            peak = max(peak, _held())
        return peak

    with ThreadPoolExecutor(1) as thread:
        peak = thread.submit(watch)
        try:
            seconds, _ = timed(work)
        finally:
            done.set()
    return Cost(seconds, peak.result())


def cluster(n, folder):
    """On a running head, with the start of actors included. Memory is that of all processes."""
    sizes, runs = (5 * n, 50 * n), (2, 20)
    solve_here(n, folder)  # the baselines come first, while Ray takes nothing from the cores
    study(n, 1)
    solves = {size: call(lambda size=size: solve(PROBLEM, literal(size))).seconds for size in sizes}
    studies = {count: call(lambda count=count: study(n, count)).seconds for count in runs}
    whole = {size: solve_here(size, folder) for size in sizes}
    with head() as (address, dashboard):
        from distampi.runtime.ray.connection import connected

        measure, ray, same = growth_table(), da.Ray(address=address), "In this process"

        def solving(n):
            return watched(lambda: solve(PROBLEM, literal(n), ray)), solves[n]

        def studying(seeds):
            return watched(lambda: study(n, seeds, ray)), studies[seeds]

        def submitting(n):
            path, out = config(fresh(folder) / "job.toml", literal(n)), fresh(folder)
            cost = watched(lambda: distampi("submit", path, "--address", dashboard, "--out", out))
            return cost, whole[n]

        with connected(ray):
            measure("`solve` on Ray", "n", sizes[0], same, solving)
            measure("`sweep` on Ray", "runs", runs[0], same, studying)
        measure("`distampi submit`", "n", sizes[0], same, submitting)
