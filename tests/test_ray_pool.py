"""Sums on Ray actors: the same samples, bounded traffic, and errors that reach the user."""

import os
import signal
import subprocess
import sys
import threading
import traceback
from unittest.mock import Mock

import numpy as np
import pytest

import distampi as da
from distampi.core.batch import Batch
from distampi.data.simulated import Simulated
from distampi.data.source import Fixed
from distampi.runtime.pool import Pooled
from distampi.runtime.starting import open_pool, same_workers
from faults import METHOD, assert_calm, eventually, gone, running

BLOCKS = 24
#: Each row's state is the number of its block.
NUMBERED = Fixed(Batch(np.arange(BLOCKS).repeat(256)[:, None], np.zeros(256 * BLOCKS)), BLOCKS)


def census(batches, size=BLOCKS):
    """How often each block was seen. A large `size` sends the total through the object store."""
    seen = np.zeros(size)
    for batch in batches:
        seen[batch.states[0, 0]] += 1
    return seen


def pool_of(cluster):
    return open_pool(cluster, Simulated(da.problems.Replacement()), [census])


def rollouts(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.glob("rollouts/000001/*")}


def test_the_default_gives_its_actors_new_targets_and_takes_the_same_steps(ray_cluster):
    problem = da.problems.Replacement()
    method = da.AMPI(n=20_000, iterations=4, basis=da.Nystrom(tolerance=1e-7, precision="float64"))
    here, there = (da.solve(problem, method, cluster=c) for c in (da.Local(), da.Ray(workers=2)))
    assert there.history["fits"] == here.history["fits"]
    assert there.history["simulator_steps"] == here.history["simulator_steps"]
    np.testing.assert_allclose(there.q([1.0, 5, 9]), here.q([1.0, 5, 9]), atol=1e-4)


def test_any_number_of_workers_draws_the_same_samples(ray_cluster, tmp_path):
    clusters = {"threads": da.Local(), "one": da.Ray(workers=1), "joined": None}
    for name, cluster in clusters.items():
        out = tmp_path / name
        solution = da.solve(
            da.problems.Replacement(), METHOD, cluster=cluster, out=out, keep_rollouts=True
        )
        assert_calm(solution)
        assert len(rollouts(out)) == 8
        assert rollouts(out) == rollouts(tmp_path / "threads")
    assert ray_cluster.is_initialized()


def test_no_cluster_means_the_one_that_the_process_is_in(ray_cluster):
    with pool_of(None) as pool:
        pids = [member.info.pid for member in pool.workers.members]
    assert pids
    assert os.getpid() not in pids
    eventually(lambda: all(map(gone, pids)))


def test_pools_may_share_actors_and_replace_one_that_died_between_them(ray_cluster):
    cluster = da.Ray(workers=2)
    with same_workers():
        da.solve(da.problems.Replacement(price=5.0), METHOD, cluster=cluster)
        with pool_of(cluster) as pool:
            dead, kept = (member.info.pid for member in pool.workers.members)
        os.kill(dead, signal.SIGKILL)
        assert_calm(da.solve(da.problems.Replacement(), METHOD, cluster=cluster))
        pids = [member.info.pid for member in pool.workers.members]
        assert kept in pids
        assert dead not in pids
    eventually(lambda: all(map(gone, pids)))


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def fail(batches, kind, record):
    with open(record, "a") as file:
        file.write(".")
    if kind == "plain":
        raise ZeroDivisionError("the tank is empty")
    if kind == "cannot be unpickled":
        raise Awkward("the tank", "is empty")
    error = ValueError("the tank is empty")
    error.lock = threading.Lock()
    raise error


def test_a_users_exception_arrives_with_its_traceback_and_is_not_retried(ray_cluster, tmp_path):
    with pool_of(da.Ray(workers=1)) as pool:
        for kind in ("plain", "cannot be unpickled", "cannot be pickled"):
            with pytest.raises(Exception, match="the tank is empty") as caught:
                Pooled(pool, NUMBERED).sum(fail, kind, tmp_path / kind)
            assert "in fail" in "".join(traceback.format_exception_only(caught.value))
            assert isinstance(caught.value, ZeroDivisionError) == (kind == "plain")
            assert (tmp_path / kind).read_text() == "."
        assert pool.recoveries == 0


