"""A study's measurements and fits, against dense computations and made-up tables."""

import math

import numpy as np
import pyarrow as pa
import pytest

import distampi as da
from distampi.problems.protocol import Simulator
from distampi.study import scaling
from distampi.study.operators import Operators
from distampi.study.rates import contraction
from distampi.study.work import too_long_to_pack

GAMMA = 0.6
NODES = np.linspace(0, 1, 1001)[:, None]


class Drift:
    """The next state is one of 21 points, with known chances, so every operator is a matrix."""

    domain = da.Domain(states=da.Box([0], [1]), actions=da.Discrete(2), gamma=GAMMA)
    landings = np.linspace(0, 1, 21)[:, None]

    def __init__(self, temperature=0.0):
        self.temperature = temperature
        q = np.zeros((21, 2))
        for _ in range(80):
            q = self.backed_up(self.landings, self.decide(q)[2])
        self.values = self.decide(q)[2]

    def chances(self, states):
        """(n, 2, 21). They add up to 0.9: the episode ends otherwise."""
        aims = np.stack([0.3 * states, 1 - 0.5 * states], axis=1)
        weights = np.exp(-20 * (aims - self.landings.T) ** 2)
        return 0.9 * weights / weights.sum(axis=2, keepdims=True)

    def rewards(self, states):
        return np.hstack([np.sin(5 * states), 1.2 * states - 0.5])

    def backed_up(self, states, values):
        return self.rewards(states) + GAMMA * self.chances(states) @ values

    def decide(self, q):
        """The policy, its bonus and its value."""
        if not self.temperature:
            return np.eye(2)[q.argmax(axis=1)], 0.0, q.max(axis=1)
        policy = np.exp(q / self.temperature)
        policy /= policy.sum(axis=1, keepdims=True)
        bonus = -self.temperature * np.sum(policy * np.log(policy), axis=1)
        return policy, bonus, np.sum(policy * q, axis=1) + bonus

    def power(self, q, m):
        """(T_π)ᵐQ at NODES, where π is the policy of Q, which is given at the landings."""
        policy, bonus, values = self.decide(q)
        for _ in range(m - 1):
            values = np.sum(policy * self.backed_up(self.landings, values), axis=1) + bonus
        return self.backed_up(NODES, values)

    def optimal_q(self, states):
        return self.backed_up(states, self.values)

    def step(self, states, actions, rng):
        rows = np.arange(len(states))
        index = (self.chances(states)[rows, actions].cumsum(1) < rng.random((len(rows), 1))).sum(1)
        rewards = self.rewards(states)[rows, actions] + rng.normal(0, 1, len(rows))
        return self.landings[index % 21], rewards, index == 21


@pytest.mark.parametrize(("m", "temperature"), [(1, 0), (3, 0), (3, 0.3), (math.inf, 0)])
def test_one_step_error_and_policy_loss_match_a_dense_computation(m, temperature, tmp_path):
    problem, iterates = Drift(temperature), [np.zeros((21, 2))]
    method = da.AMPI(
        n=400,
        iterations=3,
        literal=True,
        evaluation=da.LSTD() if m == math.inf else da.Rollout(steps=m),
        backup=da.Entropy(temperature=temperature) if temperature else None,
        basis=da.Grid(),
        ridge=1e-3,
    )
    expected = []

    def dense(solution):
        before, after = iterates[-1], solution.q(problem.landings)
        iterates.append(after)
        best, q = problem.optimal_q(NODES), solution.q(NODES)
        gaps = q - best, q - problem.power(before, min(m, 80)), best - problem.power(after, 80)
        expected.append([np.abs(gap).max() for gap in gaps])

    da.solve(problem, method, cluster=da.Local(), callback=dense)
    da.sweep(problem, method, seeds=1, cluster=da.Local(), out=tmp_path, per_iteration=True)
    rows = da.load_study(tmp_path).iterations.to_pylist()
    for row, (sup, one_step, loss) in zip(rows, expected, strict=True):
        assert row["sup_error"] == pytest.approx(sup, rel=0.01)
        assert abs(row["one_step_error"] - one_step) <= 0.07 * one_step + 3 * row["one_step_stderr"]
        assert abs(row["policy_loss"] - loss) <= 0.1 * loss + 3 * row["policy_loss_stderr"] + 1e-9
        assert row["theorem_5_bound"] > loss
    assert max(loss for *_, loss in expected) > 1e-3


