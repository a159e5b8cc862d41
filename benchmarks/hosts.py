"""A Ray cluster on the hosts of hosts.sh, and what can go wrong with them.

Host 1 has the head and this process. The others run workers, and cannot see this script's folder.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ADDRESS, DASHBOARD = "10.77.0.1:6379", "http://127.0.0.1:8265"
# Ray uses the head's path for its files on every host, and each host must have its own there.
_OWN_FILES = 'mount -t tmpfs hidden "$0" && mount --bind "$RAY_TMPDIR" "$HOME/h1" && exec "$@"'


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, count, cpus, *, python=sys.executable, dashboard=False):
        self.workers, self._cpus, self._python = range(2, 2 + count), cpus, python
        self._dashboard, self._nodes = dashboard, {}

    def start(self):
        """Start Ray wherever it does not run, as a supervisor would."""
        for k in 1, *self.workers:
            if k not in self._nodes or self._ended(k):
                log = self._launch(k)
                while "block forever" not in log.read_text():
                    assert not self._ended(k), log.read_text()
                    time.sleep(0.2)

    def _ended(self, k):
        return self._nodes[k].poll() is not None

    def _launch(self, k):
        self.kill(k)
        ray = self._python, "-m", "ray.scripts.scripts", "start", "--block"
        words = [*ray, f"--object-store-memory={2**28}"]
        if k == 1:
            words += ["--head", "--num-cpus=0", f"--include-dashboard={self._dashboard}"]
        else:
            words = ["sh", "-c", _OWN_FILES, Path(sys.argv[0]).resolve().parent, *words]
            words += [f"--address={ADDRESS}", f"--num-cpus={self._cpus}"]
        with (log := Path.home() / f"host{k}.log").open("w") as file:
            self._nodes[k] = subprocess.Popen(
                ["on", str(k), *words],
                stdout=file,
                stderr=file,
                cwd="/",
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
            )
        return log

    def _signal(self, k, number):
        spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
        for pid in set(map(int, run("ip", "netns", "pids", f"host{k}").split())) - spared:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self, k):
        self._signal(k, signal.SIGKILL)
        if k in self._nodes:
            self._nodes[k].wait()

    @contextmanager
    def killed(self, k):
        self.kill(k)
        yield

    @contextmanager
    def cut_off(self, k):
        run("ip", "-n", f"host{k}", "link", "set", "eth0", "down")
        yield
        run("ip", "-n", f"host{k}", "link", "set", "eth0", "up")

    @contextmanager
    def frozen(self, k):
        self._signal(k, signal.SIGSTOP)
        yield
        self._signal(k, signal.SIGCONT)

    @contextmanager
    def throttled(self, k):
        tc, limit = ("tc", "-n", f"host{k}", "qdisc"), "tbf rate 64kbit burst 4kb latency 2s"
        run(*tc, "add", "dev", "eth0", "root", *limit.split())
        yield
        run(*tc, "del", "dev", "eth0", "root")

    def bytes_at_head(self):
        counters = psutil.net_io_counters(pernic=True)["eth0"]
        return counters.bytes_sent + counters.bytes_recv


def available():
    """The hosts that there are for workers."""
    if not os.environ.get("HOST_ADDRESS"):
        sys.exit("Run this under benchmarks/hosts.sh.")
    return len(run("ip", "netns", "list").splitlines()) - 1
