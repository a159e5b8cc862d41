"""Regularised backups: their formulas, their fixed points, and extreme temperatures."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr, logsumexp, rel_entr, softmax

import distampi as da
from toys import EVALUATIONS, Bandit, flat, iterates, solve

Q = np.random.default_rng(0).normal(size=(40, 4)) * 30
RHO = np.array([0.5, 0.3, 0.2, 0.0])
TEMPERATURES = [1e-6, 1e-3, 1.0, 1e3, 1e6]


def test_greedy_takes_the_first_best_action_that_is_allowed():
    q = np.array([[1.0, 3, 3], [5, 2, 4]])
    probs, bonus, value = da.Greedy()(q, np.array([[0, 0, 0], [-np.inf, 0, 0]]))
    assert probs.tolist() == [[0, 1, 0], [0, 0, 1]]
    assert (bonus.tolist(), value.tolist()) == ([0, 0], [3, 4])


@pytest.mark.parametrize("eta", TEMPERATURES)
def test_entropy_is_the_log_sum_exp(eta):
    probs, bonus, value = da.Entropy(temperature=eta)(Q)
    assert_allclose(probs, softmax(Q / eta, axis=1), atol=1e-12)
    assert_allclose(value, eta * logsumexp(Q / eta, axis=1), rtol=1e-12)
    assert_allclose(bonus, eta * entr(probs).sum(axis=1), atol=1e-8)


@pytest.mark.parametrize("eta", TEMPERATURES)
def test_kl_weighs_the_sum_by_the_reference(eta):
    with np.errstate(divide="ignore"):
        logs = np.tile(np.log(RHO), (40, 1))
    probs, bonus, value = da.KL(temperature=eta)(Q, logs)
    assert_allclose(probs, softmax(Q / eta + logs, axis=1), atol=1e-12)
    assert_allclose(value, eta * logsumexp(Q / eta + logs, axis=1), atol=1e-8)
    assert_allclose(bonus, -eta * rel_entr(probs, RHO).sum(axis=1), atol=1e-8)


@pytest.mark.parametrize("evaluation", EVALUATIONS, ids=str)
@pytest.mark.parametrize("eta", [1e-6, 1e6])
@pytest.mark.parametrize("kind", [da.Entropy, da.KL])
def test_extreme_temperatures_reach_the_soft_value(kind, eta, evaluation):
    rewards = np.array([1.0, 1.0, 1.0])
    method = flat(iterations=24, backup=kind(temperature=eta), evaluation=evaluation)
    expected = 2 * (1 + (eta * np.log(3) if kind is da.Entropy else 0))
    assert solve(Bandit(rewards), method).value(0.5) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("steps", [2, 6])
def test_a_rollouts_inner_steps_earn_the_bonus(steps):
    # Both actions pay nothing, so Q is all bonus. Without the inner ones it is below 0.24.
    method = flat(
        iterations=15, backup=da.Entropy(temperature=1), evaluation=da.Rollout(steps=steps)
    )
    assert_allclose(solve(Bandit([0, 0]), method).q(0.5), np.log(2), atol=1e-6)


@pytest.mark.parametrize("reference", [RHO[:3], lambda states: np.tile(RHO[:3], (len(states), 1))])
def test_kl_against_a_list_or_a_function(reference):
    rewards = np.array([0.0, 1, 2])
    solution = solve(
        Bandit(rewards), flat(iterations=30, backup=da.KL(temperature=0.5, reference=reference))
    )
    assert solution.value(0.5) == pytest.approx(logsumexp(2 * rewards, b=RHO[:3]), abs=1e-6)
    expected = softmax(2 * rewards + np.log(RHO[:3]))
    assert_allclose(solution.probabilities(0.5), expected, atol=1e-6)
    drawn = solution.act(np.zeros(20_000), np.random.default_rng(0))
    assert_allclose(np.bincount(drawn) / 20_000, expected, atol=0.01)
    assert solution.act(0.5) == 2


def test_mirror_descent_is_the_softmax_of_all_its_iterates():
    steps = iterates(Bandit([0, 0.3]), flat(iterations=5, backup=da.MirrorDescent(temperature=2)))
    total, q, value = np.zeros(2), np.zeros(2), 0.0
    for solution in steps:
        q = np.array([0, 0.3]) + value / 2
        value = 2 * logsumexp(q / 2, b=softmax(total / 2))
        total += q
        assert_allclose(solution.q(0.5), q, atol=1e-6)
        assert_allclose(solution.probabilities(0.5), softmax(total / 2), atol=1e-6)


@pytest.mark.parametrize(("eta", "expected"), [(1e-6, 2.0), (1e6, 1.0)])
def test_mirror_descent_is_greedy_when_cold_and_stays_uniform_when_hot(eta, expected):
    method = flat(iterations=24, backup=da.MirrorDescent(temperature=eta))
    assert solve(Bandit([0, 1]), method).value(0.5) == pytest.approx(expected, abs=1e-4)
