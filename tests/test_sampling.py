"""The generator that a simulator gets: its laws, and that no way of drawing from it is biased."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import distampi as da
from distampi.core.batch import Batch
from distampi.data.design import Design, along
from distampi.data.simulated import Simulated
from distampi.sampling.generator import RowGenerator
from toys import UNIT, Bandit, solve

N = 1000
U = np.concatenate([[1e-9, 1 - 1e-9], np.random.default_rng(0).random(N - 2)])
VARIED = np.random.default_rng(1).uniform(0.05, 0.95, N)
TRIALS = np.arange(N) % 40


def given(*columns):
    return RowGenerator(np.random.SFC64(0), np.array(columns))


LAWS = [
    ("random", (), stats.uniform()),
    ("uniform", (-1, VARIED), stats.uniform(-1, VARIED + 1)),
    ("standard_normal", (), stats.norm()),
    ("normal", (VARIED, 3), stats.norm(VARIED, 3)),
    ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    ("standard_exponential", (), stats.expon()),
    ("exponential", (2,), stats.expon(scale=2)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    ("logistic", (1, 2), stats.logistic(1, 2)),
    *[("gamma", (a, 2), stats.gamma(a, scale=2)) for a in (0.05, 0.2, 4, 1000, 5 * VARIED)],
    *[("beta", ab, stats.beta(*ab)) for ab in ((0.1, 2), (0.5, 0.5), (2, 700), (VARIED, 2))],
    *[("poisson", (m,), stats.poisson(m)) for m in (0.01, 5, 3e4, 9 * VARIED, 900 * VARIED)],
    *[
        ("binomial", law, stats.binom(*law))
        for law in ((1, 0.3), (20, 0.9), (10**5, 0.4), (TRIALS + 1, VARIED))
    ],
    ("integers", (3, 9), stats.randint(3, 9)),
    ("integers", (0, TRIALS + 1), stats.randint(0, TRIALS + 1)),
]


@pytest.mark.parametrize(("name", "parameters", "law"), LAWS, ids=[law[0] for law in LAWS])
def test_a_draw_is_scipys_quantile_of_the_given_number(name, parameters, law):
    drawn = getattr(given(U), name)(*parameters, size=N)
    assert_allclose(drawn, law.ppf(U), rtol=2e-6, atol=1e-12)
    assert drawn.dtype == getattr(np.random.default_rng(0), name)(*parameters, size=N).dtype


def test_counts_with_certain_outcomes():
    assert_array_equal(given(U).poisson(np.zeros(N)), 0)
    assert_array_equal(given(U).binomial(TRIALS, np.arange(N) % 2), TRIALS * (np.arange(N) % 2))


def test_choices_vectors_and_scipys_laws_take_the_given_numbers():
    assert_array_equal(given(U).choice([5, 7], N, p=[0.2, 0.8]), np.where(U < 0.2, 5, 7))
    assert_array_equal(given(U).choice([5, 7], N), np.where(U < 0.5, 5, 7))
    normal = given(U, VARIED).multivariate_normal([0, 1], np.diag([4, 1]), N, method="cholesky")
    assert_allclose(normal, stats.norm.ppf(np.column_stack([U, VARIED]), [0, 1], [2, 1]))
    assert_allclose(stats.gamma.rvs(3, size=N, random_state=given(U)), stats.gamma.ppf(U, 3), 1e-6)
    assert_array_equal(given(U, VARIED).random((2, N)), [U, VARIED])


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(),
        lambda rng: rng.normal(size=N - 1),
        lambda rng: rng.normal(size=(N, 2)),
        lambda rng: rng.random(N, dtype=np.float32),
        lambda rng: rng.weibull(2, N),
        lambda rng: rng.integers(2**63, size=N),
        lambda rng: rng.poisson(1e12, N),
        lambda rng: rng.spawn(1)[0].random(N),
    ],
)
def test_any_other_draw_is_numpys_own(draw):
    assert_array_equal(draw(given(U)), draw(np.random.Generator(np.random.SFC64(0))))


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(0, -1, N),
        lambda rng: rng.poisson(np.full(N, np.nan)),
        lambda rng: rng.binomial(3, 1.5, N),
        lambda rng: rng.integers(4, 4, N),
        lambda rng: rng.normal(np.zeros((N, 2)), size=N),
    ],
)
def test_bad_parameters_raise_as_in_numpy(draw):
    with pytest.raises(ValueError, match=r"."):
        draw(given(U))


@numba.njit
def _compiled(rng, n):
    return rng.standard_normal(n)


def _masked(s, a, rng):
    out, high = np.zeros(len(s)), s > 0.5
    out[high] = rng.standard_normal(high.sum())
    out[~high] = rng.normal(size=(~high).sum())
    return out


def _by_action(s, a, rng):
    out = np.empty(len(s))
    for action in np.unique(a)[::-1]:
        rng.random(len(s) if action else 3)
        out[a == action] = rng.standard_normal(np.sum(a == action))
    return out


def _sorted(s, a, rng):
    out = np.empty(len(s))
    out[np.lexsort((s, a))] = rng.standard_normal(len(s))
    return out


def _rejected(s, a, rng):
    """The sign of a standard normal, times its size drawn until it is positive."""
    out = rng.standard_normal(len(s))
    while (again := out < 0).any():
        out[again] = rng.standard_normal(again.sum())
    return out * np.sign(rng.random(len(s)) - 0.5)


def _neighbours(s, a, rng):
    z = rng.standard_normal(len(s))
    return (z + np.roll(z, 2)) / 2**0.5


#: Each way gives standard normal numbers, and says whether a row can have numbers of its own.
WAYS = {
    "plain": (lambda s, a, rng: rng.normal(0 * s), True),
    "under a mask": (_masked, False),
    "in a loop over rows": (lambda s, a, rng: np.array([rng.normal() for _ in s]), False),
    "in a loop over terms": (
        lambda s, a, rng: sum(rng.normal(0, 0.5, len(s)) for _ in "abcd"),
        True,
    ),
    "by action": (_by_action, True),
    "in sorted order": (_sorted, False),
    "by rejection": (_rejected, True),
    "transposed": (lambda s, a, rng: rng.standard_normal((4, len(s))).sum(axis=0) / 2, True),
    "reshaped": (lambda s, a, rng: rng.normal(size=(4, len(s))).reshape(-1, 4).sum(1) / 2, False),
    "shared with a neighbour": (_neighbours, False),
    "scipy": (lambda s, a, rng: stats.norm.rvs(size=len(s), random_state=rng), True),
    "numba": (lambda s, a, rng: _compiled(rng, len(s)), False),
}


class Shocks:
    """It pays the square of a shock, and the shock moves the state."""

    domain = da.Domain(UNIT, da.Discrete(2), 0.5)

    def __init__(self, way):
        self.way = way

    def step(self, states, actions, rng):
        z = self.way(states[:, 0], actions, rng)
        return stats.norm.cdf(z)[:, None], z**2, np.zeros(len(z), bool)


def rollouts(source, policy, seed, steps=1, after=0, visited=None):
    design = Design(seed, 0, 1024, 2, policy, steps, visited, True, after, np.ones(1))
    return Batch.joined(design.load(source, block)[0] for block in range(design.blocks))


@pytest.mark.parametrize("name", WAYS)
def test_no_way_of_drawing_is_biased(name):
    """Moments of the shocks, alone and with the state, over two steps and many scrambles."""
    (way, own), policy = WAYS[name], solve(Bandit([1, 0])).policy
    (source := Simulated(Shocks(way))).check()
    assert (source.simulator.draws.width > 0) == own
    means = []
    for seed in range(40):
        rows = rollouts(source, policy, seed, 2, visited=U[:, None] if seed % 2 else None)
        s, end = rows.states[:, 0] - 0.5, rows.next_states[:, 0] - 0.5
        paid = rows.rewards - 1.5
        means.append(np.mean([paid, paid * s, end, end * s, end**2 - 1 / 12, paid * end], axis=1))
    assert (np.abs(np.mean(means, axis=0)) < 4 * stats.sem(means) + 1e-5).all()


def test_quasi_random_rows_average_far_better_and_are_rebuilt_from_their_seed():
    policy = solve(Bandit([1, 0])).policy
    (source := Simulated(Shocks(WAYS["plain"][0]))).check()
    even, independent = (
        np.std(
            [rollouts(source, policy, seed, after=after).next_states.mean() for seed in range(9)]
        )
        for after in (0, None)
    )
    assert even < independent / 20
    assert_array_equal(*(rollouts(each, policy, 3).rewards for each in (source, source.fork())))


def test_numbers_dealt_along_a_curve_are_even_in_every_neighbourhood():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(8192, 2))
    numbers, near = along(points, 30, rng), np.hypot(*(points - 0.3).T) < 0.7
    assert np.abs(numbers[:, near].mean(axis=1) - 0.5).mean() < 0.4 * 0.23 / near.sum() ** 0.5


def test_the_setting_is_recorded_and_cuts_the_error_tenfold():
    problem, errors = da.problems.Manufactured(dim=1, seed=11), []
    states = np.linspace(0, 1, 200)[:, None]
    for given_setting, recorded in (None, True), (False, False):
        solution = solve(problem, da.AMPI(n=20_000, quasi_random=given_setting))
        assert solution.settings["quasi_random"] is recorded
        errors.append(np.abs(solution.q(states) - problem.optimal_q(states)).max())
        stated = solution.history["statistical_error"][-1].as_py()
        assert errors[-1] / 30 < stated < 3 * errors[-1]
    assert errors[0] < errors[1] / 10
    with pytest.raises(da.SettingsError, match="independent samples"):
        da.AMPI(n=10, literal=True, quasi_random=True)
