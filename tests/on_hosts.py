"""What test_hosts.py runs under benchmarks/hosts.sh. Each scene ends with an assertion."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from hosts import ADDRESS, DASHBOARD, Hosts, run

import distampi as da
from faults import METHOD, Trapped, after, assert_calm, eventually, running
from test_submit import project

HOME = Path.home()


def large_nodes():
    """Each has one actor for its five workers. One loses a process, and its blocks are rebuilt."""
    import ray

    from distampi.runtime.ray import workers

    workers.GRACE_SECONDS = 600.0
    Hosts(2, 5).start()
    ray.init(ADDRESS)
    problem, actors = Trapped(HOME), []

    def look():
        actors.extend(ray._private.state.actors(actor_state_name="ALIVE"))
        problem.arm(9)

    solution = da.solve(problem, METHOD, callback=after(1, look))
    assert (len(actors), solution.history["threads"][0].as_py()) == (2, 10)
    assert sum(solution.history["recoveries"].to_pylist()) == 1
    assert_calm(solution)
    seen = ray.get(ray.remote(lambda path: os.listdir(path)).remote(Path(__file__).parent))
    assert seen == []


def lost_head():
    stall = "if len(states) > 1000: time.sleep(0.5 * os.path.exists(os.path.expanduser('~/slow')))"
    config, out = project(HOME / "project", stall), HOME / "run"
    (HOME / "slow").touch()
    words = "-m", "distampi", "solve", config, f"--address={ADDRESS}", f"--out={out}"
    os.environ["PYTHONPATH"] += f":{config.parent}"  # for the module that `step` imports
    (hosts := Hosts(2, 1)).start()
    with running(sys.executable, *words, env=os.environ):
        eventually(lambda: list(out.glob("checkpoints/*/*.json")), 180)
        hosts.kill(1)
    assert da.load(out).history.num_rows < METHOD.iterations
    (HOME / "slow").unlink()
    for k in hosts.workers:
        hosts.kill(k)
    hosts.start()
    run(sys.executable, *words)
    assert_calm(da.load(out))


def _without(name):
    """A Python with all our packages but one, whose wheel is put in a folder."""
    lacking = importlib.metadata.distribution(name)
    files = [file for file in lacking.files if "__pycache__" not in file.parts]
    venv.create(root := HOME / "venv", symlinks=True)
    (packages,) = root.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name not in {file.parts[0] for file in files}:
            (packages / entry.name).symlink_to(entry)
    (wheels := HOME / "wheels").mkdir()
    with zipfile.ZipFile(wheels / f"{name}-{lacking.version}-py3-none-any.whl", "w") as wheel:
        for file in files:
            wheel.write(file.locate(), str(file))
    return root / "bin", wheels


def wheel_folder():
    folder, wheels = _without("threadpoolctl")
    assert subprocess.run([folder / "python", "-c", "import threadpoolctl"]).returncode
    path = f"{folder}:{os.environ['PATH']}"
    os.environ.update(PATH=path, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(wheels))
    Hosts(1, 1, python=folder / "python", dashboard=True).start()
    config, out = project(HOME / "project"), HOME / "run"
    words = "-m", "distampi", "submit", config, f"--address={DASHBOARD}", f"--out={out}"
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "will install threadpoolctl" in done.stderr
    assert_calm(da.load(out))


def autoscaler():
    """Ray's fake provider starts its nodes on this host. It serves the older autoscaler alone."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID as HEAD

    resources = {"CPU": 1, "object_store_memory": 2**28}
    provider = {"type": "fake_multinode", "head_node_id": HEAD, "launch_multiple": True}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": provider | {"disable_launch_config_check": True},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "max_workers": 2},
        },
        "auth": {},
        "file_mounts": {},
        "idle_timeout_minutes": 10,
    }
    for name in "initialization", "setup", "head_setup", "worker_setup", "worker_start_ray":
        config[f"{name}_commands"] = []
    config |= {"head_start_ray_commands": [], "cluster_synced_files": []}
    (file := HOME / "autoscaling.json").write_text(json.dumps(config))
    os.environ.update(RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="0")
    own = {"RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD}
    words = "--head", "--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={file}"
    subprocess.run(["ray", "start", *words], env=os.environ | own, check=True)
    solution = da.solve(da.problems.Replacement(), METHOD, cluster=da.Ray(workers=2, wait=90))
    assert_calm(solution)


SLURM = """
ClusterName=test
SlurmctldHost={name}(10.77.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/control.pid
SlurmdPidFile={home}/%n.pid
TaskProlog={home}/prolog
NodeName=node2 NodeAddr=10.77.0.2 CPUs=2 RealMemory=4000
NodeName=node3 NodeAddr=10.77.0.3 CPUs=1 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""
#: A job gets the variables of the host that submits it, and these are each host's own.
PROLOG = """#!/bin/sh
echo "export HOST_ADDRESS=10.77.0.${SLURMD_NODENAME#node}"
echo "export RAY_TMPDIR=$HOME/h${SLURMD_NODENAME#node}"
"""


def slurm():
    name, script = os.uname().nodename, Path(__file__).parents[1] / "cluster" / "slurm.sh"
    names = f"127.0.0.1 localhost\n10.77.0.1 {name}\n10.77.0.2 node2\n10.77.0.3 node3\n"
    files = {"slurm.conf": SLURM.format(name=name, home=HOME), "prolog": PROLOG, "hosts": names}
    files |= {"key": os.urandom(32).hex(), "cgroup.conf": "CgroupPlugin=cgroup/v1"}
    for file, text in files.items():
        (HOME / file).write_text(text)
        (HOME / file).chmod(0o700)
    run("mount", "--bind", HOME / "hosts", "/etc/hosts")  # for this namespace alone
    os.environ["SLURM_CONF"] = str(HOME / "slurm.conf")
    places = "key-file=key", "socket=munge.socket", "pid-file=pid", "log-file=log", "seed-file=seed"
    run("munged", "--force", *("--" + place.replace("=", f"={HOME}/") for place in places))
    run("slurmctld")
    for k in 2, 3:
        subprocess.Popen(["on", str(k), "slurmd", "-D", "-N", f"node{k}"])
    eventually(lambda: run("sinfo", "--noheader", "--format=%t").split() == ["idle"], 30)
    config, out = project(HOME / "project", "time.sleep(len(states) / 4000)"), HOME / "run"
    config.write_text(config.read_text().replace("iterations = 3", "iterations = 12"))
    config.write_text(config.read_text() + "small_blocks = false")
    os.environ["PYTHONPATH"] += f":{config.parent}"
    words = "sbatch", "--wait", "--nodes=2", f"--output={HOME}/job.log", script, config, out
    assert not subprocess.run(words).returncode, (HOME / "job.log").read_text()
    assert "cpu=3,mem=8000M" in run("scontrol", "show", "job")
    assert max(da.load(out).history["threads"].to_pylist()) == 3
    assert_calm(da.load(out), METHOD.replace(iterations=12))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
