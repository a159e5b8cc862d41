"""The default where Q jumps, rewards are huge or rare, or the box is too small."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi.assessment import truth
from distampi.problems import CarOnHill, Manufactured
from toys import LINE, UNIT, Bandit, Hills, columns_of, log_of, probes, python_blocks, solve


class Tank:
    """Pumping into a nearly full tank is fined. The best policy never does it anyway."""

    domain = da.Domain(UNIT, da.Discrete(2), 0.9)

    def __init__(self, fine):
        self.fine = fine

    def step(self, states, actions, rng):
        level = states[:, 0]
        following = np.clip(0.8 * level + 0.3 * actions + rng.normal(0, 0.02, len(level)), 0, 1)
        rewards = np.minimum(level, 0.5) - 0.15 * actions - self.fine * (actions * level > 0.8)
        return following[:, None], rewards, level < 0


class Pit:
    """Walk from the left of a square to its right, round a pit. The best way takes 24 steps."""

    domain = da.Domain(da.Box([0, 0], [1, 1]), da.Discrete(4), 0.99)
    moves = 0.05 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def initial_states(self, n, rng):
        return rng.uniform([0.1, 0.49], [0.12, 0.51], (n, 2))

    def step(self, states, actions, rng):
        following = np.clip(states + self.moves[actions] + rng.normal(0, 0.005, states.shape), 0, 1)
        fell = np.sum((following - 0.5) ** 2, axis=1) < 0.17**2
        arrived = np.sum((following - [0.95, 0.5]) ** 2, axis=1) < 0.1**2
        return following, -1.0 - 200 * fell, fell | arrived


class Shelf:
    """Lost sales with a lead time of two. The states are whole, and τ says so."""

    domain = da.Domain(da.Box([0, 0], [20, 8]), da.Discrete(9), 0.95)

    def sample_states(self, n, rng):
        return rng.integers(0, [21, 9], (n, 2)).astype(float)

    def step(self, states, actions, rng):
        assert (states == np.rint(states)).all()
        return self.move(states, actions, rng.integers(9, size=len(states)))

    def move(self, states, actions, demand):
        left = states[:, 0] - demand
        stock = np.minimum(np.maximum(left, 0) + states[:, 1], 20)
        return np.column_stack([stock, actions]), -np.maximum(left, -9 * left), left > 99

    def values(self, policy=None):
        """Exactly, for the best policy or for these actions."""
        states, value = np.indices((21, 9)).reshape(2, -1).T, np.zeros(189)
        steps = [[self.move(states, np.full(189, a), d) for d in range(9)] for a in range(9)]
        there = np.array([[s @ [9, 1] for s, _, _ in row] for row in steps])
        paid = np.array([[r for _, r, _ in row] for row in steps])
        for _ in range(300):
            q = (paid + 0.95 * value[there]).mean(axis=1)
            value = q.max(axis=0) if policy is None else q[policy(states), np.arange(189)]
        return value


def earned(problem, policy):
    return da.evaluate_policy(problem, policy, episodes=2048, cluster=da.Local()).value


@pytest.fixture(scope="module")
def round_the_pit():
    return solve(Pit(), da.AMPI(n=12_000))


@pytest.mark.parametrize("logged", [False, True], ids=["simulator", "log"])
@pytest.mark.parametrize("fine", [1e3, 1e6, 1e20])
def test_a_huge_fine_changes_nothing_where_it_is_not_paid(fine, logged):
    free, fined = (
        solve(log_of(Tank(f), 6000) if logged else Tank(f), da.AMPI(n=6000)) for f in (0, fine)
    )
    assert np.mean(fined.act(LINE) == free.act(LINE)) > 0.9
    assert_allclose(fined.value(LINE), free.value(LINE), rtol=0.03)
    assert fined.q([0.9], [1]) < -fine / 2


def test_rewards_near_the_largest_float_are_refused():
    with pytest.raises(da.ProblemError, match=r"Tank pays -1e\+308 .* `feasible`"):
        solve(Tank(1e308), da.AMPI(n=2000))


def test_utilities_that_span_decades_keep_their_sign():
    class Saving:
        domain = da.Domain(da.Box([0.1], [10]), da.Discrete(5), 0.9)

        def step(self, states, actions, rng):
            spent = states[:, 0] * (actions + 1) / 5
            cash = states[:, 0] - spent + np.exp(rng.normal(0, 0.2, len(spent)))
            return np.minimum(cash, 10)[:, None], -(spent**-2) / 2, spent < 0

    solution, states = solve(Saving(), da.AMPI(n=8000)), probes(Saving(), 2000)
    assert solution.value(states).max() < 0
    assert np.median(solution.value(states)) > -5.5  # what spending all of the income earns
    assert solution.value(states).mean() == pytest.approx(earned(Saving(), solution), rel=0.15)


def test_the_policy_goes_round_a_pit_and_knows_what_it_earns(round_the_pit):
    history = round_the_pit.history.to_pydict()
    assert round_the_pit.status == "converged"
    assert earned(Pit(), round_the_pit) > -25  # seeds give -21 to -24; a fall costs 200
    assert round_the_pit.value([0.11, 0.5]) == pytest.approx(earned(Pit(), round_the_pit), abs=2)
    assert list(dict.fromkeys(history["phase"])) == ["warm-up", "whole box", "on-policy"]
    assert history["reason"][history["phase"].index("on-policy")]


def test_its_own_settings_give_as_good_an_answer(round_the_pit):
    again = solve(Pit(), da.AMPI(**round_the_pit.settings))
    assert again.settings == round_the_pit.settings
    assert earned(Pit(), again) > earned(Pit(), round_the_pit) - 1


def test_a_limiter_is_stored_and_the_manuals_formula_applies_it(round_the_pit, tmp_path):
    round_the_pit.save(tmp_path)
    states, actions, reader = probes(Pit(), 2000), np.arange(2000) % 4, {}
    exec(python_blocks("formats.md")[0], reader)
    stored, expected = reader["read"](tmp_path)["q"], round_the_pit.q(states, actions)
    assert_allclose(da.load(tmp_path).q(states, actions), expected)
    assert_allclose(reader["q_values"](stored, states, actions), expected, atol=1e-6)
    assert (
        np.abs(reader["q_values"](stored | {"limiter": None}, states, actions) - expected).max()
        > 10
    )


def test_a_run_that_follows_its_policy_resumes_from_any_iteration(tmp_path):
    # Solved closely, or else rounding would change the states that it follows.
    method = da.AMPI(n=2000, basis=da.Nystrom(centers=12, tolerance=1e-9, precision="float64"))
    problem = Hills(0.9)
    problem.initial_states = lambda n, rng: rng.uniform(0.4, 0.5, (n, 1))

    def interrupt(solution):
        if solution.status == "unfinished":
            raise KeyboardInterrupt

    calm = solve(problem, method)
    assert calm.history["phase"][-1].as_py() == "on-policy"
    for _ in range(calm.history.num_rows - 1):
        with pytest.raises(KeyboardInterrupt):
            solve(problem, method, out=tmp_path, callback=interrupt)
    resumed = solve(problem, method, out=tmp_path)
    assert resumed.history["simulator_steps"] == calm.history["simulator_steps"]
    assert_allclose(resumed.q(LINE), calm.q(LINE), atol=1e-3)


def test_a_uniform_log_leads_round_the_pit():
    assert earned(Pit(), solve(log_of(Pit(), 12_000), da.AMPI(n=12_000))) > -26


@pytest.mark.parametrize("seed", range(2))
def test_a_near_greedy_log_gives_a_policy_as_good_as_its_own(seed):
    def over_the_top(states):  # a fixed rule, so that rounding in a solve cannot change the log
        x, y = states.T
        return np.select([(x < 0.7) & (y < 0.7), (x > 0.85) & (y > 0.55)], [2, 3], 0)

    def behaviour(states, rng):
        strays = rng.random(len(states)) < 0.1
        return np.where(strays, rng.integers(4, size=len(states)), over_the_top(states))

    rng, visited = np.random.default_rng(seed), []
    states = Pit().initial_states(300, rng)
    while len(states):
        visited.append(states)
        states, _, ended = Pit().step(states, behaviour(states, rng), rng)
        states = states[~ended]
    log = log_of(Pit(), behaviour=behaviour, states=np.vstack(visited))
    own = earned(Pit(), lambda at: 0.9 * np.eye(4)[over_the_top(at)] + 0.025)
    assert earned(Pit(), solve(log, da.AMPI(n=log.n))) > own


def test_a_rare_action_is_taken_where_the_log_shows_that_it_is_better():
    def mostly_idle(states, rng):
        return (rng.random(len(states)) < 0.08).astype(int)

    solution = solve(log_of(Tank(0), 10_000, mostly_idle), da.AMPI(n=10_000))
    assert solution.act([0.05, 0.2, 0.7, 0.9]).tolist() == [1, 1, 0, 0]


def test_a_rare_action_is_not_taken_beyond_the_states_in_which_it_was_tried(tmp_path):
    states = np.random.default_rng(1).uniform(0.3, 0.6, (4000, 1))
    log = log_of(Bandit([1, 3]), states=states, behaviour=lambda _, r: r.binomial(1, 0.08, 4000))
    solve(log, da.AMPI(n=4000)).save(tmp_path)
    assert da.load(tmp_path).act([0.1, 0.35, 0.55, 0.9]).tolist() == [0, 1, 1, 0]


def test_narrow_stripes_of_a_logged_rule_are_told_apart():
    def stripes(states, rng=None):
        return (10 * states[:, 0]).astype(int) % 2

    with pytest.warns(UserWarning, match="too few rows"):
        solution = solve(log_of(Bandit([1, 3, 2]), 180, stripes), da.AMPI(n=180))
    states = np.linspace(0, 1, 1000)[:, None]
    assert np.mean(solution.act(states) == stripes(states)) > 0.85


def test_a_few_huge_losses_leave_a_log_unconfirmed_although_the_policy_avoids_their_action():
    table = columns_of(Bandit([1, 1.5, 0], gamma=0.99), 6000)
    table["reward"][np.flatnonzero(table["action"] == 1)[:4]] = -2000
    with pytest.warns(da.AccuracyWarning, match="too noisy"):
        solve(da.read_transitions(table, 0.99), da.AMPI(n=6000))


@pytest.mark.parametrize("logged", [False, True], ids=["simulator", "log"])
@pytest.mark.parametrize(("gamma", "noise", "within"), [(0.99, 0, 0.04), (0.99, 0.5, 0.12)])
def test_an_overshoot_beside_a_cliff_does_not_feed_on_itself(gamma, noise, within, logged):
    problem = Hills(gamma, cliff=0.97, noise=noise)
    states, exact = problem.tabular()
    solution = solve(log_of(problem, 5000) if logged else problem, da.AMPI(n=5000))
    assert np.median(np.abs(solution.q(states) / exact - 1)) < within


def test_limits_follow_the_mean_reward_and_not_the_luckiest():
    table = columns_of(Bandit([1, 1], gamma=0.99), 8000)
    table["reward"] = table["reward"] + np.random.default_rng(1).normal(0, 0.5, 8000)
    solution = solve(da.read_transitions(table, 0.99), da.AMPI(n=8000))
    assert_allclose(solution.policy.limits, 100, rtol=0.15)  # the luckiest would give 300


def test_a_reward_that_ends_the_episode_limits_the_value_once():
    assert solve(CarOnHill(), da.AMPI(n=3000, iterations=2)).policy.limits == pytest.approx(
        (-1, 1), abs=0.05
    )


def test_the_limits_leave_room_for_the_bonus_of_the_step_that_ends():
    bandit, value = Bandit([1, 1, 0], gamma=0.5, ends=[True, True, False]), 0.0
    for _ in range(20):
        value = 0.2 * np.log(np.exp(np.array([1, 1, value / 2]) / 0.2).sum())
    solution = solve(bandit, da.AMPI(n=3000, backup=da.Entropy(temperature=0.2)))
    assert solution.value(0.5) == pytest.approx(value, abs=0.005)


@pytest.mark.parametrize("logged", [False, True], ids=["simulator", "log"])
@pytest.mark.parametrize("size", [300, -300])
def test_a_rare_event_is_not_weighed_away(size, logged):
    class Lottery:
        domain = da.Domain(UNIT, da.Discrete(2), 0.5)

        def step(self, states, actions, rng):
            n = len(states)
            return rng.random((n, 1)), size * (rng.random(n) < 0.005), np.zeros(n, bool)

    solution = solve(log_of(Lottery(), 30_000) if logged else Lottery(), da.AMPI(n=30_000))
    assert solution.q(LINE).mean() == pytest.approx(size / 100, rel=0.25)


def test_stock_is_kept_at_nearly_the_least_cost_and_only_whole_states_are_stepped():
    solution = solve(Shelf(), da.AMPI(n=20_000))
    assert Shelf().values(solution.act).mean() > 1.015 * Shelf().values().mean()


def test_a_box_that_the_paths_leave_fails_the_check(tmp_path):
    class Machine:
        domain = da.Domain(da.Box([0], [2]), da.Discrete(2), 0.6)

        def step(self, states, actions, rng):
            wear = states[:, 0] * (actions == 0)
            return (
                (wear + rng.exponential(2, len(wear)))[:, None],
                -4 * wear - 30 * actions,
                wear < 0,
            )

    for _ in range(2):  # the stored answer warns too
        with pytest.warns(da.AccuracyWarning, match=r"Q claims -\d.* earns -\d.* Widen the box"):
            assert solve(Machine(), da.AMPI(n=4000), out=tmp_path).status == "inaccurate"


def test_no_offset_hides_a_basis_that_is_too_coarse():
    problem = Hills(0.99)
    problem.sample_states = problem.initial_states = UNIT.sample
    flat = {"kernel": da.Gaussian(lengthscale=1e3), "basis": da.Nystrom(centers=1)}
    with pytest.warns(da.AccuracyWarning):
        solution = solve(problem, da.AMPI(n=2000, evaluation=da.Rollout(steps=1), **flat))
    assert solution.value(0.5) == pytest.approx(solution.history["claimed"][-1].as_py(), rel=0.01)
    assert solution.value(0.5) != pytest.approx(earned(problem, solution), rel=0.05)


def test_held_out_rows_belie_a_fit_that_learns_its_own_rows_by_heart():
    log = log_of(Hills(0.99, noise=2), 600)
    kernel = da.Matern(nu=0.5, lengthscale=0.02)
    method = da.AMPI(n=600, kernel=kernel, ridge=1e-9, basis=da.Nystrom(centers=300))
    with pytest.warns(da.AccuracyWarning, match="held-out rows"):
        assert solve(log, method).status == "inaccurate"


def test_slow_mixing_without_noise_reaches_the_exact_answer_from_one_set_of_samples():
    problem = Manufactured(dim=1, gamma=0.99, noise=0, spread=0, inertia=0.9, level=20)
    solution = solve(problem, da.AMPI(n=4000))
    assert solution.history["phase"].to_pylist() == ["warm-up", "warm-up", "whole box"]
    assert truth.error(problem, solution).sup < 0.02
