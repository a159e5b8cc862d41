"""What stands in for Q* where a problem has no `optimal_q`, and how wrong that is itself."""

import logging
from typing import Any, NamedTuple

from distampi.assessment import truth
from distampi.data.folder import Folder
from distampi.logs.subsample import as_log, some_rows
from distampi.logs.transitions import Transitions
from distampi.solutions.solution import Solution
from distampi.solver.ampi import solve
from distampi.study.plan import Point

logger = logging.getLogger("distampi")

#: No study's own seeds come near it, so a reference shares no samples with the runs it judges.
SEED = 2**40
#: A second run has so many times fewer samples.
SMALLER = 4
#: Its gap to the reference, over the reference's error, if both are noise that falls like n^−0.4.
_GAP = (1 + SMALLER**0.8) ** 0.5


class Reference(NamedTuple):
    solution: Solution
    error: truth.Error


def reference_for(point: Point, folder: Folder | None, **options: Any) -> Reference:
    """A run of the same size would share the reference's bias, and so hide it."""
    method, problem = point.reference, point.problem
    assert method
    logger.info("no optimal_q: solving a reference with n = %s", f"{method.size:,}")
    home, key = folder and folder / "references", point.reference_key
    best = solve(problem, method, seed=SEED, out=home and home / key, progress=False, **options)
    smaller, source = method.replace(n=max(method.size // SMALLER, 2)), problem
    if isinstance(problem, Transitions):
        source = as_log(some_rows(problem, smaller.size, SEED), problem.domain)
    out = home and home / f"{key}-smaller"
    other = solve(source, smaller, seed=SEED + 1, out=out, progress=False, **options)
    gap = truth.error(problem, other, best.q)
    return Reference(best, truth.Error(gap.sup / _GAP, gap.l2 / _GAP))
