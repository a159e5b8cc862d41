"""`diagnose`, on solutions whose residual and error are known."""

from dataclasses import replace

import numpy as np
import pytest
from specialists import options

import distampi as da
from distampi.assessment import truth
from distampi.problems import Inventory, LostSales, Manufactured, Put, Replacement
from toys import UNIT, Bandit, solve


class Stay:
    """Nothing moves, and one action pays 1. So TQ − Q is known for any Q, and V* = 2."""

    domain = da.Domain(states=da.Box([0, 0], [1, 1]), actions=da.Discrete(2), gamma=0.5)

    def __init__(self, spike=0.0, noise=0.3):
        self.spike, self.noise = spike, noise

    def step(self, states, actions, rng):
        corner = np.exp(-np.abs(states - [1, 0]).sum(axis=1) / 0.003) * (actions == 0)
        rewards = actions + self.spike * corner + self.noise * rng.standard_normal(len(states))
        return states, rewards, np.zeros(len(states), bool)


def shifted(solution, amount):
    q = solution.policy.q
    policy = replace(solution.policy, q=replace(q, offset=q.offset + amount), limits=None)
    return replace(solution, policy=policy)


def test_a_narrow_peak_in_a_corner_is_found_and_measured():
    found = da.diagnose(Stay(spike=0.7), da.solve(Stay(noise=0), da.AMPI(n=5000)))
    assert abs(found.residual - 0.7) < 4 * found.residual_error + 0.01
    assert 0 < found.residual_error < 0.02
    assert found.residual_state == pytest.approx([1, 0], abs=1e-3)
    assert found.residual_action == 0
    assert found.error_bound == pytest.approx(1.4, rel=0.1)
    assert found.policy_loss_bound == pytest.approx(2, rel=0.05)  # all that the rewards allow
    assert found.return_interval[0] < 2 < found.return_interval[1]


def test_an_error_in_the_level_is_seen_in_full():
    problem = Manufactured(dim=1, gamma=0.95)
    found = da.diagnose(problem, shifted(da.solve(problem, da.AMPI(n=50_000)), 5.0))
    assert found.residual == pytest.approx(0.25, abs=0.08)
    assert found.error_estimate == pytest.approx(5, rel=0.1)
    assert found.error_bound > 5


@pytest.mark.parametrize(
    ("problem", "settings"),
    [
        (Inventory(), {}),
        (Manufactured(dim=2), {"literal": True, "iterations": 60}),
        (Manufactured(dim=1, opponent=2, gamma=0.7), {}),
        (Manufactured(dim=1, controls=1, gamma=0.7), {}),
        (Manufactured(dim=1, gamma=0.7), {"backup": da.MirrorDescent(temperature=0.1)}),
        (Manufactured(dim=1, gamma=0.7, backup="entropy"), {"backup": da.Entropy(temperature=0.5)}),
        (Manufactured(dim=1, gamma=0.7, backup="kl"), {"backup": da.KL(temperature=0.5)}),
    ],
)
def test_the_bound_covers_the_error_and_the_estimate_is_near_it(problem, settings):
    solution = da.solve(problem, da.AMPI(n=8000, quasi_random=False, **settings))
    error, found = truth.error(problem, solution).sup, da.diagnose(problem, solution)
    assert error < found.error_bound < 4 * error / (1 - problem.domain.gamma)
    assert error / 3 < found.error_estimate < 3 * error


def test_the_return_is_that_of_the_closed_form():
    found = da.diagnose(Replacement(), da.solve(Replacement(), da.AMPI(n=50_000)), seed=1)
    low, high = found.return_interval
    assert abs(found.policy_return + 18.664969) < high - low < 1


def test_coverage_shows_where_tau_draws_nothing():
    class Half(Stay):
        def sample_states(self, n, rng):
            return rng.random((n, 2)) * [0.5, 1]

        def initial_states(self, n, rng):
            return rng.random((n, 2))

    found = da.diagnose(Half(), da.solve(Half(), da.AMPI(n=3000)), samples=100_000)
    assert found.coverage == pytest.approx(0.52, abs=0.08)


def misled(problem, truth, **settings):
    """A solution of `problem`, which is to be diagnosed in another with the same domain."""
    return da.diagnose(truth, solve(problem, da.AMPI(n=2000, **settings)))


def test_a_wrong_action_is_named_with_what_it_loses():
    found = misled(Bandit([1, 0.9]), Bandit([1, 1.25]))
    assert (found.policy_return, found.claimed_value) == pytest.approx((2, 2), abs=0.01)
    assert (found.policy_loss_estimate, found.upper_bound) == pytest.approx((0.5, 2.5), abs=0.01)
    worst = found.mistakes[0]
    assert (worst.action, worst.better, worst.gain) == (0, 1, pytest.approx(0.25, abs=0.01))
    assert "1 gains 0.25 over 0" in repr(found)


def test_luck_is_not_taken_for_a_loss():
    class Tied(Stay):
        def step(self, states, actions, rng):  # no common numbers can cancel this noise
            luck = rng.standard_t(30, (len(states), 2))[np.arange(len(states)), actions]
            return states, 1 + luck, np.zeros(len(states), bool)

    found = da.diagnose(Tied(), solve(Tied(), da.AMPI(n=2000)))
    assert found.policy_loss_estimate < 0.05  # the best of two noisy means would seem to gain 0.15
    assert found.upper_bound > 2


