"""Cliffs in Q, and the ceiling that keeps a fit's overshoot from feeding on itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi.data.simulated import Simulated
from distampi.tuning.sketch import Sketcher
from toys import Hills, log_of, probes, solve


class Walk:
    """Each action adds its row of `strides`. `pays` gives the rewards, and `ends` the endings."""

    def __init__(self, strides, pays, gamma, ends=lambda following, rng: False, periodic=()):
        self.strides, self.pays, self.ends = np.array(strides), pays, ends
        count, dim = self.strides.shape
        self.domain = da.Domain(da.Box([0] * dim, [1] * dim, periodic), da.Discrete(count), gamma)

    def step(self, states, actions, rng):
        following = self.domain.states.to_unit(states + self.strides[actions])
        ended = np.broadcast_to(self.ends(following, rng), len(states))
        return following, self.pays(states), ended


def ceiling_of(problem, bonus=0.0, highest=-np.inf):
    return Sketcher(Simulated(problem), 10_000, seed=0).ceiling(bonus, highest)


@pytest.mark.parametrize("noise", [0, 0.5])
def test_it_lies_just_above_the_value(noise):
    problem = Hills(0.99, cliff=0.97, noise=noise)
    states, exact = problem.tabular()
    room = ceiling_of(problem)(states) - exact.max(axis=1)
    assert -4 * noise - 1e-3 < room.min()
    assert room.max() < 1.5 + 10 * noise


def test_moves_far_shorter_than_a_region_still_lead_to_the_goal():
    problem = Walk([[1e-5], [-1e-5]], lambda s: s[:, 0], 0.99999)
    # Walking right from zero takes one horizon.
    assert ceiling_of(problem)(np.zeros((1, 1))) > (1 - np.exp(-1)) * 1e5


def test_a_peak_between_the_samples_is_not_cut_off():
    strides = 0.05 * np.vstack([np.zeros(4), np.eye(4), -np.eye(4)])
    problem = Walk(strides, lambda s: -np.sum((s - 0.4) ** 2, axis=1), 0.99)
    assert ceiling_of(problem)(np.full((1, 4), 0.4)) >= 0


def test_an_axis_of_two_values_keeps_them_apart():
    class Regimes(Walk):
        def sample_states(self, n, rng):
            return np.column_stack([rng.random(n), rng.random(n) < 0.51])

    problem = Regimes([[0.05, 0], [-0.05, 0]], lambda s: s[:, 1], 0.9)
    states = problem.sample_states(200, np.random.default_rng(1))
    assert_allclose(ceiling_of(problem)(states), 10 * states[:, 1], atol=0.02)


def test_a_bonus_is_paid_at_every_step_round_a_circle():
    problem = Walk([[0.1], [-0.1]], lambda s: np.ones(len(s)), 0.9, periodic=[0])
    assert_allclose(ceiling_of(problem, bonus=0.5)(probes(problem)), 15)


def test_there_is_none_where_a_sample_may_lack_the_luck_that_counts():
    class Lottery(Walk):
        def step(self, states, actions, rng):
            following, rewards, ended = super().step(states, actions, rng)
            return np.where(rng.random((len(states), 1)) < 0.02, 1, following), rewards, ended

    walk = [[0.01], [-0.01]], lambda s: s[:, 0] - 2, 0.99
    assert ceiling_of(Walk(*walk)) is not None
    assert ceiling_of(Walk(*walk), highest=5) is None
    assert ceiling_of(Lottery(*walk)) is None
    assert ceiling_of(Walk(*walk, ends=lambda s, rng: rng.random(len(s)) < 0.02)) is None


class Trap(Hills):
    """Past the cliff nothing ends, but each step costs 1 for ever."""

    def step(self, states, actions, rng):
        following, rewards, _ = super().step(states, actions, rng)
        caught = states[:, 0] > self.cliff
        rewards[caught] = rng.normal(-1, self.noise, caught.sum())
        return np.where(caught[:, None], 1, following), rewards, np.zeros(len(states), bool)


@pytest.mark.parametrize("logged", [False, True], ids=["simulator", "log"])
@pytest.mark.parametrize(
    ("kind", "gamma", "noise", "within"),
    [
        (Hills, 0.99, 0, 0.04),
        (Hills, 0.99, 0.5, 0.1),
        (Hills, 0.999, 0, 0.1),
        (Trap, 0.99, 0, 0.04),
        (Trap, 0.99, 0.5, 0.15),
    ],
)
def test_an_overshoot_beside_a_cliff_does_not_feed_on_itself(kind, gamma, noise, within, logged):
    problem = kind(gamma, cliff=0.97, noise=noise)
    states, exact = problem.tabular()
    solution = solve(log_of(problem, 5000) if logged else problem, da.AMPI(n=5000))
    errors = np.abs(solution.q(states) / exact - 1)
    assert np.median(errors) < within
    assert errors.max() < 0.25  # the fit still rings near the cliff
