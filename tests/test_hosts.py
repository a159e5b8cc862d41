"""Runs on separate hosts, which are network namespaces. They need root and iproute2."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from faults import environment

ROOT = Path(__file__).parents[1]
SLURM = "munged", "slurmctld", "slurmd", "sbatch"


def can_make_hosts():
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "tc"))):
        return False
    return not subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode


pytestmark = [pytest.mark.ray, pytest.mark.skipif(not can_make_hosts(), reason=__doc__)]


def on_hosts(count, script, *words):
    command = ROOT / "benchmarks" / "hosts.sh", count, sys.executable, ROOT / script, *words
    variables = environment(PYTHONPATH=str(ROOT / "benchmarks") * script.startswith("tests"))
    done = subprocess.run(
        list(map(str, command)), env=variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_host_cut_off_frozen_throttled_and_killed_changes_nothing():
    shown = on_hosts(3, "benchmarks/soak.py", "hosts", "--kills=4")
    assert "| cut_off | frozen | throttled | killed |" in shown


@pytest.mark.parametrize("scene", ["large_nodes", "lost_head", "wheel_folder", "autoscaler"])
def test_a_run_gives_the_calm_answer(scene):
    on_hosts(3, "tests/on_hosts.py", scene)


@pytest.mark.skipif(not all(map(shutil.which, SLURM)), reason="It needs Slurm and munge.")
def test_the_slurm_script_uses_the_cpus_and_memory_of_unequal_nodes():
    on_hosts(3, "tests/on_hosts.py", "slurm")