def test_a_soft_policy_is_judged_without_its_bonus_when_the_truth_is_hard():
    problem, soft = Drift(), Drift(0.5)
    method = da.AMPI(n=2000, iterations=4, literal=True, backup=da.Entropy(temperature=0.5))
    solution = da.solve(problem, method, cluster=da.Local())
    policy, values = soft.decide(solution.q(problem.landings))[0], np.zeros(21)
    for _ in range(80):
        values = np.sum(policy * problem.backed_up(problem.landings, values), axis=1)
    expected = np.max(problem.optimal_q(NODES) - problem.backed_up(NODES, values))
    operators = Operators(Simulator(problem), problem.optimal_q, solution.policy, 200_000)
    assert operators.policy_loss(solution.policy).sup == pytest.approx(expected, rel=0.1)


def test_a_wrong_optimal_q_gives_no_policy_loss():
    problem = Drift()
    problem.values = problem.values + 3
    method = da.AMPI(n=500, iterations=2, literal=True)
    (row,) = da.sweep(problem, method, seeds=1, cluster=da.Local()).to_pylist()
    assert row["policy_loss"] is None
    assert "not a fixed point" in row["reason"]


@pytest.mark.parametrize(
    ("settings", "backup"),
    [
        ({"opponent": 2, "actions": 2}, None),
        ({"controls": 1}, None),
        ({"backup": "kl"}, da.KL(temperature=0.5)),
        ({}, da.MirrorDescent(temperature=0.01)),
    ],
)
def test_with_almost_no_discount_the_one_step_error_is_the_error(settings, backup):
    problem = da.problems.Manufactured(dim=1, gamma=0.01, **settings)
    method = da.AMPI(n=2000, iterations=2, literal=True, backup=backup)
    (row,) = da.sweep(problem, method, seeds=1, cluster=da.Local(), effort=1).to_pylist()
    assert row["reason"] is None
    assert row["one_step_error"] == pytest.approx(row["sup_error"], rel=0.25)
    assert row["policy_loss"] < 0.02 * row["sup_error"]


def made_up(error, sizes, seeds):
    rows = [
        {"series": "", "n": n, "theory_slope": 0.4, "sup_error": error(n), "held_back": "ridge"}
        for n, count in zip(sizes, np.broadcast_to(seeds, len(sizes)), strict=True)
        for _ in range(count)
    ]
    return pa.Table.from_pylist(rows)


def law(n):
    return 3 * (math.log(n) / n) ** 0.4


SIZES = [10**3, 10**4, 10**5, 10**6, 10**7]


def test_an_exact_law_gives_its_slope_and_its_n():
    (rate,) = da.fit_rates(made_up(law, SIZES, 2))
    assert rate.slope == pytest.approx((0.4, 0.4, 0.4))
    assert rate.n_for(law(3e9)).estimate == pytest.approx(3e9)
    assert not rate.flat


@pytest.mark.parametrize("seeds", [4, [6, 6, 3, 1, 1]])
def test_the_interval_covers_the_true_slope_as_often_as_it_says(seeds):
    rng = np.random.default_rng(0)
    tables = (made_up(lambda n: law(n) * rng.lognormal(0, 0.2), SIZES, seeds) for _ in range(200))
    slopes = [da.fit_rates(table)[0].slope for table in tables]
    assert 0.9 <= np.mean([low < 0.4 < high for _, low, high in slopes]) <= 0.99


def test_too_few_sizes_give_a_message_and_no_number():
    (rate,) = da.fit_rates(made_up(law, SIZES[:2], 5))
    assert rate.slope is None
    assert rate.n_for(0.01) is None
    assert "3 sizes" in rate.message


def test_a_floor_is_named_and_not_extrapolated():
    (rate,) = da.fit_rates(made_up(lambda n: law(n) + 0.1, SIZES, 2))
    assert "ridge" in rate.message
    assert rate.n_for(0.01) is None


def test_contraction_is_fitted_above_the_floor():
    factor, settled = contraction(np.maximum(0.5 ** np.arange(1, 31), 1e-3))
    assert (factor, settled) == (pytest.approx(0.5), 9)


@pytest.mark.parametrize("n", [10**3, 10**6, 10**9])
def test_k_is_the_least_that_puts_the_discount_below_the_rate(n):
    domain = da.problems.Manufactured(dim=2, gamma=0.9).domain
    method = da.AMPI(n=n, literal=True, kernel=da.Matern(nu=1.0))
    k = scaling.following(method, domain, 10).iterations
    assert 0.9**k <= (math.log(n) / n) ** (2 / 6) / 10 < 0.9 ** (k - 1)


def test_only_runs_that_would_outlast_the_rest_are_spread():
    assert too_long_to_pack([1.0] * 50 + [500.0], slots=8) == 1
    assert too_long_to_pack([500.0] * 16, slots=8) == 500
    assert too_long_to_pack([500.0] * 2, slots=8) == 0
    assert too_long_to_pack([5.0] * 2, slots=8) == 5
