"""`simulate` and `compare`, against sums that can be done by hand."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distampi as da
from distampi.problems import LostSales, Pursuit, Put, Replacement, Retirement
from toys import UNIT, Bandit, Drift, solve


def first(states):
    return np.zeros(len(states), int)


class Counter:
    """The state counts up by the action, and the episode ends at 3."""

    def __init__(self, names=("count",), **criterion):
        states, actions = (
            da.Box([0], [9], integer=[0], names=names),
            da.Discrete(2, names=["rest", "go"]),
        )
        self.domain = da.Domain(states, actions, **criterion or {"gamma": 0.5})

    def step(self, states, actions, rng):
        following = states + actions[:, None]
        return following, 10 * states[:, 0], following[:, 0] == 3


def test_a_row_is_a_step_and_episodes_stand_together():
    table = da.simulate(Counter(), lambda s: s[:, 0] < 5, episodes=3, steps=2, starts=[2, 0, 7])
    assert table.to_pydict() == {
        "episode": [0, 1, 1, 2, 2],
        "time": [0, 0, 1, 0, 1],
        "count": [2, 0, 1, 7, 7],
        "action": [1, 1, 1, 0, 0],
        "action_name": ["go", "go", "go", "rest", "rest"],
        "reward": [20, 0, 10, 70, 70],
        "next_count": [3, 1, 2, 7, 7],
        "terminated": [True, False, False, False, False],
        "truncated": [False, False, True, False, True],
    }


@pytest.mark.parametrize(
    "problem", [Drift(), Replacement(), Pursuit()], ids=lambda p: type(p).__name__
)
def test_the_rows_chain_and_read_back_as_a_log(problem, tmp_path):
    def random(states):
        return problem.domain.actions.sample(len(states), np.random.default_rng(0))

    table = da.simulate(problem, random, episodes=2500, steps=4, cluster=da.Local(threads=2))
    assert table == da.simulate(
        problem, random, episodes=2500, steps=4, cluster=da.Local(threads=1)
    )
    goes_on = np.diff(table["episode"]) == 0
    assert_array_equal(
        np.array(table["state_0"])[1:][goes_on], np.array(table["next_state_0"])[:-1][goes_on]
    )
    pq.write_table(table, tmp_path / "paths.parquet")
    for log in map(da.read_transitions, (table, tmp_path / "paths.parquet")):
        assert (log.n, log.domain, len(log.starts)) == (table.num_rows, problem.domain, 2500)
    assert da.read_transitions(table, gamma=0.25).domain.gamma == 0.25


@pytest.mark.parametrize("name", ["count", "Reward", "time", "=1+1", "action"])
def test_any_name_reads_back(name):
    table = da.simulate(Counter([name]), lambda s: s[:, 0] < 5, episodes=9, starts=[0, 1])
    log = da.read_transitions(table)
    assert log.reward_bounds == (0, 20)
    assert log.sample.states.max() == 2


def test_a_horizons_last_reward_holds_the_final_value():
    problem = Counter(horizon=2, gamma=0.5)
    problem.final_value = lambda states: 100 * states[:, 0]
    table = da.simulate(problem, lambda states, t: np.full(len(states), t), episodes=1, starts=[4])
    assert table["reward"].to_pylist() == [40, 40 + 0.5 * 500]
    assert da.read_transitions(table).domain.horizon == 2
    assert (
        da.read_transitions(da.simulate(problem, first, episodes=5, steps=1)).domain.horizon is None
    )


def test_a_solution_acts_as_it_does_outside_and_its_names_head_the_columns():
    solution = solve(Retirement(periods=2), da.AMPI(n=1000))
    rows = da.simulate(Retirement(periods=2), solution, episodes=50).to_pandas()
    for t, own in rows.groupby("time"):
        expected = solution.act(own[["wealth", "worker"]].to_numpy(), t=int(t))
        assert_allclose(own[["action_0", "consumption"]], expected)


def test_a_log_of_the_average_reward_takes_a_discount():
    table = da.simulate(LostSales(lead_time=2), lambda s: np.full(len(s), 4), episodes=2)
    assert table.num_rows == 2000
    assert (
        da.read_transitions(table, gamma=0.9).domain.states == LostSales(lead_time=2).domain.states
    )


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"episodes": 0}, da.SettingsError, "episodes must be"),
        ({"steps": 2.5}, da.SettingsError, "steps must be"),
        ({"starts": [[1, 2]]}, da.SettingsError, r"expected \(k, 1\)"),
        ({"starts": [0.5]}, da.SettingsError, "'count'.*integer"),
        ({"starts": [np.nan]}, da.SettingsError, "NaN"),
        ({"episodes": 10**12, "starts": [5]}, da.TooLargeError, "fewer episodes"),
    ],
)
def test_bad_input_is_named(given, error, message):
    with pytest.raises(error, match=message):
        da.simulate(Counter(), first, **{"episodes": 1} | given)


def test_a_solution_of_another_shape_is_refused():
    with pytest.raises(da.SettingsError, match="This solution is for"):
        da.simulate(Drift(), solve(Bandit([0, 1]), da.AMPI(n=100)), episodes=1)


class Windy:
    """Both actions meet the same large noise, and action 1 pays 0.01 more."""

    domain = da.Domain(UNIT, da.Discrete(2), 0.5)

    def step(self, states, actions, rng):
        return states, 0.01 * actions + rng.normal(3, 1, len(states)), actions < 0


def test_common_numbers_leave_only_the_difference():
    found = da.compare(Windy(), {"<b>rest": first, "go": lambda s: 1 - first(s)})
    assert found.difference("go", "<b>rest") == pytest.approx((0.02, 0.02, 0.02), abs=1e-6)
    rest, go = found.table.to_pylist()
    assert rest["low"] < 6 < rest["high"] < rest["low"] + 0.1
    assert go["difference"] == pytest.approx(0.02, abs=1e-6)
    assert rest["average"] == pytest.approx(3, abs=0.02)
    assert rest["q95"] - rest["q05"] == pytest.approx(2 * 1.645 * (4 / 3) ** 0.5, rel=0.05)
    assert "<b>rest" in repr(found)
    assert "<b>" not in found._repr_html_()
    with pytest.raises(da.SettingsError, match="Did you mean 'go'"):
        found.difference("goo", "go")


def test_returns_leave_out_bonuses_and_take_in_final_values():
    soft = solve(Bandit([1, 1]), da.AMPI(n=500, backup=da.Entropy(temperature=1)))
    assert_allclose(da.compare(Bandit([1, 1]), {"soft": soft}).returns["soft"], 2, atol=1e-5)
    european = da.compare(Put(dates=2), {"wait": first}, episodes=40_000).table.to_pylist()[0]
    assert european["low"] - 0.02 < 3.844 < european["high"] + 0.02  # Black and Scholes


def test_policies_must_be_named():
    with pytest.raises(da.SettingsError, match="by name"):
        da.compare(Windy(), [first])


@pytest.mark.ray
def test_actors_give_the_same_rows_and_returns(ray_cluster):
    solution = da.solve(Replacement(), da.AMPI(n=1000), cluster=da.Local())
    here, there = (
        (
            da.simulate(Replacement(), solution, episodes=5000, steps=3, cluster=cluster),
            da.compare(Replacement(), {"ours": solution}, cluster=cluster).table,
        )
        for cluster in (da.Local(), da.Ray())
    )
    assert here == there
