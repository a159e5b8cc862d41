"""A stored run or study is never passed off as the answer to a problem that has changed."""

import json
import random
import shutil
import sys
import threading
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from faults import contents
from toys import LINE, ROOT, UNIT, kept, literal, solve

METHOD = literal(6, n=300, iterations=2)
#: Nothing that follows RARE happens in a trial of a few states.
SOURCE = """
import dataclasses, functools, numba, numpy as np, distampi as da, prices

FINE = 100

@dataclasses.dataclass
class Terms:
    excess: float = 1.0

@functools.cache
def fee():
    return 2.0

def surcharge(rate=3.0):
    if rate > 5:
        rate = 5
        rate = np.clip(rate, a_min=0, a_max=1)
    return rate + 4.0

def taxed(rate):
    return lambda: rate

@numba.njit
def compiled():
    return 11.0

class Base:
    levy = 5.0

class Machine(Base):
    domain = da.Domain(da.Box([0], [1]), da.Discrete(2), 0.6)

    def __init__(self):
        self.terms, self.table, self.tax = Terms(), np.full(3, 6.0), taxed(7.0)
        self.options, self.calls, self.memo = {"toll": 8.0}, 0, {}

    @property
    def duty(self):
        return 9.0

    @functools.cached_property
    def rent(self):
        return 12.0

    def step(self, states, actions, rng):
        self.calls += 1
        self.memo[states[0, 0]] = self.options["last"] = states.sum()
        cost = 0.1 * actions
        if (states == 0.5).any():  # RARE
            cost += FINE + self.terms.excess + fee() + surcharge() + self.levy + self.table[0]
            cost += self.tax() + self.options["toll"] + self.duty + prices.OIL + compiled()
        return rng.random(states.shape), states[:, 0] - cost, np.zeros(len(states), bool)

    def optimal_q(self, states):
        return states - [0, 0.1] + 0.75
"""


