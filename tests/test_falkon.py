"""Our fit against Falkon's. Its outputs are on file, for machines where it is not installed."""

import importlib.util
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from toys import KERNELS, ROOT, Drift, literal, probes, solve

N, RIDGE = 900, 1e-4
RECORD = ROOT / "tests" / "data" / "falkon.json"
INSTALLED = importlib.util.find_spec("falkon") is not None
needs_falkon = pytest.mark.skipif(not INSTALLED, reason="falkon is not installed")
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=str)


def lattice(start, stop):
    return np.arange(start, stop)[:, None] * [0.7548776662, 0.5698402910] % 1


CENTERS, PROBES = lattice(5000, 5030), lattice(7000, 7012)


class Table:
    """A regression with no random numbers in it: each state allows just one of the actions."""

    domain = da.Domain(states=da.Box([0, 0], [1, 1]), actions=da.Discrete(2), gamma=0.5)

    def sample_states(self, n, rng):
        return lattice(0, n)

    def feasible(self, states):
        return np.eye(2, dtype=bool)[(np.sin(997 * states[:, 0]) > 0.4).astype(int)]

    def step(self, states, actions, rng):
        x, y = states.T
        rewards = np.sin(5 * x + actions) * np.cos(3 * y) + 0.3 * np.sin(4001 * y)
        return states, rewards, np.ones(len(states), bool)


def falkon_predictions(kernel):
    """Straight from the package, without da.Falkon."""
    import falkon
    import torch

    options = falkon.FalkonOptions(use_cpu=True, keops_active="no", cg_tolerance=1e-12)
    if kernel.kind == "gaussian":
        theirs = falkon.kernels.GaussianKernel(kernel.lengthscale, opt=options)
    else:
        theirs = falkon.kernels.MaternKernel(kernel.lengthscale, kernel.nu, opt=options)
    states = lattice(0, N)
    actions = Table().feasible(states).argmax(axis=1)
    targets, columns = Table().step(states, actions, None)[1], []
    for rows in (actions == 0, actions == 1):
        centers = falkon.center_selection.FixedSelector(torch.tensor(CENTERS))
        penalty = RIDGE * N / rows.sum()
        model = falkon.Falkon(theirs, penalty, len(CENTERS), centers, 100, options=options)
        model.fit(torch.tensor(states[rows]), torch.tensor(targets[rows, None]))
        columns.append(model.predict(torch.tensor(PROBES)).numpy())
    return np.hstack(columns)


def recorded(kernel):
    return json.loads(RECORD.read_text())["predictions"][str(kernel.smoothness)]


@every_kernel
def test_the_fit_equals_falkons_recorded_outputs(kernel):
    solution = solve(Table(), literal(CENTERS, n=N, kernel=kernel, ridge=RIDGE))
    assert_allclose(solution.q(PROBES), recorded(kernel), rtol=0, atol=1e-6)


@needs_falkon
@every_kernel
def test_the_record_is_what_falkon_returns(kernel):
    assert_allclose(falkon_predictions(kernel), recorded(kernel), rtol=0, atol=1e-7)


@needs_falkon
@every_kernel
def test_the_falkon_evaluation_iterates_as_rollout_does(kernel):
    method = literal(20, n=900, iterations=2, kernel=kernel, ridge=RIDGE)
    ours, theirs = (
        solve(Drift(), method.replace(evaluation=evaluation)).q(probes(Drift()))
        for evaluation in (da.Rollout(steps=2), da.Falkon(steps=2, maxiter=60))
    )
    assert_allclose(theirs, ours, rtol=0, atol=1e-5)


def test_without_the_package_the_error_says_how_to_get_it(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "falkon" else find(name)
    )
    with pytest.raises(da.SettingsError, match=r"not installed.*falkonml.*da\.Rollout"):
        solve(Drift(), literal(evaluation=da.Falkon()))
