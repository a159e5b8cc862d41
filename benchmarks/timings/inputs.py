"""The one problem and method that every row varies. No other benchmark uses them."""

import json

import numpy as np

import distampi as da

SEED = 4711
PROBLEM = da.problems.Manufactured(
    dim=3, actions=4, smoothness=2.5, gamma=0.85, noise=0.3, inertia=0.4, seed=SEED
)
HERE = da.Local()


class Masked:
    """`PROBLEM`, where each action but the first is ruled out on a part of the states."""

    domain = PROBLEM.domain

    def step(self, states, actions, rng):
        return PROBLEM.step(states, actions, rng)

    def feasible(self, states):
        return states[:, :1] >= np.linspace(0, 0.6, self.domain.actions.n)


def literal(n, dim=PROBLEM.dim, centers=500, **changes):
    """Three iterations with every setting given, so that the work is the same at any size."""
    settings = {
        "iterations": 3,
        "evaluation": da.Rollout(steps=1),
        "kernel": da.Matern(nu=2.5, lengthscale=0.35 * dim**0.5),
        "basis": da.Nystrom(centers=centers),
        "ridge": 1e-5,
    }
    return da.AMPI(n=n, literal=True, **settings | changes)


def solve(source, method, cluster=HERE, **options):
    return da.solve(source, method, seed=SEED, cluster=cluster, **options)


def states(problem, n):
    return problem.domain.states.sample(n, np.random.default_rng(SEED))


def config(path, method, **tables):
    """Write `PROBLEM` and a method as a config file."""

    def toml(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{" + ", ".join(f"{key} = {toml(inner)}" for key, inner in value.items()) + "}"

    for name, spec in ("problem", PROBLEM), ("method", method):
        tables[name] = spec.model_dump(mode="json", exclude_none=True)
    path.write_text("".join(f"{k} = {toml(v)}\n" for k, v in {"seed": SEED, **tables}.items()))
    return path
