"""`distampi submit`, against a real head that cluster/local.sh starts."""

import importlib.metadata
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import distampi as da
from distampi.config import read_tables
from faults import assert_calm, environment, eventually, free_port, gone, running, started

#: The settings of `faults.METHOD`.
CONFIG = """
[problem]
simulator = "workshop:Machine"

[method]
n = 16_384
iterations = 3
evaluation = { kind = "rollout", steps = 1 }
kernel = { kind = "matern", nu = 2.5, lengthscale = 0.3 }
basis = { kind = "nystrom", centers = 24, tolerance = 1e-7, precision = "float64" }
ridge = 1e-5
literal = true
"""
WORKSHOP = """
import os, pathlib, sys, threading, time
import distampi as da

LOCK = threading.Lock()  # so the module cannot be pickled, and must be imported

class Machine:
    domain = da.problems.Replacement().domain

    def step(self, states, actions, rng):
        import prices  # so late that only a shipped file can supply it
        assert not LOCK.locked()
        {statement}
        return da.problems.Replacement(price=prices.PRICE).step(states, actions, rng)
"""


def project(folder, statement="pass"):
    folder.mkdir()
    (folder / "workshop.py").write_text(WORKSHOP.format(statement=statement))
    (folder / "prices.py").write_text("PRICE = 30.0")
    (folder / ".gitignore").write_text("prices.py")
    (config := folder / "-it's $(mine).toml").write_text(CONFIG)
    return config


def start_head(exits, log):
    port, dashboard = free_port(), free_port()
    options = [
        f"--port={port}",
        f"--dashboard-port={dashboard}",
        f"--dashboard-agent-listen-port={free_port()}",
        f"--ray-client-server-port={free_port()}",
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--num-cpus=2",
        f"--object-store-memory={2**28}",
    ]
    script = Path(__file__).parents[1] / "cluster" / "local.sh"
    file, variables = exits.enter_context(log.open("w")), environment(PYTHONUNBUFFERED="1")
    process = exits.enter_context(
        running(script, *options, env=variables, cwd=log.parent, stdout=file, stderr=file)
    )
    eventually(lambda: process.poll() is not None or "block forever" in log.read_text(), 300)
    time.sleep(2)  # only now does Ray look, once a second, for parts of it that failed to start
    assert process.poll() is None, log.read_text()
    assert "exited unexpectedly" not in log.read_text(), log.read_text()
    url = f"http://127.0.0.1:{dashboard}"
    return SimpleNamespace(url=url, port=port, process=psutil.Process(process.pid), log=log)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with ExitStack() as exits:
        yield started(start_head, exits, tmp_path_factory.mktemp("head") / "log")


def command(*words):
    return [sys.executable, "-m", "distampi", *map(str, words)]


def distampi(*words, cwd=None, **variables):
    return subprocess.run(
        command(*words), env=environment(**variables), cwd=cwd, capture_output=True, text=True
    )


def client(head):
    from ray.job_submission import JobSubmissionClient

    return JobSubmissionClient(head.url)


@pytest.mark.ray
def test_a_job_runs_a_simulator_that_the_workers_could_not_import(head, tmp_path):
    config, out = project(tmp_path / "my project"), tmp_path / "out; $(touch x) 'é'"
    elsewhere = f"http://127.0.0.1:{free_port()}"
    done = distampi("submit", config, "--address", head.url, "--out", out, RAY_ADDRESS=elsewhere)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "iteration 1, n = 16,384" in done.stdout
    assert "sending distampi" not in done.stderr
    assert_calm(da.load(out))
    token = (Path.home() / ".ray" / "auth_token").read_text()
    assert token not in done.stdout + done.stderr + head.log.read_text()


@pytest.mark.ray
def test_another_distampi_is_sent_along_and_the_jobs_status_comes_back(head, tmp_path):
    ours = tmp_path / "checkout" / "distampi"
    shutil.copytree(Path(da.__file__).parent, ours, ignore=shutil.ignore_patterns("__pycache__"))
    with open(ours / "errors.py", "a") as file:
        file.write("EDITION = 'the edited copy'\n")
    config = project(tmp_path / "project", "print(da.errors.EDITION); sys.exit(7)")
    words = "submit", config, "--address", head.url, "--out", tmp_path / "out"
    done = distampi(*words, cwd=ours.parent)
    assert "sending distampi" in done.stderr
    assert "the edited copy" in done.stdout
    assert done.returncode == 7


