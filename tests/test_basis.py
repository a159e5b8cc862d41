"""What every `Basis` must do, on each of them."""

import numpy as np
import pytest

import distampi as da
from distampi.core.batch import Batch
from distampi.data.simulated import Simulated
from distampi.data.source import Fixed
from distampi.rkhs import devices
from distampi.rkhs.actions import OneHot
from distampi.rkhs.features import KernelFeatures, Mix
from distampi.rkhs.nystrom import NystromBasis
from distampi.runtime.pool import Pooled
from distampi.runtime.starting import open_pool
from distampi.tuning import building, rules
from test_cuda_device import needs_gpu

RIDGE = 1e-4
NYSTROM = da.Nystrom(centers=77, precision="float64", tolerance=1e-6)
CASES = [(spec, d, 1501, "cpu") for spec in (NYSTROM, da.Grid(tolerance=1e-6)) for d in (1, 2, 3)]
#: Small, because CUDA's simulator runs each thread of a kernel in Python.
ON_GPU = pytest.param((NYSTROM.replace(centers=6), 2, 67, "cuda"), marks=needs_gpu, id="cuda")


@pytest.fixture(scope="module", params=[*CASES, ON_GPU], ids=str)
def case(request):
    """A basis, samples on a pool, the same samples in hand, and their dense features Φ."""
    spec, dim, n, device = request.param
    spec = spec.replace(cells=(5, 4, 3)[:dim]) if isinstance(spec, da.Grid) else spec
    source = Simulated(da.problems.Manufactured(dim=dim))
    method = rules.completed(da.AMPI(n=n, ridge=RIDGE, basis=spec), source.domain)
    rng = np.random.default_rng(dim)
    states, actions = rng.random((n, dim)), rng.integers(3, size=n)
    batch = Batch(states, actions, targets=np.cos(4 * states[:, 0] + actions) + rng.random(n))
    with open_pool(da.Local(), source, device=device) as pool:
        basis = building.build(method, source, pool, 0, "float64")
        with devices.using("cpu"):
            values = basis.features.evaluator(np.eye(basis.features.size))(states)
        dense = np.einsum("nj,nm->njm", np.eye(3)[actions], values).reshape(n, -1)
        yield basis, Pooled(pool, Fixed(batch)), batch, dense


def random_weights(basis, *more):
    return np.random.default_rng(0).normal(size=(*more, 3, basis.features.size))


def test_a_sweep_gives_residuals_and_their_adjoint(case):
    basis, _, batch, dense = case
    weights, targets = random_weights(basis, 1), np.stack([batch.targets, batch.states[:, 0]])
    sweep = basis.features.sweep(weights, 2)
    residuals = sweep.add(batch.states, basis.actions.mix(batch.actions), targets)
    expected = targets - [dense @ weights.ravel(), np.zeros(batch.n)]
    np.testing.assert_allclose(residuals, expected, atol=1e-10)
    np.testing.assert_allclose(sweep.sums().reshape(2, -1), expected @ dense, atol=1e-8)


def test_a_sweep_takes_mixed_actions(case):
    basis, _, batch, dense = case
    probs = np.random.default_rng(1).dirichlet([1, 1, 1], batch.n)
    sweep = basis.features.sweep(random_weights(basis, 0), 1)
    sweep.add(batch.states, Mix.of(probs), batch.targets[None])
    values = dense.reshape(batch.n, 3, -1).sum(axis=1)
    np.testing.assert_allclose(sweep.sums()[0], (probs.T * batch.targets) @ values, atol=1e-9)


@pytest.mark.parametrize("centred", [False, True])
def test_a_regression_minimises_equation_8(case, centred):
    basis, samples, batch, dense = case
    eye = np.eye(dense.shape[1]).reshape(-1, 3, basis.features.size)
    a, p = (np.stack([f(e).ravel() for e in eye]) for f in (basis.coefficients, basis.penalty))
    y = batch.targets - centred * batch.targets.mean()
    weights = np.linalg.lstsq(
        dense.T @ dense @ a / batch.n + RIDGE * p, dense.T @ y / batch.n, rcond=1e-15
    )[0]
    residuals = y - dense @ a @ weights
    fit = basis.regress(samples, basis.function(0 * eye[0], 0.0), centred=centred)
    found = batch.targets - fit.q(batch.states, batch.actions)
    np.testing.assert_allclose(found, residuals - centred * residuals.mean(), atol=1e-4)
    assert fit.noise == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=1e-3)
    assert fit.energy == pytest.approx(weights @ a @ p @ weights, rel=1e-2)
    smoother = (
        np.linalg.pinv(dense.T @ dense @ a / batch.n + RIDGE * p, 1e-15)
        @ dense.T
        @ dense
        @ a
        / batch.n
    )
    assert basis.freedom == pytest.approx(np.trace(smoother), rel=0.2)


def test_coarse_functions_lie_in_the_span_and_are_orthonormal(case):
    basis, _, batch, _ = case
    coarse = basis.coarse(6)
    np.testing.assert_allclose(basis.coefficients(coarse.vectors), coarse.images, atol=1e-8)
    np.testing.assert_allclose(
        basis.features.evaluator(coarse.images)(batch.states),
        coarse.values(batch.states),
        atol=1e-8,
    )
    np.testing.assert_allclose(
        coarse.images @ basis.penalty(coarse.vectors).T, np.eye(6), atol=1e-2
    )


def test_a_refit_on_the_same_pairs_skips_passes_and_gives_the_same_fit():
    source, rng = Simulated(da.problems.Manufactured(dim=1)), np.random.default_rng(0)
    pairs = Batch(rng.random((600, 1)) ** 3, rng.integers(3, size=600))
    kernel, centers = da.Matern(nu=2.5, lengthscale=0.5), np.linspace(0, 1, 9)[:, None]
    features = KernelFeatures(source.domain.states, kernel, centers)
    actions = OneHot(source.domain.actions)
    with open_pool(da.Local(), source) as pool:

        def refit(recurs):
            options = {"tolerance": 1e-3, "shared": False, "may_widen": False, "recurs": recurs}
            basis = NystromBasis(features, actions, 1e-2, Pooled(pool, Fixed(pairs)), **options)
            q = basis.function(np.zeros((3, 9)), 0.0)
            for wave in (np.cos, np.exp):
                targets = wave(2 * pairs.states[:, 0] + pairs.actions)
                samples = Pooled(pool, Fixed(pairs._replace(targets=targets)))
                q = (fit := basis.regress(samples, q, centred=True)).q
            return fit, samples.ledger.passes

        (short, fewer), (full, more) = refit(True), refit(False)
    assert fewer < more
    np.testing.assert_allclose(short.q(*pairs[:2]), full.q(*pairs[:2]), atol=1e-6)
    assert (short.noise, short.energy) == pytest.approx((full.noise, full.energy))
