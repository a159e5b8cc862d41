"""What can be checked of the files in cluster/ without their clouds and schedulers."""

import importlib.metadata
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from typer.main import get_command

from distampi.cli import app
from distampi.config import Config
from faults import environment

ROOT = Path(__file__).parents[1]


def text(name):
    return (ROOT / "cluster" / name).read_text()


def solve_options(words):
    """The options of a `distampi solve` command, as the real parser reads them."""
    assert words[0] == "solve"
    return get_command(app).commands["solve"].make_context("solve", words[1:]).params


def test_the_launchers_file_meets_rays_schema():
    from ray.autoscaler._private.util import validate_config

    config = yaml.safe_load(text("launcher.yaml"))
    validate_config({"cluster_synced_files": []} | config)  # `ray up` fills this in
    assert config["auth_mode"] == "token"
    head, worker = (kind["node_config"] for kind in config["available_node_types"].values())
    assert all(head[key] == worker[key] for key in ("ImageId", "IamInstanceProfile"))


def test_the_rayjob_has_a_token_and_resumes_from_lasting_storage():
    spec = yaml.safe_load(text("rayjob.yaml"))["spec"]
    cluster = spec["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert spec["backoffLimit"] > 0
    options = solve_options(shlex.split(spec["entrypoint"])[1:])
    assert "://" in options["out"]
    assert Config.read(ROOT / options["config"]).method.n
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    pods = [group["template"]["spec"] for group in groups]
    assert len({(pod["containers"][0]["image"], pod["serviceAccountName"]) for pod in pods}) == 1


def test_the_files_agree_on_a_ray_that_distampi_supports():
    (version,) = {
        yaml.safe_load(text("rayjob.yaml"))["spec"]["rayClusterSpec"]["rayVersion"],
        re.search(r"ARG RAY_VERSION=(\S+)", text("Dockerfile"))[1],
        re.search(r'ray\[default\]==([^"]+)', text("launcher.yaml"))[1],
    }
    needs = map(Requirement, importlib.metadata.requires("distampi"))
    assert version in next(need for need in needs if need.name == "ray").specifier


def test_the_image_copies_files_that_exist_and_holds_no_token():
    lines = [line.split() for line in text("Dockerfile").splitlines() if line[:1].isupper()]
    sources = [w for line in lines if line[0] == "COPY" for w in line[1:-1] if w[0] != "-"]
    assert "distampi" in sources
    assert all((ROOT / source).exists() for source in sources)
    words = [word for line in lines for word in line]
    assert [word for word in words if "RAY_AUTH" in word] == ["RAY_AUTH_MODE=token"]


#: Stands in for ray, srun and distampi. It records its call, and serves if it is to block.
STAND_IN = """#!/usr/bin/env python
import json, os, pathlib, sys, time
name, folder = os.path.basename(sys.argv[0]), pathlib.Path(sys.argv[0]).parent
call = {"words": sys.argv[1:], "token": os.environ["RAY_AUTH_TOKEN"]}
if "health-check" in sys.argv:
    sys.exit(not (folder / "ray.json").exists())
if "--head" in sys.argv and os.environ["HEAD"] == "broken":
    sys.exit(1)
(draft := folder / f"{name}.draft").write_text(json.dumps(call))
draft.rename(draft.with_suffix(".json"))
if "--block" in sys.argv:
    time.sleep(600)
while not (folder / "srun.json").exists():
    time.sleep(0.05)
sys.exit(5)
"""


@pytest.fixture
def sbatch(tmp_path):
    for name in ("ray", "srun", "distampi"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)

    def run(head):
        variables = environment(
            HEAD=head, SLURMD_NODENAME="node1", SLURM_JOB_NUM_NODES="3", SLURM_CPUS_ON_NODE="4"
        )
        variables["PATH"] = f"{tmp_path}:{variables['PATH']}"
        words = [ROOT / "cluster" / "slurm.sh", "-my config.toml", "/runs/$x y", "--workers=9"]
        return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=120)

    return run


def test_the_slurm_script_shares_one_secret_token_and_returns_the_runs_status(sbatch, tmp_path):
    done = sbatch("sound")
    assert done.returncode == 5
    calls = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    (token,) = {call["token"] for call in calls.values()}
    assert len(token) == 64
    assert token not in done.stdout + done.stderr + str([c["words"] for c in calls.values()])
    assert {"--nodes=2", "node1:6379"} <= set(calls["srun"]["words"])
    assert "--num-cpus=4" in calls["ray"]["words"]
    options = solve_options(calls["distampi"]["words"])
    assert (str(options["config"]), options["out"]) == ("-my config.toml", "/runs/$x y")
    assert (options["address"], options["workers"]) == ("node1:6379", 9)


def test_the_slurm_script_fails_if_the_head_does(sbatch, tmp_path):
    done = sbatch("broken")
    assert done.returncode == 1
    assert "did not start" in done.stderr
    assert not (tmp_path / "distampi.json").exists()
