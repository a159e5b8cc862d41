"""The default scheme: what it chooses, what it spends, and what it does not depend on."""

import tomllib

import numpy as np
import pytest

import distampi as da
from distampi.assessment import truth
from distampi.cli.display import as_config
from distampi.problems import Growth, Inventory, Manufactured
from toys import LINE, iterates, solve


class Rescaled:
    """A problem in other units: states times `size`, and rewards times `pay` plus `bonus`."""

    def __init__(self, inner, size=1.0, pay=1.0, bonus=0.0):
        box = inner.domain.states
        states = da.Box(size * np.array(box.low), size * np.array(box.high))
        self.domain = inner.domain.replace(states=states)
        self.inner, self.size, self.pay, self.bonus = inner, size, pay, bonus

    def step(self, states, actions, rng):
        following, rewards, terminated = self.inner.step(states / self.size, actions, rng)
        return self.size * following, self.pay * rewards + self.bonus, terminated


class Balance:
    """A deterministic, unstable system that pays 1 until it falls. Regression overshoots here."""

    domain = da.Domain(states=da.Box([-1, -1], [1, 1]), actions=da.Discrete(2), gamma=0.98)

    def step(self, states, actions, rng):
        speed = states[:, 1] + 0.1 * (states[:, 0] + 1.2 * actions - 0.6)
        following = np.column_stack([states[:, 0] + 0.1 * speed, speed])
        return following, np.ones(len(states)), np.abs(following).max(axis=1) > 1


@pytest.fixture(scope="module")
def long_horizon():
    problem = Manufactured(dim=2, gamma=0.99, level=100)
    return problem, da.solve(problem, da.AMPI(n=100_000))


def test_a_long_horizon_takes_few_samples_and_is_not_shrunk(long_horizon):
    problem, solution = long_horizon
    assert solution.status == "converged"
    assert truth.error(problem, solution).sup < 0.2
    # The printed algorithm needs log(100/0.2)/log(1/γ) = 618 iterations to come that close.
    assert solution.simulator_steps < 618 * 100_000 / 8
    samples = solution.history["samples"].to_pylist()
    assert samples[0] < max(samples) == 100_000


def test_the_history_counts_every_simulator_step():
    class Counted(Rescaled):
        steps = 0

        def step(self, states, actions, rng):
            self.steps += len(states)
            return super().step(states, actions, rng)

    checked, solved = (Counted(Manufactured(dim=1, gamma=0.9)) for _ in range(2))
    da.check(checked)
    solution = da.solve(solved, da.AMPI(n=20_000), cluster=da.Local(threads=1))
    assert solution.simulator_steps == solved.steps - checked.steps


def test_the_chosen_settings_paste_into_a_config(long_horizon):
    problem, solution = long_horizon
    method = da.AMPI(n=100_000, **tomllib.loads(as_config(solution))["method"])
    again = da.solve(problem, method.replace(iterations=1))
    for name in ("kernel", "ridge", "basis", "evaluation"):
        assert again.settings[name] == solution.settings[name]


def test_iterations_only_stops_a_run():
    problem, method = Manufactured(dim=1), da.AMPI(n=20_000)
    whole = iterates(problem, method)
    cut, roomy = (solve(problem, method.replace(iterations=k)) for k in (4, len(whole) + 50))
    assert (cut.status, roomy.status) == ("iteration_limit", "converged")
    np.testing.assert_allclose(cut.q(LINE), whole[3].q(LINE), atol=1e-6)
    np.testing.assert_allclose(roomy.q(LINE), whole[-1].q(LINE), atol=1e-6)


@pytest.mark.parametrize(
    "units", [{"size": 1e6}, {"pay": 1e6}, {"pay": 1e-9}, {"bonus": 1e3}], ids=str
)
def test_units_leave_the_policy_as_it_was(units):
    problem, method = Manufactured(dim=2, gamma=0.9), da.AMPI(n=10_000)
    other = Rescaled(problem, **units)
    first, second = da.solve(problem, method), da.solve(other, method)
    states = np.random.default_rng(0).random((2000, 2))
    assert second.settings["kernel"] == first.settings["kernel"]
    assert np.mean(first.act(states) == second.act(other.size * states)) > 0.998
    q = (second.q(other.size * states) - other.bonus / 0.1) / other.pay
    np.testing.assert_allclose(q, first.q(states), atol=2e-3)


def test_idle_axes_get_long_length_scales():
    solution = da.solve(Manufactured(dim=4, idle=3, gamma=0.5), da.AMPI(n=8000))
    active, *idle = solution.settings["kernel"]["lengthscale"]
    assert min(idle) > 5 * active


def test_a_rough_problem_gets_a_finer_kernel_than_a_smooth_one():
    def kernel(smoothness):
        problem = Manufactured(dim=1, smoothness=smoothness, gamma=0.5, noise=0.05)
        return da.solve(problem, da.AMPI(n=20_000)).settings["kernel"]

    rough, smooth = kernel(0.5), kernel(None)
    assert rough["kind"] == "matern"
    assert np.max(rough["lengthscale"]) < np.min(smooth["lengthscale"]) / 2


def test_settings_that_are_given_are_used_as_given():
    given = {
        "kernel": da.Matern(nu=1.5, lengthscale=0.25),
        "ridge": 3e-5,
        "basis": da.Nystrom(centers=40),
        "evaluation": da.Rollout(steps=3),
    }
    solution = da.solve(Manufactured(dim=1, gamma=0.9), da.AMPI(n=80_000, **given))
    history = solution.history.to_pydict()
    assert {*history["ridge"], *history["basis_size"]} == {3e-5, 40}
    assert history["steps"] == [1 if phase == "warm-up" else 3 for phase in history["phase"]]
    assert solution.steps == 3
    assert da.Matern(**solution.settings["kernel"]) == given["kernel"]