def stalling(tmp_path):
    """A config whose workers each leave a file named after their process, and then hang."""
    (marks := tmp_path / "marks").mkdir()
    mark = f"pathlib.Path({str(marks)!r}, str(os.getpid())).touch()"
    return project(tmp_path / "project", f"if len(states) > 1000: {mark}; time.sleep(600)"), marks


@pytest.mark.ray
def test_ctrl_c_stops_the_job_and_its_actors(head, tmp_path):
    config, marks = stalling(tmp_path)
    words = "submit", config, "--address", head.url, "--out", tmp_path / "out", "--workers", 1
    with running(*command(*words), stderr=subprocess.PIPE) as process:
        (busy,) = eventually(lambda: list(marks.iterdir()), 300)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert "stopped the job" in said
    assert process.returncode == 130
    eventually(lambda: gone(int(busy.name)))


@pytest.mark.ray
def test_a_detached_job_goes_on_alone(head, tmp_path):
    config, _ = stalling(tmp_path)
    done = distampi("submit", config, "--address", head.url, "--out", tmp_path / "out", "--detach")
    assert done.returncode == 0, done.stderr
    shutil.rmtree(config.parent)
    eventually(lambda: (tmp_path / "out" / "run.json").exists(), 300)
    assert client(head).stop_job(done.stdout.strip())


@pytest.mark.ray
def test_a_plain_job_refuses_an_out_that_would_vanish(head, tmp_path):
    from distampi.runtime.ray.jobs import Dashboard

    config, log = project(tmp_path / "project"), []
    job = client(head).submit_job(
        entrypoint=shlex.join(["distampi", "solve", f"./{config.name}", "--out", "results"]),
        runtime_env={"working_dir": shutil.make_archive(tmp_path / "job", "zip", config.parent)},
    )
    assert Dashboard(head.url).follow(job, log.append) == 1
    assert "would vanish with the job" in "".join(log)


@pytest.mark.ray
def test_a_log_is_shown_whole_and_once_though_a_request_fails(head, tmp_path, monkeypatch):
    from distampi.runtime.ray.jobs import Dashboard

    seen, log, dashboard = tmp_path / "seen", [], Dashboard(head.url)
    wait = f"until [ -e {shlex.quote(str(seen))} ]; do sleep 0.1; done"
    job = client(head).submit_job(entrypoint=f"echo é $((6 * 7)); {wait}; seq 1000; printf end")
    status, failures = dashboard._client.get_job_status, [ConnectionError()]

    def flaky(job):
        if failures:
            raise failures.pop()
        return status(job)

    def show(text):
        log.append(text)
        if "é 42" in text:
            seen.touch()

    monkeypatch.setattr(dashboard._client, "get_job_status", flaky)
    assert dashboard.follow(job, show) == 0
    rest = "".join(f"{number}\n" for number in range(1, 1001)) + "end"
    assert "".join(log) == client(head).get_job_logs(job)
    assert "".join(log).count("é 42\n") == 1
    assert "".join(log).endswith(rest)


@pytest.mark.ray
@pytest.mark.parametrize("token", ["", "not-the-token"])
def test_the_head_wants_its_token(head, tmp_path, token):
    words = "submit", project(tmp_path / "project"), "--address", head.url, "--out", tmp_path
    done = distampi(*words, HOME=str(tmp_path), **({"RAY_AUTH_TOKEN": token} if token else {}))
    assert done.returncode == 1
    assert f"ClusterError: The cluster at {head.url} needs its token" in done.stderr
    assert "not-the-token" not in done.stderr + done.stdout


