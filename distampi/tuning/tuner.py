"""The default's settings: chosen on a small sample, and revised as Q takes shape and n grows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from distampi.batch import Batch
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import with_targets
from distampi.data.simulated import Simulated
from distampi.data.source import Source, generator
from distampi.evaluation import Rollout
from distampi.method import AMPI, needs_grid
from distampi.rkhs.basis import Basis, Fit
from distampi.rkhs.grid import MOST_AXES, ridge_for
from distampi.rkhs.kernels import CLOSED_FORMS, Kernel, Matern
from distampi.rkhs.nystrom import Nystrom
from distampi.spaces import Box
from distampi.tuning import coarseness, rules
from distampi.tuning.costs import action_count
from distampi.tuning.sketch import TWINS, Sketcher

#: Below this share of noise in the held-out error, a problem counts as deterministic.
_QUIET = 0.25
#: So does a log, if less than this share of its moves is unexplained.
_PREDICTABLE = 0.01
#: Centres for each degree of freedom.
_SPARE = 5
#: The fewest samples for each of them.
_SAMPLES_EACH = 12
_LEAST_RIDGE = 1e-12
#: What the search's few centres take for noise is this much less once there are many.
_FINER = 8
#: The most that the shortest length scale may be, on a log with cliffs.
_GUARDED = 0.3


@dataclass
class Choices:
    """What has been learnt about the problem."""

    kernel: dict[str, Any]
    #: n·λ: the variance of the noise over that of the signal.
    ratio: float = 0.1
    #: The degrees of freedom for one action, and the λ at which they were counted.
    freedom: float = 16.0
    at_ridge: float = 1e-5
    #: The variance of the targets about a fit, when λ was chosen.
    variance: float = 0.0
    deterministic: bool = False
    #: Whether every row of the sketch gave the very same transition twice.
    exact: bool = False
    #: m. Noise grows with it, so it is 1 unless the error comes from the basis.
    steps: int = 1


def _guarded(kernel: Kernel) -> Kernel:
    """Length scales for a log whose Q has cliffs. Long ones carry a cliff's slope far off the rows.

    The search's few centres cannot see cliffs, so only threefold differences between axes are kept.
    """
    lengths = np.atleast_1d(np.asarray(kernel.lengthscale))
    ratios = 3.0 ** np.floor(np.log(lengths / lengths.min()) / np.log(3))
    return kernel.replace(lengthscale=np.round(min(lengths.min(), _GUARDED) * ratios, 3))


class Tuner(Sketcher):
    def __init__(self, method: AMPI, source: Source, seed: int, stored: dict[str, Any]) -> None:
        super().__init__(source, method.n, seed)
        self._method, self._density = method, rules.peak_density(source)
        if stored:
            self.choices = Choices(**stored)
            return
        start = rules.kernel(method.kernel, self._domain).model_dump(mode="json")
        predictable = source.rows is not None and self._unexplained < _PREDICTABLE
        self.choices = Choices(start, deterministic=predictable, exact=self._repeats())

    @property
    def kernel(self) -> Kernel:
        return TypeAdapter(Kernel).validate_python(self.choices.kernel)

    def _targets(self, batch: Batch, policy: Policy) -> Any:
        return with_targets(batch, policy, self._source.feasible).targets

    def study(self, policy: Policy, smoothest: float = math.inf) -> int:
        """Choose the kernel for this policy's m-step targets. Return the steps simulated."""
        given, choices, sample, spent = self._method.kernel, self.choices, self.sketch, 0
        steps = getattr(self._method.evaluation, "steps", None) or choices.steps
        if steps > 1:
            assert isinstance(self._source, Simulated)
            sample, tally = self._source.follow(
                sample, generator(self._seed, "study"), policy, steps
            )
            spent = tally.steps
        targets = self._targets(sample, policy)
        if self.sketch.n < 32 or np.ptp(targets) <= 1e-13 * np.abs(targets).max():
            return spent  # nothing to learn from yet, as when rewards are rare or constant
        # The search has only the closed forms, so any other ν borrows the nearest one's scales.
        start = self.kernel
        if needs_grid(self._method):
            start = start.replace(nu=float(np.clip(math.floor(start.smoothness) + 0.5, 0.5, 2.5)))
        free = given is None or (isinstance(given, Matern) and given.nu is None)
        orders = [nu for nu in CLOSED_FORMS if free and (given is None or nu < math.inf)]
        if free and smoothest < math.inf:
            orders = [nu for nu in orders if nu <= smoothest]
            start = Matern(nu=min(start.smoothness, smoothest), lengthscale=start.lengthscale)
        scales = given is None or given.lengthscale is None
        caution = 2 * math.log(self._method.n / self.sketch.n)
        found = self._search.improve(start, targets, scales=scales, orders=orders, caution=caution)
        if scales and smoothest < math.inf and self._source.rows and self.tally.terminated:
            found = self._search.trial(_guarded(found.kernel), targets)
        chosen = found.kernel if free else self.kernel.replace(lengthscale=found.kernel.lengthscale)
        choices.kernel = chosen.model_dump(mode="json")
        choices.ratio, choices.freedom = found.ratio, float(found.freedom)
        choices.at_ridge, choices.variance = found.ratio / self.sketch.n, found.error
        if steps == 1:
            self.weigh_noise(policy, found.error)
        return spent

    def stretch(self, factor: float) -> None:
        """Make the length scales longer, if they were left out."""
        if getattr(self._method.kernel, "lengthscale", None) is None:
            longer = np.round(factor * np.asarray(self.kernel.lengthscale), 3)
            self.choices.kernel = self.kernel.replace(lengthscale=longer).model_dump(mode="json")

    def weigh_noise(self, policy: Policy, variance: float) -> None:
        """Judge how much of a one-step fit's squared residuals is the simulator's noise."""
        if self._twins:
            first = self._targets(self.sketch.at(slice(TWINS)), policy)
            noise = np.var(first - self._targets(self._twins, policy)) / 2
            self.choices.deterministic = bool(noise < _QUIET * variance)

    def surprised_by(self, fit: Fit) -> bool:
        """Whether a fit met far more noise than λ was chosen for."""
        return not self._method.ridge and fit.noise**2 > 16 * self.choices.variance > 0

    def learn(self, basis: Basis, fit: Fit) -> None:
        """Revise λ from a fit to many more samples than the sketch has, by MacKay's update."""
        choices = self.choices
        if fit.energy > 0 and fit.noise > 0:
            wanted = fit.noise**2 * basis.freedom / fit.energy
            most = 16 * max(1, fit.noise**2 / choices.variance if choices.variance else 1)
            choices.ratio = float(np.clip(wanted, choices.ratio / 16, choices.ratio * most))
            choices.variance = fit.noise**2
        shares = basis.actions.shares
        continuous = isinstance(self._domain.actions, Box)
        blocks = max(1, np.sum(shares > 10 * basis.ridge) / 2) if continuous else len(shares)
        choices.freedom, choices.at_ridge = float(basis.freedom / blocks), basis.ridge

    def detailed(self, n: int, focused: bool, share: float = 1) -> AMPI:
        """Settings with this share of the centres that n allows. A grid cannot follow a focus."""
        method = self._method
        if focused and not (method.basis or needs_grid(method)):
            method = method.replace(basis=Nystrom())
        return self._settings(
            method, n, _FINER, math.ceil(share * coarseness.centers(self._source, n))
        )

    def settings(self, n: int, pooled: int) -> AMPI:
        """Complete settings for fits to n samples each, of which `pooled` will be averaged."""
        return self._settings(self._method, n, pooled)

    def _settings(self, method: AMPI, n: int, pooled: int, size: int = 0) -> AMPI:
        domain, choices, kernel = self._domain, self.choices, self.kernel
        dim, count = domain.states.dim, action_count(domain)
        ridge = max(choices.ratio / (n * pooled), _LEAST_RIDGE)
        if dim <= MOST_AXES:  # without noise, a grid would grow until it interpolated the samples
            lengths = kernel.lengthscales(rules.kernel_axes(domain))[:dim]
            freedom = min(n / count / _SAMPLES_EACH, 20 * n ** (1 / 3))
            ridge = max(ridge, ridge_for(kernel.replace(lengthscale=lengths), dim, freedom) / count)
        ridge = float(f"{ridge:.2g}")
        if method.ridge:
            ridge = rules.ridge(method, domain, kernel.smoothness, method.n)
        growth = (choices.at_ridge / ridge) ** (dim / (2 * min(kernel.smoothness, 6) + dim))
        most = min(2 * rules.centers(domain, n), n / (4 * action_count(domain)), rules.MOST_CENTERS)
        size = size or int(max(2, min(_SPARE * choices.freedom * growth + 32, most)))
        evaluation = method.evaluation or Rollout()
        if getattr(evaluation, "steps", 1) is None:
            evaluation = evaluation.replace(steps=choices.steps)
        chosen = method.replace(evaluation=evaluation, kernel=kernel, ridge=ridge)
        return rules.completed(chosen, domain, n, size, self._density)
