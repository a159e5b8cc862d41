"""The value of a given policy, against problems whose answer is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi.problems import Inventory, Manufactured
from toys import LINE, Bandit, Hills, columns_of, log_of, solve

PROBLEM = Manufactured(dim=1, gamma=0.8, noise=0.3, level=4)
EVEN = (np.arange(1000)[:, None] + 0.5) / 1000


def best(states):
    return PROBLEM.optimal_q(states).argmax(axis=1)


def evaluate(source, policy, *method, **options):
    return da.evaluate_policy(source, policy, *method, cluster=da.Local(), **options)


def test_episodes_in_a_simulator_give_the_value_and_its_error():
    found = evaluate(PROBLEM, best, episodes=20_000)
    assert found.interval[0] < PROBLEM.optimal_value(EVEN).mean() < found.interval[1]
    assert found.standard_error < 0.01
    assert found.solution is None


@pytest.mark.parametrize(
    ("rewards", "policy", "mean"),
    [
        ([1, 3], lambda s: np.ones(len(s)), 3),
        ([1, 3], lambda s: np.tile([0.75, 0.25], (len(s), 1)), 1.5),
        ([[1, 2], [3, 8]], lambda s: np.tile([1, 0], (len(s), 1)), 3),
        (
            [[1, 2], [3, 8]],
            lambda s: (np.tile([0.5, 0.5], (len(s), 1)), np.tile([0, 1], (len(s), 1))),
            5,
        ),
    ],
)
def test_a_policy_gives_actions_or_probabilities(rewards, policy, mean):
    bandit = Bandit(rewards)
    simulated = evaluate(bandit, policy, da.AMPI(n=3000))
    assert simulated.value == pytest.approx(2 * mean, abs=4 * simulated.standard_error + 1e-4)
    assert_allclose(simulated.solution.value(LINE), 2 * mean, atol=0.02)
    assert evaluate(log_of(bandit, 3000), policy).value == pytest.approx(2 * mean, abs=0.02)


@pytest.mark.parametrize("evaluation", [None, da.LSTD(), da.BRM()], ids=str)
def test_a_log_gives_the_value_of_another_policy_than_its_own(evaluation):
    found = evaluate(log_of(PROBLEM, 20_000), best, da.AMPI(n=20_000, evaluation=evaluation))
    assert found.standard_error < 0.1
    exact = PROBLEM.optimal_value(EVEN).mean()
    assert found.value == pytest.approx(exact, abs=3 * found.standard_error)
    assert np.ptp(found.solution.q(LINE) - PROBLEM.optimal_q(LINE)) < 0.25
    assert found.coverage == 1


def test_a_logs_interval_is_about_as_wide_as_its_error():
    exact = PROBLEM.optimal_value(EVEN).mean()
    runs = [evaluate(log_of(PROBLEM, 4000, seed=seed), best, starts=EVEN) for seed in range(12)]
    assert sum(low < exact < high for low, high in (run.interval for run in runs)) >= 10
    scatter = np.sqrt(np.mean([(run.value - exact) ** 2 for run in runs]))
    assert 0.5 < np.mean([run.standard_error for run in runs]) / scatter < 2.5


def test_a_solution_with_continuous_actions_is_a_policy():
    problem = Manufactured(dim=1, gamma=0.5, noise=0.05, controls=1, level=2)
    solution, exact = solve(problem, da.AMPI(n=4000)), problem.optimal_value(EVEN).mean()
    assert evaluate(problem, solution, episodes=2000).value == pytest.approx(exact, abs=0.06)
    assert evaluate(log_of(problem, 3000), solution).value == pytest.approx(exact, abs=0.06)


@pytest.mark.filterwarnings("ignore:.*too few rows")
def test_choices_without_support_widen_the_interval():
    bandit = Bandit([1, 3, 2])
    log = log_of(bandit, 2000, lambda states, rng: rng.integers(2, size=len(states)))
    with pytest.warns(UserWarning, match="no support for 20%"):
        found = evaluate(log, lambda states: np.tile([0.4, 0.4, 0.2], (len(states), 1)))
    assert found.coverage == pytest.approx(0.8, abs=1e-3)
    # The untried action may lead to the worst value, 2, or the best, 6: V = 0.8·(2 + V/2) + 0.2·it.
    worst, highest = ((1.6 + 0.2 * value) / 0.6 for value in (2, 6))
    assert found.interval[0] < worst < highest < found.interval[1]


def test_a_policy_that_leaves_the_logged_states_is_not_covered():
    class Onward(Bandit):
        def step(self, states, actions, rng):
            return states + 0.05, *super().step(states, actions, rng)[1:]

    log = log_of(Onward([1, 3]), states=np.linspace(0, 0.5, 2000)[:, None])
    with pytest.warns(UserWarning, match="where they lead"):
        leaves = evaluate(log, lambda states: np.ones(len(states)), starts=[0.42])
    assert leaves.coverage == pytest.approx(1.5 / 1.75, abs=0.02)  # the third step is a guess
    assert 4.5 < leaves.interval[0] <= 3 + 1.5 + 0.5  # less what two unseen episodes could take
    stays = evaluate(log, lambda states: np.ones(len(states)), starts=[0.01])
    assert (stays.value, stays.interval[1]) == pytest.approx((6, 6), abs=0.02)
    assert stays.interval[0] > 5.7


def test_a_fit_that_is_too_coarse_is_corrected_by_its_residuals():
    def edge(states):
        return np.zeros(len(states), int)

    class Drifting(Hills):  # the policy lives at one end, where a flat fit is far off
        def step(self, states, actions, rng):
            following = np.clip(states / 2 + rng.uniform(0, 0.05, states.shape), 0, 1)
            return (
                following,
                np.cos(3 * states[:, 0]) + rng.normal(0, 0.1, len(states)),
                actions < 0,
            )

    problem, flat = Drifting(0.8), da.Gaussian(lengthscale=1e3)
    method = da.AMPI(n=8000, kernel=flat, basis=da.Nystrom(centers=1))
    found, exact = evaluate(log_of(problem, 8000), edge, method), evaluate(problem, edge).value
    assert abs(found.solution.value(EVEN).mean() - exact) > 1
    assert found.value == pytest.approx(exact, abs=0.15)


def test_the_logging_policys_interval_is_as_narrow_as_that_of_its_returns():
    def mostly_best(states):
        return 0.85 * np.eye(3)[best(states)] + 0.05

    table = da.simulate(PROBLEM, mostly_best, episodes=200, steps=30)
    returns = np.reshape(table["reward"], (200, 30)) @ 0.8 ** np.arange(30)
    found = evaluate(da.read_transitions(table), mostly_best)
    assert np.ptp(found.interval) < 2 * 1.96 * returns.std() / 200**0.5
    assert abs(found.value - evaluate(PROBLEM, mostly_best).value) < 3 * found.standard_error


def test_a_policy_that_learnt_the_logs_noise_gets_no_credit_for_it(tmp_path):
    table = columns_of(Bandit([0, 0, 0]), 1500)
    table["reward"] = np.random.default_rng(1).normal(size=1500)
    log, kernel = da.read_transitions(table, 0.5), da.Matern(nu=0.5, lengthscale=0.02)
    with pytest.warns(da.AccuracyWarning):
        solve(log, da.AMPI(n=1500, kernel=kernel, ridge=1e-5, basis=da.Nystrom(centers=100))).save(
            tmp_path
        )
    found = evaluate(log, learnt := da.load(tmp_path))
    assert learnt.value(EVEN).mean() > 0.3
    assert found.interval[0] < 0 < found.interval[1] < 0.3


def test_a_policys_q_is_stored_without_its_code(tmp_path):
    solution = solve(PROBLEM, da.AMPI(n=2000, backup=da.Given(reference=best)), out=tmp_path)
    assert_allclose(da.load(tmp_path).q(LINE), solution.q(LINE))
    assert_allclose(da.load(tmp_path, reference=best).value(LINE), solution.value(LINE))
    with pytest.raises(da.SettingsError, match="reference="):
        da.load(tmp_path).value(LINE)


@pytest.mark.parametrize(
    ("problem", "policy", "message"),
    [
        (PROBLEM, lambda s: np.full(len(s), 3), "not an action"),
        (PROBLEM, lambda s: np.full(len(s), 0.5), "not an action"),
        (PROBLEM, lambda s: np.ones((len(s), 3)), "not a distribution"),
        (PROBLEM, lambda s: 1, "shape"),
        (Manufactured(controls=1), lambda s: np.full(len(s), 2.0), "not an action"),
        (Inventory(), lambda s: np.full(len(s), Inventory().domain.actions.n - 1), "feasible"),
    ],
)
def test_a_bad_policy_is_named(problem, policy, message):
    with pytest.raises(da.ProblemError, match=f"The policy .*{message}"):
        evaluate(problem, policy)
