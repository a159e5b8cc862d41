"""Finite horizons, the total and the average reward, against exact answers for a small chain."""

import re
from ast import literal_eval

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from specialists.options import put_value

import distampi as da
from distampi.problems import Put
from toys import ROOT, UNIT, solve

STATES = np.arange(6.0)[:, None]
_RNG = np.random.default_rng(4)
MOVES, REWARDS = _RNG.dirichlet(np.full(6, 0.5), (6, 2)), _RNG.normal(size=(6, 2))
FINAL = _RNG.normal(size=6)


class Chain:
    """Six categories. With a horizon the rewards change sign and size with the period."""

    def __init__(self, ending=0.0, **criterion):
        self.domain = da.Domain(da.Box(0, 5, categorical=0), da.Discrete(2), **criterion)
        self.ending = ending

    def step(self, states, actions, rng, t=0):
        here = states[:, 0].astype(int)
        following = (rng.random((len(here), 1)) > MOVES[here, actions].cumsum(axis=1)).sum(axis=1)
        ended = rng.random(len(here)) < self.ending
        return np.minimum(following, 5)[:, None], REWARDS[here, actions] * np.cos(t), ended


class Finite(Chain):
    def final_value(self, states):
        return FINAL[states[:, 0].astype(int)]


def induction(periods, gamma, value=lambda q, t: q.max(axis=1), final=FINAL):
    later, found = final, []
    for t in reversed(range(periods)):
        found.insert(0, REWARDS * np.cos(t) + gamma * MOVES @ later)
        later = value(found[0], t)
    return found


@pytest.mark.parametrize(
    ("backup", "value"),
    [
        (da.Greedy(), lambda q, t: q.max(axis=1)),
        (da.Entropy(temperature=0.5), lambda q, t: 0.5 * logsumexp(2 * q, axis=1)),
        (
            da.KL(temperature=1, reference=lambda s, t: np.tile(softmax([0, t]), (len(s), 1))),
            lambda q, t: logsumexp(q, b=softmax([0, t]), axis=1),
        ),
        (da.Given(reference=lambda s, t: np.full(len(s), t % 2)), lambda q, t: q[:, t % 2]),
    ],
    ids=["greedy", "entropy", "kl", "given"],
)
@pytest.mark.parametrize("gamma", [None, 0.8])
def test_backward_induction(backup, value, gamma):
    solution = solve(Finite(horizon=5, gamma=gamma), da.AMPI(n=12_000, backup=backup))
    assert solution.status == "converged"
    for t, exact in enumerate(induction(5, gamma or 1, value)):
        assert_allclose(solution.q(STATES, t=t), exact, atol=0.03)
        assert_allclose(solution.value(STATES, t=t), value(exact, t), atol=0.03)


def test_a_game_over_a_finite_horizon():
    class Pennies:
        """Matching pennies for the stake t + 1, with a bonus of the state for two heads."""

        domain = da.Domain(UNIT, da.Joint(2, 2), horizon=3)

        def step(self, states, actions, t, rng):
            a, b = actions.T
            return states, (t + 1) * np.where(a == b, 1 + states[:, 0] * a, -1), a < 0

    solution, x = solve(Pennies(), da.AMPI(n=4000)), np.linspace(0, 1, 5)
    assert_allclose(solution.value(x), 6 * x / (4 + x), atol=0.01)
    assert_allclose(solution.probabilities(x, t=1)[0][:, 1], 2 / (4 + x), atol=0.01)


def test_the_mask_follows_the_period_and_is_not_asked_after_the_last(tmp_path):
    class Masked(Finite):
        def feasible(self, states, *, t):
            return np.tile([[True, False], [False, True], [True, True]][t], (len(states), 1))

    problem = Masked(horizon=3)
    exact = induction(3, 1, lambda q, t: q[:, t] if t < 2 else q.max(axis=1))
    solve(problem, da.AMPI(n=12_000)).save(tmp_path)
    solution = da.load(tmp_path, problem=problem)
    assert_allclose(solution.value(STATES), exact[0][:, 0], atol=0.05)
    assert_array_equal(solution.act(STATES, t=1), 1)
    worth = da.evaluate_policy(problem, solution, episodes=40_000)
    assert abs(worth.value - exact[0][:, 0].mean()) < 4 * worth.standard_error + 0.01