@pytest.mark.ray
def test_the_heads_two_ports_are_told_apart(head):
    from distampi.runtime.ray.connection import connected
    from distampi.runtime.ray.jobs import Dashboard

    with pytest.raises(da.ClusterError, match="Is that the dashboard's port"):
        Dashboard(f"127.0.0.1:{head.port}")
    dashboard = da.Ray(address=head.url.removeprefix("http://"))
    with pytest.raises(da.ClusterError, match="such as the dashboard"), connected(dashboard):
        pass


@pytest.mark.ray
def test_the_local_cluster_stops_its_own_processes(head):
    """It ends the head, so it comes after every other test that needs one."""
    (ray_start,) = head.process.children()
    processes = [ray_start, *ray_start.children()]
    head.process.terminate()
    assert len(processes) > 1
    eventually(lambda: all(gone(process.pid) for process in processes))


def test_a_dashboard_that_is_absent_or_silent_does_not_hang(monkeypatch):
    from distampi.runtime.ray import jobs

    with pytest.raises(da.ClusterError, match="No Ray dashboard answers"):
        jobs.Dashboard(f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(jobs, "ANSWER_SECONDS", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(da.ClusterError, match="timed out"),
    ):
        jobs.Dashboard(f"http://127.0.0.1:{server.getsockname()[1]}")


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("results", "vanish with the job"),
        ("/tmp/ray/session_latest/runtime_resources/working_dir_files/x", "vanish with the job"),
        ("s3://me:hunter2@bucket/run", "holds credentials"),
        ("abfs://store.example/run?sig=hunter2", "holds credentials"),
    ],
)
def test_an_out_that_a_job_should_not_have_is_refused(out, message):
    from distampi.runtime.ray.jobs import check_out

    with pytest.raises(da.DistampiError, match=message) as caught:
        check_out(out)
    assert "hunter2" not in str(caught.value)


def survey(python="3.12.1", source="", **changes):
    """What a cluster like this machine, but for some changes, would report."""
    packages = {found.name: found.version for found in importlib.metadata.distributions()}
    packages = {name: version for name, version in (packages | changes).items() if version}
    return {"python": python, "packages": packages, "source": source}


def test_a_job_brings_only_what_the_cluster_lacks():
    from distampi.runtime.ray.jobs import additions
    from distampi.runtime.ray.survey import source_digest

    assert additions(survey(source=source_digest())) == {}
    added = additions(survey(numba=None, scipy="1.2.0", pytest=None))
    assert [need.partition(">")[0].partition("<")[0] for need in added["pip"]] == ["numba", "scipy"]
    assert added["py_modules"] == [str(Path(da.__file__).parent)]
    with pytest.raises(da.ClusterError, match=r"runs Ray 2\.9\.0"):
        additions(survey(ray="2.9.0"))
    with pytest.raises(da.ClusterError, match=r"runs Python 3\.9\.2"):
        additions(survey(python="3.9.2"))


def test_a_config_with_a_study_table_runs_a_study():
    from distampi.runtime.ray.jobs import entrypoint

    config = Path("my study.toml")
    assert shlex.split(entrypoint(config, {"study": {}}, "s3://b/r?a=1&b=2", workers=4))[3:] == [
        "study",
        "./my study.toml",
        "--out=s3://b/r?a=1&b=2",
        "--workers=4",
    ]


def test_a_bundle_holds_the_code_that_is_named_and_no_secrets(tmp_path, monkeypatch):
    from distampi.runtime.ray import bundle

    kept = ["workshop/__init__.py", "workshop/table.csv", "configs/run.toml"]
    left = [".env", ".ray/auth_token", "token", "env/pyvenv.cfg", "old/run.json", "old/x.arrow"]
    for name in kept + left:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(CONFIG)
    (tmp_path / "workshop" / "loop").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "token")
    config, archive = Path("configs/run.toml"), tmp_path / ".job.zip"
    roots = bundle.folders(config, read_tables(config))
    assert roots == [tmp_path / "configs", tmp_path]
    bundle.write(archive, {}, roots)
    assert sorted(zipfile.ZipFile(archive).namelist()) == sorted([*kept, "run.toml"])

    monkeypatch.setattr(bundle, "MOST_BYTES", len(CONFIG))
    with pytest.raises(da.SettingsError, match="that a job can carry"):
        bundle.write(archive, {}, roots)
