"""On a cluster of several nodes, a run gives the calm run's answer whatever is lost."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import distampi as da
from distampi.data.source import generator
from faults import (
    METHOD,
    Trapped,
    after,
    assert_calm,
    environment,
    eventually,
    gone,
    running,
    started,
)

pytestmark = pytest.mark.ray

MIRROR = METHOD.replace(backup=da.MirrorDescent(temperature=5.0))
LSTD = METHOD.replace(evaluation=da.LSTD())


@pytest.fixture(scope="module")
def nodes():
    """A head that runs no workers, and two nodes of one CPU each."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        started(cluster.add_node, num_cpus=0, include_dashboard=False)
        for _ in range(2):
            started(cluster.add_node)
        cluster.connect()
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def mid_fit(nodes, monkeypatch):
    """Arrange for something to be done to the pool between two passes over the same batches."""
    from distampi.runtime.ray.pool import RayPool

    def arrange(action, iteration=2):
        original, passes = RayPool.sum, []

        def hooked(pool, order, *rest):
            if getattr(order.draw, "iteration", None) == iteration - 1:
                passes.append(order)
                if len(passes) == 3:
                    action(pool)
            return original(pool, order, *rest)

        monkeypatch.setattr(RayPool, "sum", hooked)

    monkeypatch.setattr("distampi.runtime.ray.workers.GRACE_SECONDS", 120.0)  # start with them all
    return arrange


def recoveries(solution):
    return solution.history["recoveries"].to_pylist()


def busiest(pool):
    return max(pool.workers.members, key=lambda member: sum(map(len, member.holds)))


def test_an_actor_killed_while_it_simulates(nodes, tmp_path):
    problem = Trapped(tmp_path)
    solution = da.solve(problem, MIRROR, callback=after(1, lambda: problem.arm(signal.SIGKILL)))
    assert recoveries(solution) == [0, 1, 0]
    assert_calm(solution, MIRROR)


def test_an_actor_killed_mid_fit_leaves_no_spill_files(mid_fit, tmp_path):
    def kill(pool):
        assert list(tmp_path.rglob("*.arrow"))
        os.kill(busiest(pool).info.pid, signal.SIGKILL)

    mid_fit(kill)
    cluster = da.Ray(memory=1e-9, spill=str(tmp_path))
    solution = da.solve(da.problems.Replacement(), LSTD, cluster=cluster)
    assert recoveries(solution) == [0, 1, 0]
    assert_calm(solution, LSTD)
    eventually(lambda: not list(tmp_path.iterdir()))


def test_an_actor_killed_during_the_grids_one_pass(nodes, tmp_path):
    problem, method = Trapped(tmp_path), METHOD.replace(basis=da.Grid(tolerance=1e-7))
    solution = da.solve(problem, method, callback=after(1, lambda: problem.arm(signal.SIGKILL)))
    assert recoveries(solution) == [0, 1, 0]
    assert_calm(solution, method)


def test_every_actor_killed_at_once(mid_fit):
    mid_fit(lambda pool: [os.kill(m.info.pid, signal.SIGKILL) for m in pool.workers.members])
    solution = da.solve(da.problems.Replacement(), METHOD)
    assert recoveries(solution) == [0, 2, 0]
    assert_calm(solution)


def test_an_actor_frozen_and_thawed(nodes, tmp_path, monkeypatch):
    from distampi.runtime.ray import schedule, workers

    problem, dismiss, reasons = Trapped(tmp_path), workers.Workers.dismiss, []

    def freeze():  # the limits shrink only now, when the workers have loaded their loops
        monkeypatch.setattr(schedule, "OVERDUE_SECONDS", 5.0)
        monkeypatch.setattr(schedule, "LATE_SECONDS", 600.0)
        problem.arm(signal.SIGSTOP)

    def thaw(self, member, reason):
        """It wakes just as it is given up, and finishes the block that is being redone."""
        if member.info.pid == problem.victim():
            monkeypatch.setattr(schedule, "OVERDUE_SECONDS", 60.0)
            reasons.append(reason)
            os.kill(member.info.pid, signal.SIGCONT)
            workers.outcome(member.handle.ping.remote())
        dismiss(self, member, reason)

    monkeypatch.setattr(workers, "GRACE_SECONDS", 120.0)
    monkeypatch.setattr(workers.Workers, "dismiss", thaw)
    solution = da.solve(problem, METHOD, callback=after(1, freeze))
    assert reasons == ["it stopped answering"]
    assert_calm(solution)
    eventually(lambda: gone(problem.victim()))


def test_a_straggler_is_relieved_and_taken_back_without_counting_twice(
    nodes, tmp_path, monkeypatch
):
    monkeypatch.setattr("distampi.runtime.ray.workers.GRACE_SECONDS", 120.0)
    problem, method = Trapped(tmp_path), METHOD.replace(iterations=30)

    def meddle(solution):
        if solution.history.num_rows == 1:
            problem.arm(signal.SIGSTOP)
        elif solution.history.num_rows == 3:
            os.kill(problem.victim(), signal.SIGCONT)

    solution = da.solve(problem, method, callback=meddle)
    threads = solution.history["threads"].to_pylist()
    assert (threads[2], threads[-1], sum(recoveries(solution))) == (1, 2, 0)
    assert_calm(solution, method)