def test_a_kill_by_rays_memory_monitor_counts_as_a_lost_worker(monkeypatch):
    from distampi.runtime.ray import workers

    error = workers.ray.exceptions.OutOfMemoryError("the node is running low on memory")
    monkeypatch.setattr(workers.ray, "get", Mock(side_effect=error))
    assert workers.outcome("a call") is error


SIMULATOR = """
import distampi as da
from {helper} import PRICE

class Machine:
    domain = da.problems.Replacement().domain

    def step(self, states, actions, rng):
        {statement}
        return da.problems.Replacement(price=PRICE).step(states, actions, rng)
"""


@pytest.fixture
def private_simulator(tmp_path, monkeypatch, request):
    """Writes a simulator and its sibling where only this process looks for modules."""

    def write(statement):
        name, helper = f"machine_{request.node.name}", f"prices_{request.node.name}"
        (tmp_path / f"{helper}.py").write_text("PRICE = 30.0")
        (tmp_path / "imported_late.py").write_text("")
        (tmp_path / f"{name}.py").write_text(SIMULATOR.format(helper=helper, statement=statement))
        monkeypatch.syspath_prepend(tmp_path)
        return __import__(name).Machine()

    return write


def test_the_users_modules_travel_with_the_problem(ray_cluster, private_simulator):
    assert_calm(da.solve(private_simulator("pass"), METHOD, cluster=da.Ray(workers=1)))


def test_a_module_that_the_workers_lack_is_named(ray_cluster, private_simulator):
    with pytest.raises(da.ClusterError, match="cannot import 'imported_late'"):
        da.solve(private_simulator("import imported_late"), METHOD, cluster=da.Ray(workers=1))


def test_a_function_that_cannot_travel_is_refused(ray_cluster):
    lock = threading.Lock()
    method = METHOD.replace(initial_q=lambda states: np.zeros((len(states), 2)) + lock.locked())
    with pytest.raises(da.ProblemError, match="cannot be sent to Ray's workers"):
        da.solve(da.problems.Replacement(), method)


def test_more_workers_than_the_cluster_can_give(ray_cluster):
    with pytest.raises(da.ClusterError, match=r"never give 3 workers.*room for 2"):
        da.solve(da.problems.Replacement(), METHOD, cluster=da.Ray(workers=3, wait=0.5))


def test_a_cluster_whose_cpus_are_taken(ray_cluster):
    hog = ray_cluster.util.placement_group([{"CPU": 2}])
    try:
        assert hog.wait(90)
        with pytest.raises(da.ClusterError, match="No worker could be started in 1 s"):
            da.solve(da.problems.Replacement(), METHOD, cluster=da.Ray(wait=1))
    finally:
        ray_cluster.util.remove_placement_group(hog)


INTERRUPTED = """
import sys, time
import distampi as da
from faults import METHOD

class Endless:
    domain = da.problems.Replacement().domain

    def step(self, states, actions, rng):
        if len(states) > 1000:
            import os, pathlib
            pathlib.Path(self.folder, str(os.getpid())).touch()
            time.sleep(600)
        return da.problems.Replacement().step(states, actions, rng)

import ray
ray.init(sys.argv[1])
Endless.folder = sys.argv[2]
try:
    da.solve(Endless(), METHOD, cluster=da.Ray(workers=1))
except KeyboardInterrupt as error:  # as in a notebook, which lives on and keeps the traceback
    print("interrupted", flush=True)
    time.sleep(600)
"""


def test_ctrl_c_leaves_no_actor_behind(ray_cluster, tmp_path):
    address = ray_cluster.get_runtime_context().gcs_address
    command = sys.executable, "-c", INTERRUPTED, address, tmp_path
    with running(*command, stdout=subprocess.PIPE) as driver:
        (busy,) = eventually(lambda: list(tmp_path.iterdir()))
        driver.send_signal(signal.SIGINT)
        assert "interrupted\n" in driver.stdout
        eventually(lambda: gone(int(busy.name)))
        assert driver.poll() is None


