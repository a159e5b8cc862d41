"""The limits of the machine, and what must not be carried from one machine to another."""

import resource
import signal
import subprocess
import sys

import psutil
import pytest

from distampi.system import compiling, machine
from faults import running

MIB = 2**20
NO_LIMIT = str(2**63 - 4096)
LAYOUTS = {
    "0::/slurm/job/step/task": {
        "slurm/job/memory.max": 2048 * MIB,
        "slurm/job/memory.stat": f"anon {2000 * MIB}\nfile {40 * MIB}",
        "slurm/job/cpu.max": "100000 100000",
        "slurm/job/step/task/memory.max": "max",
        "slurm/job/step/task/cpu.max": "max 100000",
    },
    "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n1:name=systemd:/": {
        "memory/slurm/job/memory.limit_in_bytes": 2048 * MIB,
        "memory/slurm/job/memory.stat": f"total_rss {2000 * MIB}",
        "memory/slurm/job/step/memory.limit_in_bytes": NO_LIMIT,
        "cpu,cpuacct/slurm/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/slurm/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/slurm/job/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("membership", LAYOUTS, ids=["version 2", "version 1"])
def test_a_limit_on_a_cgroup_above_this_one_counts(tmp_path, monkeypatch, membership):
    held = psutil.Process().memory_info()._replace(rss=MIB)
    for name, content in {"own": membership, **LAYOUTS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: held)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert (machine.free_memory(), machine.cores.__wrapped__()) == (48 * MIB, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_limit_on_the_address_space_counts():
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + 256 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        assert machine.free_memory() == pytest.approx(256 * MIB, rel=0.1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_loops_for_another_vector_width_are_cached_apart(monkeypatch):
    def cached_as(width):
        def double(x):
            return 2 * x

        monkeypatch.setattr(compiling, "VECTOR_BYTES", width)
        assert compiling.compiled(compiling.INT)(double)(2) == 4
        return double.__qualname__  # numba names the cache's files after it

    assert cached_as(32) == cached_as(32) != cached_as(64)


HANGS = """
import threading, time, numpy as np, distampi as da
from toys import Bandit, literal

class Hangs(Bandit):
    def step(self, states, actions, rng):
        if threading.current_thread() is not threading.main_thread():
            print("hangs", flush=True)
            time.sleep(600)
        time.sleep(0.01)
        return super().step(states, actions, rng)

da.solve(Hangs([0, 1]), literal(n=100_000), cluster=da.Local(threads=2))
"""


def test_one_ctrl_c_ends_a_run_whose_simulator_hangs():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with running(sys.executable, "-c", HANGS, **pipes) as process:
        assert process.stdout.readline() == "hangs\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
