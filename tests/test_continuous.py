"""Boxes of actions: values against closed forms, and actions from the continuum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import i0e

import distampi as da
from distampi.assessment import truth
from distampi.problems import Growth, Manufactured
from toys import LINE, UNIT, literal, solve


class Aim:
    """One step, which pays −4·‖a − target(s)‖²."""

    def __init__(self, axes=1):
        self.domain = da.Domain(states=UNIT, actions=da.Box([0] * axes, [2] * axes), gamma=0.5)

    def target(self, states):
        return 0.7 + states * [0.5, -0.2][: self.domain.actions.dim]

    def step(self, states, actions, rng):
        rewards = -4 * np.sum((actions - self.target(states)) ** 2, axis=1)
        return states, rewards, np.ones(len(states), bool)


class Compass:
    """One step, which pays the cosine of the angle to a heading near the seam at ±π."""

    domain = da.Domain(states=UNIT, actions=da.Box(-np.pi, np.pi, periodic=[0]), gamma=0.5)

    def heading(self, states):
        return np.pi + 0.6 * (states - 0.5)

    def step(self, states, actions, rng):
        return states, np.cos(actions - self.heading(states))[:, 0], np.ones(len(states), bool)


def smooth(**settings):
    return literal(8, kernel=da.Gaussian(lengthscale=0.7), ridge=1e-13, **settings)


@pytest.mark.parametrize("axes", [1, 2])
def test_greedy_actions_come_from_the_continuum(axes):
    solution = solve(Aim(axes), smooth())
    assert_allclose(solution.act(LINE), Aim(axes).target(LINE), atol=5e-3)
    assert_allclose(solution.value(LINE), 0, atol=5e-3)


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("eta", [1e-6, 1e-2, 1.0, 1e6])
@pytest.mark.parametrize("kind", [da.Entropy, da.KL])
def test_soft_values_are_integrals_in_the_actions_own_units(kind, eta, axes):
    solution = solve(Aim(axes), smooth(backup=kind(temperature=eta)))
    law = stats.norm(Aim(axes).target(LINE), np.sqrt(eta / 8))
    mass = (law.cdf(2) - law.cdf(0)) * np.sqrt(np.pi * eta / 4) / (2 if kind is da.KL else 1)
    assert_allclose(solution.value(LINE), eta * np.log(mass).sum(axis=1), rtol=0, atol=5e-3)


@pytest.mark.parametrize("eta", [1e-3, 1.0])
def test_soft_actions_follow_the_boltzmann_density(eta):
    solution = solve(Aim(), smooth(backup=da.Entropy(temperature=eta)))
    drawn = solution.act(np.full(4000, 0.6), np.random.default_rng(0))[:, 0]
    spread = np.sqrt(eta / 8)
    law = stats.truncnorm(-1 / spread, 1 / spread, 1.0, spread)
    assert len(np.unique(drawn)) == 4000
    assert stats.kstest(drawn, law.cdf).statistic < 0.04
    assert solution.act(0.6) == pytest.approx(1.0, abs=0.15 * spread + 5e-3)


def test_a_reference_density_pulls_the_policy_towards_it():
    prior = stats.norm(1.2, 0.15)
    backup = da.KL(temperature=0.5, reference=lambda states, actions: prior.pdf(actions[:, 0]))
    solution = solve(Aim(), smooth(backup=backup))
    overlap = stats.norm(1.2, np.hypot(0.15, 0.25)).pdf(Aim().target(LINE)[:, 0])
    assert_allclose(solution.value(LINE), 0.5 * np.log(overlap * np.sqrt(np.pi / 8)), atol=5e-3)


def test_a_periodic_action_finds_its_best_across_the_seam():
    actions = solve(Compass(), smooth()).act(LINE)
    assert (np.abs(actions) <= np.pi).all()
    assert_allclose(np.exp(1j * actions), np.exp(1j * Compass().heading(LINE)), atol=5e-3)


@pytest.mark.parametrize("eta", [1e-4, 1e-2, 0.3, 10.0])
def test_a_periodic_action_integrates_across_the_seam(eta):
    solution = solve(Compass(), smooth(backup=da.Entropy(temperature=eta)))
    assert_allclose(solution.value(LINE), 1 + eta * np.log(2 * np.pi * i0e(1 / eta)), atol=2e-3)
    assert (np.abs(solution.act(LINE, 0)) <= np.pi).all()


@pytest.mark.parametrize("evaluation", [da.Rollout(steps=2), da.LSTD()], ids=str)
def test_two_controls_reach_the_soft_fixed_point(evaluation):
    problem = Manufactured(dim=1, controls=2, backup="entropy", gamma=0.4, noise=0, spread=0)
    backup = da.Entropy(temperature=0.5)
    method = literal(8, n=4000, iterations=4, backup=backup, evaluation=evaluation)
    solution = solve(problem, method.replace(kernel=da.Gaussian(lengthscale=0.6)))
    assert truth.error(problem, solution, n=1000).l2 < 0.06


def test_a_given_q_over_continuous_actions_starts_the_run():
    problem = Manufactured(dim=1, controls=1, level=5, noise=0, spread=0)
    solution = solve(problem, literal(initial_q=problem.optimal_q, ridge=1e-10))
    assert truth.error(problem, solution, n=1000).sup < 0.03


def test_growth_finds_the_closed_form_saving_rate():
    problem = Growth()
    solution = solve(problem, literal(20, n=16_000, iterations=4, evaluation=da.LSTD(), ridge=1e-9))
    states = problem.domain.states.from_unit(LINE[2:-2].copy())
    assert_allclose(solution.act(states), 0.36 * 0.95, atol=0.03)
    assert_allclose(solution.value(states), problem.optimal_value(states), rtol=0.01)


def test_continuous_actions_have_no_table_of_values():
    solution = solve(Aim(), smooth())
    with pytest.raises(da.SettingsError, match=r"q\(states, actions\)"):
        solution.q(LINE)
    with pytest.raises(da.SettingsError, match="Draw them with act"):
        solution.probabilities(LINE)
