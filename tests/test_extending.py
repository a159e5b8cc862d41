"""A user's kernel and backup are honoured everywhere, and any other subclass is refused."""

import json
import math
import sys

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import erfc
from sklearn.gaussian_process import kernels as peers
from typer.testing import CliRunner

import distampi as da
from distampi.cli import app
from distampi.rkhs.features import KernelFeatures
from toys import (
    LINE,
    ROOT,
    UNIT,
    Bandit,
    Drift,
    flat,
    literal,
    log_of,
    probes,
    python_blocks,
    solve,
)

BLOCKS = python_blocks("extending.md")
PAGE = {"__name__": __name__}
exec("\n".join(BLOCKS[:4]), PAGE)
RationalQuadratic, EpsilonGreedy = PAGE["RationalQuadratic"], PAGE["EpsilonGreedy"]
KERNEL, BACKUP = RationalQuadratic(alpha=2), EpsilonGreedy(epsilon=0.3)
CUBE = da.Box([0] * 3, [1] * 3)


def kernel_of(profile, **members):
    return type("Mine", (da.Kernel,), {"profile": lambda _, square: profile(square), **members})


def wendland(square):
    return np.clip(1 - (r := np.sqrt(square)), 0, None) ** 4 * (4 * r + 1)


def test_each_example_is_under_fifteen_lines():
    for block in BLOCKS[:4]:
        assert len(block.split("as da\n")[-1].strip().splitlines()) < 15


def check_the_page(script):
    rows = script["table"].to_pylist()
    assert [row["baseline"] for row in rows] == [None] * 4 + ["cubic"] * 4 + ["tabular"] * 4
    exact = script["problem"].optimal_q(np.zeros((1, 1))).max()
    assert [row["value when new"] for row in rows[:8]] == pytest.approx([exact] * 8, rel=0.06)
    assert rows[3]["l2_error"] < min(rows[7]["l2_error"], rows[11]["l2_error"])
    assert_allclose(script["loaded"].probabilities([9.0]), [[0.1, 0.9]])


def test_the_page_runs_in_this_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distampi.runtime.starting.default_cluster", da.Local)
    exec("\n".join(BLOCKS), script := {"__name__": __name__})
    check_the_page(script)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_a_kernel_with_a_real_power_equals_scikit_learns(precision):
    x, z = np.random.default_rng(0).random((2, 70, 3))
    features = KernelFeatures(CUBE, RationalQuadratic(alpha=0.7, lengthscale=0.05), z, precision)
    expected = peers.RationalQuadratic(0.05, 0.7)(x, z)
    assert_allclose(features.matrix(x), expected, rtol=1e-5 if precision == "float32" else 1e-13)


def test_a_compact_kernel_equals_its_dense_formula():
    x, z = np.random.default_rng(0).random((2, 70, 3))
    found = KernelFeatures(CUBE, kernel_of(wendland)(lengthscale=0.5), z).matrix(x)
    assert_allclose(found, wendland(cdist(x, z, "sqeuclidean") / 0.25), atol=1e-14)
    assert 0.3 < np.mean(found == 0) < 0.9


@pytest.mark.parametrize(
    ("profile", "nu"),
    [
        *((da.Matern(nu=nu).profile, nu) for nu in (0.5, 1.0, 1.5, 2.5)),
        (lambda s: np.exp(-np.sqrt(s)) * (1 + np.sqrt(s) * (1 + s / 15) + 0.4 * s), 3.5),
        (lambda s: np.exp(-(s**0.75)), 0.75),
        (wendland, 1.5),
        (da.Gaussian().profile, math.inf),
        (RationalQuadratic(alpha=0.5).profile, math.inf),
    ],
)
def test_smoothness_is_measured_from_the_profile(profile, nu):
    assert kernel_of(profile)().smoothness == nu


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (lambda s: erfc(s), "cannot be compiled: it uses erfc"),
        (lambda s: np.where(s > 0, np.exp(-s), 1.0), "cannot be compiled"),
        (lambda s: 2 * np.exp(-s), "is 2 at 0"),
        (lambda s: np.exp(-s * s), "not positive definite"),
        (lambda s: (1 - np.exp(-s)) / s, "finite number"),
    ],
)
def test_a_profile_that_is_no_kernel_or_cannot_be_compiled_is_refused(profile, message):
    def mended(square):  # erfc is no kernel, so it is only mentioned
        return np.exp(-square) + 0 * profile(square) if "erfc" in message else profile(square)

    with pytest.raises(da.SettingsError, match=message):
        solve(Drift(), literal(kernel=kernel_of(mended)()))