def test_a_soft_policy_loses_its_divergence_from_the_best_one():
    found = misled(Bandit([0, 0]), Bandit([0, 1]), backup=da.Entropy(temperature=1))
    best, even = np.log(1 + np.e), 0.5 + np.log(2)
    assert found.policy_return == pytest.approx(2 * even, abs=0.03)
    assert found.policy_loss_estimate == pytest.approx(2 * (best - even), rel=0.05)
    assert found.upper_bound >= 2 * best - 1e-3


def test_in_a_game_the_loss_is_the_mean_of_what_the_two_best_replies_gain():
    found = misled(Bandit([[1, 0], [0, 1]]), Bandit([[2, 0], [0, 1]]))
    assert found.policy_loss_estimate == pytest.approx(2 * 0.25, rel=0.1)
    assert found.upper_bound >= 2 * 2 / 3


def test_a_continuous_action_that_is_off_is_seen():
    class Aim:
        domain = da.Domain(UNIT, UNIT, 0.5)

        def __init__(self, target):
            self.target = target

        def step(self, states, actions, rng):
            return states, -np.square(actions[:, 0] - self.target), states[:, 0] < 0

    assert 0.7 * 0.045 < misled(Aim(0.4), Aim(0.55)).policy_loss_estimate < 1.1 * 0.045


def test_a_policy_that_never_arrives_is_told_from_one_that_does():
    class Corridor:
        domain = da.Domain(UNIT, da.Discrete(2), 0.95)

        def __init__(self, forwards):
            self.forwards = forwards

        def initial_states(self, n, rng):
            return np.full((n, 1), 0.5)

        def step(self, states, actions, rng):
            following = np.clip(
                states + np.where(actions == self.forwards, 0.1, -0.1)[:, None], 0, 1
            )
            return following, 1.0 * (following[:, 0] > 0.95), following[:, 0] > 0.95

    good, failed = (misled(Corridor(1), Corridor(forwards)) for forwards in (1, 0))
    assert good.policy_loss_estimate < 0.01
    assert 0.95**4 / 3 < failed.policy_loss_estimate <= failed.upper_bound <= 1 + 1e-9


def test_the_corners_of_a_custom_law_are_probed():
    class Bell(Stay):
        def sample_states(self, n, rng):
            return rng.beta(3, 3, (n, 2))

        def step(self, states, actions, rng):
            following, rewards, ended = Stay(noise=0).step(states, actions, rng)
            return following, rewards + self.spike * (states.sum(axis=1) > 1.82), ended

    assert misled(Bell(), Bell(spike=0.7)).residual == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("n", [300, 8000])
def test_an_options_price_comes_as_an_interval(n):
    put = Put(dates=10)
    solution = solve(put, da.AMPI(n=n))
    found = da.diagnose(put, solution, samples=1_000_000)
    worth = options.put_value(put, lambda prices, t: solution.act(prices, t=t))
    low, high = found.return_interval
    assert abs(found.policy_return - worth) < high - low + 1e-9
    assert low < options.put_value(put) < found.upper_bound < low * (1.003 if n > 300 else 1.2)


def test_the_dual_serves_a_stopping_problem_without_a_horizon():
    class Offers:
        """Take a uniform offer, or wait for the next. The best rule takes those over γ·E V."""

        domain = da.Domain(UNIT, da.Discrete(2), 0.9)

        def step(self, states, actions, rng):
            return rng.random(states.shape), actions * states[:, 0], actions == 1

    exact = (1 - np.sqrt(1 - 0.81)) / 0.81
    found = da.diagnose(Offers(), solve(Offers(), da.AMPI(n=4000)), samples=500_000)
    assert exact - 0.005 < found.return_interval[0] < exact < found.upper_bound < exact + 0.005


def test_the_average_reward_is_bounded_step_by_step():
    found = da.diagnose(LostSales(lead_time=2), solve(LostSales(lead_time=2), da.AMPI(n=3000)))
    assert found.policy_return == pytest.approx(-4.395, rel=0.02)
    assert -4.395 < found.upper_bound < 0
    assert found.policy_loss_estimate < 0.1
    assert "none" in found.facts()["error bound"]


def test_a_total_reward_is_bounded_by_the_chance_of_ending():
    both = [Bandit(rewards, gamma=1, ends=[True, True]) for rewards in ([1, 0], [1, 3])]
    found = misled(*both)
    assert (found.policy_loss_estimate, found.upper_bound) == pytest.approx((2, 3), abs=0.01)


def test_a_solution_of_another_problem_is_refused():
    solution = da.solve(Stay(), da.AMPI(n=1000, iterations=1))
    with pytest.raises(da.SettingsError, match="This solution is for"):
        da.diagnose(Replacement(), solution)


@pytest.mark.ray
def test_actors_give_the_same_diagnosis_as_threads(ray_cluster):
    problem = Manufactured(dim=1, gamma=0.7)
    solution = da.solve(problem, da.AMPI(n=5000), cluster=da.Local())
    here, there = (da.diagnose(problem, solution, cluster=c) for c in (da.Local(), da.Ray()))
    assert there.error_bound == pytest.approx(here.error_bound, rel=1e-6)
    assert there.policy_return == pytest.approx(here.policy_return, rel=1e-9)
