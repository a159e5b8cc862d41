"""Joining a cluster, and the private one that distampi starts when there is none."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import distampi as da
from faults import METHOD, assert_calm, environment, eventually, free_port, gone


def test_without_a_cluster_ray_is_never_imported(tmp_path):
    script = (
        "import sys, distampi as da; from faults import METHOD;"
        "da.solve(da.problems.Replacement(), METHOD, out=sys.argv[1]); da.load(sys.argv[1]);"
        "print('ray' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path]
    assert subprocess.check_output(command, env=environment(), text=True) == "False\n"


@pytest.mark.ray
def test_a_private_ray_is_local_guarded_and_gone_afterwards_twice_over():
    import ray

    me, handler = psutil.Process(), signal.getsignal(signal.SIGTERM)
    before, started, hosts, strangers = set(me.children(recursive=True)), [], set(), []

    def inspect(solution):
        if solution.history.num_rows > 1:
            return
        started.extend(set(me.children(recursive=True)) - before)
        for process in (me, *started):
            if not gone(process.pid):
                hosts.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
        join = f"import ray; ray.init({ray.get_runtime_context().gcs_address!r})"
        wrong = environment(RAY_AUTH_TOKEN="not-the-token")
        done = subprocess.run([sys.executable, "-c", join], env=wrong, capture_output=True)
        strangers.append(done.stderr)

    for callback in (inspect, None):
        solution = da.solve(
            da.problems.Replacement(), METHOD, cluster=da.Ray(workers=1), callback=callback
        )
        assert_calm(solution)
        assert not ray.is_initialized()
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}
    assert b"AuthenticationError" in strangers[0]
    eventually(lambda: all(gone(process.pid) for process in started))
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_private_ray_brings_its_own_settings(monkeypatch, tmp_path):
    """The tests' own settings would hide their absence, so this one starts no Ray."""
    from distampi.runtime.ray import connection

    seen = {}

    def init(*_, **__):
        seen.update(os.environ, multi_node=connection.ray_constants.ENABLE_RAY_CLUSTER)
        seen["uv"] = connection.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
        seen["files"] = os.listdir(Path.home())

    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_TMPDIR", f"/tmp/{'long' * 13}")
    monkeypatch.setattr(connection.ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(connection.ray, "init", init)
    outside = dict(os.environ)
    with connection.connected(da.Ray(address="local")):
        assert dict(os.environ) == outside
    assert seen["multi_node"] is seen["uv"] is False
    assert seen["RAY_TMPDIR"] == "/tmp"
    assert seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == seen["RAY_USAGE_STATS_ENABLED"] == "0"
    assert "ray_bootstrap_config.yaml" in seen["files"]
    assert not (tmp_path / "ray_bootstrap_config.yaml").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"address": "127.0.0.1:{port}"}, "No Ray cluster answers at 127.0.0.1"),
        ({"address": "127.0.0.1"}, "not of the form host:port"),
        ({"address": "http://127.0.0.1:{port}"}, "use `distampi submit`"),
        ({"address": "auto"}, "No Ray cluster runs on this machine"),
        ({"workers": 100_000}, "This machine cannot give 100000 workers"),
    ],
)
def test_a_cluster_that_cannot_be_had_is_refused(settings, message):
    given = {k: v.format(port=free_port()) if k == "address" else v for k, v in settings.items()}
    with pytest.raises(da.ClusterError, match=message):
        da.solve(da.problems.Replacement(), METHOD, cluster=da.Ray(**given))


def test_a_port_that_is_open_but_silent_does_not_hang(monkeypatch):
    monkeypatch.setattr("distampi.runtime.ray.connection.CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster = da.Ray(address=f"127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(da.ClusterError, match=r"No Ray cluster answers at .*timed out"):
            da.solve(da.problems.Replacement(), METHOD, cluster=cluster)
