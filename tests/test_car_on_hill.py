"""Car on the hill agrees with an accurate solution of its equation of motion."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import distampi as da

CAR = da.problems.CarOnHill()


def height(p):
    return p**2 + p if p.real < 0 else p / np.sqrt(1 + 5 * p**2)


def slope(p):
    return height(p + 1e-20j).imag / 1e-20


def accurate(state, action):
    """The equation as Ernst et al. print it, for the horizontal speed."""

    def rates(_, state):
        p, v = state
        h1, h2 = slope(p), 2 if p < 0 else -15 * p * (1 + 5 * p**2) ** -2.5
        return v, (8 * action - 4 - 9.81 * h1 - v**2 * h1 * h2) / (1 + h1**2)

    return solve_ivp(rates, (0, 0.1), state, method="DOP853", rtol=1e-11, atol=1e-12).y[:, -1]


def test_a_step_solves_the_equation_of_motion():
    rng = np.random.default_rng(0)
    near_the_join = da.Box([-0.2, -3], [0.2, 3]).sample(60, rng)
    states = np.vstack([CAR.domain.states.sample(60, rng), near_the_join, [[0, 0], [0, -3]]])
    actions = rng.integers(2, size=len(states))
    following, _, _ = CAR.step(states, actions, rng)
    assert (following[:, 0] * states[:, 0] < 0).sum() > 10
    np.testing.assert_allclose(following, list(map(accurate, states, actions)), rtol=0, atol=1e-6)


def test_only_a_slow_arrival_at_the_top_wins():
    states = [[0.95, 1], [0.95, 2.9], [-0.99, -2], [-0.5, 0], [0.5, -2.9]]
    _, rewards, terminated = CAR.step(np.array(states), np.array([1, 1, 0, 1, 0]), None)
    assert rewards.tolist() == [1, -1, -1, 0, -1]
    assert terminated.tolist() == [True, True, True, False, True]
    assert da.check(CAR).repeatable


def test_the_score_is_the_mean_discounted_return_over_the_grid():
    def policy(states):
        return (states[:, 1] > -0.5).astype(int)

    def episode(state):
        for move in range(100):
            state, reward, terminated = CAR.step(state, policy(state), None)
            if terminated[0]:
                return 0.95**move * reward[0]
        return 0

    starts = [np.array([[i / 8, 3 * j / 8]]) for i in range(-8, 9) for j in range(-8, 9)]
    assert CAR.score(policy) == pytest.approx(np.mean(list(map(episode, starts))), abs=1e-12)


@pytest.mark.parametrize(
    ("policy", "message"),
    [(lambda s: np.full(len(s), -4), r"chose -4 in the state \[-1.0, -3.0\]"), (abs, "shape")],
)
def test_the_score_refuses_what_is_not_an_action(policy, message):
    with pytest.raises(da.ProblemError, match=message):
        CAR.score(policy)
