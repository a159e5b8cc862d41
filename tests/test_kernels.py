"""The kernels against scikit-learn's, and the fused loops against dense products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
import reference
from distampi.rkhs.features import KernelFeatures, Mix
from toys import KERNELS

BOX = da.Box([-1, 0, 5], [1, 10, 6])
RING = da.Box([-1, 0, 5], [1, 10, 6], periodic=[0, 2])
TOLERANCE = {"float32": 3e-6, "float64": 1e-13}

every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=str)
every_precision = pytest.mark.parametrize("precision", TOLERANCE)
#: Neither samples nor centres fill whole tiles, and the largest case flushes its partial sums.
awkward_sizes = pytest.mark.parametrize(
    ("box", "n", "m"), [(BOX, 1, 1), (RING, 7, 65), (BOX, 531, 17)]
)


@every_kernel
@pytest.mark.parametrize("lengthscale", [0.3, (0.2, 0.5, 3.0)])
def test_kernels_equal_scikit_learn_on_the_unit_cube(kernel, lengthscale):
    kernel = kernel.replace(lengthscale=lengthscale)
    x, z = np.random.default_rng(0).random((2, 30, 3))
    features = KernelFeatures(BOX, kernel, BOX.from_unit(z.copy()))
    expected = reference.sklearn_kernel(kernel)(x, z)
    assert_allclose(features.matrix(BOX.from_unit(x)), expected, atol=1e-13)


@pytest.mark.parametrize("nu", [0.5, 0.8, 1.5, 2.5, 4.0])
def test_the_matern_profile_equals_scikit_learn_for_any_nu(nu):
    kernel, r = da.Matern(nu=nu, lengthscale=0.3), np.linspace(0, 2, 41)[:, None]
    expected = reference.sklearn_kernel(kernel)(r, r[:1])
    assert_allclose(kernel.profile((r * kernel.scales(1)) ** 2), expected, atol=1e-9)


@every_kernel
@every_precision
@awkward_sizes
def test_fused_evaluation_equals_the_dense_product(kernel, precision, box, n, m):
    rng = np.random.default_rng(1)
    states, centers, weights = box.sample(n, rng), box.sample(m, rng), rng.normal(size=(5, m))
    values = KernelFeatures(box, kernel, centers, precision).evaluator(weights)(states)
    expected = reference.gram(box, kernel, states, centers) @ weights.T
    assert_allclose(values, expected, rtol=0, atol=TOLERANCE[precision] * np.sqrt(m))


@every_kernel
@every_precision
@awkward_sizes
def test_a_fused_sweep_equals_the_dense_residual_and_adjoint(kernel, precision, box, n, m):
    rng = np.random.default_rng(2)
    states, centers = box.sample(n, rng), box.sample(m, rng)
    weights, targets = rng.normal(size=(1, 3, m)), rng.normal(size=(2, n))
    rows = reference.gram(box, kernel, states, centers)
    for mix in (np.eye(3)[rng.integers(3, size=n)], rng.dirichlet(np.ones(3), n)):
        phi = reference.design(rows, mix)
        expected = targets - [phi @ weights.ravel(), np.zeros(n)]
        sweep = KernelFeatures(box, kernel, centers, precision).sweep(weights, 2)
        slack = TOLERANCE[precision] * np.sqrt(m)
        for _ in range(2):  # the sums carry on from one batch to the next
            assert_allclose(sweep.add(states, Mix.of(mix), targets), expected, rtol=0, atol=slack)
        assert_allclose(sweep.sums().reshape(2, -1), 2 * expected @ phi, rtol=0, atol=slack * 2 * n)


@every_kernel
@every_precision
def test_far_points_give_zero_and_equal_points_one(kernel, precision):
    centers = BOX.sample(5, np.random.default_rng(3))
    features = KernelFeatures(BOX, kernel.replace(lengthscale=1e-5), centers, precision)
    assert_allclose(features.matrix(centers), np.eye(5), atol=1e-6)


def test_periodic_axes_wrap_and_the_others_stop_at_the_box():
    features = KernelFeatures(RING, KERNELS[2], RING.sample(9, np.random.default_rng(4)))
    inside, outside = np.array([[0.3, 10.0, 5.2]]), np.array([[-3.7, 14.0, 8.2]])
    assert_allclose(features.matrix(outside), features.matrix(inside), atol=1e-13)