def test_values_stay_in_range_and_the_policy_still_balances():
    problem = Balance()
    solution = da.solve(problem, da.AMPI(n=10_000))
    rng = np.random.default_rng(0)
    values = solution.value(problem.domain.states.sample(2000, rng))
    assert values.min() >= 1
    assert values.max() <= 50 + 1e-9
    states = rng.uniform(-0.1, 0.1, (50, 2))
    for _ in range(300):
        states, _, fell = problem.step(states, solution.act(states), rng)
        assert not fell.any()


@pytest.mark.parametrize(
    ("problem", "settings", "within"),
    [
        (Inventory(), {}, 0.6),
        (Growth(), {}, 0.03),
        (Manufactured(dim=1, opponent=2, noise=0.1, level=9), {}, 0.1),
        (Manufactured(dim=1, noise=0.1, level=9), {"evaluation": da.LSTD()}, 0.15),
        (Manufactured(dim=1, noise=0.1, level=9), {"evaluation": da.BRM()}, 0.15),
        (Manufactured(dim=1, noise=0.1), {"backup": da.MirrorDescent(temperature=0.1)}, 0.15),
        (
            Manufactured(dim=1, noise=0.1, backup="entropy"),
            {"backup": da.Entropy(temperature=0.5)},
            0.1,
        ),
        (Manufactured(dim=1, noise=0.1, controls=1, gamma=0.7), {"evaluation": da.LSTD()}, 0.15),
    ],
)
def test_the_default_solves_every_kind_of_problem(problem, settings, within):
    solution = da.solve(problem, da.AMPI(n=20_000, **settings))
    assert solution.status == "converged"
    assert truth.error(problem, solution, n=2000).sup < within


def test_an_interrupted_run_resumes_to_the_same_answer(tmp_path):
    problem, method = Manufactured(dim=1, gamma=0.95), da.AMPI(n=70_000)
    calm = da.solve(problem, method)

    def interrupt(solution):
        if solution.status == "unfinished":
            raise KeyboardInterrupt

    for _ in range(calm.history.num_rows - 1):
        with pytest.raises(KeyboardInterrupt):
            da.solve(problem, method, out=tmp_path, callback=interrupt)
    resumed = da.solve(problem, method, out=tmp_path)
    assert resumed.history["samples"] == calm.history["samples"]
    assert truth.error(problem, resumed, calm.q).sup < 2e-3


class Walk:
    """A slow walk on a line, whose best rewards are at the limit of what values may be."""

    def __init__(self, pay, gamma=0.99, ending=0.0):
        self.domain = da.Domain(states=da.Box([0], [1]), actions=da.Discrete(2), gamma=gamma)
        self.pay, self.ending = pay, ending

    def step(self, states, actions, rng):
        moved = states + 0.1 * actions[:, None] - 0.05 + 0.01 * rng.standard_normal(states.shape)
        return np.clip(moved, 0, 1), self.pay(states[:, 0]), rng.random(len(states)) < self.ending


@pytest.mark.parametrize("settings", [{"n": 400}, {"n": 2000, "evaluation": da.Rollout(steps=5)}])
def test_extrapolating_the_constant_stays_bounded_at_the_limits(settings):
    solution = da.solve(Walk(lambda x: 1.0 * (x < 0.3)), da.AMPI(iterations=60, **settings))
    assert solution.q([0.1]).max() == pytest.approx(100, abs=8)


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_constant_rewards_give_a_constant_q(reward):
    solution = da.solve(Walk(lambda x: reward + 0 * x), da.AMPI(n=2000))
    assert solution.status == "converged"
    np.testing.assert_allclose(solution.q([0.0, 0.5, 1.0]), 100 * reward, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_the_level_of_q_is_far_more_precise_than_independent_steps_allow(seed):
    problem = Manufactured(dim=2, gamma=0.99, noise=1, seed=seed)
    solution = da.solve(problem, da.AMPI(n=8000), seed=seed)
    states = problem.domain.states.sample(2000, np.random.default_rng(0))
    level = np.mean(solution.q(states) - problem.optimal_q(states))
    assert abs(level) < 0.4 / (1 - 0.99) / np.sqrt(solution.simulator_steps)
    assert abs(level) < 4 * solution.history["level_error"][-1].as_py()


def test_a_large_level_does_not_swamp_the_noise():
    problem, method = Manufactured(dim=1, gamma=0.999), da.AMPI(n=2000, iterations=4)
    runs = (da.solve(Rescaled(problem, bonus=bonus), method) for bonus in (0.0, 1e6))
    plain, raised = (run.history["noise"].to_pylist()[1:] for run in runs)
    assert raised == pytest.approx(plain, rel=0.05)


def test_samples_too_large_to_keep_give_the_same_answer(monkeypatch):
    problem = Manufactured(dim=1, gamma=0.5)
    for basis in da.Grid(tolerance=1e-7), da.Nystrom(tolerance=1e-7, precision="float64"):
        method = da.AMPI(n=5000, iterations=3, basis=basis)
        kept = solve(problem, method)
        with monkeypatch.context() as patch:
            patch.setattr("distampi.schemes.regression._ALWAYS_KEPT", 0)
            remade = solve(problem, method)
        np.testing.assert_allclose(remade.q(LINE), kept.q(LINE), atol=1e-5)
        assert remade.simulator_steps > kept.simulator_steps
