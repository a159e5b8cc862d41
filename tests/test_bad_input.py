"""Each fault gives one error that names its cause."""

import re

import numpy as np
import pytest

import distampi as da
from distampi.system import machine
from toys import UNIT, Bandit, Drift, literal, solve

ACTION_BOX = da.Domain(states=UNIT, actions=UNIT, gamma=0.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        *[
            (lambda g=g: da.Domain(UNIT, da.Discrete(2), g), "gamma must be above 0")
            for g in (0, -0.5, 1.5)
        ],
        (lambda: da.Domain(UNIT, da.Discrete(2), np.nan), "gamma should be a finite number"),
        (lambda: da.Domain(UNIT, da.Discrete(2)), "Domain needs the setting 'gamma'"),
        (
            lambda: da.Domain(UNIT, 3, 0.9),
            "Domain.actions should be one of Discrete, Joint, Hybrid, Box",
        ),
        (lambda: da.Domain(UNIT, da.Discrete(2), 0.9, (1, 0)), "reward_range is (low, high)"),
        (lambda: da.Box([0, 3], [1, 3]), "Box is empty on axis 1"),
        (lambda: da.Box([0, 0], [1]), "one low and one high per axis"),
        (lambda: da.Box([], []), "one low and one high per axis"),
        (lambda: da.Box([0], [np.inf]), "Box.high should be a finite number"),
        (lambda: da.Box([0], [1], periodic=[1]), "periodic lists axes, from 0 to 0"),
        (lambda: da.Box([0, 0], [1, 1], periodic=True), "one flag for each of the 2"),
        (lambda: da.Discrete(0), "Discrete.n should be greater than 0"),
        (lambda: da.AMPI(n=100, iteratons=3), "no setting 'iteratons'. Did you mean 'iterations'?"),
        (lambda: da.AMPI(literal=True), "so it needs `n`"),
        (lambda: da.AMPI(1000), "AMPI takes keywords, as in AMPI(n=1000)"),
        (lambda: da.Entropy(0.1), "Entropy takes keywords, as in Entropy(temperature=0.1)"),
        (lambda: da.AMPI(n=100, ridge=0), "AMPI.ridge should be greater than 0"),
        (lambda: da.AMPI(n=100, backup=da.Greedy), "AMPI.backup got the class Greedy"),
        (lambda: da.AMPI(n=100, backup="greedy"), "AMPI.backup should be one of Greedy, Minimax"),
        (lambda: da.AMPI(n=9, kernel={"kind": "matern", "mu": 1}), "Matern has no setting 'mu'"),
        (lambda: da.AMPI(n=9, ridge={"kind": "paper", "c": 1}), "PaperRidge has no setting 'c'"),
        (lambda: da.Matern(length_scale=1), "Did you mean 'lengthscale'?"),
        (lambda: da.Matern(lengthscale=[1, -1]), "lengthscale should be greater than 0"),
        (lambda: da.Rollout(steps=0), "Rollout.steps should be greater than or equal to 1"),
        (lambda: da.Nystrom(centers=np.zeros(5)), "a count or an (M, d) array"),
        *[
            (lambda b=b, t=t: b(temperature=t), "temperature should be greater than 0")
            for b in (da.Entropy, da.KL, da.MirrorDescent)
            for t in (0, -1)
        ],
        (lambda: da.KL(temperature=1, reference="nowhere:rho"), "Cannot import 'nowhere:rho'"),
        (lambda: da.problems.Inventory(gamma=2), "gamma must lie strictly between"),
        (lambda: da.AMPI(n=100).replace(n=-1), "AMPI.n should be greater"),
        (lambda: solve(Drift(), "fast"), "method must be da.AMPI"),
        (lambda: solve(Drift(), seed=-1), "seed must be a whole number"),
        (lambda: solve(Drift(), cluster=4), "cluster must be"),
        (lambda: solve(Drift(), keep_rollouts=True), "keep_rollouts needs `out`"),
        (lambda: solve(Drift(), literal([[0.0]])), "shape (1, 1), expected (M, 2)"),
        (lambda: solve(Drift(), literal(kernel=da.Matern(nu=1))), "nu must be 0.5, 1.5 or 2.5"),
        (lambda: solve(Drift(), literal(kernel=da.Matern(lengthscale=[1] * 3))), "has 3 entries"),
    ],
)
def test_a_bad_setting(build, message):
    with pytest.raises(da.SettingsError, match=re.escape(message)):
        build()


def faulty(**methods):
    return type("Faulty", (Drift,), {k: staticmethod(v) for k, v in methods.items()})()


def spoiled(change):
    return faulty(step=lambda *arguments: change(*Drift().step(*arguments)))


