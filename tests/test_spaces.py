"""Whole-number axes, bounds on actions and hybrid actions, and the search for a maximum."""

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad

import distampi as da
from distampi.bellman.quadrature import covering, focus
from distampi.rkhs.features import KernelFeatures
from toys import LINE, UNIT, solve

MIXED = da.Box([0, -1, 2], [1, 2, 5], integer=[1], categorical=[2], names=["x", "count", "kind"])


def test_whole_axes_are_sampled_evenly_with_both_ends():
    rng = np.random.default_rng(0)
    for points in MIXED.sample(8000, rng), MIXED.spread(8000, rng):
        for axis, low in (1, -1), (2, 2):
            values, counts = np.unique(points[:, axis], return_counts=True)
            assert_array_equal(values, low + np.arange(4))
            assert np.ptp(counts) < 200
    moved = MIXED.moved(points, np.full(points.shape, 0.3), rng)
    assert MIXED.fault(moved) is None
    assert_array_equal(moved[:, 2], points[:, 2])
    assert (moved - points)[points[:, 1] < 2, 1].mean() == pytest.approx(0.3, abs=0.03)


def test_any_two_categories_are_equally_far_apart():
    states = np.column_stack([np.zeros((4, 2)), 2 + np.arange(4)])
    matrix = KernelFeatures(MIXED, da.Gaussian(lengthscale=1), states).matrix(states)
    assert_allclose(matrix, np.where(np.eye(4), 1, np.exp(-0.5)))


@pytest.mark.parametrize(
    "domain",
    [
        da.Domain(MIXED, da.Hybrid(da.Discrete(2, names=["a", "b"]), UNIT), horizon=3),
        da.Domain(UNIT, da.Box(0, 9, integer=0), average=True),
    ],
)
def test_a_domain_comes_back_from_its_dump_and_its_repr(domain):
    assert da.Domain(**domain.model_dump(mode="json")) == domain == eval(repr(domain), vars(da))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: da.Box(0, 2.5, integer=0), "ends must be whole"),
        (lambda: da.Box(0, 2, integer=0, periodic=0), "periodic and integer"),
        (lambda: da.Box(0, 2, categorical=1), "categorical lists axes"),
        (lambda: da.Box(0, 5000, categorical=0), "up to 1024 values"),
        (lambda: da.Box([0, 0], [1, 1], names=["x", "x"]), "2 different names"),
        (lambda: da.Hybrid(UNIT, da.Discrete(2)), "Hybrid takes a Discrete"),
        (lambda: da.Domain(UNIT, da.Box(0, 3, categorical=0), 0.5), "Use Discrete or Hybrid"),
    ],
)
def test_a_bad_space_is_refused(make, message):
    with pytest.raises(da.SettingsError, match=message):
        make()


class Drifting:
    domain = da.Domain(MIXED, da.Discrete(2), 0.5)

    def __init__(self, move):
        self.move = move

    def step(self, states, actions, rng):
        assert MIXED.fault(states) is None
        return states + self.move, states[:, 0] * actions, np.zeros(len(states), bool)


def test_a_fraction_on_a_whole_axis_is_refused_and_step_never_sees_one():
    with pytest.raises(da.ProblemError, match=r"\.5 on axis 1 \('count'\), which is integer"):
        solve(Drifting([0, 0.5, 0]), da.AMPI(n=100))
    with pytest.raises(da.ProblemError, match=r"6\.0 on axis 2 .* categorical, from 2 to 5"):
        solve(Drifting([0, 0, 1]), da.AMPI(n=100))
    solution = solve(Drifting(0), da.AMPI(n=2000))
    assert da.diagnose(Drifting(0), solution).error_estimate < 0.05
    with pytest.raises(da.SettingsError, match=r"0\.5 on axis 1"):
        solution.act([0.5, 0.5, 3])


def best(function, box, low, high):
    nodes, scores = focus(
        covering(box, low, high, None), lambda at, rows: function(at.points(), rows), 0, 2
    )
    return nodes.pick(scores.argmax(axis=1))


