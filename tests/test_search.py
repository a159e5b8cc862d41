"""The kernel search's trials, against a Gaussian process written out in full."""

import math

import numpy as np
import pytest

import distampi as da
from distampi.core.batch import Batch
from distampi.tuning.search import _BLIND, Search

DOMAIN = da.Domain(states=da.Box([0, 0], [1, 1]), actions=da.Discrete(2), gamma=0.5)
RNG = np.random.default_rng(0)
STATES, ACTIONS = RNG.random((400, 2)), np.arange(400) % 2
SIGNAL, NOISE = np.sin(4 * STATES[:, 0] + ACTIONS) * STATES[:, 1], RNG.normal(size=400)


def loss_of(kernel, centers, targets, ratio):
    """Twice the negative log likelihood, with the scale profiled out."""

    def matrix(left, right):
        return kernel.profile((((left[:, None] - right) * kernel.scales(2)) ** 2).sum(axis=2))

    design = np.linalg.solve(np.linalg.cholesky(matrix(centers, centers)), matrix(centers, STATES))
    covariance = np.eye(400) + design.T @ design * (ACTIONS[:, None] == ACTIONS) / ratio
    y = (targets - targets.mean()) / targets.std()
    return 400 * np.log(y @ np.linalg.solve(covariance, y)) + np.linalg.slogdet(covariance)[1]


@pytest.mark.parametrize("expected", [0, 1], ids=["careful", "quick"])
@pytest.mark.parametrize("kernel", [da.Matern(nu=2.5), da.Gaussian()], ids=str)
def test_a_trial_gives_the_marginal_likelihood_whatever_came_before(kernel, expected):
    kernel, search = kernel.replace(lengthscale=0.45), Search(DOMAIN, Batch(STATES, ACTIONS))
    for noise in (0.3, 1e-4, 0.05):
        targets = SIGNAL + noise * NOISE
        found = search.trial(kernel, targets, expected)
        below, at, above = (
            loss_of(kernel, STATES[: search.size], targets, found.ratio * 10**step)
            for step in (-0.25, 0, 0.25)
        )
        assert math.remainder(found.loss, _BLIND) == pytest.approx(at, abs=0.05)
        assert at < min(below, above) + 0.05
        # A resumed run has no earlier trials, and must choose the same.
        fresh = Search(DOMAIN, Batch(STATES, ACTIONS)).trial(kernel, targets, expected)
        assert fresh[:4] == found[:4]
