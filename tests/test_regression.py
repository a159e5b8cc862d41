"""Algorithm 1 against dense linear algebra, on the very samples that a run drew."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge

import distampi as da
import reference
from toys import KERNELS, LINE, UNIT, Bandit, Drift, flat, iterates, kept, literal, probes, solve

BOX = Drift.domain.states
CENTERS = BOX.sample(25, np.random.default_rng(5))
PROBES = probes(Drift())


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_with_centres_at_the_samples_the_fit_is_exact_kernel_ridge(kernel, tmp_path):
    n, ridge = 150, 1e-3
    method = literal(n=n, kernel=kernel, ridge=ridge)
    solve(Drift(), method, out=tmp_path, keep_rollouts=True)
    data = kept(tmp_path)
    states, actions, targets = data["states"], data["actions"], data["targets"]
    found = solve(Drift(), method.replace(basis=da.Nystrom(centers=states))).q(PROBES)

    pairs = reference.gram(BOX, kernel, states, states) * (actions[:, None] == actions)
    dual = np.linalg.solve(pairs + n * ridge * np.eye(n), targets)
    dense = reference.gram(BOX, kernel, PROBES, states) @ (dual[:, None] * np.eye(3)[actions])
    assert_allclose(found, dense, atol=1e-6)

    for action in range(3):
        model = KernelRidge(alpha=n * ridge, kernel=reference.sklearn_kernel(kernel))
        model.fit(states[actions == action] / BOX.width, targets[actions == action])
        assert_allclose(found[:, action], model.predict(PROBES / BOX.width), atol=1e-6)


def test_literal_value_iteration_is_equations_7_and_8_and_nothing_else(tmp_path):
    method = literal(CENTERS, n=2500, iterations=4, ridge=1e-4)
    steps = iterates(Drift(), method, out=tmp_path, keep_rollouts=True)
    span = reference.Span(BOX, method.kernel, CENTERS, 3)
    weights, seen = np.zeros(75), set()
    assert len(steps) == 4
    for k, solution in enumerate(steps, 1):
        data = kept(tmp_path, k)
        assert set(data["discounts"]) == {0.0, 0.8}
        best = span.q(weights, data["next_states"]).max(axis=1)
        targets = data["rewards"] + data["discounts"] * best
        weights = span.regress(data["states"], data["actions"], targets, 1e-4)
        assert_allclose(solution.q(PROBES), span.q(weights, PROBES), atol=1e-6)
        seen |= set(data["states"][:, 0])
    assert len(seen) == 4 * 2500  # every sample is fresh


class Conveyor:
    """Deterministic, so that a test can replay a rollout. It ends past 0.9."""

    domain = da.Domain(states=UNIT, actions=da.Discrete(2), gamma=0.9)

    def step(self, states, actions, rng):
        moved = np.clip(states + np.where(actions, 0.17, -0.06)[:, None], 0, 1)
        return moved, np.cos(7 * states[:, 0] + 2 * actions), moved[:, 0] > 0.9


def test_literal_rollouts_follow_the_greedy_policy_for_m_steps(tmp_path):
    m, problem = 4, Conveyor()
    method = literal(LINE[::2], n=300, iterations=3, ridge=1e-5, evaluation=da.Rollout(steps=m))
    steps = iterates(problem, method, out=tmp_path, keep_rollouts=True)
    span = reference.Span(UNIT, method.kernel, LINE[::2], 2)
    weights = np.zeros(22)
    for k, solution in enumerate(steps, 1):
        data = kept(tmp_path, k)
        states, actions, targets, weight, calls = data["states"], data["actions"], 0, 1, 0
        for _ in range(m):
            calls += np.count_nonzero(weight * np.ones(300))
            states, rewards, ended = problem.step(states, actions, None)
            targets, weight = targets + weight * rewards, weight * 0.9 * ~ended
            actions = span.q(weights, states).argmax(axis=1)
        targets += weight * span.q(weights, states).max(axis=1)
        assert_allclose(data["targets"], targets, atol=1e-6)
        weights = span.regress(data["states"], data["actions"], targets, 1e-5)
        assert_allclose(solution.q(LINE), span.q(weights, LINE), atol=1e-6)
        assert solution.history["simulator_steps"][-1].as_py() == calls < m * 300


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_a_loose_solve_stays_within_a_share_of_the_statistical_error(precision, tmp_path):
    basis = da.Nystrom(centers=CENTERS, precision=precision, tolerance=0.1)
    method = literal(n=6000, basis=basis, ridge=1e-6)
    solution = solve(Drift(), method, out=tmp_path, keep_rollouts=True)
    data, span = kept(tmp_path), reference.Span(BOX, method.kernel, CENTERS, 3)
    exact = span.q(span.regress(data["states"], data["actions"], data["targets"], 1e-6), PROBES)
    row = solution.history.to_pylist()[-1]
    assert row["precision"] == precision
    assert np.sqrt(np.mean((solution.q(PROBES) - exact) ** 2)) < 0.1 * row["statistical_error"]
    truth = np.sin(PROBES[:, :1] + np.arange(3)) + PROBES[:, 1:] / 20
    assert 0.5 < np.sqrt(np.mean((exact - truth) ** 2)) / row["statistical_error"] < 2


def test_repeated_centres_change_nothing():
    once, twice = (solve(Drift(), literal(z, ridge=1e-4)) for z in (CENTERS, [*CENTERS] * 2))
    assert_allclose(twice.q(PROBES), once.q(PROBES), atol=1e-5)


def test_the_papers_ridge_is_equation_11():
    method = literal(ridge=da.PaperRidge(c0=0.3), kernel=da.Matern(nu=1.5, lengthscale=0.5))
    alpha = 1.5 + 2 / 2
    expected = 0.3 * (np.log(2000) / 2000) ** (2 * alpha / (2 * alpha + 2))
    assert solve(Drift(), method).history["ridge"][0].as_py() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("initial_q", "best"),
    [
        (None, 0),
        (6, 6),
        (np.float64(-4), -4),
        (lambda states: np.tile([10.0, -3.0], (len(states), 1)), 10),
    ],
)
def test_the_first_targets_come_from_the_given_q(initial_q, best):
    solution = solve(Bandit([1, 2]), flat(initial_q=initial_q))
    assert_allclose(solution.q([0.3]), [[1 + best / 2, 2 + best / 2]], atol=1e-6)


def test_a_solution_can_start_another_run():
    first = solve(Bandit([1, 2]), flat(iterations=2))
    second = solve(Bandit([1, 2]), flat(iterations=1, initial_q=first))
    assert_allclose(second.q(LINE), solve(Bandit([1, 2]), flat(iterations=3)).q(LINE), atol=1e-6)


def test_a_custom_tau_gives_the_samples_and_the_centres(tmp_path):
    class Corner(Drift):
        def sample_states(self, n, rng):
            return rng.uniform([1, 25], [2, 30], (n, 2))

    solution = solve(Corner(), out=tmp_path, keep_rollouts=True)
    assert (kept(tmp_path)["states"] >= [1, 25]).all()
    assert (solution.policy.q.features.centers >= [1, 25]).all()


def test_a_seed_fixes_the_answer():
    first, again, other = (solve(Drift(), seed=seed).q(PROBES) for seed in (1, 1, 2))
    assert_allclose(first, again, rtol=0, atol=1e-8)  # threads add their sums in any order
    assert np.abs(first - other).max() > 0.01


@pytest.mark.parametrize("tolerance", [0.1, 1e-7])
def test_exact_targets_are_fitted_where_the_kernel_matrix_is_singular(tolerance):
    basis, kernel = da.Nystrom(centers=62, tolerance=tolerance), da.Gaussian(lengthscale=0.22)
    method = literal(n=500, basis=basis, kernel=kernel, ridge=1e-12)
    wear = 10 * LINE[1:-1]
    found = solve(da.problems.Replacement(), method).q(wear)
    assert_allclose(found, np.hstack([-4 * wear, np.full_like(wear, -30)]), atol=0.01)
