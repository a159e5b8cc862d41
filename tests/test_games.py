"""Matrix games against HiGHS, games that make policy iteration cycle, and exploitability."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose

import distampi as da
import reference
from distampi.assessment import truth
from distampi.bellman import matrix_games
from distampi.bellman.matrix_games import solve_games
from toys import LINE, UNIT, Bandit, flat, literal, solve

SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=7)
#: Few distinct payoffs make ties, repeated rows and dominated columns common.
DEGENERATE = arrays(float, SHAPES, elements=st.integers(-2, 2), fill=st.nothing())
GENERAL = arrays(float, SHAPES, elements=st.floats(-10, 10))
NEARLY_TIED = arrays(
    float, SHAPES, elements=st.sampled_from([0, 1e-13, 1e-9, 0.5, 1 - 1e-10, 1]), fill=st.nothing()
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def check_equilibrium(payoffs, p, q, value):
    slack = 2e-9 * np.ptp(payoffs) + 1e-14 * np.abs(payoffs).max() + 1e-290
    assert min(p.min(), q.min()) >= 0
    assert_allclose([p.sum(), q.sum()], 1)
    assert (payoffs @ q).max() - slack <= value <= (p @ payoffs).min() + slack


@seeded
@given(DEGENERATE | GENERAL | NEARLY_TIED)
def test_the_game_solver_agrees_with_highs(payoffs):
    (p,), (q,), (value,) = solve_games(payoffs[None])
    check_equilibrium(payoffs, p, q, value)
    assert value == pytest.approx(reference.game_value(payoffs), abs=1e-5)


@seeded
@given(DEGENERATE, st.sampled_from([1e-9, 1e12]), st.sampled_from([0, 1000]))
def test_an_equilibrium_survives_any_scale_and_shift(payoffs, scale, shift):
    (p,), (q,), (value,) = solve_games(scale * (payoffs[None] + shift))
    check_equilibrium(payoffs, p, q, value / scale - shift if np.ptp(payoffs) else payoffs[0, 0])


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_mixtures_do_not_depend_on_the_scale(scale):
    games = np.random.default_rng(0).normal(size=(500, 4, 5))
    plain, scaled = solve_games(games), solve_games(scale * games)
    assert_allclose(scaled.rows, plain.rows, atol=1e-9)
    assert_allclose(scaled.columns, plain.columns, atol=1e-9)
    assert_allclose(scaled.value / scale, plain.value, atol=1e-9)


def test_a_game_that_fails_its_gap_is_solved_in_exact_arithmetic(monkeypatch):
    monkeypatch.setattr(matrix_games, "GAP", -1.0)
    games = np.random.default_rng(1).integers(-3, 4, (20, 3, 4)).astype(float)
    for payoffs, *answer in zip(games, *solve_games(games), strict=True):
        check_equilibrium(payoffs, *answer)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [(0, 0, 0), (0, 1, 1)])
def test_payoffs_that_are_not_finite_raise(bad, where):
    games = np.array([[[3.0, 4], [1, 2]]])
    games[where] = bad
    with pytest.raises(da.DivergenceError, match="not finite"):
        solve_games(games)


class Cycling:
    """Its value is 8. With both players frozen, policy iteration alternates between 4 and 12."""

    domain = da.Domain(states=UNIT, actions=da.Joint(2, 2), gamma=0.75)

    def __init__(self, scale):
        self.rewards = scale * np.array([[3.0, 6], [2, 1]])

    def step(self, states, actions, rng):
        a, b = actions.T
        return states, self.rewards[a, b], (a == 0) & (b == 1) & (rng.random(len(a)) > 1 / 3)


@pytest.mark.parametrize("scale", [1, 1e-9, 1e12])
@pytest.mark.parametrize(
    "evaluation", [da.Rollout(steps=1), da.Rollout(steps=20), da.LSTD(), da.BRM()], ids=str
)
@pytest.mark.parametrize("settings", [flat, da.AMPI], ids=["literal", "default"])
def test_the_cycling_game_reaches_its_value(settings, evaluation, scale):
    solution = solve(Cycling(scale), settings(n=8000, iterations=None, evaluation=evaluation))
    assert solution.status == "converged"
    assert_allclose(solution.value(LINE) / scale, 8, rtol=0.04)


def test_both_players_mix():
    solution = solve(Bandit([[3, -1], [-2, 1]]), flat(iterations=30))
    maximiser, minimiser = solution.probabilities(0.5)
    assert_allclose(maximiser, [3 / 7, 4 / 7], atol=1e-6)
    assert_allclose(minimiser, [2 / 7, 5 / 7], atol=1e-6)
    assert solution.value(0.5) == pytest.approx(2 / 7, abs=1e-6)
    for rng in (None, 0):
        assert_allclose(solution.act(np.zeros(20_000), rng).mean(axis=0), [4 / 7, 5 / 7], atol=0.03)


def test_pursuit_reaches_the_answer_computed_on_a_grid():
    problem = da.problems.Pursuit(gamma=0.7)
    kernel = da.Matern(nu=2.5, lengthscale=0.3)
    solution = solve(problem, literal(120, n=40_000, iterations=8, kernel=kernel, ridge=2e-6))
    assert truth.error(problem, solution, n=2000).l2 < 0.03


GAME = [[3, -1, 4], [-2, 1, 0]]


def test_an_equilibrium_cannot_be_exploited():
    solution = solve(Bandit(GAME), flat())
    method = flat(n=40_000, iterations=12)
    found = da.exploitability(Bandit(GAME), solution, method, cluster=da.Local())
    assert_allclose(found, 0, atol=0.12)


def test_exploitability_is_what_the_best_responses_gain():
    # This other game's equilibrium is row 0 against column 2, which pays 4 a step in GAME.
    wrong = solve(Bandit([[5, 5, 1], [0, 0, 0]]), flat())
    found = da.exploitability(Bandit(GAME), wrong, flat(iterations=30), cluster=da.Local())
    assert_allclose(found, [(0, 0), (10, 10), (10, 10)], atol=1e-5)

    wrong = solve(Bandit([[0, 0, 0], [5, 5, 1]]), flat())
    found = da.exploitability(Bandit(GAME), wrong, cluster=da.Local())
    assert_allclose([gain.mean for gain in found], [8, 4, 12], atol=0.1)


def test_exploitability_needs_the_game_that_was_solved():
    solution = solve(Bandit(GAME), flat())
    with pytest.raises(da.SettingsError, match="is for games"):
        da.exploitability(Bandit([1, 2]), solution)
    with pytest.raises(da.SettingsError, match="the game that was solved"):
        da.exploitability(Bandit(np.eye(2)), solution)
