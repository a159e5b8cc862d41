"""Ten iterations against tuned Falkon, on the same samples, centres, kernel and λ.

python benchmarks/falkon_ratio.py [matern|matern12|matern32|gaussian] [d ...]
"""

import sys

import numpy as np
from harness import table, test_states, timed, transitions

import distampi as da

N, CENTERS, ITERATIONS, RIDGE = 200_000, 2000, 10, 1e-6


def tuned_falkon(problem, kernel, centers, n, iterations, ridge, steps=5):
    """Fitted Q iteration in Falkon's fastest setting: float32, and the matrix in memory.

    Each fit takes so many steps, from where that action's last fit ended.
    """
    import falkon
    import torch

    def tensor(array):
        return torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))

    options = falkon.FalkonOptions(use_cpu=True, keops_active="no", store_kernel_d_threshold=1)
    if isinstance(kernel, da.Gaussian):
        peer = falkon.kernels.GaussianKernel(kernel.lengthscale, opt=options)
    else:
        peer = falkon.kernels.MaternKernel(kernel.lengthscale, kernel.nu, opt=options)
    centers = tensor(centers)
    weights = torch.zeros(len(centers), problem.domain.actions.n)

    starts = [None] * weights.shape[1]

    def q(states):
        return peer.mmv(tensor(states), centers, weights, opt=options).numpy()

    for k in range(iterations):
        states, actions, targets, following = transitions(problem, n, k)
        if k:
            targets = targets + problem.domain.gamma * q(following).max(axis=1)
        for action in range(weights.shape[1]):
            rows = actions == action
            selector = falkon.center_selection.FixedSelector(centers)
            penalty = ridge * n / rows.sum()
            model = falkon.Falkon(peer, penalty, len(centers), selector, steps, options=options)
            model.fit(tensor(states[rows]), tensor(targets[rows, None]), warm_start=starts[action])
            weights[:, action], starts[action] = model.alpha_[:, 0], model.beta_
    return q


def setting(dim, family="matern", n=N, iterations=ITERATIONS):
    """The benchmark's problem and method. The length scale keeps pace with distances."""
    problem = da.problems.Manufactured(dim=dim)
    scale = 0.3 * dim**0.5
    kernel = da.Matern(nu={"matern12": 0.5, "matern32": 1.5}.get(family, 2.5), lengthscale=scale)
    method = da.AMPI(
        n=n,
        iterations=iterations,
        kernel=da.Gaussian(lengthscale=scale) if family == "gaussian" else kernel,
        basis=da.Nystrom(centers=np.random.default_rng(1).random((CENTERS, dim))),
        ridge=RIDGE,
        literal=True,
    )
    return problem, method


def main(families, dims):
    row = table("kernel", "d", "Falkon, s", "distampi, s", "speed-up", "sup error", "ours / its")
    for family in families:
        for dim in dims:
            problem, method = setting(dim, family)
            shared = (problem, method.kernel, np.array(method.basis.centers))
            da.solve(problem, method.replace(iterations=2))  # both load their code first
            tuned_falkon(*shared, 10_000, 2, 1e-4)
            ours, solution = timed(da.solve, problem, method)
            theirs, q = timed(tuned_falkon, *shared, N, ITERATIONS, RIDGE)
            states = test_states(problem)
            errors = [np.abs(f(states) - problem.optimal_q(states)).max() for f in (solution.q, q)]
            row(family, dim, theirs, ours, theirs / ours, errors[0], errors[0] / errors[1])


if __name__ == "__main__":
    words = sys.argv[1:]
    main(
        [word for word in words if not word.isdigit()]
        or ["matern", "matern12", "matern32", "gaussian"],
        [int(word) for word in words if word.isdigit()] or [2, 4, 8, 16, 32],
    )
