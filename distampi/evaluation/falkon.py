"""The same regression as `Rollout`, fitted by the `falkon` package on the head node."""

import importlib.util
import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from distampi.core.batch import Batch, Samples
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.evaluation.rollout import Regression
from distampi.rkhs.actions import OneHot
from distampi.rkhs.basis import Basis, Fit, Precision, statistical_error
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction


class Falkon(Regression):
    """`Rollout(steps)` with each action's fit done by Falkon, in `maxiter` steps at `precision`.

    Every sample travels to the head node, so it does not scale out. It is here for comparison.
    """

    kind: Literal["falkon"] = "falkon"
    maxiter: PositiveInt = 20
    precision: Precision = "float64"

    def require(self) -> None:
        if importlib.util.find_spec("falkon") is None:
            raise SettingsError(
                "da.Falkon needs the falkon package, which is not installed. Build it as "
                "https://falkonml.github.io/falkon/install.html says, or use da.Rollout, "
                "which solves the same regression."
            )

    def fit(
        self, basis: Basis, samples: Samples, start: QFunction, probes: Batch, *, centred: bool
    ) -> Fit:
        features, actions = basis.features, basis.actions
        assert isinstance(features, KernelFeatures)
        assert isinstance(actions, OneHot)
        states, taken, targets = map(np.concatenate, zip(*samples.sum(_gather), strict=True))
        offset = float(targets.mean()) if centred else 0.0
        exact = features.widened()
        weights, index = np.zeros((actions.size, features.size)), actions.space.index(taken)
        for j in np.unique(index):
            rows = index == j
            # Falkon averages over this action's samples, where equation 8 averages over all.
            penalty = basis.ridge * samples.n / rows.sum()
            weights[j] = self._solve(exact, states[rows], targets[rows] - offset, penalty)
        q = QFunction(exact, actions, weights, offset)
        some = slice(None, None, max(1, samples.n // 4096))
        variance = float(np.mean((targets[some] - q(states[some].copy(), taken[some])) ** 2))
        return Fit(q, math.sqrt(variance), statistical_error(basis, variance, samples.n))

    def _solve(
        self, features: KernelFeatures, states: Array, targets: Array, penalty: float
    ) -> Array:
        import falkon
        import torch

        def tensor(array: Array) -> Any:
            return torch.from_numpy(array.astype(self.precision))

        options = falkon.FalkonOptions(use_cpu=True, keops_active="no", store_kernel_d_threshold=1)
        nu = features.kernel.smoothness  # the embedded points already carry √(2ν)/ℓ
        kernel = (
            falkon.kernels.GaussianKernel(math.sqrt(0.5), opt=options)
            if nu == math.inf
            else falkon.kernels.MaternKernel(math.sqrt(2 * nu), nu, opt=options)
        )
        centers = falkon.center_selection.FixedSelector(tensor(features.embed(features.centers)))
        model = falkon.Falkon(
            kernel, penalty, features.size, centers, self.maxiter, options=options
        )
        scale = float(np.abs(targets).max()) or 1.0  # its stopping rule is absolute
        model.fit(tensor(features.embed(states)), tensor(targets[:, None] / scale))
        return scale * model.alpha_.numpy()[:, 0].astype(float)


def _gather(batches: Iterable[Batch]) -> list[tuple[Array, Array, Array]]:
    return [(batch.states, batch.actions, batch.targets) for batch in batches]