def test_a_subclass_of_matern_is_fitted_with_its_own_profile_and_never_on_a_grid():
    class Sharper(da.Matern):
        def profile(self, square):
            return np.exp(-np.sqrt(square))

    ours = solve(Drift(), literal(kernel=Sharper(nu=2, lengthscale=0.8)))
    same = solve(Drift(), literal(kernel=da.Matern(nu=0.5, lengthscale=0.4)))
    assert_allclose(ours.q(probes(Drift())), same.q(probes(Drift())), atol=1e-8)
    chosen = solve(Drift(), da.AMPI(n=3000, iterations=3, kernel=Sharper())).settings
    assert (chosen["kernel"]["kind"][-7:], chosen["basis"]["kind"]) == ("Sharper", "nystrom")
    with pytest.raises(da.SettingsError, match=r"Grid needs Sharper\.spectrum"):
        solve(Drift(), literal(kernel=Sharper(), basis=da.Grid()))


def test_with_a_spectrum_any_profile_works_on_the_grid():
    peer = da.Matern(nu=2.0, lengthscale=1.0)
    own = kernel_of(peer.profile, spectrum=lambda _, square, dim: peer.spectrum(square, dim))
    ours, theirs = (
        solve(Drift(), literal(kernel=kernel, basis=da.Grid(cells=12), ridge=1e-4))
        for kernel in (own(lengthscale=0.5), peer)
    )
    assert_allclose(ours.q(probes(Drift())), theirs.q(probes(Drift())), atol=1e-6)


class Wandering(da.Greedy):
    def probabilities(self, q):
        return 0.7 * super().probabilities(q) + 0.1


class Soft(da.Backup):
    temperature: float = 0.5

    def probabilities(self, q):
        weights = np.exp((q - q.max(axis=1, keepdims=True)) / self.temperature)
        return weights / weights.sum(axis=1, keepdims=True)

    def bonus(self, probabilities):
        return -self.temperature * np.sum(probabilities * np.log(probabilities + 1e-300), axis=1)


@pytest.mark.parametrize("backup", [BACKUP, Wandering(), Soft()], ids=lambda b: type(b).__name__)
@pytest.mark.parametrize(
    "method",
    [
        flat(iterations=15, evaluation=da.Rollout(steps=2), n=20_000),
        flat(iterations=3, evaluation=da.LSTD()),
        da.AMPI(n=3000),
    ],
    ids=["rollouts", "lstd", "default"],
)
def test_a_backup_reaches_its_own_fixed_point_and_is_loaded_as_itself(backup, method, tmp_path):
    rewards = np.array([1.0, 2.0, 1.5])
    step = 0.5 * np.log(np.exp(2 * rewards).sum()) if backup == Soft() else 1.4 + 0.45
    solve(Bandit(rewards), method.replace(backup=backup)).save(tmp_path)
    assert da.load(tmp_path, backup=backup).value(0.5) == pytest.approx(2 * step, rel=0.005)
    bare = da.load(tmp_path)
    assert (bare.needs, bare.q(0.5)) == (["backup"], pytest.approx(rewards + step, rel=0.005))
    with pytest.raises(da.SettingsError, match=r"da\.load\(path, backup="):
        bare.act(0.5)


def test_a_backup_sees_the_whole_of_q():
    class Proportional(da.Backup):
        def probabilities(self, q):
            return (np.abs(q) + 1e-9) / (np.abs(q) + 1e-9).sum(axis=1, keepdims=True)

    solution = solve(Bandit([1, 3]), da.AMPI(n=2000, backup=Proportional()))
    assert_allclose(solution.probabilities(0.5), solution.q(0.5) / solution.q(0.5).sum())


def test_a_backup_keeps_to_feasible_actions_in_a_horizon_and_is_diagnosed():
    problem = Bandit([1.0, 2.0, 9.0])
    problem.domain = problem.domain.replace(horizon=3, gamma=1)
    problem.feasible = lambda states: np.tile([True, True, False], (len(states), 1))
    solution = solve(problem, da.AMPI(n=2000, backup=BACKUP, kernel=KERNEL))
    assert solution.value(0.5) == pytest.approx(3 * 1.85, rel=1e-3)
    found = da.diagnose(problem, solution, samples=20_000, cluster=da.Local())
    assert found.policy_return == pytest.approx(3 * 1.85, rel=0.01)
    with pytest.raises(da.SettingsError, match="be 0 where Q is −∞"):
        solve(problem, da.AMPI(n=2000, backup=Wandering()))


def test_both_work_on_a_log_and_a_kernel_with_continuous_actions(tmp_path):
    method = da.AMPI(n=3000, backup=BACKUP, kernel=KERNEL)
    assert solve(log_of(Bandit([1, 2, 1.5]), 3000), method).value(0.5) == pytest.approx(
        3.7, rel=0.01
    )
    problem = da.problems.Manufactured(dim=1, controls=1, gamma=0.3, noise=0.05)
    with pytest.raises(da.SettingsError, match="needs Discrete actions"):
        solve(problem, method)
    solve(problem, method.replace(backup=None)).save(tmp_path)
    found = da.load(tmp_path, kernel=KERNEL).q(LINE, 0.5 + 0 * LINE)
    assert_allclose(found, problem.optimal_q(LINE, 0.5 + 0 * LINE), atol=0.1)