@pytest.fixture
def machine(monkeypatch):
    """Builds the problem from its source, with one edit."""

    def build(old="", new="", name="plant", oil=10.0):
        for module in (ModuleType("prices"), ModuleType(name)):
            module.__file__, module.OIL = f"/{name}/{module.__name__}.py", oil
            monkeypatch.setitem(sys.modules, module.__name__, module)
        assert old in SOURCE
        exec(compile(SOURCE.replace(old, new), module.__file__, "exec"), vars(module))
        return module.Machine()

    return build


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("FINE = 100", "FINE = 5000", "FINE"),
        ("Terms(),", "Terms(1.5),", "problem.terms.excess"),
        ("return 2.0", "return 2.5", "fee"),
        ("rate=3.0", "rate=3.5", "surcharge"),
        ("+ 4.0", "- 4.0", "surcharge"),
        ("        rate = np.clip", "    rate = np.clip", "surcharge"),
        ("a_min=0, a_max=1", "a_max=0, a_min=1", "surcharge"),
        ("levy = 5.0", "levy = 5.5", "Base.levy"),
        ("3, 6.0", "3, 6.000001", "problem.table"),
        ("taxed(7.0)", "taxed(7.5)", "rate"),
        ("8.0", "8.5", "problem.options.toll"),
        ("return 9.0", "return 9.5", "Machine.duty"),
        ("return 11.0", "return 11.5", "compiled"),
        ("return 12.0", "return 12.5", "Machine.rent"),
        ("== 0.5", "== 0.25", "Machine.step"),
        ("", "", "prices.OIL"),
    ],
)
def test_a_change_that_no_trial_shows_is_named(machine, tmp_path, old, new, named):
    solve(machine(), METHOD, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(da.StorageError, match=rf"{named}.* changed.*same_problem=True"):
        solve(machine(old, new, oil=10.0 if old else 10.5), METHOD, out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "way", ["getattr(prices, 'OI' + 'L'.upper())", "(lambda m=prices: m.OIL)()"]
)
def test_a_module_that_is_passed_around_counts(machine, tmp_path, way):
    solve(machine("prices.OIL", way), METHOD, out=tmp_path)
    with pytest.raises(da.StorageError, match=r"prices\.OIL changed"):
        solve(machine("prices.OIL", way, oil=10.5), METHOD, out=tmp_path)


def test_comments_a_moved_file_and_a_problems_own_working_change_nothing(machine, tmp_path):
    first = solve(used := machine(), METHOD, out=tmp_path)
    assert used.rent
    noted = '# A note.\n\n        """What it does."""\n        self.calls += (\n1)'
    for problem in (used, machine(name="moved"), machine("self.calls += 1", noted)):
        assert solve(problem, METHOD, out=tmp_path).history == first.history


def test_the_users_word_is_taken_once_but_not_against_the_numbers(machine, tmp_path):
    first, edit = solve(machine(), METHOD, out=tmp_path), ("0.1 * actions", "actions * 0.1")
    for word in (True, False):
        assert (
            solve(machine(*edit), METHOD, out=tmp_path, same_problem=word).history == first.history
        )
    with pytest.raises(da.StorageError, match="other numbers"):
        solve(machine("0.1 * actions", "actions"), METHOD, out=tmp_path, same_problem=True)


def test_a_function_among_the_settings_counts_too(machine, tmp_path):
    def starting(rare):
        return METHOD.replace(initial_q=lambda states: np.tile(rare * (states == 0.5), 2))

    solve(machine(), starting(1), out=tmp_path)
    with pytest.raises(da.StorageError, match="rare changed"):
        solve(machine(), starting(2), out=tmp_path)


def test_a_study_keeps_its_rows_only_for_the_same_problem(machine, tmp_path):
    def sweep(problem, **options):
        return da.sweep(problem, METHOD, seeds=2, cluster=da.Local(), out=tmp_path, **options)

    first, edit = sweep(machine()), ("FINE = 100", "FINE = 5000")
    assert sweep(machine(name="moved")) == first
    with pytest.raises(da.StorageError, match="FINE changed"):
        sweep(machine(*edit))
    assert sweep(machine(*edit), same_problem=True) == sweep(machine(*edit)) == first


def test_a_gymnasium_problem_is_known_again(tmp_path):
    first = solve(used := da.from_gymnasium("CartPole-v1"), METHOD, out=tmp_path)
    for problem in (used, da.from_gymnasium("CartPole-v1")):
        assert solve(problem, METHOD, out=tmp_path).history == first.history


def test_a_gymnasium_problem_goes_by_its_environments_code(tmp_path):
    from gymnasium.envs.classic_control import CartPoleEnv
    from gymnasium.envs.registration import register, registry

    class Pole(CartPoleEnv):
        fine = 100

    register("Pole-v0", Pole)
    try:
        solve(da.from_gymnasium("Pole-v0"), METHOD, out=tmp_path)
        Pole.fine = 5000
        with pytest.raises(da.StorageError, match=r"Pole\.fine changed"):
            solve(da.from_gymnasium("Pole-v0"), METHOD, out=tmp_path)
    finally:
        del registry["Pole-v0"]


class Noisy:
    """Its reward is its noise, from wherever `draw` takes it."""

    domain = da.Domain(UNIT, da.Discrete(2), 0.5)

    def __init__(self, draw):
        self.draw = draw

    def step(self, states, actions, rng):
        return states, self.draw(len(states)), np.zeros(len(states), bool)

    def optimal_q(self, states):
        return np.ones((len(states), 2))


class Congruential:
    """A generator that nothing can recognise as one."""

    state = 1

    def __call__(self, n):
        self.state = self.state * 48271 % (2**31 - 1)
        return np.random.default_rng(self.state).random(n)


def frozen():
    from scipy import stats

    return stats.uniform().rvs


GENERATORS = {
    "numpy's global": lambda: lambda n: np.random.random(n),  # noqa: NPY002
    "python's global": lambda: lambda n: [random.random() for _ in range(n)],
    "a Generator": lambda: np.random.default_rng(1).random,
    "a RandomState": lambda: np.random.RandomState(1).rand,
    "scipy's": frozen,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", GENERATORS)
def test_a_problems_own_generator_follows_the_seed(name):
    problem = Noisy(GENERATORS[name]())
    first, again, other = (solve(problem, METHOD, seed=seed).q(LINE) for seed in (0, 0, 1))
    assert_allclose(first, again, atol=1e-9)
    assert np.abs(first - other).max() > 0.01


@pytest.mark.parametrize("name", ["numpy's global", "a Generator"])
def test_rays_workers_do_not_repeat_each_others_noise(ray_cluster, tmp_path, name):
    problem, method = Noisy(GENERATORS[name]()), literal(6, n=16_384)
    solve(problem, method, cluster=da.Ray(workers=2), out=tmp_path, keep_rollouts=True)
    assert len(set(kept(tmp_path)["rewards"])) == method.n


@pytest.mark.filterwarnings("ignore:.*two answers")
def test_noise_that_cannot_be_seeded_is_refused_only_if_workers_repeat_it(ray_cluster):
    cluster = da.Ray(workers=2)
    with pytest.raises(da.ProblemError, match="same numbers on each of Ray's workers"):
        solve(Noisy(Congruential()), METHOD, cluster=cluster)
    with pytest.raises(da.ProblemError, match="same numbers on each of Ray's workers"):
        da.sweep(Noisy(Congruential()), METHOD, seeds=2, cluster=cluster)
    fresh = solve(Noisy(lambda n: np.random.default_rng().random(n)), METHOD, cluster=cluster)
    assert fresh.q(LINE).mean() == pytest.approx(0.75, abs=0.2)


def test_a_generator_that_is_seeded_in_every_step_is_refused():
    with pytest.raises(da.ProblemError, match="same noise on every call"):
        da.check(Noisy(lambda n: np.random.default_rng(0).random(n)))


def test_a_problem_that_holds_a_lock_is_known_again(tmp_path):
    def locked():
        problem = Noisy(np.ones)
        problem.lock = threading.Lock()
        return problem

    assert (
        solve(locked(), METHOD, out=tmp_path).history
        == solve(locked(), METHOD, out=tmp_path).history
    )


def old_log():
    t = np.arange(60)
    rows = {"episode": t // 6, "state": np.sin(t), "action": np.where(t % 3, "on", "off")}
    return da.read_transitions(rows | {"reward": t % 4, "terminated": t % 6 == 5}, 0.5)


@pytest.mark.parametrize("name", ["log", "generator"])
def test_a_run_of_version_0_3_is_recognised(tmp_path, name):
    out = shutil.copytree(ROOT / "tests" / "data" / "runs-0.3.0" / name, tmp_path / "run")
    source, before = (
        old_log() if name == "log" else Noisy(GENERATORS["a Generator"]()),
        da.load(out),
    )
    for _ in range(2):
        resumed = solve(source, METHOD, out=out)
        assert resumed.history.num_rows == 2
        assert resumed.history.slice(0, 1)["seconds"] == before.history["seconds"]
    assert json.loads((out / "run.json").read_text())["version"] == 2
    if name == "log":
        assert_allclose(resumed.q(LINE), solve(source, METHOD).q(LINE), atol=0.02)


def test_a_study_of_version_0_3_is_recognised(tmp_path):
    out = shutil.copytree(ROOT / "tests" / "data" / "runs-0.3.0" / "study", tmp_path / "study")
    before, problem = da.load_study(out).runs, Noisy(GENERATORS["a Generator"]())
    assert da.sweep(problem, METHOD, seeds=1, cluster=da.Local(), out=out) == before
    problem.price = 2
    with pytest.raises(da.StorageError, match=r"problem\.price changed"):
        da.sweep(problem, METHOD, seeds=1, cluster=da.Local(), out=out)
