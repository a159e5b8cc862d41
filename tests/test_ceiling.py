"""Cliffs in Q, and the ceiling that keeps a fit's overshoot from feeding on itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi.data.simulated import Simulated
from distampi.logs.source import Logged
from distampi.tuning.sketch import Sketcher
from toys import Hills, log_of, probes, solve


class Walk:
    """Each action adds its row of `strides`, and `pays` gives the rewards."""

    def __init__(self, strides, pays, gamma, periodic=()):
        self.strides, self.pays = np.array(strides), pays
        count, dim = self.strides.shape
        self.domain = da.Domain(da.Box([0] * dim, [1] * dim, periodic), da.Discrete(count), gamma)

    def step(self, states, actions, rng):
        following = self.domain.states.to_unit(states + self.strides[actions])
        return following, self.pays(states), np.zeros(len(states), bool)


def ceiling_of(problem, bonus=0.0, highest=-np.inf, seed=0):
    return Sketcher(Simulated(problem), 10_000, seed).ceiling(bonus, highest)


@pytest.mark.parametrize("noise", [0, 0.5])
def test_it_lies_just_above_the_value(noise):
    problem = Hills(0.99, cliff=0.97, noise=noise)
    states, exact = problem.tabular()
    room = ceiling_of(problem)(states) - exact.max(axis=1)
    assert -4 * noise - 1e-3 < room.min()
    assert room.max() < 1.5 + 10 * noise


@pytest.mark.parametrize("seed", range(8))
def test_moves_far_shorter_than_a_region_still_lead_to_the_goal(seed):
    problem = Walk([[1e-5], [-1e-5], [0]], lambda s: s[:, 0], 0.99999)
    # Walking right from zero takes one horizon.
    assert ceiling_of(problem, seed=seed)(np.zeros((1, 1))) > (1 - np.exp(-1)) * 1e5


def test_a_slow_axis_is_crossed_beside_a_fast_one():
    problem = Walk([[0.1, 1e-4], [-0.1, 1e-4]], lambda s: 1.0 * (s[:, 1] > 0.9), 0.9999)
    assert ceiling_of(problem)(np.array([[0.5, 0]])) > np.exp(-0.9) * 1e4


def test_an_action_that_is_rarely_logged_counts_in_every_region():
    class Paid(Walk):
        def step(self, states, actions, rng):
            return super().step(states, actions, rng)[0], 1.0 * actions, np.zeros(len(states), bool)

    problem = Paid([[0.01], [0]], lambda s: 0, 0.9)
    log = log_of(problem, 5000, lambda states, rng: (rng.random(len(states)) < 0.05).astype(int))
    assert Sketcher(Logged(log), log.n, seed=0).ceiling(0, 1)(probes(problem, 500)).min() > 9.9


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


class Lottery(Walk):
    """Its first action also has a 2% chance of a `prize`. The second ends the episode."""

    def __init__(self, prize):
        super().__init__([[0.01], [-0.3]], lambda s: s[:, 0] - 2, 0.99)
        self.prize = prize

    def step(self, states, actions, rng):
        following, rewards, _ = super().step(states, actions, rng)
        lucky = (rng.random(len(states)) < 0.02) & (actions == 0)
        following[lucky & (self.prize == "move")] = 1
        ended = (actions == 1) | (lucky & (self.prize == "ending"))
        return following, np.where(actions == 1, -500 * (1 - states[:, 0]), rewards), ended


@pytest.mark.parametrize(("prize", "flat"), [(None, False), ("move", True), ("ending", True)])
def test_it_is_flat_where_a_region_may_lack_the_luck_that_counts(prize, flat):
    heights = ceiling_of(Lottery(prize))(probes(Lottery(prize)))
    assert (np.ptp(heights) == 0) == flat


def test_there_is_none_once_a_reward_shows_that_the_sample_lacks_a_prize():
    assert ceiling_of(Hills(0.9), highest=5) is None


def test_a_problem_without_cliffs_is_not_held_down():
    class Searching(Walk):
        """Each try costs 1, and one in ten finds it. Giving up costs 30."""

        def step(self, states, actions, rng):
            following = super().step(states, actions, rng)[0]
            found = rng.random(len(states)) < 0.1
            return following, np.where(actions == 1, -30.0, -1), found | (actions == 1)

    problem = Searching([[-1e-3], [0.5]], lambda s: 0, 0.99)
    values = solve(problem, da.AMPI(n=20_000)).value(probes(problem))
    assert values.mean() == pytest.approx(-1 / (1 - 0.99 * 0.9), rel=0.1)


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
