"""The grid basis against dense equation 8, and what it refuses."""

import numpy as np
import pytest
from scipy.interpolate import BSpline
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels

import distampi as da
from distampi.assessment import truth
from distampi.problems.protocol import Simulator
from distampi.rkhs.splines import Moments, SplineFeatures


class Regression:
    """Every step ends the episode, so one iteration is one regression. It records its samples."""

    def __init__(self, box, power=None):
        self.domain = da.Domain(states=box, actions=da.Discrete(2), gamma=0.5)
        self.seen = []
        if power:  # a τ that is no product: dense near one corner, and along the diagonal
            self.sample_states = lambda n, rng: box.from_unit(
                (0.7 * rng.random((n, box.dim)) + 0.3 * rng.random((n, 1))) ** power
            )

    def step(self, states, actions, rng):
        unit = (states - self.domain.states.low) / self.domain.states.width
        noise = 0.5 * rng.standard_normal(len(states))
        rewards = np.sin(5 * unit.sum(axis=1) + actions) + 2 * unit[:, 0] + noise
        self.seen.append((states, actions, rewards, noise))
        return states, rewards, np.ones(len(states), bool)


def dense_kernel(kernel, box, a, b):
    def embed(states):
        unit = (states - box.low) / box.width
        angle = 2 * np.pi * unit
        circle = [np.cos(angle) / (2 * np.pi), np.sin(angle) / (2 * np.pi)]
        parts = [np.where(box.wraps, circle[0], unit), np.where(box.wraps, circle[1], 0)]
        return np.hstack([part / kernel.lengthscale for part in parts])

    if isinstance(kernel, da.Gaussian):
        return np.exp(-cdist(embed(a), embed(b), "sqeuclidean") / 2)
    return kernels.Matern(nu=kernel.nu)(embed(a), embed(b))


LINE, SQUARE = da.Box([-3], [7]), da.Box([0, -1], [100, 1])
CUBE, CYLINDER = da.Box([0] * 3, [1] * 3), da.Box([0, 0], [6, 1], periodic=[0])


@pytest.mark.parametrize(
    ("box", "kernel", "ridge", "power"),
    [
        (LINE, da.Matern(nu=0.5, lengthscale=0.3), 1e-3, None),
        (LINE, da.Matern(nu=0.5, lengthscale=0.3), 3e-5, None),
        (LINE, da.Matern(nu=0.8, lengthscale=0.5), 1e-4, 2),
        (LINE, da.Gaussian(lengthscale=0.2), 1e-7, None),
        (SQUARE, da.Matern(nu=2.5, lengthscale=(0.3, 0.9)), 1e-5, None),
        (SQUARE, da.Matern(nu=1.5, lengthscale=0.4), 1e-4, 1.5),
        (CYLINDER, da.Matern(nu=1.5, lengthscale=0.3), 1e-4, None),
        (CUBE, da.Matern(nu=2.5, lengthscale=0.5), 1e-4, None),
        (CUBE, da.Gaussian(lengthscale=0.4), 1e-5, None),
    ],
)
def test_within_a_twentieth_of_the_statistical_error_of_dense_equation_8(box, kernel, ridge, power):
    problem, n = Regression(box, power), 2000
    method = da.AMPI(n=n, iterations=1, kernel=kernel, ridge=ridge, basis=da.Grid(), literal=True)
    solution = da.solve(problem, method, cluster=da.Local(threads=1))
    states, actions, rewards, noise = problem.seen[-1]
    probes = truth.probe_states(Simulator(Regression(box)), 400)
    for action in range(2):
        own = actions == action
        system = dense_kernel(kernel, box, states[own], states[own]) + n * ridge * np.eye(own.sum())
        weights = np.linalg.solve(system, np.column_stack([rewards, noise])[own])
        exact, statistical = (dense_kernel(kernel, box, probes, states[own]) @ weights).T
        gap = np.abs(solution.q(probes)[:, action] - exact).max()
        assert gap < 0.05 * np.abs(statistical).max()


def test_the_resolution_still_suffices_when_noise_is_small():
    problem = da.problems.Manufactured(dim=2, smoothness=3, gamma=0.5)
    kernel = da.Matern(nu=2.0, lengthscale=0.4)
    method = da.AMPI(n=2_000_000, iterations=1, kernel=kernel, ridge=1e-7, literal=True)
    chosen = da.solve(problem, method)
    cells = [2 * count for count in chosen.settings["basis"]["cells"]]
    finer = da.solve(problem, method.replace(basis=da.Grid(cells=cells)))
    gap = truth.error(problem, chosen, finer.q).sup
    assert gap < 0.05 * 3 * chosen.history["statistical_error"][0].as_py()


