"""The pool in this process: threads and spilling change no sample, and simulators stay apart."""

import secrets
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distampi as da
from toys import Drift, kept, literal, probes, solve

METHOD = literal(n=9000, iterations=2, evaluation=da.Rollout(steps=2), ridge=1e-5)
PROBES = probes(Drift())


def test_any_number_of_threads_draws_the_same_samples(tmp_path):
    one, three = (
        solve(
            Drift(), METHOD, cluster=da.Local(threads=t), out=tmp_path / str(t), keep_rollouts=True
        )
        for t in (1, 3)
    )
    for iteration in (1, 2):
        ours, theirs = kept(tmp_path / "1", iteration), kept(tmp_path / "3", iteration)
        assert len(ours["states"]) == 9000
        for column in ("states", "actions", "rewards", "discounts", "next_states"):
            assert_array_equal(ours[column], theirs[column])
    assert_allclose(one.q(PROBES), three.q(PROBES), atol=1e-6)


def test_a_seed_gives_the_same_answer_to_the_last_bit_however_the_threads_are_held_up():
    class Erratic(Drift):
        def step(self, states, actions, rng):
            time.sleep(secrets.randbelow(5) / 1000)
            return super().step(states, actions, rng)

    method = METHOD.replace(n=40_000, basis=da.Nystrom(centers=30), small_blocks=False)
    first, *others = (solve(Erratic(), method, cluster=da.Local(threads=3)) for _ in range(3))
    for other in others:
        assert_array_equal(other.q(PROBES), first.q(PROBES))


class Watchful(Drift):
    """Notes which thread steps which object. Its copies share the notes."""

    calls = set()  # noqa: RUF012

    def step(self, states, actions, rng):
        self.calls.add((id(self), threading.get_ident()))
        time.sleep(0.005)  # gives the other threads their turn
        return super().step(states, actions, rng)


def test_each_thread_steps_its_own_copy():
    Watchful.calls.clear()
    solve(Watchful(), METHOD, cluster=da.Local(threads=3))
    objects, threads = map(set, zip(*Watchful.calls, strict=True))
    assert len(Watchful.calls) == len(objects) == len(threads) > 1


def test_a_simulator_that_cannot_be_copied_stays_on_one_thread():
    Watchful.calls.clear()
    problem = Watchful()
    problem.lock = threading.Lock()
    solution = solve(problem, METHOD, cluster=da.Local(threads=3))
    assert Watchful.calls == {(id(problem), threading.get_ident())}
    assert_allclose(solution.q(PROBES), solve(Drift(), METHOD).q(PROBES), atol=1e-6)


def test_a_simulator_with_its_own_generator_is_not_copied(tmp_path):
    class Private(Drift):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def sample_states(self, n, rng):
            return self.domain.states.sample(n, self.rng)

    solve(Private(), METHOD, cluster=da.Local(threads=3), out=tmp_path, keep_rollouts=True)
    assert len(np.unique(kept(tmp_path)["states"], axis=0)) == 9000


def test_a_simulator_may_overwrite_its_arguments_and_reuse_its_buffers():
    class Thrifty(Drift):
        def __init__(self):
            self.buffer = np.empty(9000)

        def step(self, states, actions, rng):
            n = len(states)
            states[:], self.buffer[:n], ended = super().step(states, actions, rng)
            actions[:] = 0
            return states, self.buffer[:n], ended

    assert_allclose(solve(Thrifty(), METHOD).q(PROBES), solve(Drift(), METHOD).q(PROBES), atol=1e-6)


def test_an_error_on_a_thread_reaches_the_caller_with_its_traceback():
    class Fragile(Watchful):
        def step(self, states, actions, rng):
            if threading.current_thread() is not threading.main_thread():
                raise KeyError("the user's own fault")
            return super().step(states, actions, rng)

    before = threading.active_count()
    with pytest.raises(KeyError, match="own fault") as caught:
        solve(Fragile(), METHOD.replace(iterations=20), cluster=da.Local(threads=3))
    assert caught.traceback[-1].name == "step"
    assert threading.active_count() <= before


@pytest.mark.parametrize("evaluation", [da.Rollout(steps=2), da.LSTD()], ids=str)
def test_batches_past_the_budget_spill_to_arrow_files(evaluation, tmp_path):
    method, spilled = METHOD.replace(evaluation=evaluation), []
    solution = solve(
        Drift(),
        method,
        cluster=da.Local(memory=2e-4, spill=str(tmp_path)),
        callback=lambda _: spilled.append(len(list(tmp_path.glob("*/*.arrow")))),
    )
    assert all(0 < count < 5 for count in spilled)
    assert not list(tmp_path.iterdir())
    assert_allclose(solution.q(PROBES), solve(Drift(), method).q(PROBES), atol=1e-5)


def test_without_a_cluster_neither_ray_nor_torch_is_imported(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    code = (
        "import sys, distampi as da;"
        "da.solve(da.problems.Replacement(), da.AMPI(n=500, iterations=2));"
        "print({'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
