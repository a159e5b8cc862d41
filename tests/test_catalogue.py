"""The catalogue's answers satisfy their own Bellman equations, and the solver reaches them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quantecon.markov import DiscreteDP
from scipy.special import logsumexp

import distampi as da
import reference
from distampi.assessment import truth
from distampi.problems import Growth, Inventory, Manufactured, Pursuit, Replacement
from distampi.problems.protocol import Simulator
from toys import EVALUATIONS, literal, probes, solve


def value_of(problem, states):
    """The backup of the problem's own Q*, by brute force."""
    space, backup = problem.domain.actions, getattr(problem, "backup", "greedy")
    if isinstance(space, da.Joint):
        return np.array([reference.game_value(game) for game in problem.optimal_q(states)])
    if isinstance(space, da.Box):
        grid = space.from_unit((np.arange(400)[:, None] + 0.5) / 400)
        q = np.transpose([problem.optimal_q(states, np.tile(a, (len(states), 1))) for a in grid])
        weights = np.full(400, space.volume / 400)
    else:
        mask = Simulator(problem).feasible(states)
        q = np.where(True if mask is None else mask, problem.optimal_q(states), -np.inf)
        weights = np.array(getattr(problem, "reference", None) or [1.0] * space.n)
    if backup == "greedy":
        return q.max(axis=1)
    weights = weights / weights.sum() if backup == "kl" else weights
    return problem.temperature * logsumexp(q / problem.temperature, b=weights, axis=1)


@pytest.mark.parametrize(
    "problem",
    [
        Replacement(),
        Replacement(gamma=0.8, rate=1.0),
        Inventory(),
        Growth(),
        Pursuit(),
        Manufactured(dim=5, smoothness=1.0, idle=2, level=3),
        Manufactured(backup="entropy"),
        Manufactured(backup="kl", reference=(1, 2, 5)),
        Manufactured(opponent=2, noise=0),
        Manufactured(controls=1),
        Manufactured(controls=1, backup="entropy"),
        Manufactured(controls=1, backup="kl"),
    ],
    ids=lambda problem: str(problem.model_dump(exclude_defaults=True) or problem.kind),
)
def test_the_answer_is_a_fixed_point_of_the_simulator(problem):
    assert da.check(problem).repeatable
    rng, space = np.random.default_rng(0), problem.domain.actions
    states = probes(problem, 4)
    draws = 60 if isinstance(space, da.Joint) else 3000 if isinstance(space, da.Box) else 100_000
    for state, action in zip(states, Simulator(problem).actions(states, rng), strict=True):
        pair = np.repeat([state], draws, axis=0), np.repeat([action], draws, axis=0)
        following, rewards, ended = problem.step(*pair, rng)
        targets = rewards + problem.gamma * ~ended * value_of(problem, following)
        if isinstance(space, da.Box):
            exact = problem.optimal_q(*pair)[0]
        else:
            exact = problem.optimal_q(state[None])[0][tuple(np.atleast_1d(action))]
        assert abs(targets.mean() - exact) < 4 * targets.std() / np.sqrt(draws) + 2e-4


def test_problems_compare_by_their_settings_after_use():
    first, second = Manufactured(), Manufactured()
    assert_allclose(first.optimal_q(probes(first)), second.optimal_q(probes(first)))
    assert len({first, second, first.replace(seed=1)}) == 2


def test_replacement_has_the_known_constants():
    assert Replacement().threshold == pytest.approx(4.866497, abs=1e-6)
    assert Replacement().optimal_q(np.zeros((1, 1))).max() == pytest.approx(-18.664969, abs=1e-6)


@pytest.mark.parametrize("alpha", [0.5, 0.8])
def test_a_manufactured_answer_is_as_rough_as_asked(alpha):
    q = Manufactured(dim=1, smoothness=alpha).optimal_q(np.linspace(0, 1, 2**12 + 1)[:, None])
    near, far = (np.sqrt(np.mean((q[gap:] - q[:-gap]) ** 2)) for gap in (4, 64))
    assert np.log(far / near) / np.log(16) == pytest.approx(alpha, abs=0.08)


def test_inventory_is_solved_without_an_infeasible_order():
    class Strict(Inventory):
        def step(self, states, actions, rng):
            assert self.feasible(states)[np.arange(len(states)), actions].all()
            return super().step(states, actions, rng)

    problem = Strict(gamma=0.7)
    solution = solve(problem, literal(20, n=40_000, iterations=5, evaluation=da.Rollout(steps=3)))
    states = probes(problem, 500)
    assert problem.feasible(states)[np.arange(500), solution.act(states)].all()
    assert truth.error(problem, solution, n=2000).l2 < 0.2


class Tabular:
    """A finite MDP, with each of its states as a point on a line."""

    domain = da.Domain(states=da.Box([0], [5]), actions=da.Discrete(3), gamma=0.7)
    rewards = np.random.default_rng(0).normal(size=(6, 3))
    transitions = np.random.default_rng(1).dirichlet(np.full(6, 0.3), (6, 3))

    def sample_states(self, n, rng):
        return rng.integers(6, size=(n, 1))

    def step(self, states, actions, rng):
        pair = states[:, 0].astype(int), actions
        following = (self.transitions[pair].cumsum(axis=1) > rng.random((len(states), 1))).argmax(1)
        return following[:, None], self.rewards[pair], np.zeros(len(states), bool)


@pytest.mark.parametrize("evaluation", EVALUATIONS, ids=str)
def test_a_finite_problem_agrees_with_quantecon(evaluation):
    exact = DiscreteDP(Tabular.rewards, Tabular.transitions, 0.7).solve()
    points = np.arange(6.0)[:, None]
    method = literal(points, n=60_000, iterations=4 + 14 // int(min(evaluation.horizon, 99)))
    method = method.replace(evaluation=evaluation, kernel=da.Gaussian(lengthscale=0.02))
    solution = solve(Tabular(), method)
    assert_allclose(
        solution.q(points), Tabular.rewards + 0.7 * Tabular.transitions @ exact.v, atol=0.05
    )
    assert solution.act(points).tolist() == exact.sigma.tolist()
