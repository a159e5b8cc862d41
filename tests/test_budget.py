"""Budgets of time, progress, and stopping a run early. A clock that counts steps stands in."""

import io
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distampi as da
from distampi.schemes import base
from distampi.solver import ampi
from distampi.system import budget
from distampi.text import progress
from toys import LINE, literal, log_of, solve

CLOCK = SimpleNamespace(now=0.0)
SMOOTH = da.problems.Manufactured(dim=1, gamma=0.8)


class Slow:
    """Each step takes so long by the clock."""

    domain = SMOOTH.domain

    def __init__(self, each=1e-5):
        self.each = each

    def step(self, states, actions, rng):
        CLOCK.now += self.each * len(states)
        return SMOOTH.step(states, actions, rng)


@pytest.fixture
def clock(monkeypatch):
    counted = SimpleNamespace(monotonic=lambda: CLOCK.now, perf_counter=lambda: CLOCK.now)
    for module in ampi, budget, base:
        monkeypatch.setattr(module, "time", counted)
    monkeypatch.setattr(CLOCK, "now", 0.0)
    return CLOCK


def timed(problem, method, **options):
    before = CLOCK.now
    solution = solve(problem, method, cluster=da.Local(threads=1), **options)
    return solution, CLOCK.now - before


def error(solution):
    return np.abs(solution.q(LINE) - SMOOTH.optimal_q(LINE)).max()


def test_n_grows_until_the_budget_is_spent(clock):
    (short, first), (long, second) = (timed(Slow(), da.AMPI(seconds=s)) for s in (1, 8))
    assert short.status == long.status == "time_limit"
    assert (first, second) == (pytest.approx(1, rel=0.1), pytest.approx(8, rel=0.1))
    assert long.settings["n"] > short.settings["n"]
    assert error(long) < error(short)
    assert long.history["phase"][-1].as_py() == "cut off"


def test_a_very_slow_simulator_starts_with_few_samples(clock):
    solution, seconds = timed(Slow(1e-3), da.AMPI(seconds=30))
    assert seconds == pytest.approx(30, rel=0.1)
    assert error(solution) < 0.5


def test_n_caps_the_growth(clock):
    solution, seconds = timed(Slow(), da.AMPI(n=10_000, seconds=100))
    assert (solution.status, solution.settings["n"]) == ("converged", 10_000)
    assert seconds < 10


def test_with_no_method_it_stops_once_more_samples_would_not_help(clock):
    solution = da.solve(Slow(1e-7), cluster=da.Local(threads=1))
    assert solution.status == "converged"
    assert clock.now < 1
    assert error(solution) < 0.01


def test_a_log_needs_no_method():
    solution = da.solve(log_of(SMOOTH, 5000), cluster=da.Local())
    assert (solution.status, solution.settings["n"]) == ("converged", 5000)


def test_the_printed_algorithm_keeps_to_a_budget(clock):
    solution, seconds = timed(Slow(), literal(iterations=1000, seconds=0.5))
    assert solution.status == "time_limit"
    assert seconds == pytest.approx(0.5, rel=0.1)


def test_a_resumed_run_counts_the_time_spent_and_may_be_given_more(clock, tmp_path):
    method, out = da.AMPI(seconds=4), tmp_path / "run"
    stopped, first = timed(Slow(), method, out=out, callback=lambda s: s.history.num_rows == 8)
    assert (stopped.status, stopped.history.num_rows) == ("unfinished", 8)
    whole, second = timed(Slow(), method, out=out)
    assert first > 0.1
    assert first + second == pytest.approx(4, abs=0.09)
    again, third = timed(Slow(), method, out=out)
    assert third < 0.1
    assert_array_equal(again.q(LINE), whole.q(LINE))
    more, fourth = timed(Slow(), method.replace(seconds=8), out=out)
    assert fourth == pytest.approx(4, rel=0.15)
    assert more.history.num_rows > whole.history.num_rows


def test_a_run_that_ends_with_a_failed_check_warns(clock):
    class Leaves(Slow):
        def step(self, states, actions, rng):
            super().step(states, actions, rng)
            return states + 0.2, rng.normal(states[:, 0] + actions), np.zeros(len(states), bool)

    with pytest.warns(da.AccuracyWarning, match="leave the box"):
        assert timed(Leaves(), da.AMPI(seconds=2))[0].status == "time_limit"


def test_stop_iteration_stops_a_run_and_other_answers_do_not():
    def stop(solution):
        raise StopIteration

    assert solve(SMOOTH, literal(iterations=3), callback=stop).history.num_rows == 1
    assert solve(SMOOTH, literal(iterations=3), callback=lambda s: 7).history.num_rows == 3


def test_ctrl_c_leaves_the_best_answer_so_far():
    seen = []

    class Interrupted(Slow):
        def step(self, states, actions, rng):
            if len(seen) == 4:
                raise KeyboardInterrupt
            return super().step(states, actions, rng)

    with pytest.raises(KeyboardInterrupt) as caught:
        timed(Interrupted(), da.AMPI(n=5000), callback=seen.append)
    assert caught.value.solution is seen[-1]
    assert "sys.last_value.solution" in caught.value.__notes__[0]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("wanted", [None, False])
def test_a_terminal_shows_the_phase_and_the_time_left(monkeypatch, wanted):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(progress, "_TICK", 0.01)
    method = da.AMPI(n=2000, seconds=500, iterations=3)
    solve(SMOOTH, method, progress=wanted, callback=lambda _: time.sleep(0.2))
    shown = screen.getvalue()
    assert ("s left: iteration 3 (whole box), n = 2,000" in shown) == (wanted is None)
    assert shown.endswith(" \r") if wanted is None else "\r" not in shown


def test_a_file_gets_a_few_lines_and_only_if_asked(capsys):
    solve(SMOOTH, literal(iterations=120))
    assert "iteration" not in capsys.readouterr().err
    solve(SMOOTH, literal(iterations=120), progress=True)
    lines = [line for line in capsys.readouterr().err.splitlines() if "iteration" in line]
    assert [line.split(",")[0] for line in lines] == [f"iteration {k}" for k in (1, 10, 100)]