@pytest.mark.parametrize(("n", "cached"), [(60, 2**20), (60, 0), (1500, 0)])
@pytest.mark.parametrize("cells", [(6,), (1, 4), (5, 3), (4, 2, 3)])
def test_moments_give_the_products_of_scipys_design_matrix(cells, n, cached, monkeypatch):
    """A few samples leave some cells empty, and many fill their queues."""
    monkeypatch.setattr("distampi.rkhs.splines._CACHED", {len(cells): cached})
    box, rng = da.Box([0] * len(cells), [1] * len(cells)), np.random.default_rng(0)
    features = SplineFeatures(box, cells)
    states, blocks, y = box.sample(n, rng), rng.integers(3, size=n), rng.normal(size=n)
    design = np.eye(3)[blocks]
    for axis, count in zip(states.T, cells, strict=True):
        splines = BSpline.design_matrix(axis, np.arange(-3, count + 4) / count, 3).toarray()
        design = np.einsum("ni,nj->nij", design, splines).reshape(n, -1)
    moments = Moments(features, 3, second=True)
    for part in slice(17), slice(17, None):
        moments.add(states[part], blocks[part], y[part])
    first, second = moments.sums()
    x = rng.normal(size=(3, features.size))
    assert features.adjoint(first).ravel() == pytest.approx(design.T @ y, abs=1e-12)
    product = design.T @ design @ x.ravel() / n
    assert features.gram(second, n)(x).ravel() == pytest.approx(product, abs=1e-14)


def test_moments_stay_exact_past_ten_billion_samples():
    features, rng = SplineFeatures(da.Box([0], [1]), (5,)), np.random.default_rng(0)
    states, blocks, ones = rng.random((1000, 1)), np.zeros(1000, np.int64), np.ones(1000)
    (moments := Moments(features, 1, second=True)).add(states, blocks, ones)
    first, second = moments.sums()
    first *= 10**7
    second *= 10**7
    moments.add(states[:3], blocks[:3], ones[:3])
    assert features.adjoint(first).sum() == pytest.approx(10**10 + 3, abs=1e-3)
    assert features.gram(second, 1)(np.ones((1, 8))).sum() == pytest.approx(10**10 + 3, abs=1e-3)


@pytest.mark.parametrize("evaluation", [da.Rollout(steps=3), da.LSTD(), da.BRM()], ids=str)
@pytest.mark.parametrize(
    ("variant", "backup"),
    [
        ({}, da.Greedy()),
        ({}, da.MirrorDescent(temperature=0.05)),
        ({"backup": "entropy"}, da.Entropy(temperature=0.5)),
        (
            {"backup": "kl", "reference": (1, 2, 7)},
            da.KL(temperature=0.5, reference=(0.1, 0.2, 0.7)),
        ),
        ({"opponent": 2}, da.Minimax()),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_every_backup_and_evaluation_reaches_its_answer(variant, backup, evaluation):
    problem = da.problems.Manufactured(dim=1, gamma=0.5, noise=0.1, level=1, **variant)
    method = da.AMPI(
        n=30_000, iterations=5, evaluation=evaluation, backup=backup, basis=da.Grid(), literal=True
    )
    assert truth.error(problem, da.solve(problem, method)).l2 < 0.03


@pytest.mark.parametrize(("dim", "kind"), [(1, "grid"), (2, "grid"), (4, "nystrom")])
def test_the_faster_basis_is_chosen_and_recorded(dim, kind):
    method = da.AMPI(n=50_000, iterations=1, literal=True)
    history = da.solve(da.problems.Manufactured(dim=dim), method).history.to_pydict()
    assert history["basis"] == [kind]
    assert (history["passes"] == [1]) == (kind == "grid")


@pytest.mark.parametrize(
    ("variant", "settings", "error", "message"),
    [
        ({"dim": 4}, {"basis": da.Grid()}, da.SettingsError, "up to 3 axes.*Nystrom"),
        ({"controls": 1}, {"basis": da.Grid()}, da.SettingsError, "finite actions.*Nystrom"),
        ({"dim": 3}, {"basis": da.Grid(cells=3000)}, da.TooLargeError, "Nystrom.*cells="),
        ({"dim": 2}, {"basis": da.Grid(cells=(4, 5, 6))}, da.SettingsError, "one per axis"),
        ({"dim": 4}, {"kernel": da.Matern(nu=1)}, da.SettingsError, "0.5, 1.5 or 2.5"),
        (
            {"dim": 3},
            {"basis": da.Grid(), "kernel": da.Matern(nu=0.5), "ridge": 1e-12},
            da.TooLargeError,
            "Nystrom",
        ),
    ],
)
def test_refusals(variant, settings, error, message):
    with pytest.raises(error, match=message):
        da.solve(da.problems.Manufactured(**variant), da.AMPI(n=1000, literal=True, **settings))


def test_a_saved_grid_solution_opens_whole(tmp_path):
    problem = da.problems.Pursuit()
    solution = da.solve(problem, da.AMPI(n=20_000, iterations=2, basis=da.Grid(), literal=True))
    solution.save(tmp_path)
    states = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    np.testing.assert_array_equal(da.load(tmp_path).q(states), solution.q(states))
    np.testing.assert_allclose(solution.q(states + 2), solution.q(states), atol=1e-12)
