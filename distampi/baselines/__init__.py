"""Fitted Q iteration with other regressors, for studies to set beside the kernel's.

Each takes a simulator, from which it draws n transitions once, or a log. It returns an object with
`q(states)`. `size` is the rows that one estimate averages; left out, held-out rows choose it.
"""

from typing import Any

from distampi.baselines import averagers
from distampi.baselines.fitted_q import FittedQ, fitted_q

__all__ = ["extra_trees", "neighbours", "tabular"]


def tabular(problem: Any, n: int, seed: int, size: int | None = None) -> FittedQ:
    """Q is constant on the cells of a regular grid."""
    return fitted_q(averagers.Cells, problem, n, seed, size)


def neighbours(problem: Any, n: int, seed: int, size: int | None = None) -> FittedQ:
    """Q is the mean target of the nearest rows with that action."""
    return fitted_q(averagers.Neighbours, problem, n, seed, size)


def extra_trees(problem: Any, n: int, seed: int, size: int | None = None) -> FittedQ:
    """Ernst, Geurts and Wehenkel's (2005) method, with 20 trees. It needs scikit-learn."""
    return fitted_q(averagers.Trees, problem, n, seed, size)
