"""Keeps every Ray that the tests start on 127.0.0.1, and shares a small cluster."""

import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    """Set the environment before anything imports Ray. Child processes inherit it."""
    config.addinivalue_line("markers", "ray: starts Ray; leave these out with -m 'not ray'")
    # Ray's sockets live here, and their paths may hold only 107 bytes.
    home = Path(tempfile.mkdtemp(prefix="da", dir="/tmp"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    # A head that finds no launcher's file asks the clouds' metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(mode=0o700)
    (token := home / ".ray" / "auth_token").touch(0o600)
    token.write_text(secrets.token_hex(32))
    for name in [name for name in os.environ if name.startswith(("RAY_", "AWS_"))]:
        del os.environ[name]  # a developer's own cluster and bucket are not for tests
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        HOME=str(home),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_worker_register_timeout_seconds="300",
        no_proxy="127.0.0.1,localhost",
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker("ray")


@pytest.fixture(scope="module")
def ray_cluster():
    """An initialised Ray with 2 CPUs.

    It lasts to the end of the module, and until then `cluster=None` joins it. So pass
    `cluster=da.Local()` for a run that must stay in this process.
    """
    import ray

    from faults import started

    started(ray.init, "local", num_cpus=2, include_dashboard=False, object_store_memory=2**28)
    yield ray
    ray.shutdown()


@pytest.fixture
def s3(monkeypatch):
    """An S3 server on loopback with one bucket. Gives its client, and the URI of a path."""
    import boto3
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"127.0.0.1:{server.get_host_and_port()[1]}"
    client = boto3.client("s3", "us-east-1", endpoint_url=f"http://{endpoint}")
    client.create_bucket(Bucket="runs")
    query = f"region=us-east-1&scheme=http&endpoint_override={endpoint}"
    yield client, lambda path: f"s3://tester:hunter2@{path}?{query}"
    # moto keeps its buckets in this process, where the next test's server would find them.
    for item in client.list_objects_v2(Bucket="runs").get("Contents", []):
        client.delete_object(Bucket="runs", Key=item["Key"])
    server.stop()


@pytest.fixture
def gcs():
    """A GCS emulator on loopback, in a process of its own. Gives the URI of a path."""
    from faults import eventually, free_port, running

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    options = "--host", "127.0.0.1", "--port", port, "--in-memory", "--default-bucket", "runs"
    with running(sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet", *options):
        eventually(listens)
        query = f"scheme=http&endpoint_override=127.0.0.1:{port}&retry_limit_seconds=5"
        yield lambda path: f"gs://anonymous@{path}?{query}"
