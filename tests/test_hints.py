"""Known rewards, features and afterstates: under each backup and evaluation, and in files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from specialists import economics, operations

import distampi as da
from distampi import problems
from toys import kept, solve

STOCK, ORDERS = np.arange(13.0)[:, None], np.arange(4)
DEMAND = np.array([0.2, 0.4, 0.3, 0.1])


class Shop:
    """Order up to 3, pay a price that jumps about with the order, and sell."""

    domain = da.Domain(da.Box(0, 12, integer=0), da.Discrete(4), 0.8)

    def __init__(self, *hints):
        for name in hints:
            setattr(self, name, getattr(self, f"_{name}"))

    def _known_reward(self, states, actions):
        return -np.array([0, 2.0, 1.5, 4])[actions] - 0.3 * (states[:, 0] % 2)

    def _features(self, states):
        return np.sqrt(states)

    def _afterstate(self, states, actions):
        return np.minimum(states + actions[:, None], 12)

    def step(self, states, actions, rng):
        stock = self._afterstate(states, actions)
        sold = np.minimum(stock[:, 0], rng.choice(4, len(stock), p=DEMAND))
        rewards = 2 * sold + self._known_reward(states, actions)
        return stock - sold[:, None], rewards, np.zeros(len(stock), bool)


def exact(value=lambda q: q.max(axis=1)):
    pairs = STOCK.repeat(4, axis=0), np.tile(ORDERS, 13)
    stock, q = Shop()._afterstate(*pairs).astype(int), np.zeros((13, 4))
    sold = np.minimum(stock, ORDERS)
    for _ in range(200):
        rest = (2 * sold + 0.8 * value(q)[stock - sold]) @ DEMAND
        q = (Shop()._known_reward(*pairs) + rest).reshape(13, 4)
    return q


ALL = "known_reward", "afterstate"


@pytest.mark.parametrize("hints", [("known_reward",), ("features",), ALL], ids=" and ".join)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"evaluation": da.Rollout(steps=3)},
        {"evaluation": da.LSTD()},
        {"evaluation": da.BRM()},
        {"backup": da.MirrorDescent(temperature=0.3)},
        {"literal": True, "iterations": 40, "kernel": da.Matern(nu=0.5), "n": 40_000},
    ],
    ids=["default", "rollouts", "lstd", "brm", "mirror descent", "literal"],
)
def test_hints_leave_the_answer_as_it_is(hints, settings):
    solution = solve(Shop(*hints), da.AMPI(**{"n": 8000} | settings))
    assert_allclose(solution.q(STOCK), exact(), atol=0.4 if settings else 0.03)


@pytest.mark.parametrize("evaluation", [None, da.LSTD()])
def test_an_afterstate_under_a_soft_backup(evaluation):
    method = da.AMPI(n=8000, backup=da.Entropy(temperature=1), evaluation=evaluation)
    soft = exact(lambda q: logsumexp(q, axis=1))
    assert_allclose(solve(Shop(*ALL), method).q(STOCK), soft, atol=0.15)


def test_with_an_afterstate_one_function_serves_all_actions_and_rollouts_keep_their_own(tmp_path):
    solution = solve(Shop(*ALL), da.AMPI(n=2000), out=tmp_path, keep_rollouts=True)
    assert len(solution.policy.q.weights) == 1
    rows = kept(tmp_path)
    assert set(rows["actions"]) == {0, 1, 2, 3}
    assert_allclose(rows["targets"] - rows["rewards"], -0.8 * 0.3 * (rows["next_states"][:, 0] % 2))
    assert da.diagnose(Shop(*ALL), solution).error_estimate < 0.3


def test_an_afterstate_that_loses_what_matters_is_named():
    class Forgetful(Shop):
        def initial_states(self, n, rng):
            return np.zeros((n, 1))

        def sample_states(self, n, rng):
            return self.domain.states.sample(n, rng)

        def _afterstate(self, states, actions):
            return np.minimum(states + actions[:, None], 12)

        def afterstate(self, states, actions):
            return actions[:, None] * 1.0

    with pytest.warns(da.AccuracyWarning, match="Forgetful.afterstate may lose"):
        assert solve(Forgetful("known_reward"), da.AMPI(n=2000)).status == "inaccurate"


def test_loading_says_which_functions_are_needed(tmp_path):
    (solution := solve(Shop(*ALL), da.AMPI(n=1000))).save(tmp_path)
    bare = da.load(tmp_path)
    assert bare.needs == list(ALL)
    with pytest.raises(da.SettingsError, match=r"`known_reward` and `afterstate`.*problem=\.\.\."):
        bare.act(STOCK)
    with pytest.raises(da.SettingsError, match=r"needs Shop\.afterstate"):
        da.load(tmp_path, problem=Shop("known_reward"))
    assert_allclose(da.load(tmp_path, problem=Shop(*ALL)).q(STOCK), solution.q(STOCK))


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("known_reward", lambda s, a: s, r"known_reward returned rewards of shape \(61, 1\)"),
        ("features", lambda s: s[:, 0], r"features returned points of shape \(61,\)"),
        ("afterstate", lambda s, a: s.T, r"afterstate returned points of shape \(1, 61\)"),
        ("features", lambda s: s + np.nan, "features returned NaN"),
        ("action_bounds", lambda s: (s, s), "action_bounds needs a Box"),
    ],
)
def test_a_hint_of_the_wrong_shape_is_refused(name, function, message):
    setattr(problem := Shop(), name, function)
    with pytest.raises(da.ProblemError, match=message):
        solve(problem, da.AMPI(n=100))


@pytest.mark.parametrize(
    "problem",
    [problems.LostSales(), problems.Perishables(life=3, lead_time=2)],
    ids=lambda problem: problem.kind,
)
def test_the_catalogues_known_rewards_are_the_means(problem):
    rng = np.random.default_rng(0)
    states, actions = problem.domain.states.sample(8, rng) // 2, rng.integers(8, size=8)
    paid = problem.step(states.repeat(50_000, axis=0), actions.repeat(50_000), rng)[1]
    assert_allclose(paid.reshape(8, -1).mean(axis=1), problem.known_reward(states, actions), 0.02)


def test_the_specialists_give_the_published_figures():
    assert operations.lost_sales_cost(problems.LostSales(lead_time=2)) == pytest.approx(
        4.395, abs=1e-3
    )
    assert operations.hydro_cost(problems.HydroThermal(), nodes=201) == pytest.approx(
        119.167, abs=1e-3
    )
    assert economics.retirement_value(problems.Retirement(), 1.0) == pytest.approx(7.514054)


def test_lost_sales_come_near_their_least_cost():
    problem = problems.LostSales(lead_time=2, penalty=7)
    solution, best = solve(problem, da.AMPI(n=6000)), operations.lost_sales_cost(problem)
    assert (
        operations.lost_sales_cost(problem, solution.act(operations.every_state(problem)))
        < 1.004 * best
    )
    assert solution.gain == pytest.approx(-best, rel=0.01)


def test_retirement_has_the_enumerated_value_and_is_final():
    problem = problems.Retirement(wage=15, periods=4)
    solution, wealth = solve(problem, da.AMPI(n=8000)), np.array([1.0, 12, 30, 70])
    best = [economics.retirement_value(problem, each) for each in wealth]
    assert_allclose(solution.value(np.column_stack([wealth, np.ones(4)])), best, atol=0.02)
    assert_allclose(solution.act([8, 0], t=0), [0, 8 / np.sum(0.98 ** np.arange(4))], atol=0.05)


def test_saving_follows_the_endogenous_grid():
    problem = problems.Saving(gamma=0.9, aversion=3)
    states = problem.domain.states.sample(500, np.random.default_rng(0))
    ours = solve(problem, da.AMPI(n=4096)).act(states)[:, 0]
    assert np.abs(ours / economics.endogenous_grid(problem)(states) - 1).mean() < 0.01