def everywhere(row):
    return lambda states: np.tile(row, (len(states), 1))


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Drift, "Pass an instance: Drift()"),
        (object(), "object has no `domain`"),
        (faulty(step=None), "no method step(states, actions, rng)"),
        (spoiled(lambda s, r, t: (s, r)), "returned 2 values"),
        (spoiled(lambda s, r, t: None), "returned NoneType"),
        (spoiled(lambda s, r, t: (s[:, 0], r, t)), "next_states of shape (61,), expected (61, 2)"),
        (spoiled(lambda s, r, t: (s.T, r, t)), "next_states of shape (2, 61)"),
        (spoiled(lambda s, r, t: (s, r[:, None], t)), "rewards of shape (61, 1), expected (61,)"),
        (spoiled(lambda s, r, t: (s, r, False)), "terminated of shape (), expected (61,)"),
        (spoiled(lambda s, r, t: (s, t, r)), "terminated with values other than True and False"),
        (spoiled(lambda s, r, t: (s * np.nan, r, t)), "NaN or infinity in next_states"),
        (spoiled(lambda s, r, t: (s, r - np.inf, t)), "NaN or infinity in rewards"),
        (spoiled(lambda s, r, t: (s, ["a"] * len(r), t)), "rewards that are not numbers"),
        (spoiled(lambda s, r, t: (s, r + 1j, t)), "rewards that are not numbers"),
        (faulty(sample_states=lambda n, rng: rng.random(n)), "sample_states returned states of"),
        (faulty(sample_states=lambda n, rng: rng.random((n, 2))), "most of its states outside"),
        (faulty(initial_states=lambda n, rng: [0, 20]), "initial_states returned states of"),
        (faulty(feasible=everywhere([True, True])), "a mask of shape (61, 2), expected (61, 3)"),
        (faulty(feasible=lambda s: s[:, [0, 0, 0]] < 1), "allows no action in the state [1."),
    ],
)
def test_a_bad_problem(problem, message):
    for run in (da.check, solve):
        with pytest.raises(da.ProblemError, match=re.escape(message)):
            run(problem)


def test_a_rare_nan_is_caught_during_the_run_with_its_state():
    def step(states, actions, rng):
        return states, np.where(states[:, 0] > 1.995, np.nan, 0), np.zeros(len(states), bool)

    assert da.check(faulty(step=step)).repeatable
    with pytest.raises(da.ProblemError, match=r"rewards: nan for the state \[1\.99"):
        solve(faulty(step=step), literal(n=10_000))


def unsimulated(**members):
    def step(*_):
        raise AssertionError("a refusal must come before any simulation")

    problem = faulty(step=step)
    vars(problem).update(members)
    return problem


@pytest.mark.parametrize(
    ("problem", "reference", "message"),
    [
        (unsimulated(), [0.5, 0.5, 0.5], "not a distribution: it sums to 1.5"),
        (unsimulated(), everywhere([1.5, -0.5, 0]), "negative probabilities"),
        (unsimulated(), everywhere([np.nan, 0.5, 0.5]), "NaN or infinity"),
        (unsimulated(), [0.5, 0.5], "expected (64, 3)"),
        (unsimulated(), [], "KL.reference should have at least 1 item"),
        (unsimulated(feasible=everywhere([1, 0, 0])), [0, 0.5, 0.5], "no weight to any action"),
        (unsimulated(domain=ACTION_BOX), lambda s, a: np.full(len(s), 3), "it integrates to 3"),
        (unsimulated(domain=ACTION_BOX), [0.5, 0.5], "must be a function"),
    ],
)
def test_a_reference_that_is_not_a_distribution(problem, reference, message):
    with pytest.raises(da.DistampiError, match=re.escape(message)):
        solve(problem, literal(backup=da.KL(temperature=1, reference=reference)))


def test_a_mask_needs_discrete_actions():
    with pytest.raises(da.ProblemError, match="feasible needs Discrete or Hybrid"):
        solve(unsimulated(domain=ACTION_BOX, feasible=everywhere([True])))


def test_a_given_q_of_the_wrong_shape():
    with pytest.raises(da.ProblemError, match=r"initial_q returned Q of shape \(\d+, 1\)"):
        solve(Bandit([1, 2]), literal(initial_q=lambda states: states))


@pytest.mark.parametrize("evaluation", [da.Rollout(), da.LSTD()], ids=str)
def test_too_many_centres_are_refused_with_a_count_that_fits(evaluation):
    with pytest.raises(
        da.TooLargeError, match=r"500,000 centres need .* GiB.* Up to [\d,]+ centres"
    ):
        solve(unsimulated(), literal(500_000, n=10**6, evaluation=evaluation))


def test_an_lstd_system_can_be_too_large_where_a_regression_is_not(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2**28)
    problem = unsimulated(domain=Drift.domain.replace(actions=da.Discrete(400)))
    with pytest.raises(da.TooLargeError, match="would fit"):
        solve(problem, literal(500, evaluation=da.LSTD()))
    with pytest.raises(AssertionError, match="before any simulation"):
        solve(problem, literal(500))


@pytest.mark.parametrize("evaluation", [da.Rollout(), da.LSTD()], ids=str)
def test_rewards_that_overflow_the_working_precision(evaluation):
    basis = da.Nystrom(centers=12, precision="float32")
    with pytest.raises(da.DivergenceError, match="Scale the rewards down"):
        solve(Bandit([1e40, 0]), literal(basis=basis, evaluation=evaluation))


def test_too_many_samples_are_refused_with_an_n_that_fits():
    with pytest.raises(da.TooLargeError, match=r"Up to n = [\d,]+ would fit"):
        solve(Drift(), literal(n=10**13))