def test_a_put_is_priced_and_exercised_as_by_quadrature():
    put = Put(spot=38, volatility=0.3, dates=20)
    solution, price = solve(put, da.AMPI(n=4096)), put_value(put)
    assert solution.history["phase"][-1].as_py() == "on paths"
    assert solution.value(38) == pytest.approx(price, rel=2e-3)
    assert put_value(put, lambda prices, t: solution.act(prices, t=t)) > 0.999 * price


def test_a_finite_horizon_resumes_between_sweeps(tmp_path):
    put, method = Put(dates=6), da.AMPI(n=9000)
    whole = solve(put, method)
    assert solve(put, method, out=tmp_path, callback=lambda _: True).status == "unfinished"
    for _ in range(2):
        again = solve(put, method, out=tmp_path)
        assert again.history.num_rows == whole.history.num_rows > 1
        assert_allclose(again.q([34, 37], t=3), whole.q([34, 37], t=3), atol=0.02)


@pytest.mark.parametrize("t", [-1, 3, 1.0, "0"])
def test_a_period_out_of_range_is_refused(t):
    solution = solve(Finite(horizon=3), da.AMPI(n=500))
    for method in solution.q, solution.value, solution.act, solution.probabilities:
        with pytest.raises(da.SettingsError, match="from 0 to 2"):
            method(STATES, t=t)
    with pytest.raises(da.SettingsError, match="t must be a period"):
        solution.act(STATES)


def test_the_total_reward_until_an_ending():
    exact = np.zeros((6, 2))
    for _ in range(300):
        exact = REWARDS + 0.9 * MOVES @ exact.max(axis=1)
    solution = solve(Chain(0.1, gamma=1), da.AMPI(n=20_000))
    assert solution.status == "converged"
    assert_allclose(solution.q(STATES), exact, atol=0.05)


def test_a_shortest_path_whose_first_policies_never_arrive():
    class Walk:
        domain = da.Domain(da.Box(0, 30, integer=0), da.Discrete(2), gamma=1)

        def step(self, states, actions, rng):
            moves = (2 * actions - 1) * (rng.random(len(states)) < 0.8)
            following = np.maximum(states + moves[:, None], 0)
            return np.minimum(following, 30), -np.ones(len(states)), following[:, 0] > 30

    places = np.arange(31)
    assert_allclose(solve(Walk(), da.AMPI(n=8000)).value(places), (places - 31) / 0.8, atol=0.3)


@pytest.mark.parametrize(
    ("ends", "message"), [(False, "none of .* steps ended"), (True, "total has no limit")]
)
def test_no_discount_needs_episodes_that_end(ends, message):
    class Endless:
        domain = da.Domain(UNIT, da.Discrete(2), gamma=1)

        def step(self, states, actions, rng):
            return states, np.ones(len(states)), (actions == 1) & ends

    with pytest.raises(da.ProblemError, match=message):
        solve(Endless(), da.AMPI(n=1000))


@pytest.mark.parametrize("soft", [False, True])
def test_the_average_reward(soft, tmp_path):
    relative = np.zeros(6)
    for _ in range(500):
        q = REWARDS + MOVES @ relative
        new = logsumexp(q, axis=1) if soft else q.max(axis=1)
        gain, relative = (new - relative).mean(), new - new.mean()
    problem, backup = Chain(average=True), da.Entropy(temperature=1) if soft else None
    solve(problem, da.AMPI(n=12_000, backup=backup)).save(tmp_path)
    solution = da.load(tmp_path)
    assert (solution.status, solution.gain) == ("converged", pytest.approx(gain, abs=0.01))
    assert np.ptp(solution.q(STATES) - q) < 0.03
    if not soft:
        assert da.evaluate_policy(problem, solution, episodes=50).value == pytest.approx(
            gain, abs=0.02
        )


def logged(periods, starts):
    """Whole episodes of random actions, newest rows first."""
    rng, rows = np.random.default_rng(0), []
    states = rng.integers(6, size=(len(starts), 1)).astype(float)
    for t in range(periods):
        actions = rng.integers(2, size=len(states))
        following, rewards, _ = Chain(gamma=1).step(states, actions, rng, t)
        rows.append([states[:, 0], actions, rewards, starts + t, np.arange(len(states))])
        states = following
    columns = np.hstack(rows)[:, ::-1]
    return dict(zip(("grade", "action", "reward", "year", "episode"), columns, strict=True))