def test_loading_asks_for_the_kernel_and_knows_it_again(tmp_path):
    solution, states = solve(Drift(), literal(kernel=KERNEL)), probes(Drift())
    solution.save(tmp_path / "first")
    with pytest.raises(da.SettingsError, match=r"da\.load\(path, kernel="):
        da.load(tmp_path / "first").q(states)
    da.load(tmp_path / "first").save(tmp_path)  # a copy needs no code
    assert_allclose(da.load(tmp_path, kernel=KERNEL).q(states), solution.q(states))
    edited = type("RationalQuadratic", (RationalQuadratic,), {"profile": lambda _, s: 1 / (1 + s)})
    for wrong, message in [
        (RationalQuadratic(alpha=3), "alpha is 2.0, not 3.0"),
        (da.Gaussian(), "another kernel"),
        (RationalQuadratic, "needs an instance"),
        (edited(alpha=2), "gives other values"),
    ]:
        with pytest.raises(da.SettingsError, match=message):
            da.load(tmp_path, kernel=wrong)
    solution.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert_allclose(session.run(["q"], {"states": states})[0], solution.q(states), atol=1e-8)


def test_a_run_resumes_with_its_own_classes_and_not_with_edited_ones(tmp_path):
    method = da.AMPI(n=2000, kernel=KERNEL, backup=BACKUP)
    solve(Drift(), method, out=tmp_path, callback=lambda _: True)
    resumed, states = solve(Drift(), method, out=tmp_path), probes(Drift())
    assert_allclose(resumed.q(states), solve(Drift(), method).q(states), atol=0.02)
    assert_allclose(solve(Drift(), method, out=tmp_path).value(states), resumed.value(states))
    edited = type(
        "EpsilonGreedy",
        (EpsilonGreedy,),
        {"probabilities": lambda _, q: 0 * q + 1 / 3, "__module__": __name__},
    )
    with pytest.raises(da.StorageError, match="changed since"):
        solve(Drift(), method.replace(backup=edited(epsilon=0.3)), out=tmp_path)


@pytest.mark.parametrize(
    "parent",
    [
        *(da.Entropy, da.KL, da.Minimax, da.MirrorDescent, da.Given, da.Nystrom, da.Grid),
        *(da.Rollout, da.LSTD, da.BRM, da.Falkon, da.PaperRidge, da.AMPI, da.Box, da.Domain),
    ],
)
def test_other_subclasses_are_refused_where_they_are_defined(parent):
    with pytest.raises(da.SettingsError, match=f"Mine cannot subclass {parent.__name__}"):
        type("Mine", (parent,), {"__module__": __name__})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": "math:pi"}, "no subclass of da.Kernel"),
        ({"kernel": {"kind": "distampi:Kernel"}}, "needs the method profile"),
        ({"backup": "distampi:Backup"}, "needs the method probabilities"),
        ({"kernel": RationalQuadratic}, "Pass an instance"),
        ({"backup": "nowhere:Mine"}, "Cannot import"),
    ],
)
def test_a_wrong_name_is_explained(settings, message):
    with pytest.raises(da.SettingsError, match=message):
        da.AMPI(**settings)


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The page's config, beside a module that holds its classes."""
    (tmp_path / "mine.py").write_text("\n".join(BLOCKS[:4]), encoding="utf-8")
    text = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    (tmp_path / "study.toml").write_text(toml := text.split("```toml")[1].split("```")[0])
    (tmp_path / "run.toml").write_text(toml.split("[study]")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def command(*words):
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_commands_take_them_from_a_config_and_loading_imports_nothing(config):
    command("solve", "run.toml", "--out", "run")
    assert "likely loss" in command("evaluate", "run.toml", "run", "--samples", "20000")
    command("report", "run", "--config", "run.toml")
    with pytest.warns(UserWarning, match="Your backup turns"):
        command("export", "run", "policy.onnx", "--config", "run.toml")
    del sys.modules["mine"]
    settings = da.load("run").settings
    assert "mine" not in sys.modules
    assert da.AMPI(**json.loads(json.dumps(settings))).kernel.alpha == 2


def test_on_ray_the_page_runs_and_a_module_that_workers_lack_is_sent(ray_cluster, config):
    exec("\n".join(BLOCKS), script := {"__name__": __name__})
    check_the_page(script)
    assert script["solution"].history["threads"][-1].as_py() == 2
    command("study", "study.toml", "--out", "out", "--workers", "2")
    little, much = da.load_study("out").runs["new"].to_pylist()
    assert (
        much
        < little
        < script["problem"].optimal_q(UNIT.sample(1, np.random.default_rng(0)) * 0).max()
    )
