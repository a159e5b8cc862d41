"""`diagnose`, on solutions whose residual and error are known."""

from dataclasses import replace

import numpy as np
import pytest

import distampi as da
from distampi import truth
from distampi.problems import Inventory, Manufactured, Replacement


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
    assert found.policy_loss_bound == 2 * found.error_bound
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
    assert error / 4 < found.error_estimate < 3 * error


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
