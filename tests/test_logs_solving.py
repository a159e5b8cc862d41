"""Solving from logged transitions, and choosing only what they support."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import distampi as da
from distampi import cli
from distampi.assessment import truth
from distampi.logs.source import Logged
from distampi.logs.survey import SAMPLE
from distampi.problems import CarOnHill, Manufactured
from toys import ROOT, Bandit, Drift, columns_of, iterates, literal, log_of, probes, solve

SMOOTH = {"dim": 1, "gamma": 0.5, "noise": 0.05, "spread": 0.1, "level": 1}


@pytest.mark.parametrize("evaluation", [None, da.Rollout(steps=1), da.LSTD(), da.BRM()], ids=str)
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ({}, {"basis": da.Nystrom()}),
        ({}, {"basis": da.Grid()}),
        ({"backup": "entropy"}, {"backup": da.Entropy(temperature=0.5)}),
        ({"backup": "kl"}, {"backup": da.KL(temperature=0.5)}),
        ({}, {"backup": da.MirrorDescent(temperature=0.05)}),
        ({"actions": 2, "opponent": 2}, {}),
        ({"controls": 1}, {}),
    ],
    ids=str,
)
def test_a_log_gives_the_exact_answer(shape, settings, evaluation):
    problem = Manufactured(**SMOOTH | shape)
    log = log_of(problem, 6000)
    solution = solve(log, da.AMPI(n=log.n, evaluation=evaluation, **settings))
    error = truth.error(problem, solution, n=1000)
    assert (solution.status, solution.simulator_steps) == ("converged", 0)
    assert error.l2 < 0.03
    assert error.sup < 0.15


@pytest.mark.parametrize("evaluation", [None, da.LSTD(), da.BRM()], ids=str)
def test_terminal_rows_that_pay_one_give_one(evaluation):
    table = columns_of(Drift(), 500) | {"reward": np.ones(500), "terminated": np.ones(500, bool)}
    solution = solve(da.read_transitions(table, 0.95), da.AMPI(n=500, evaluation=evaluation))
    assert_allclose(solution.q(probes(Drift())), 1, atol=1e-6)


def test_every_row_is_used_however_large_n_is():
    solution = solve(log_of(Drift(), 5001), literal(n=10**9, iterations=2))
    assert solution.history["samples"].to_pylist() == [5001, 5001]


def test_a_smaller_n_takes_other_rows_each_time(tmp_path):
    solve(log_of(Drift(), 9000), literal(n=3000, iterations=2), out=tmp_path, keep_rollouts=True)
    first, second = (da.read_transitions(tmp_path / "rollouts" / f"00000{k}") for k in (1, 2))
    assert first.n == second.n == len(set(first.sample.rewards)) == 3000
    assert 800 < len(set(first.sample.rewards) & set(second.sample.rewards)) < 1200


def test_a_smaller_n_stops_at_the_logs_own_noise_and_reports_it():
    log = log_of(Manufactured(dim=1, gamma=0.99), 20_000)
    whole, halves = (solve(log, da.AMPI(n=n)) for n in (log.n, log.n // 2))
    errors = [solution.history["level_error"][-1].as_py() for solution in (whole, halves)]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)
    assert abs(np.mean(halves.q(probes(log)) - whole.q(probes(log)))) < 2 * errors[0]
    assert halves.status == "converged"
    assert halves.history.num_rows < 60


def test_the_parts_of_a_log_share_out_its_episodes_and_know_their_own():
    log = da.read_transitions(da.simulate(Drift(), lambda s: s[:, 0] > 0, episodes=400))
    parts = [Logged(log).without(k, 3, seed=1) for k in range(3)]
    held = [part.left_out(log.n) for part in parts]
    assert_array_equal(
        np.sort(np.vstack([h.states for h in held])[:, 0]), np.sort(log.sample[0][:, 0])
    )
    for part, rows in zip(parts, held, strict=True):
        own = part.recurring(log.n).states
        assert len(own) == part.rows == log.n - rows.n
        off_corners = np.abs(rows.next_states[:, 0]) < 2  # which many episodes reach
        inner = rows.next_states[(rows.discounts > 0) & off_corners].sum(axis=1)
        assert np.isin(inner, own.sum(axis=1)).mean() < 0.02  # random rows would give 2/3
    # Here a part has as many rows as the log's sample, but they are other rows.
    assert Logged(log_of(Bandit([0]), 2 * SAMPLE)).without(0, 2, seed=1).recurring(10**9) is None


def test_a_long_log_climbs_the_ladder():
    problem = Manufactured(dim=1, gamma=0.9, level=5)
    solution = solve(log_of(problem, 600_000), da.AMPI(n=600_000))
    samples = solution.history["samples"].to_pylist()
    assert samples[0] < 10_000
    assert samples[-1] == 600_000
    assert samples.count(600_000) < 8
    assert truth.error(problem, solution).sup < 0.06


def test_rollouts_of_several_steps_are_refused():
    with pytest.raises(da.SettingsError, match="LSTD or BRM"):
        solve(log_of(Drift(), 100), da.AMPI(n=100, evaluation=da.Rollout(steps=2)))


def test_what_needs_a_simulator_says_so():
    log = log_of(Drift(), 300)
    with pytest.raises(da.ProblemError, match="evaluate_policy"):
        da.diagnose(log, solve(log))
    with pytest.raises(da.SettingsError, match="read_transitions"):
        da.solve("log.csv", da.AMPI(n=100))


def test_a_solution_from_a_log_is_diagnosed_in_a_simulator():
    problem = Manufactured(**SMOOTH)
    solution = solve(da.read_transitions(columns_of(problem, 4000), 0.5), da.AMPI(n=4000))
    found = da.diagnose(problem, solution, samples=50_000, cluster=da.Local())
    assert truth.error(problem, solution).sup < found.error_bound < 1


@pytest.mark.parametrize("basis", [da.Nystrom(centers=probes(Drift(), 20)), da.Grid(cells=8)])
def test_kept_rollouts_give_the_fit_that_they_came_from(basis, tmp_path):
    method = literal(iterations=3, basis=basis.replace(tolerance=1e-7), ridge=1e-5)
    *_, before, after = iterates(Drift(), method, out=tmp_path, keep_rollouts=True)
    log = da.read_transitions(tmp_path / "rollouts" / "000003")
    again = solve(log, method.replace(iterations=1, initial_q=before))
    assert_allclose(again.q(probes(Drift())), after.q(probes(Drift())), atol=1e-7)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_sample_is_not_tied_to_the_seed_that_made_the_log(seed):
    states = log_of(Manufactured(dim=1), 20_000, seed=seed).sample.states
    assert states[:2000].mean() == pytest.approx(0.5, abs=0.03)


def test_centres_follow_the_data():
    rng = np.random.default_rng(0)
    along = rng.random(3000)
    states = np.column_stack([along, along + 0.01 * rng.standard_normal(3000)])
    log = log_of(Manufactured(dim=2), states=np.clip(states, 0, 1))
    centers = solve(log, literal(30)).policy.q.features.centers
    assert np.abs(centers[:, 0] - centers[:, 1]).max() < 0.06
    assert np.diff(np.sort(centers[:, 0])).max() < 0.1


class Toll:
    """Every action costs, and more so far out. A guess that shrinks to the mean looks good."""

    def __init__(self, actions):
        self.domain = da.Domain(states=da.Box([-1, -1], [1, 1]), actions=actions, gamma=0.7)

    def step(self, states, actions, rng):
        size = actions.reshape(len(states), -1).sum(axis=1)
        cost = 1 + 5 * np.square(states).sum(axis=1) + 0.1 * rng.standard_normal(len(states))
        return rng.uniform(-1, 1, states.shape), size - cost, np.zeros(len(states), bool)


@pytest.mark.parametrize(
    "method", [da.AMPI(n=3000), literal(iterations=4)], ids=["default", "literal"]
)
def test_an_action_that_was_never_logged_is_never_chosen(method):
    log = log_of(Toll(da.Discrete(4)), 3000, lambda states, rng: rng.choice([0, 2, 3], len(states)))
    with pytest.warns(UserWarning, match=r"actions \[1\]"):
        solution = solve(log, method)
    states = probes(log, 500)
    assert (solution.act(states) != 1).all()
    assert_array_equal(solution.value(states), solution.q(states)[:, [0, 2, 3]].max(axis=1))
    assert da.coverage(log).actions.tolist() == [1, 0, 1, 1]


PATTERNS = {
    "half": lambda s: s[:, 0] > 0.2,
    "chessboard": lambda s: s[:, 0] * s[:, 1] > 0,
    "slant": lambda s: s[:, 0] + s[:, 1] > 0,
    "disc": lambda s: np.square(s).sum(axis=1) < 0.3,
}


def patchy(pattern):
    """Action 1 is the better one, but it was tried only inside the pattern."""
    return log_of(
        Toll(da.Discrete(2)), 12_000, lambda s, rng: pattern(s) * rng.integers(2, size=len(s))
    )


@pytest.mark.parametrize("backup", [None, da.Entropy(temperature=0.1)], ids=str)
@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_an_action_is_chosen_only_near_where_it_was_tried(pattern, backup):
    log = patchy(pattern)
    states = probes(log, 2000)
    shifts = [(x, y) for x in (-0.2, 0, 0.2) for y in (-0.2, 0, 0.2)]
    near = np.array([pattern(states + shift) for shift in shifts])
    probs = solve(log, da.AMPI(n=log.n, backup=backup)).probabilities(states)[:, 1]
    assert not probs[~near.any(axis=0)].any()
    assert probs[near.all(axis=0)].mean() > 0.85
    assert da.coverage(log).actions[1] == pytest.approx(pattern(states).mean(), abs=0.1)


def test_a_slanted_boundary_is_found_in_many_dimensions():
    problem = Manufactured(dim=8, actions=2)
    log = log_of(problem, 5000, lambda states, rng: (states.sum(axis=1) > 4).astype(int))
    states = probes(log, 2000)
    chosen = solve(log, literal(n=log.n)).act(states)
    assert np.mean(chosen == (states.sum(axis=1) > 4)) > 0.97


def test_heavy_tails_that_are_not_rescaled_are_pointed_out():
    table = columns_of(Drift(), 1000)
    table["state_1"] = np.random.default_rng(0).lognormal(0, 3, 1000)
    with pytest.warns(UserWarning, match=r"axes \[1\].*logarithms"):
        solve(da.read_transitions(table, 0.8, rescale=False))


@pytest.mark.filterwarnings("ignore:.*too few rows")
@pytest.mark.parametrize(
    ("allowed", "played"),
    [([True, False, True], 0), ([False, False, True], 2)],
    ids=["with support", "without"],
)
def test_a_logs_solution_plays_only_what_a_simulator_allows(allowed, played, tmp_path):
    class Masked(Bandit):
        def feasible(self, states):
            return np.tile(allowed, (len(states), 1))

    rewards = [-3, -1, -5]  # the last is never logged, and the guess at it is the highest Q
    log = log_of(Bandit(rewards, ends=True), 2000, lambda s, rng: rng.integers(2, size=len(s)))
    solution, problem = solve(log), Masked(rewards, ends=True)
    found = da.diagnose(problem, solution, samples=10_000, cluster=da.Local())
    assert found.policy_return == pytest.approx(rewards[played], abs=1e-4)
    assert da.evaluate_policy(problem, solution, cluster=da.Local()).value == rewards[played]
    solution.save(tmp_path)
    assert da.load(tmp_path, problem=problem).act(0.5) == played


def test_a_rare_action_counts_if_the_log_has_enough_of_it():
    def exploring(share):
        return lambda states, rng: (rng.random(len(states)) < share).astype(int)

    plenty, few = (log_of(Toll(da.Discrete(2)), 20_000, exploring(p)) for p in (0.05, 0.001))
    assert da.coverage(plenty).actions.tolist() == [1, 1]
    assert da.coverage(few).actions.tolist() == [1, 0]


@pytest.mark.parametrize("backup", [None, da.KL(temperature=0.2)], ids=str)
def test_continuous_actions_stay_where_the_log_has_been(backup):
    def behaviour(states, rng):
        return (states[:, :1] > 0) - rng.random((len(states), 1))

    log = log_of(Toll(da.Box([-1], [1])), 6000, behaviour)
    solution, states = solve(log, da.AMPI(n=log.n, backup=backup)), probes(log, 300)
    actions = solution.act(states)[:, 0]
    assert_allclose(actions[states[:, 0] < -0.1], 0, atol=0.1)
    assert_allclose(actions[states[:, 0] > 0.1], 1, atol=0.1)


def test_the_players_of_a_game_keep_to_the_pairs_that_were_logged():
    def behaviour(states, rng):
        return np.column_stack([rng.integers(2, size=len(states)), rng.integers(1, 3, len(states))])

    log = log_of(Toll(da.Joint(3, 3)), 6000, behaviour)
    solution, states = solve(log, da.AMPI(n=log.n)), probes(log)
    first, second = solution.probabilities(states)
    assert not first[:, 2].any()
    assert not second[:, 0].any()
    assert min(first[:, 1].mean(), second[:, 1].mean()) > 0.85
    assert_allclose(solution.value(states), solution.q(states)[:, 1, 1], atol=0.3)


def test_coverage_shows_next_states_beyond_the_log():
    states = np.random.default_rng(0).uniform([-1, -1], [0, 1], (4000, 2))
    found = da.coverage(log_of(Toll(da.Discrete(2)), states=states))
    assert found.next_states == pytest.approx(0.53, abs=0.05)


def test_a_saved_policy_keeps_to_the_support_without_the_log(tmp_path):
    log = patchy(PATTERNS["slant"])
    solution, states = solve(log, literal(40, n=log.n, iterations=2)), probes(log, 500)
    solution.save(tmp_path)
    assert_array_equal(da.load(tmp_path).act(states), solution.act(states))
    assert (solution.act(states) != solution.q(states).argmax(axis=1)).any()


def test_a_solution_in_format_2_still_opens():
    folder = ROOT / "tests" / "data" / "format-2"
    expected, solution = json.loads((folder / "expected.json").read_text()), da.load(folder)
    assert solution.act(expected["states"]).tolist() == expected["actions"]
    assert_allclose(solution.value(expected["states"]), expected["value"], atol=1e-9)


def test_a_run_resumes_only_from_the_same_log(tmp_path):
    table, method = columns_of(Drift(), 2000), literal(iterations=2)
    first = solve(da.read_transitions(table, 0.8), method, out=tmp_path)
    again = solve(da.read_transitions(table, 0.8), method, out=tmp_path)
    assert again.history == first.history
    table["reward"][1234] += 1e-3
    with pytest.raises(da.StorageError):
        solve(da.read_transitions(table, 0.8), method, out=tmp_path)


def test_car_on_the_hill_from_random_transitions():
    problem = CarOnHill()
    solution = solve(log_of(problem, 10_000), da.AMPI(n=10_000))
    assert problem.score(solution.act) > 0.28


def test_the_command_line_solves_and_evaluates_a_log(tmp_path):
    table = columns_of(
        Toll(da.Discrete(2)), 3000, lambda s, rng: (s[:, 0] > 0) * rng.integers(2, size=len(s))
    )
    table["action"] = np.array(["wait", "go"])[table["action"]]
    pq.write_table(pa.table(table), tmp_path / "log.parquet")
    config, out = tmp_path / "run.toml", str(tmp_path / "run")
    config.write_text(
        '[problem]\nkind = "log"\npath = "log.parquet"\ngamma = 0.7\n'
        '[method]\nn = 3000\n[cluster]\nkind = "local"\n'
    )
    solved = CliRunner().invoke(cli.app, ["solve", str(config), "--out", out])
    assert "action 'go'  has support near 5" in solved.stdout
    lines = CliRunner().invoke(cli.app, ["evaluate", str(config), out]).stdout.splitlines()
    assert float(lines[0].split()[1]) == pytest.approx((0.5 - 1 - 10 / 3) / 0.3, abs=0.6)


def test_actors_read_their_own_shards(ray_cluster, tmp_path):
    pq.write_table(pa.table(columns_of(Drift(), 20_000)), tmp_path / "log.parquet", 4096)
    log, method = (
        da.read_transitions(tmp_path / "log.parquet", 0.8),
        literal(n=20_000, iterations=2),
    )
    here, there = (solve(log, method, cluster=where) for where in (da.Local(), da.Ray(workers=2)))
    assert_allclose(there.q(probes(log)), here.q(probes(log)), atol=1e-6)
