"""The default on problems without noise: replayed samples, longer rollouts, and a focus."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi import truth
from distampi.data.replay import Design, Guide, Replayed
from distampi.data.simulated import Simulated
from distampi.problems import CarOnHill, Manufactured
from distampi.schemes.contest import Contest, Goal
from toys import Bandit, Hills, literal, probes, solve


class Counted:
    def __init__(self, inner):
        self.inner, self.domain, self.steps = inner, inner.domain, 0

    def initial_states(self, n, rng):
        return self.inner.initial_states(n, rng)

    def step(self, states, actions, rng):
        self.steps += len(states)
        return self.inner.step(states, actions, rng)


class FromTheValley(CarOnHill):
    def initial_states(self, n, rng):
        return rng.uniform([-0.6, -0.2], [-0.4, 0.2], (n, 2))


class Slide:
    """Step 0.02 left or right, and pay for being right of zero. Left is best, for ever."""

    domain = da.Domain(states=da.Box([0], [1]), actions=da.Discrete(2), gamma=0.95)

    def step(self, states, actions, rng):
        following = np.clip(states + 0.04 * actions[:, None] - 0.02, 0, 1)
        return following, -following[:, 0], np.zeros(len(states), bool)

    def optimal_q(self, states):
        t = np.arange(60)
        first = np.clip(states + np.array([-0.02, 0.02]), 0, 1)
        return -np.maximum(first[..., None] - 0.02 * t, 0) @ self.domain.gamma**t


class Swing:
    """A weak pendulum that never ends. Upright and at rest, it pays nothing more."""

    domain = da.Domain(da.Box([-np.pi, -8], [np.pi, 8], periodic=[0]), da.Discrete(3), 0.98)

    def step(self, states, actions, rng):
        angle, speed = states.T
        cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2
        speed = np.clip(speed + 0.05 * (15 * np.sin(angle) + 6 * (actions - 1)), -8, 8)
        return np.column_stack([angle + 0.05 * speed, speed]), -cost, np.zeros(len(cost), bool)


@pytest.fixture(scope="module")
def hill():
    problem = Counted(FromTheValley())
    da.check(problem)
    checking, problem.steps = problem.steps, 0
    solution = solve(problem, da.AMPI(n=6000), cluster=da.Local(threads=1))
    return solution, problem.steps - checking


def test_a_deterministic_problem_is_simulated_about_once():
    solution = solve(Slide(), da.AMPI(n=20_000))
    assert solution.status == "converged"
    assert solution.history.num_rows > 3
    assert solution.simulator_steps < 2 * 20_000
    assert truth.error(Slide(), solution).sup < 0.02


def test_a_rare_reward_does_not_pass_for_determinism():
    class Lucky(Slide):
        def step(self, states, actions, rng):
            following, rewards, ended = super().step(states, actions, rng)
            return following, rewards + 10 * (rng.random(len(states)) < 3e-4), ended

    solution = solve(Lucky(), da.AMPI(n=20_000))
    assert min(solution.history["simulator_steps"].to_pylist()) > 0


def test_slow_mixing_without_noise_reaches_the_exact_answer():
    problem = Manufactured(dim=1, gamma=0.99, noise=0, spread=0, inertia=0.9, level=20)
    solution = solve(problem, da.AMPI(n=4000))
    assert solution.status == "converged"
    assert truth.error(problem, solution).sup < 0.02


def test_car_on_the_hill_is_solved_and_every_step_is_counted(hill):
    solution, steps = hill
    assert da.evaluate_policy(FromTheValley(), solution, cluster=da.Local()).value > 0.33
    assert solution.simulator_steps == steps
    assert solution.history["simulator_steps"].to_pylist().count(0) > solution.history.num_rows / 2


def test_a_reward_that_ends_the_episode_limits_the_value_once(hill):
    assert hill[0].policy.limits == (-1, 1)


def test_the_limits_leave_room_for_the_bonus_of_the_step_that_ends():
    bandit, value = Bandit([1, 1, 0], gamma=0.5, ends=[True, True, False]), 0.0
    for _ in range(20):
        value = 0.2 * np.log(np.exp(np.array([1, 1, value / 2]) / 0.2).sum())
    solution = solve(bandit, da.AMPI(n=3000, backup=da.Entropy(temperature=0.2)))
    assert solution.value(0.5) == pytest.approx(value, abs=0.005)


def test_a_replayed_rollout_has_m_steps_and_is_simulated_once():
    source, policy = Simulated(Bandit([0, 1], gamma=0.5)), solve(Bandit([0, 1])).policy
    replayed = Replayed(source, Design(seed=0, turn=0, n=10), Guide(policy, 0), exact=True)
    for iteration, spent in enumerate([30, 0]):
        draw = replayed.draw(0, iteration, 10, da.Rollout(steps=3).labelling(policy))
        batch, tally = draw.load(source, 0)
        # This policy takes action 1, and its value is 1.
        assert_allclose(batch.targets, batch.actions + 1 / 2 + 1 / 4 + 1 / 8, atol=1e-3)
        assert tally.steps == spent


def test_it_resumes_from_any_iteration(tmp_path):
    # Solved closely, or else rounding would change the states that the focus follows.
    method = da.AMPI(n=3000, basis=da.Nystrom(tolerance=1e-7, precision="float64"))

    def interrupt(solution):
        if solution.status == "unfinished" and solution.history.num_rows % 13 == 0:
            raise KeyboardInterrupt

    for _ in range(100):
        try:
            resumed = solve(FromTheValley(), method, out=tmp_path, callback=interrupt)
            break
        except KeyboardInterrupt:
            pass
    states = probes(CarOnHill(), 500)
    assert resumed.status == "converged"
    assert_allclose(resumed.q(states), solve(FromTheValley(), method).q(states), atol=1e-3)


def test_the_level_is_right_where_no_episode_ends():
    problem = Swing()
    solution = solve(problem, da.AMPI(n=12_000))
    states = probes(problem, 200)
    predicted, returns = solution.value(states), 0
    for t in range(400):
        states, rewards, _ = problem.step(states, solution.act(states), None)
        returns += 0.98**t * rewards
    assert np.median(np.abs(np.sin(states[:, 0] / 2))) < 0.05
    assert_allclose(predicted.mean(), returns.mean(), rtol=0.05)


def entered(*means, noise=1.0, ceiling=1e9, flat=False, origin=0.0):
    """Which entry leads, and after how many the contest ends."""
    contest, rng = Contest(), np.random.default_rng(0)
    for entry, mean in enumerate(means, 1):
        returns = mean + noise * rng.standard_normal(400)
        if not contest.enter(entry, literal(), True, returns, Goal(ceiling, flat, origin)):
            break
    return contest.q, entry


def test_a_focus_must_earn_its_place_by_returns():
    assert entered(10, 9, 8, 9, 20) == (1, 4)
    assert entered(10, 11, 12, 13, 11, 12, 20) == (4, 6)
    assert entered(1010, 1011, 1012, 1013, 1011, 1012, origin=1000) == (4, 6)
    assert entered(100, 100, 200) == (1, 2)
    assert entered(9.95, 9.96, 9, 9, 9, 10, 9, noise=0, ceiling=10, flat=True) == (6, 6)
    assert entered(10, 20, noise=0, ceiling=10) == (1, 1)


def test_a_long_horizon_finds_the_far_hill():
    states, exact = Hills(0.999).tabular()
    solution = solve(Hills(0.999), da.AMPI(n=4000))
    assert solution.status == "converged"
    assert_allclose(solution.q(states), exact, atol=0.3)