def test_the_highest_of_several_peaks_is_found_precisely():
    rng = np.random.default_rng(0)
    places = np.array([0.15, 0.5, 0.85]) + rng.uniform(-0.1, 0.1, (500, 3))
    heights = rng.uniform(0, 0.01, (500, 3))

    def peaks(points, rows):
        return np.max(heights[rows, None] - 30 * np.abs(points - places[rows, None]) ** 1.5, axis=2)

    found = best(peaks, UNIT, np.zeros((1, 1)), np.ones((1, 1)))
    assert_allclose(found[:, 0], places[np.arange(500), heights.argmax(axis=1)], atol=1e-5)


def test_a_maximum_at_a_bound_is_the_bound_itself_and_whole_ones_are_exact():
    high, wanted = np.random.default_rng(0).uniform(0.1, 1, (100, 1)), np.arange(41.0)[:, None]
    found = best(lambda points, _: points[..., 0], UNIT, high / 3, high)
    assert (found <= high).all()
    assert_allclose(found, high, rtol=1e-12)
    box, ends = da.Box(0, 40, integer=0), (0 * wanted, 0 * wanted + 40)
    found = best(lambda points, rows: -np.abs(points[..., 0] - wanted[rows] - 0.2), box, *ends)
    assert_array_equal(found, wanted)


class Purchase:
    """One decision: the shop, and an amount up to the cash. Only shop 0 is open to the poor."""

    domain = da.Domain(UNIT, da.Hybrid(da.Discrete(2), UNIT), 0.5)

    def action_bounds(self, states):
        return np.zeros((len(states), 1)), 0.1 + 0.9 * states

    def feasible(self, states):
        return np.column_stack([states[:, 0] > -1, states[:, 0] > 0.28])

    def step(self, states, actions, rng):
        assert (actions[:, 1:] <= self.action_bounds(states)[1]).all()
        assert self.feasible(states)[np.arange(len(states)), actions[:, 0].astype(int)].all()
        return states, pleasure(*actions.T), np.ones(len(states), bool)


def pleasure(shop, amount):
    return np.where(shop, 0.2 - (amount - 0.8) ** 2, -((amount - 0.3) ** 2))


def test_a_hybrid_action_within_bounds():
    actions, limit = solve(Purchase(), da.AMPI(n=8000)).act(LINE), 0.1 + 0.9 * LINE[:, 0]
    shop = (LINE[:, 0] > 0.28) & (pleasure(1, np.minimum(limit, 0.8)) > 0)
    assert_array_equal(actions[:, 0], shop)
    assert_allclose(actions[:, 1], np.minimum(limit, np.where(shop, 0.8, 0.3)), atol=0.01)


@pytest.mark.parametrize("backup", [da.Entropy(temperature=0.1), da.KL(temperature=0.1)])
def test_a_soft_value_sums_over_choices_and_integrates_within_bounds(backup):
    solution = solve(Purchase(), da.AMPI(n=8000, backup=backup))
    for cash, shops in (0.2, [0]), (0.7, [0, 1]):
        limit = 0.1 + 0.9 * cash
        mass = sum(quad(lambda x, k=k: np.exp(10 * pleasure(k, x)), 0, limit)[0] for k in shops)
        mass /= len(shops) * limit if backup.kind == "kl" else 1
        assert solution.value(cash) == pytest.approx(0.1 * np.log(mass), abs=2e-3)
        drawn = solution.act(np.full(500, cash), rng=0)
        assert set(drawn[:, 0]) == set(shops)
        assert drawn[:, 1].max() <= limit


def test_crossed_bounds_are_refused():
    class Crossed(Purchase):
        def action_bounds(self, states):
            return states, 1 - states

    with pytest.raises(da.ProblemError, match="action_bounds leaves no action in the state"):
        solve(Crossed(), da.AMPI(n=100))


def test_a_discrete_environment_has_categories_and_its_exact_values():
    problem = da.from_gymnasium("FrozenLake-v1", gamma=0.9)
    assert problem.domain.states == da.Box(0, 15, categorical=0)
    table, value = gymnasium.make("FrozenLake-v1").unwrapped.P, np.zeros(16)
    for _ in range(200):
        q = [
            [
                sum(p * (r + 0.9 * value[s] * (not end)) for p, s, r, end in moves)
                for moves in row.values()
            ]
            for row in table.values()
        ]
        value = np.max(q, axis=1)
    assert solve(problem, da.AMPI(n=4000)).value(0) == pytest.approx(value[0], rel=0.1)
