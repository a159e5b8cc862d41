"""How runs end, and the features of a problem: endings, masks, scale and the box's edge."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi.assessment import truth
from distampi.core import history
from toys import EVALUATIONS, LINE, UNIT, Bandit, Drift, flat, literal, probes, solve

every_evaluation = pytest.mark.parametrize("evaluation", EVALUATIONS, ids=str)


@every_evaluation
@pytest.mark.parametrize(
    "method", [literal(iterations=None, ridge=1e-10), da.AMPI(n=2000)], ids=["literal", "default"]
)
def test_when_every_step_ends_and_pays_one_q_is_one(method, evaluation):
    solution = solve(Bandit([1, 1], gamma=0.95, ends=True), method.replace(evaluation=evaluation))
    assert solution.status == "converged"
    assert_allclose(solution.q(LINE), 1, atol=1e-3)


def test_nothing_is_asked_about_a_state_after_the_end():
    class Cliff:
        domain = da.Domain(states=UNIT, actions=da.Discrete(1), gamma=0.5)

        def feasible(self, states):
            return states <= 1

        def step(self, states, actions, rng):
            assert (states <= 1).all()
            return states + 0.25, np.ones(len(states)), states[:, 0] > 0.75

    method = literal(100, evaluation=da.Rollout(steps=9), kernel=da.Matern(nu=0.5, lengthscale=1))
    solution = solve(Cliff(), method)
    assert_allclose(solution.value([0.12, 0.37, 0.62, 0.87]), [1.875, 1.75, 1.5, 1], atol=0.01)
    assert solution.history["outside"].to_pylist() == [0]


@every_evaluation
@pytest.mark.parametrize(
    "backup",
    [da.Greedy(), *(b(temperature=0.01) for b in (da.Entropy, da.KL, da.MirrorDescent))],
    ids=str,
)
def test_an_infeasible_action_is_never_taken_or_counted(evaluation, backup):
    class Forbidden(Bandit):
        def feasible(self, states):
            return np.tile([True, False, True], (len(states), 1))

        def step(self, states, actions, rng):
            assert (actions != 1).all()
            return super().step(states, actions, rng)

    # The untried action's Q stays at 0, above the others, so only the mask keeps it out.
    method = flat(iterations=16, evaluation=evaluation, backup=backup, ridge=1e-9)
    solution = solve(Forbidden([-3, 100, -1]), method)
    assert_allclose(solution.value(LINE), -2, atol=0.02)
    assert (solution.act(LINE, rng=0) == 2).all()
    assert not solution.probabilities(LINE)[:, 1].any()


@pytest.mark.parametrize("evaluation", [da.Rollout(steps=2), da.LSTD()], ids=str)
@pytest.mark.parametrize("scale", [1e-9, 1e12])
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_scaling_the_rewards_scales_q(evaluation, scale, precision):
    class Scaled(Drift):
        def step(self, states, actions, rng):
            following, rewards, ended = super().step(states, actions, rng)
            return following, scale * rewards, ended

    basis = da.Nystrom(centers=12, precision=precision)
    method = literal(basis=basis, iterations=3, evaluation=evaluation, ridge=1e-5)
    plain, scaled = (solve(p, method).q(probes(p)) for p in (Drift(), Scaled()))
    assert_allclose(scaled / scale, plain, atol=0.05 if precision == "float32" else 1e-6)


def test_the_status_tells_the_iteration_limit_from_convergence():
    assert solve(Bandit([1], gamma=0.9), flat(iterations=5)).status == "iteration_limit"
    solution = solve(Bandit([1], gamma=0.5), flat(iterations=None))
    assert solution.status == "converged"
    assert solution.value(0.5) == pytest.approx(2, abs=1e-6)


def test_the_history_has_a_full_row_for_each_iteration():
    solution = solve(Bandit([0, 1]), flat(iterations=3, evaluation=da.Rollout(steps=2)))
    assert solution.history.schema == history.SCHEMA
    rows = solution.history.to_pydict()
    assert rows["iteration"] == [1, 2, 3]
    assert rows["samples"] == [400] * 3
    assert solution.simulator_steps == 3 * 2 * 400
    assert_allclose(rows["q_max"], [1, 1.75, 1.9375], atol=1e-6)


def test_outside_the_box_q_is_read_at_the_nearest_point_and_counted():
    class Leaky:
        domain = da.Domain(states=UNIT, actions=da.Discrete(1), gamma=0.5)

        def step(self, states, actions, rng):
            return states + 0.3, states[:, 0], np.zeros(len(states), bool)

    solution = solve(Leaky(), literal(30, iterations=15))
    assert solution.history["outside"][-1].as_py() == pytest.approx(0.3, abs=0.04)
    assert_allclose(solution.q([-5, 7]), solution.q([0, 1]))
    assert solution.value(1.0) == pytest.approx(2, abs=0.01)


def test_a_diverging_run_raises():
    class Extrapolating:
        """The fit is nearly a line, seen only near the middle and then read at the far end."""

        domain = da.Domain(states=da.Box([-1], [1]), actions=da.Discrete(1), gamma=0.9)

        def sample_states(self, n, rng):
            return rng.uniform(-0.1, 0.1, (n, 1))

        def step(self, states, actions, rng):
            return 10 * states, states[:, 0], np.zeros(len(states), bool)

    method = literal([[-1], [1]], iterations=30, kernel=da.Gaussian(lengthscale=2), ridge=1e-10)
    with pytest.raises(da.DivergenceError, match=r"diverged.*larger ridge"):
        solve(Extrapolating(), method)


def test_the_solver_never_reads_the_answer():
    class Sealed(Bandit):
        @property
        def optimal_q(self):
            raise AssertionError

    assert_allclose(solve(Sealed([1, 2]), da.AMPI(n=2000)).q(0.5), [3, 4], atol=0.05)


@pytest.mark.parametrize("dim", [1, 3])
def test_defaults_solve_a_problem_that_is_not_the_demo(dim):
    problem = da.problems.Manufactured(dim=dim, gamma=0.6, level=5, seed=7, noise=0.2)
    assert truth.error(problem, solve(problem, da.AMPI(n=20_000)), n=2000).l2 < 0.15
