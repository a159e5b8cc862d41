"""The slow, dense and obvious version of the mathematics. It shares no code with the package."""

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import linprog
from sklearn.gaussian_process import kernels


def sklearn_kernel(kernel):
    if kernel.kind == "gaussian":
        return kernels.RBF(kernel.lengthscale)
    return kernels.Matern(kernel.lengthscale, nu=kernel.nu)


def gram(box, kernel, x, z):
    """k(x, z). Along a periodic axis, the distance is the chord of a circle of length 1."""
    gaps = (x[:, None] - z[None]) / np.subtract(box.high, box.low)
    for axis in box.periodic:
        gaps[..., axis] = np.sin(np.pi * gaps[..., axis]) / np.pi
    flat = gaps.reshape(-1, gaps.shape[-1])
    return sklearn_kernel(kernel)(flat, np.zeros_like(flat[:1])).reshape(len(x), len(z))


def design(rows, weights):
    """Φ, whose row i is weights[i] ⊗ rows[i]."""
    return np.einsum("na,nm->nam", weights, rows).reshape(len(rows), -1)


class Span:
    """The kernels at some centres, once for each of `count` actions."""

    def __init__(self, box, kernel, centers, count):
        self.box, self.kernel, self.centers, self.count = box, kernel, centers, count
        #: R, with ‖Q‖² = ‖R·w‖².
        self.root = block_diag(*[np.linalg.cholesky(self.rows(centers)).T] * count)

    def rows(self, states):
        return gram(self.box, self.kernel, states, self.centers)

    def at(self, states, actions):
        return design(self.rows(states), np.eye(self.count)[actions])

    def q(self, weights, states):
        return self.rows(states) @ weights.reshape(self.count, -1).T

    def regress(self, states, actions, targets, ridge):
        """Equation 8: the w that minimises mean((Φw − y)²) + λ‖Q‖², for each column of y."""
        stacked = np.vstack([self.at(states, actions), np.sqrt(ridge * len(states)) * self.root])
        zeros = np.zeros((len(self.root), *targets.shape[1:]))
        return np.linalg.lstsq(stacked, np.concatenate([targets, zeros]), rcond=None)[0]


def stationary_point(objective, size):
    """Of a quadratic function, from its values alone."""
    unit, origin = np.eye(size), objective(np.zeros(size))
    up, down = (np.array([objective(sign * e) for e in unit]) for sign in (1, -1))
    pairs = np.array([[objective(a + b) for a in unit] for b in unit])
    hessian = pairs - up[:, None] - up[None] + origin
    return np.linalg.solve(hessian, (down - up) / 2), hessian


def game_value(payoffs):
    """max_p min_j (pᵀG)_j, by HiGHS."""
    a, b = payoffs.shape
    result = linprog(
        c=[0] * a + [-1],
        A_ub=np.column_stack([-payoffs.T, np.ones(b)]),
        b_ub=np.zeros(b),
        A_eq=[[1] * a + [0]],
        b_eq=[1],
        bounds=[(0, None)] * a + [(None, None)],
        method="highs",
    )
    assert result.success
    return -result.fun