def test_a_node_removed_and_another_joining(nodes, mid_fit):
    seen = []

    def remove(pool):
        (node,) = [n for n in nodes.worker_nodes if n.node_id == busiest(pool).info.node]
        nodes.remove_node(node, allow_graceful=False)
        seen.append(pool)

    def report(solution):
        if solution.history.num_rows == 2:
            seen.append(started(nodes.add_node).node_id)
            eventually(lambda: seen[0].workers.tend() or len(seen[0].workers.members) == 2)

    mid_fit(remove)
    solution = da.solve(da.problems.Replacement(), MIRROR, callback=report)
    pool, newcomer = seen
    assert recoveries(solution) == [0, 1, 0]
    assert any(member.holds for member in pool.workers.members if member.info.node == newcomer)
    assert_calm(solution, MIRROR)


DRIVER = """
import sys, time
import distampi as da
from faults import METHOD, after

def pause():
    print("paused", flush=True)
    time.sleep(600)

method = METHOD.replace(backup=da.MirrorDescent(temperature=5.0))
cluster = da.Ray(workers=2, address=sys.argv[1])
problem = da.problems.Replacement()
da.solve(problem, method, cluster=cluster, out=sys.argv[2], callback=after(2, pause))
"""


def test_the_driver_killed_and_restarted_with_fewer_workers(nodes, tmp_path):
    command = sys.executable, "-c", DRIVER, nodes.address, tmp_path
    with running(*command, stdout=subprocess.PIPE) as driver:
        assert "paused\n" in driver.stdout
        with pytest.raises(da.StorageError, match=f"still alive .process {driver.pid}"):
            da.solve(da.problems.Replacement(), MIRROR, out=tmp_path)
        driver.kill()
    ran = []
    solution = da.solve(
        da.problems.Replacement(),
        MIRROR,
        cluster=da.Ray(workers=1),
        out=tmp_path,
        callback=ran.append,
    )
    assert len(ran) == 1
    assert solution.history["threads"][-1].as_py() == 1
    assert_calm(solution, MIRROR)


class Poisoned(Trapped):
    """It crashes its process on one block, as a simulator in C might."""

    def step(self, states, actions, rng):
        first = self.domain.states.sample(len(states), generator(0, "rollouts", 1, 5))
        if np.array_equal(states, first):
            os._exit(1)
        return super().step(states, actions, rng)


def test_a_block_that_keeps_killing_workers_is_named(nodes, tmp_path, monkeypatch):
    monkeypatch.setattr("distampi.runtime.ray.schedule.RETRIES", 2)
    with pytest.raises(da.ClusterError, match=r"lost on block 5 of iteration 2 \(seed 0\)"):
        da.solve(Poisoned(tmp_path), METHOD, out=tmp_path / "run")
    assert da.load(tmp_path / "run").history.num_rows == 1


class Uneven(Trapped):
    """The first worker to step it is slow from then on. Each counts its blocks in a file."""

    def step(self, states, actions, rng):
        folder, me = Path(self._trap).parent, str(os.getpid())
        if len(states) > 1000:
            with suppress(FileExistsError):
                os.symlink(me, folder / "slow")
            slow = os.readlink(folder / "slow") == me
            time.sleep(1.0 if slow else 0.0)
            with open(folder / ("slow.count" if slow else "quick.count"), "a") as file:
                file.write(".")
        return super().step(states, actions, rng)


def test_a_slow_worker_gets_less_work(mid_fit, tmp_path):
    method = METHOD.replace(n=4 * METHOD.n, iterations=2)
    solution = da.solve(Uneven(tmp_path), method)
    slow, quick = ((tmp_path / f"{name}.count").stat().st_size for name in ("slow", "quick"))
    assert slow + quick == 2 * 32
    assert slow < quick / 2
    assert_calm(solution, method)


def test_a_join_without_the_right_token_is_refused(nodes):
    join = f"from distampi.runtime.ray.connection import _join; _join({nodes.address!r})"
    wrong = environment(RAY_AUTH_TOKEN="not-the-token")
    done = subprocess.run([sys.executable, "-c", join], env=wrong, capture_output=True, text=True)
    assert "ClusterError: The cluster at" in done.stderr
    assert "needs its token" in done.stderr
    assert "not-the-token" not in done.stderr + done.stdout


def test_a_version_mismatch_is_named(nodes):
    join = (
        "import ray; ray.__version__ = '2.0.1'; from distampi.runtime.ray.connection import _join;"
        f"_join({nodes.address!r})"
    )
    done = subprocess.run([sys.executable, "-c", join], capture_output=True, text=True)
    message = done.stderr.rpartition("ClusterError")[2]
    assert "Version mismatch" in message
    assert "Ray: 2.0.1" in message
