"""Where on the box the bias of kernel ridge regression lies, and how it falls with λ.

python benchmarks/corners.py

Q is a smooth function, there is no noise, and n is large, so the error is the bias alone. With the
bandwidth h = λ^(1/2α), equation 12 needs a bias of order h^α everywhere.
"""

import numpy as np
from harness import table

import distampi as da

#: The axes, α, the samples and the values of λ.
CASES = [
    (2, 2.0, 4_000_000, np.geomspace(1e-5, 1e-9, 5)),
    (3, 2.5, 8_000_000, np.geomspace(1e-4, 1e-7, 4)),
]


class Bowl:
    """Every episode ends at once, so Q is the reward."""

    def __init__(self, dim):
        self.domain = da.Domain(da.Box([0] * dim, [1] * dim), da.Discrete(1), 0.5)

    def reward(self, states):
        return np.sum((states - 0.5) ** 2, axis=1)

    def step(self, states, actions, rng):
        return states, self.reward(states), np.ones(len(states), bool)


def biases(dim, alpha, n, ridge):
    """At the middle of a face, of an edge and so on: points with 1 to `dim` axes at their end."""
    problem, kernel = Bowl(dim), da.Matern(nu=alpha - dim / 2, lengthscale=0.5)
    basis = da.Grid(cells=round(2.5 * ridge ** (-0.5 / alpha)), tolerance=1e-4)
    method = da.AMPI(n=n, iterations=1, literal=True, kernel=kernel, ridge=ridge, basis=basis)
    points = 0.5 * np.triu(np.ones((dim, dim)), 1)
    solution = da.solve(problem, method, cluster=da.Local(threads=1))
    return np.abs(solution.q(points)[:, 0] - problem.reward(points))


if __name__ == "__main__":
    row = table("d", "α", "place", "bias at the least λ", "its power of h, for each decade of λ")
    for dim, alpha, n, ridges in CASES:
        found = np.array([biases(dim, alpha, n, ridge) for ridge in ridges])
        powers = np.diff(np.log(found), axis=0).T / np.diff(np.log(ridges) / (2 * alpha))
        places = ["face", "edge", "corner"][-dim:]
        for place, least, each in zip(places, found[-1], powers, strict=True):
            row(dim, alpha, place, least, " ".join(f"{power:.2f}" for power in each))
