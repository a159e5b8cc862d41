"""Sobol points against SciPy's."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import qmc

from distampi.sobol import sobol


@pytest.mark.parametrize("power", [0, 1, 16])
@pytest.mark.parametrize("dim", [1, 2, 8, 9])
def test_the_points_are_scipys(dim, power):
    expected = qmc.Sobol(dim, rng=np.random.default_rng(dim)).random_base2(power)
    assert np.array_equal(sobol(dim, power, np.random.default_rng(dim)), expected)


def test_a_small_solve_does_not_import_scipy_stats():
    code = (
        "import sys, distampi as da;"
        "problem = da.problems.Manufactured(dim=1);"
        "da.solve(problem, da.AMPI(n=500, iterations=2), cluster=da.Local());"
        "print('scipy.stats' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