READING = {"state": "grade", "time": "year", "categorical": ["grade"], "terminated": False}


@pytest.mark.parametrize("staggered", [0, 1])
def test_a_log_with_a_horizon(staggered, tmp_path):
    rows = logged(4, 2001 + staggered * np.arange(8000) % 7)
    solve(log := da.read_transitions(rows, horizon=4, **READING), da.AMPI()).save(tmp_path)
    solution = da.load(tmp_path)
    assert solution.domain == log.domain == Chain(horizon=4).domain
    for t, exact in enumerate(induction(4, 1, final=np.zeros(6))):
        assert_allclose(solution.q({"grade": STATES[:, 0]}, t=t), exact, atol=0.2)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (0, {"horizon": 5}, "'year' holds 4 different times"),
        (0, {"horizon": 3}, "is period 3 of episode"),
        (0.5, {"horizon": 4}, "column 'grade' holds .*5, but axis 0 is categorical"),
    ],
)
def test_a_log_that_does_not_fit_its_settings(change, settings, message):
    rows = logged(4, np.zeros(50))
    rows["grade"][7] += change
    with pytest.raises(da.LogError, match=message):
        da.read_transitions(rows, **settings, **READING)


SETTINGS = [
    {"literal": True, "iterations": 20},
    {"evaluation": da.Rollout(steps=3)},
    {"evaluation": da.LSTD()},
    {"backup": da.MirrorDescent(temperature=0.1)},
    {"backup": da.Entropy(temperature=0.001)},
]
TABLE = re.findall(
    r"^\| `(\w+)=([\w.]+)`[^|]*((?:\| (?:yes|no) )+)\|$",
    (ROOT / "docs" / "models.md").read_text(encoding="utf-8"),
    re.M,
)


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("row", range(4))
def test_the_table_of_what_goes_together_is_true(row, column):
    """Each "yes" finds the best actions of the first period."""
    name, value, cells = TABLE[row]
    problem = Chain(0.5 * (value == "1"), **{name: literal_eval(value)})
    if value == "0.5":
        problem.known_reward = lambda states, actions: REWARDS[states[:, 0].astype(int), actions]
    method = da.AMPI(n=6000, **SETTINGS[column])
    if cells.split("|")[column + 1].strip() == "no":
        with pytest.raises(da.SettingsError, match=r"Leave|Use"):
            solve(problem, method)
        return
    exact = induction(3, 1, final=np.zeros(6))[0] if name == "horizon" else np.zeros((6, 2))
    for _ in range(100 * (name != "horizon")):
        exact = REWARDS + (1 if name == "average" else 0.5) * MOVES @ exact.max(axis=1)
    gaps = np.diff(solve(problem, method).q(STATES))
    assert_allclose(gaps, np.diff(exact), atol=0.1)


def test_a_function_of_one_state_gets_the_period():
    domain = da.Domain(UNIT, da.Discrete(2), horizon=3)
    problem = da.from_function(lambda s, a, rng, t: (s, a * (t - 0.5), False), domain)
    assert solve(problem, da.AMPI(n=200)).value(0.5) == pytest.approx(2, abs=0.01)


def test_criteria_that_exclude_each_other():
    with pytest.raises(da.SettingsError, match="takes no gamma"):
        Chain(average=True, gamma=0.9)
    with pytest.raises(da.SettingsError, match="final_value"):
        solve(Chain(horizon=2), da.AMPI(n=100, initial_q=1))


def test_a_problem_that_does_not_fit_its_criterion():
    class Timed(Chain):
        def step(self, states, actions, rng, t):
            return super().step(states, actions, rng, t)

    for problem, message in [
        (Timed(gamma=0.9), "takes the period `t`, but the domain has no horizon"),
        (Finite(gamma=0.9), "final_value, but its domain has no horizon"),
        (Chain(0.5, average=True), "no long run"),
    ]:
        with pytest.raises(da.ProblemError, match=message):
            solve(problem, da.AMPI(n=100))
