"""Exported models, run by onnxruntime."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import distampi as da
from distampi import cli
from distampi.problems import Inventory, Manufactured, Pursuit, Put, Saving
from toys import UNIT, Bandit, Drift, columns_of, log_of, solve

pytestmark = pytest.mark.filterwarnings("ignore::distampi.AccuracyWarning")


def run(solution, path, **inputs):
    solution.export(path := path / "policy.onnx")
    onnx.checker.check_model(str(path), full_check=True)
    session = onnxruntime.InferenceSession(path)
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def around(box, n=500):
    """States of the box, its corners, and some beyond it."""
    rng = np.random.default_rng(0)
    states = np.vstack([box.sample(n, rng), [box.low, box.high]])
    free = [axis for axis in range(box.dim) if axis not in box.whole]
    states[:50, free] += box.width[free] * rng.normal(size=(50, len(free)))
    return states


class Wavy:
    """A fine makes Q jump, so that it gets a limiter."""

    def __init__(self, states, actions=3, **criterion):
        space = da.Discrete(actions) if isinstance(actions, int) else actions
        self.domain = da.Domain(states, space, **criterion or {"gamma": 0.6})

    def step(self, states, actions, rng):
        box, pushes = self.domain.states, np.reshape(actions, (len(states), -1))
        phase = 6 * box.to_unit(states).sum(axis=1)
        rewards = np.sin(phase[:, None] + 2 * pushes).sum(axis=1) - 300 * (phase > 5.5) * (
            pushes[:, 0] > 0.9
        )
        return box.sample(len(states), rng), rewards, rewards > 9


MIXED = da.Box([0, -1, 0, 0], [3, 1, 4, 6], periodic=[1], categorical=[2], integer=[3])
FINITE = {
    "grid 1": (Wavy(UNIT), {"basis": da.Grid()}),
    "grid 3": (
        Wavy(da.Box([0, 0, 1], [1, 2, 3], periodic=[1])),
        {"basis": da.Grid(cells=[3, 4, 5])},
    ),
    "kinds of axes": (Wavy(MIXED), {}),
    "Matérn 1/2": (Drift(), {"basis": da.Nystrom(), "kernel": da.Matern(nu=0.5)}),
    "Gaussian": (Drift(), {"basis": da.Nystrom(), "kernel": da.Gaussian()}),
    "KL": (Drift(), {"backup": da.KL(temperature=1, reference=[0.7, 0.3, 0])}),
    "mirror descent": (Drift(), {"backup": da.MirrorDescent(temperature=1)}),
}


@pytest.mark.parametrize("case", FINITE)
def test_q_and_the_actions_are_the_solutions(case, tmp_path):
    problem, settings = FINITE[case]
    solution = solve(problem, da.AMPI(n=3000, iterations=3, **settings))
    found = run(solution, tmp_path, states=(states := around(problem.domain.states)))
    assert_allclose(found["q"], solution.q(states), atol=1e-7)
    assert_array_equal(found["action"], solution.act(states))
    assert case != "grid 1" or solution.policy.q.limiter


def test_a_logs_scale_and_support_go_with_it(tmp_path):
    states = np.random.default_rng(1).uniform(0.3, 0.9, (5000, 1)) ** 12
    log = log_of(
        Bandit([1, 3]), states=states, behaviour=lambda _, rng: rng.binomial(1, 0.08, 5000)
    )
    solution, states = solve(log, da.AMPI(n=log.n)), np.linspace(0, 1, 999)[:, None] ** 12
    found = run(solution, tmp_path, states=states)
    assert solution.describe()["scale"]
    assert set(found["action"]) == {0, 1}
    assert_array_equal(found["action"], solution.act(states))
    assert_allclose(found["q"], solution.q(states), atol=1e-7)


@pytest.mark.parametrize("logged", [False, True], ids=["simulator", "log"])
def test_a_horizon_takes_the_period(logged, tmp_path):
    source = problem = Wavy(UNIT, horizon=3)
    if logged:
        table = columns_of(problem, 3000) | {"time": np.arange(3000) % 3}
        source = da.read_transitions(table, domain=problem.domain, time="time")
    solution, states = solve(source, da.AMPI(n=3000)), around(UNIT)
    for t in range(3):
        found = run(solution, tmp_path, states=states, t=np.array(t))
        assert_allclose(found["q"], solution.q(states, t=t), atol=1e-7)
        assert_array_equal(found["action"], solution.act(states, t=t))


@pytest.mark.parametrize(
    "actions",
    [
        da.Box([0], [0.8]),
        da.Box([0, 0], [0.8, np.pi], periodic=[1]),
        da.Hybrid(da.Discrete(2), da.Box([-2], [2], integer=[0])),
    ],
    ids=["one", "periodic", "hybrid"],
)
def test_continuous_actions_are_maximised_in_the_model(actions, tmp_path):
    solution, states = solve(Wavy(UNIT, actions), da.AMPI(n=3000, iterations=2)), around(UNIT, 100)
    found = run(solution, tmp_path, states=states)
    assert_allclose(found["q"], solution.q(states, found["action"]), atol=1e-6)
    assert np.mean(np.abs(found["action"] - solution.act(states)) < 1e-3) > 0.95
    assert np.mean(found["q"] > solution.q(states, solution.act(states)) - 1e-6) > 0.98


@pytest.mark.parametrize(
    ("problem", "words"), [(Inventory(), "`feasible`"), (Pursuit(), "matrix game")]
)
def test_a_policy_that_cannot_go_leaves_q_and_says_so(problem, words, tmp_path):
    solution, states = solve(problem, da.AMPI(n=2000, iterations=1)), around(problem.domain.states)
    with pytest.warns(UserWarning, match=f"no output `action`.*{words}"):
        found = run(solution, tmp_path, states=states)
    assert list(found) == ["q"]
    assert_allclose(found["q"], solution.q(states), atol=1e-7)


def test_with_hints_the_fitted_part_goes(tmp_path):
    put, prices = Put(dates=2), np.linspace(30, 45, 20)[:, None]
    solution = solve(put, da.AMPI(n=1000))
    with pytest.warns(UserWarning, match="features.*known_reward"):
        found = run(solution, tmp_path, features=put.features(prices), t=np.array(1))
    payoffs = np.outer(put.final_value(prices), [0, 1])
    assert_allclose(found["fitted"] + payoffs, solution.q(prices, t=1), atol=1e-7)

    solution, states = solve(Saving(), da.AMPI(n=1000, iterations=1)), np.array([[2.0, 0], [5, 1]])
    with pytest.warns(UserWarning, match="afterstate"):
        found = run(
            solution, tmp_path, afterstate=Saving().afterstate(states, spent := np.ones((2, 1)))
        )
    assert_allclose(found["fitted"] - 1, solution.q(states, spent), atol=1e-7)


def test_the_command_writes_a_model_that_runs_without_the_package(tmp_path):
    problem = Manufactured(dim=2)
    solution = solve(problem, da.AMPI(n=1000, iterations=1), out=tmp_path / "run")
    file = tmp_path / "new" / "policy.onnx"
    assert not CliRunner().invoke(cli.app, ["export", str(tmp_path / "run"), str(file)]).exit_code
    script = """if True:
        import sys
        sys.modules["distampi"] = None
        import numpy as np, onnxruntime
        session = onnxruntime.InferenceSession(sys.argv[1])
        print(session.run(["q"], {"states": np.array([[0.2, 0.7]])})[0].tolist())
    """
    found = json.loads(subprocess.check_output([sys.executable, "-c", script, file]))
    assert_allclose(found, solution.q([[0.2, 0.7]]), atol=1e-7)
