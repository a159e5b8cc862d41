"""Choosing a regression's kernel, λ and basis: by a search on its pilot, and then by whole fits."""

import math
from typing import NamedTuple

from distampi.core.spaces import Box
from distampi.evaluation import Evaluation
from distampi.method import AMPI, Settings
from distampi.rkhs.kernels import needs_grid
from distampi.rkhs.nystrom import Nystrom
from distampi.schemes.base import Run
from distampi.schemes.regression import Regression
from distampi.tuning import rules, selection
from distampi.tuning.selection import Prior

#: λ and the basis are revised at most so often, and only by more than this factor.
REVISIONS, _WORTH_REVISING = 3, 4
#: Below this share of the error of independent samples, the likelihood misjudges the settings.
EVEN = 0.5


class _Tuned(NamedTuple):
    prior: Prior
    settings: Settings
    share: float
    risk: float


def choose(
    run: Run,
    regression: Regression,
    evaluation: Evaluation,
    *,
    first: bool = False,
    full: bool = True,
    on_policy: bool = False,
    prior: Prior | None = None,
) -> Prior:
    """Choose the settings that were left out, and adopt them. A `prior` spares the search.

    At `full` size the error of quasi-random rows is measured. The likelihood takes them for
    independent, so it may have missed detail that they show. A Gaussian kernel never finds such
    detail, and has to beat a rougher one.
    """
    domain, local = run.fitted.domain, regression.local
    method = run.method.replace(
        n=run.n, evaluation=evaluation, backup=run.backup, quasi_random=run.quasi_random
    )
    with run.setting_up():
        # A smoother kernel rings more around a jump, and strays further where rows are few.
        smoothest = 1.5 if local.jumps else 2.5 if on_policy or run.source.steerable else math.inf
        rows = regression.rows._replace(weights=local.cells.weights.take(local.index))
        prior = prior or selection.chosen(method, domain, rows, smoothest, first=first)
    # A grid is even, and a fine one costs the head more than a few rows cost the workers.
    fine = rows.n == regression.samples.n and (local.jumps or prior.unsure or first)
    read_often = run.source.hints.has("afterstate") and domain.states.dim <= 2
    if (on_policy or fine) and not (method.basis or needs_grid(method.kernel) or read_often):
        method = method.replace(basis=Nystrom())
    how = {"measured": full and run.quasi_random, "on_policy": on_policy}
    best = _tuned(run, regression, method, prior, **how)
    if _even(run, best.share) and not method.kernel and prior.kernel.smoothness == math.inf:
        rival = _tuned(run, regression, method, best.prior.rougher(domain), **how)
        if rival.risk < best.risk:
            return rival.prior
        regression.share = best.share
        regression.adopt(best.settings, on_policy=on_policy)
    return best.prior


def _even(run: Run, share: float) -> bool:
    """Whether λ and the kernel follow the measured error.

    Not with continuous actions, which follow Q's slope: that wants more smoothing than Q does.
    """
    return share < EVEN and not isinstance(run.source.domain.actions, Box)


def _tuned(
    run: Run, regression: Regression, method: AMPI, prior: Prior, *, measured: bool, on_policy: bool
) -> _Tuned:
    """Adopt the prior's kernel, with λ and the basis's size revised by whole fits."""
    density, risk = rules.peak_density(run.fitted), math.inf
    # Where the basis limits the error, float32 resolves all that it can show. It may leave a fit
    # unfinished, so another has to follow.
    rough = (regression.local.jumps or on_policy or run.source.steerable) and not regression.once

    def completed(prior: Prior) -> Settings:
        n, reads = regression.samples.n, regression.policy.reads
        found = prior.settings(method, run.fitted.domain, n, density, reads)
        return found.replace(basis=found.basis.narrowed()) if rough else found

    regression.adopt(completed(prior), on_policy=on_policy)
    for _ in range(REVISIONS * (prior.unsure or measured)):
        fit, risk = regression.trial(measured=measured)
        if not (prior.unsure or _even(run, regression.share)):
            break
        prior, settings = prior.revised(regression.basis, fit), regression.settings
        revised = completed(prior)
        more = revised.basis.count / (settings.basis.count or math.inf)
        ratio = revised.ridge / settings.ridge
        if max(ratio, 1 / ratio, more**2) < _WORTH_REVISING:
            break
        regression.adopt(revised, on_policy=on_policy)
    return _Tuned(prior, regression.settings, regression.share, risk)
