"""m = ∞: LSTD and BRM against their objectives, and what the plain residual gets wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr, softmax

import distampi as da
import reference
from distampi.assessment import truth
from toys import LINE, UNIT, Bandit, Drift, iterates, kept, literal, probes, solve

both = pytest.mark.parametrize("evaluation", [da.LSTD(), da.BRM()], ids=str)


def greedy(q):
    return np.eye(q.shape[1])[q.argmax(axis=1)], 0.0


def soft(q):
    probs = softmax(q / 0.7, axis=1)
    return probs, 0.7 * entr(probs).sum(axis=1)


@both
@pytest.mark.parametrize("ridge", [1e-2, 1e-6])
@pytest.mark.parametrize(
    ("backup", "decide"), [(da.Greedy(), greedy), (da.Entropy(temperature=0.7), soft)]
)
def test_the_fit_minimises_its_objective(evaluation, ridge, backup, decide, tmp_path):
    box = Drift.domain.states
    centers = box.sample(8, np.random.default_rng(0))
    method = literal(centers, n=500, iterations=2, ridge=ridge)
    method = method.replace(evaluation=evaluation, backup=backup)
    first, second = iterates(Drift(), method, out=tmp_path, keep_rollouts=True)

    data, span = kept(tmp_path, 2), reference.Span(box, method.kernel, centers, 3)
    probs, bonus = decide(first.q(data["next_states"]))
    here = span.at(data["states"], data["actions"])
    there = reference.design(span.rows(data["next_states"]), probs)
    smoother = here @ span.regress(data["states"], data["actions"], np.eye(500), ridge)

    def objective(w):
        q, backed_up = here @ w, data["rewards"] + data["discounts"] * (there @ w + bonus)
        h = smoother @ backed_up
        if evaluation.kind == "lstd":
            loss = np.mean((q - h) ** 2)
        else:
            loss = np.mean((q - backed_up) ** 2) - np.mean((h - backed_up) ** 2)
        return loss + ridge * np.sum((span.root @ w) ** 2)

    weights, hessian = reference.stationary_point(objective, 24)
    assert np.linalg.eigvalsh(hessian).min() > 0
    states = probes(Drift())
    assert_allclose(second.q(states), span.q(weights, states), rtol=0, atol=1e-5)


@both
def test_the_constant_of_q_is_lost_only_by_the_steps_that_end(evaluation):
    bandit = Bandit([3, 2], gamma=0.5, ends=[True, False])
    solution = solve(bandit, da.AMPI(n=2000, evaluation=evaluation))
    assert_allclose(solution.q(LINE) - [3, 4], 0, atol=0.01)


@both
def test_random_transitions_bias_the_plain_residual_but_not_ours(evaluation, tmp_path):
    problem = da.problems.Manufactured(dim=1, actions=1, noise=0, inertia=0, spread=1, gamma=0.8)
    method = literal(LINE[::2], n=30_000, evaluation=evaluation)
    solution = solve(problem, method, out=tmp_path, keep_rollouts=True)

    data, span = kept(tmp_path), reference.Span(UNIT, method.kernel, LINE[::2], 1)
    differences = span.rows(data["states"]) - 0.8 * span.rows(data["next_states"])
    plain = span.q(np.linalg.lstsq(differences, data["rewards"], rcond=None)[0], LINE)
    exact = problem.optimal_q(LINE)
    assert np.abs(solution.q(LINE) - exact).mean() < 0.05
    assert np.abs(plain - exact).mean() > 0.2


@both
@pytest.mark.parametrize("ridge", [1e-9, 1e-12])
def test_a_tiny_ridge_and_many_centres_are_stable(evaluation, ridge):
    problem = da.problems.Manufactured(dim=1, actions=2, noise=0, spread=0, gamma=0.5)
    method = literal(300, n=3000, iterations=3, ridge=ridge, evaluation=evaluation)
    assert truth.error(problem, solve(problem, method), n=1000).sup < 1e-2


@both
def test_when_float32_stalls_the_solver_soon_moves_to_float64(evaluation):
    problem, basis = da.problems.Manufactured(dim=1), da.Nystrom(centers=100)
    solution = solve(problem, literal(n=50_000, basis=basis, ridge=1e-10, evaluation=evaluation))
    (row,) = solution.history.to_pylist()
    assert row["precision"] == "float64"
    assert row["passes"] < 30
