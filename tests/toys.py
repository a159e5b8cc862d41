"""Tiny problems, and the settings that the tests of the mathematics solve them with."""

from pathlib import Path

import numpy as np
import pyarrow as pa

import distampi as da

ROOT = Path(__file__).parent.parent
UNIT = da.Box([0], [1])
LINE = np.linspace(0, 1, 21)[:, None]
KERNELS = [
    da.Matern(nu=0.5, lengthscale=0.4),
    da.Matern(nu=1.5, lengthscale=0.4),
    da.Matern(nu=2.5, lengthscale=0.4),
    da.Gaussian(lengthscale=0.15),
]
EVALUATIONS = [da.Rollout(steps=1), da.Rollout(steps=3), da.LSTD(), da.BRM()]


def literal(centers=12, **settings):
    """The algorithm as printed, on a Nyström basis."""
    defaults = {
        "n": 2000,
        "iterations": 1,
        "kernel": da.Matern(nu=2.5, lengthscale=0.8),
        "basis": da.Nystrom(centers=centers),
        "ridge": 1e-7,
    }
    return da.AMPI(**defaults | settings, literal=True)


def solve(problem, method=None, *, cluster=None, **options):
    """Always in this process, whatever cluster another test has joined."""
    return da.solve(problem, method or literal(), cluster=cluster or da.Local(), **options)


def iterates(problem, method, **options):
    """The solution after each iteration."""
    seen = []
    solve(problem, method, callback=seen.append, **options)
    return seen


def kept(out, iteration=1):
    """The columns of the rollouts that a run kept."""
    files = sorted((out / "rollouts" / f"{iteration:06d}").iterdir())
    table = pa.concat_tables(pa.ipc.open_file(file.read_bytes()).read_all() for file in files)
    return {name: np.array(column) for name, column in table.to_pydict().items()}


def columns_of(problem, n=0, behaviour=None, states=None, seed=0):
    """Independent transitions under the default names. `behaviour(states, rng)` gives actions."""
    rng, domain = np.random.default_rng(seed), problem.domain
    states = domain.states.sample(n, rng) if states is None else states
    actions = behaviour(states, rng) if behaviour else domain.actions.sample(len(states), rng)
    following, rewards, terminated = problem.step(states, actions, rng)
    table = {"reward": rewards, "terminated": terminated}
    for stem, array in {"state": states, "next_state": following, "action": actions}.items():
        table |= (
            {stem: array} if array.ndim == 1 else {f"{stem}_{k}": c for k, c in enumerate(array.T)}
        )
    return table


def log_of(problem, *arguments, **keywords):
    return da.read_transitions(columns_of(problem, *arguments, **keywords), domain=problem.domain)


def python_blocks(page):
    """The Python code on a page of the docs."""
    parts = (ROOT / "docs" / page).read_text(encoding="utf-8").split("```python\n")
    return [part.split("```")[0] for part in parts[1:]]


class Drift:
    """Noisy moves and rewards in a box that is not the unit square. Some episodes end."""

    domain = da.Domain(states=da.Box([-2, 10], [2, 30]), actions=da.Discrete(3), gamma=0.8)

    def step(self, states, actions, rng):
        box = self.domain.states
        moved = states + [0.5, 2] * (actions[:, None] - 1 + rng.standard_normal(states.shape))
        rewards = np.sin(states[:, 0] + actions) + states[:, 1] / 20 + rng.normal(size=len(states))
        return np.clip(moved, box.low, box.high), rewards, rng.random(len(states)) < 0.1


class Bandit:
    """The state never matters: each action pays its own reward, for ever or only once."""

    def __init__(self, rewards, gamma=0.5, ends=False):
        self.rewards, self.ends = np.array(rewards, dtype=float), ends
        shape = self.rewards.shape
        actions = da.Discrete(*shape) if len(shape) == 1 else da.Joint(*shape)
        self.domain = da.Domain(states=UNIT, actions=actions, gamma=gamma)

    def step(self, states, actions, rng):
        taken = tuple(actions.reshape(len(states), -1).T)
        return states, self.rewards[taken], np.broadcast_to(self.ends, self.rewards.shape)[taken]


class Hills:
    """A low hill of rewards near by, and a higher one far off. A `cliff` ends it before that."""

    def __init__(self, gamma, cliff=np.inf, noise=0.0):
        self.domain = da.Domain(states=da.Box([0], [1]), actions=da.Discrete(2), gamma=gamma)
        self.cliff, self.noise = cliff, noise

    def step(self, states, actions, rng):
        following = np.clip(states + 0.04 * actions[:, None] - 0.02, 0, 1)
        rewards = np.sin(6 * states[:, 0]) / 2 + states[:, 0]
        rewards += rng.normal(0, self.noise, len(states))
        return following, rewards, following[:, 0] > self.cliff

    def tabular(self):
        """Q* at states that lead to each other, by value iteration."""
        states, value = np.linspace(0, 1, 51)[:, None], np.zeros(51)
        calm, rng = type(self)(self.domain.gamma, self.cliff), np.random.default_rng(0)
        moves = [calm.step(states, np.full(51, action), rng) for action in range(2)]
        moves = [(np.rint(50 * s[:, 0]).astype(int), r, ~end) for s, r, end in moves]
        for _ in range(int(12 / (1 - self.domain.gamma))):
            q = np.column_stack([r + self.domain.gamma * on * value[s] for s, r, on in moves])
            value = q.max(axis=1)
        return states[:45], q[:45]


def flat(**settings):
    """For problems whose Q ignores the state: the basis is one constant function."""
    constant = {"kernel": da.Gaussian(lengthscale=1e6), "ridge": 1e-12, "n": 400}
    return literal(centers=[[0.5]], **constant | settings)


def probes(problem, n=50):
    return problem.domain.states.sample(n, np.random.default_rng(99))
