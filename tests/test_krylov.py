"""GMRES against dense solves and against SciPy's."""

import numpy as np
import pytest
from scipy.sparse import linalg

from distampi.rkhs.krylov import gmres

RNG = np.random.default_rng(0)
MATRIX = np.diag(np.geomspace(1, 1e3, 80)) + 0.05 * RNG.normal(size=(80, 80))
TARGET = RNG.normal(size=80)


@pytest.mark.parametrize("restarts", [0, 2])
def test_its_steps_are_scipys(restarts):
    expected = linalg.gmres(MATRIX, TARGET, rtol=0, restart=12, maxiter=restarts + 1)[0]
    assert gmres(MATRIX.dot, TARGET, 0.0, 12, restarts) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("goal", [1.0, 1e-4, 1e-10])
def test_it_stops_at_the_first_step_within_the_goal(goal):
    steps = []
    x = gmres(lambda v: steps.append(v) or MATRIX @ v, TARGET, goal, 200)
    earlier = gmres(MATRIX.dot, TARGET, 0.0, len(steps) - 1)
    assert np.linalg.norm(TARGET - MATRIX @ x) <= goal < np.linalg.norm(TARGET - MATRIX @ earlier)


@pytest.mark.parametrize("target", [[0.0, 0.0], [3.0, 0.0]])
def test_a_space_that_closes_at_once_gives_the_exact_answer(target):
    assert gmres(lambda v: 2 * v, np.array(target), 0.0, 5).tolist() == [target[0] / 2, 0]
