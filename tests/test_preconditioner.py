"""The preconditioner against the dense system that it inverts."""

import numpy as np
import pytest

import distampi as da
import reference
from distampi.core.batch import Batch
from distampi.data.simulated import Simulated
from distampi.data.source import Fixed
from distampi.rkhs.actions import ActionKernel, OneHot
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.preconditioner import Preconditioner
from distampi.runtime.pool import Pooled
from distampi.runtime.starting import open_pool
from distampi.tuning import building

RIDGE, KERNEL = 1e-4, da.Matern(nu=1.5, lengthscale=0.4)
SOURCE = Simulated(da.problems.Manufactured(dim=3))
FINITE, BOX = OneHot(da.Discrete(3)), ActionKernel.build(da.Box([0], [1]), [KERNEL], 4)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(
    ("actions", "shared"), [(FINITE, True), (FINITE, False), (BOX, True)], ids=["all", "own", "box"]
)
def test_it_inverts_the_system_of_its_sample(actions, shared, precision):
    rng, box, n, m = np.random.default_rng(0), SOURCE.domain.states, 1300, 300  # several panels
    pairs, centers = Batch(box.sample(n, rng), rng.integers(3, size=n)), box.sample(m, rng)
    features = KernelFeatures(box, KERNEL, centers, precision)
    with open_pool(da.Local(), SOURCE) as pool:
        built = Preconditioner(features, actions, RIDGE, Pooled(pool, Fixed(pairs)), shared=shared)
    rows, penalty = (reference.gram(box, KERNEL, at, centers) for at in (pairs.states, centers))
    gradient, freedom = rng.normal(size=(actions.size, m)), 0.0
    for j, (side, step) in enumerate(zip(gradient, built(gradient), strict=True)):
        gram = rows.T * (actions.shares[j] if shared else pairs.actions == j) @ rows / n
        np.testing.assert_allclose((gram + RIDGE * penalty) @ step, side, atol=1e-3)
        freedom += np.trace(np.linalg.solve(gram + RIDGE * penalty, gram))
    assert built.freedom == pytest.approx(freedom, rel=0.1)


def test_many_idle_centres_get_a_smaller_sample():
    features = KernelFeatures(SOURCE.domain.states, KERNEL, np.zeros((8000, 3)))

    def rows(ridge):
        return building.pilot_rows(SOURCE, features, FINITE, ridge, 30_000)

    assert rows(1e-2) == 2048 < rows(1e-4) < rows(1e-9) == 24_000