def test_a_tree_adds_the_totals_and_outlives_losses(ray_cluster, monkeypatch):
    from distampi.runtime.ray import pool as module
    from distampi.runtime.ray import schedule, workers

    monkeypatch.setattr(module, "FAN_IN", 2)
    monkeypatch.setattr(module, "HEAD_FAN_IN", 1)
    monkeypatch.setattr(schedule, "RETRIES", 2)
    monkeypatch.setattr(workers, "GRACE_SECONDS", 120.0)
    # Four actors on the two CPUs.
    monkeypatch.setattr(workers.Workers, "_room", lambda *_, **__: 4)
    remote = ray_cluster.remote
    monkeypatch.setattr(workers.ray, "remote", lambda actor: _WithoutCpus(remote(actor)))
    with pool_of(da.Ray()) as pool:
        samples, large = Pooled(pool, NUMBERED, keep=True), 50_000
        once = np.arange(large) < BLOCKS
        np.testing.assert_array_equal(samples.sum(census, large), once)
        assert all(member.holds for member in pool.workers.members)
        assert pool.received == 1

        # The actor at the root dies after every total was reported, and before they are added.
        reduce, doomed = pool._reduce, []

        def late_loss(totals):
            if not doomed:
                doomed.append(totals[0][0].info.pid)
                os.kill(doomed[0], signal.SIGKILL)
            return reduce(totals)

        monkeypatch.setattr(pool, "_reduce", late_loss)
        np.testing.assert_array_equal(samples.sum(census, large), once)
        assert (pool.recoveries, pool.received) == (1, 2)

        # Idle actors that died together must not get one block blamed for them all.
        monkeypatch.setattr(pool.workers, "_room", lambda: 1)
        eventually(lambda: pool.workers.tend() or len(pool.workers.members) == 4)
        for member in pool.workers.members:
            os.kill(member.info.pid, signal.SIGKILL)
        one = Fixed(Batch(np.zeros((1, 1), int), np.zeros(1)))
        assert Pooled(pool, one).sum(census).sum() == 1
        assert pool.recoveries == 5


class _WithoutCpus:
    def __init__(self, actor_class):
        self._class = actor_class

    def options(self, **options):
        return self._class.options(**options | {"num_cpus": 0})


def test_each_node_adds_its_own_totals_first():
    from distampi.runtime.ray.actor import WorkerInfo
    from distampi.runtime.ray.pool import FAN_IN, HEAD_FAN_IN, _groups
    from distampi.runtime.ray.workers import Member

    totals = [(Member(None, WorkerInfo(f"node {i % 100}", i, 0, 0)), 1) for i in range(3200)]
    crossings = 0
    while len(totals) > HEAD_FAN_IN:
        groups = _groups(totals)
        assert max(map(len, groups)) <= FAN_IN
        crossings += sum(m.info.node != g[0][0].info.node for g in groups for m, _ in g)
        totals = [(group[0][0], sum(total for _, total in group)) for group in groups]
    assert sum(total for _, total in totals) == 3200
    assert crossings + len(totals) == 100  # one total leaves each node


@pytest.mark.parametrize(
    "problem",
    [
        da.problems.Put(dates=4),
        da.problems.LostSales(lead_time=1),
        da.problems.Retirement(periods=2),
    ],
    ids=lambda problem: problem.kind,
)
def test_horizons_averages_and_hints_give_the_threads_answer(problem, ray_cluster):
    method, states = (
        da.AMPI(n=3000, iterations=1),
        problem.domain.states.spread(16, np.random.default_rng(0)),
    )
    here, there = (da.solve(problem, method, cluster=c) for c in (da.Local(), da.Ray(workers=2)))
    np.testing.assert_allclose(there.value(states), here.value(states), rtol=0.02, atol=0.05)
