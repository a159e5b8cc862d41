"""A simulator that holds Python's lock moves to processes, and gives the threads' answer."""

import logging
import os
import signal
import threading
import time

import psutil
import pytest

import distampi as da
from distampi.runtime import processes
from faults import METHOD, Trapped, after, assert_calm, gone

TWO = da.Local(threads=2)


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(processes, "WORTH", 0.0)


class Interpreted(Trapped):
    """It computes for 5 µs a row, and each process that steps a whole block leaves its number."""

    def __init__(self, folder):
        super().__init__(folder)
        self.folder = folder

    def step(self, states, actions, rng):
        end = time.thread_time() + 5e-6 * len(states)
        while time.thread_time() < end:
            pass
        if len(states) > 1000:
            (self.folder / f"{os.getpid()}.pid").touch()
        if (self.folder / "fail").exists():
            raise ZeroDivisionError("the tank is empty")
        return super().step(states, actions, rng)

    def pids(self):
        return {int(path.stem) for path in self.folder.glob("*.pid")}


def test_two_processes_do_all_the_blocks_and_are_gone_afterwards(tmp_path):
    assert_calm(da.solve(problem := Interpreted(tmp_path), METHOD, cluster=TWO))
    assert len(problem.pids() - {os.getpid()}) == len(problem.pids()) == 2
    assert all(map(gone, problem.pids()))


def test_a_quick_simulator_stays_on_threads():
    before, seen = set(psutil.Process().children()), set()
    note = after(1, lambda: seen.update(psutil.Process().children()))
    da.solve(da.problems.Replacement(), METHOD, cluster=TWO, callback=note)
    assert seen == before


def test_processes_that_would_not_fit_in_memory_are_not_started(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "WORKER_BYTES", 2**50)
    da.solve(problem := Interpreted(tmp_path), METHOD, cluster=TWO)
    assert problem.pids() == {os.getpid()}


def test_an_error_in_a_process_arrives_as_itself(tmp_path):
    problem = Interpreted(tmp_path)
    with pytest.raises(ZeroDivisionError, match=r"(?s)the tank is empty.*in step"):
        da.solve(problem, METHOD, cluster=TWO, callback=after(1, (tmp_path / "fail").touch))
    assert all(map(gone, problem.pids()))


def test_a_process_that_dies_is_reported(tmp_path):
    problem = Interpreted(tmp_path)
    kill = after(1, lambda: problem.arm(signal.SIGKILL))
    with pytest.raises(da.ProblemError, match="has died"):
        da.solve(problem, METHOD, cluster=TWO, callback=kill)


class Rooted(Interpreted):
    """It can be copied, but not sent."""

    def __deepcopy__(self, memo):
        return self

    def step(self, states, actions, rng):
        self.lock = threading.Lock()
        return super().step(states, actions, rng)


def test_a_simulator_that_cannot_travel_stays_on_threads(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "distampi"):
        assert_calm(da.solve(problem := Rooted(tmp_path), METHOD, cluster=TWO))
    assert problem.pids() == {os.getpid()}
    assert "processes cannot be used" in caplog.text


class Sleepy:
    domain = da.problems.Replacement().domain

    def __init__(self):
        self.longest = 0

    def step(self, states, actions, rng):
        time.sleep(1e-4 * len(states))
        self.longest = max(self.longest, len(states))
        return da.problems.Replacement().step(states, actions, rng)


def test_a_slow_simulator_gets_small_blocks_which_the_settings_record():
    method, problem = METHOD.replace(n=4096, iterations=2), Sleepy()
    slow = da.solve(problem, method, cluster=da.Local(threads=1))
    assert slow.settings["small_blocks"]
    assert problem.longest < 256
    assert_calm(slow, method.replace(small_blocks=True))


def test_a_resumed_run_keeps_its_blocks_though_the_pace_has_changed(tmp_path, monkeypatch):
    method, how = METHOD.replace(n=4096), {"cluster": da.Local(threads=1), "out": tmp_path}
    da.solve(Sleepy(), method, callback=lambda _: True, **how)
    monkeypatch.setattr("distampi.data.simulated.SLOW", 1.0)
    assert_calm(da.solve(Sleepy(), method, **how), method.replace(small_blocks=True))
