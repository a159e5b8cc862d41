"""The default's kernel, λ and basis, chosen from the targets."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distampi.core.batch import Batch
from distampi.core.spaces import Box, Domain
from distampi.method import AMPI, Settings
from distampi.rkhs.actions import action_count
from distampi.rkhs.basis import Basis, Fit
from distampi.rkhs.grid import MOST_AXES, ridge_for
from distampi.rkhs.kernels import CLOSED_FORMS, Kernel, Matern, needs_grid
from distampi.tuning import rules
from distampi.tuning.search import Search, scaled

#: Centres for each degree of freedom, and the fewest samples for each of those.
_SPARE, _SAMPLES_EACH = 5, 12
_LEAST_RIDGE = 1e-12
#: λ suits the mean of so many fits.
POOLED = 4
#: The most centres, in units of √n for each of up to two axes.
CENTERS = 2.25


def pilot_size(domain: Domain, n: int) -> int:
    """The rows that the kernel is chosen on."""
    wanted = 4096 * min(1 + rules.kernel_axes(domain), 5) * max(1, action_count(domain) / 4)
    return int(min(n, wanted, 65536))


@dataclass(frozen=True)
class Prior:
    """The Gaussian process that the targets look like."""

    kernel: Kernel
    #: n·λ: the variance of the noise over that of the signal.
    ratio: float
    #: The degrees of freedom for one action, and the λ at which they were counted.
    freedom: float
    at_ridge: float
    #: Whether the search's few centres were used up, so that it took detail for noise.
    unsure: bool = False
    #: Whether the targets showed anything to search by.
    searched: bool = True

    def plain(self) -> dict[str, Any]:
        return vars(self) | {"kernel": self.kernel.model_dump(mode="json")}

    @staticmethod
    def of(plain: dict[str, Any], given: Kernel | None) -> "Prior":
        return replace(Prior(**plain), kernel=Kernel.restored(plain["kernel"], given))

    def revised(self, basis: Basis, fit: Fit) -> "Prior":
        """MacKay's (1992) update, from a fit with more rows and centres than the search has."""
        ratio, shares = self.ratio, basis.actions.shares
        if fit.energy > 0 and fit.noise > 0:
            ratio = float(
                np.clip(fit.noise**2 * basis.freedom / fit.energy, ratio / 30, ratio * 30)
            )
        continuous = isinstance(basis.actions.space, Box)
        blocks = max(1, np.sum(shares > 10 * basis.ridge) / 2) if continuous else len(shares)
        return replace(self, ratio=ratio, freedom=basis.freedom / blocks, at_ridge=basis.ridge)

    def rougher(self, domain: Domain) -> "Prior":
        """A Gaussian kernel's rival: Matérn 5/2 of the same reach."""
        lengths = self.kernel.lengthscales(rules.kernel_axes(domain))
        return replace(self, kernel=scaled(Matern(nu=2.5), lengths / 0.6))

    def settings(
        self, method: AMPI, domain: Domain, n: int, density: float, reads: int
    ) -> Settings:
        """For fits to n samples each, from a τ of this peak density."""
        kernel, dim, count = self.kernel, domain.states.dim, action_count(domain)
        ridge = max(self.ratio / (n * POOLED), _LEAST_RIDGE)
        # Without noise, a grid would grow until it interpolated the samples.
        if dim <= MOST_AXES and kernel.has_spectrum:
            lengths = kernel.lengthscales(rules.kernel_axes(domain))[:dim]
            freedom = min(n / count / _SAMPLES_EACH, min(4 * dim**2, 20) * n ** (1 / 3))
            ridge = max(ridge, ridge_for(kernel.replace(lengthscale=lengths), dim, freedom) / count)
        ridge = float(f"{ridge:.2g}")
        if method.ridge:
            ridge = rules.ridge(method, domain, kernel.smoothness, method.size)
        growth = (self.at_ridge / ridge) ** (dim / (2 * min(kernel.smoothness, 6) + dim))
        most = min(
            CENTERS * min(rules.kernel_axes(domain), 2) * math.sqrt(n),
            n / (4 * count),
            rules.MOST_CENTERS,
        )
        size = int(max(2, min(_SPARE * self.freedom * growth + 32, most)))
        return rules.completed(
            method.replace(kernel=kernel, ridge=ridge), domain, n, size, density, reads
        )


def chosen(method: AMPI, domain: Domain, rows: Batch, smoothest: float, *, first: bool) -> Prior:
    """The likeliest kernel for the rows' targets, with ν up to `smoothest` if that is left open.

    The `first` targets are mere rewards, and get a rough kernel with many centres instead.
    """
    given, pilot = method.kernel, rows.at(slice(pilot_size(domain, rows.n)))
    free = given is None or given.family_is_open
    start, targets = rules.kernel(given, domain), pilot.targets
    if free:
        start = Matern(nu=1.5 if first else min(2.5, smoothest), lengthscale=start.lengthscale)
    if jumps := pilot.weights.min() < 1:  # huge targets would hide all else
        low, high = np.quantile(targets, [0.25, 0.75])
        targets = np.where(pilot.weights < 1, np.maximum(targets, low - 3 * (high - low)), targets)
    if first or pilot.n < 32 or np.ptp(targets) <= 1e-13 * np.abs(targets).max():
        return Prior(start, POOLED * 0.01, 100, 0.01 / pilot.n, searched=False)
    orders = [nu for nu in CLOSED_FORMS if free and nu <= min(smoothest, 50 if given else math.inf)]
    nearest = start
    if needs_grid(start):  # the search has only the closed forms, and borrows the nearest
        nu = math.floor(min(start.smoothness, 2)) + 0.5
        nearest = Matern(nu=nu, lengthscale=start.lengthscale)
    search, scales = Search(domain, pilot), given is None or given.lengthscale is None
    caution = 2 * math.log(method.size / pilot.n)
    found = search.improve(nearest, targets, scales=scales, orders=orders, caution=caution)
    kernel = found.kernel if free else start.replace(lengthscale=found.kernel.lengthscale)
    unsure = (found.freedom > search.size / 2 or bool(jumps)) and not method.ridge
    return Prior(kernel, found.ratio, float(found.freedom), found.ratio / pilot.n, unsure)
