"""What the evaluations need from a basis.

A function is Φ·A·w, where Φ holds the features and A is `coefficients`. With G = ΦᵀΦ/n, ridge
regression solves (G·A + λP)·w = Φᵀy/n, and ‖Q‖² is (A·w)ᵀP·w. Nyström's basis has A = I and
P = K. The grid has A = K and P = I. Vectors are (J, M): one row per action feature.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import numpy as np

from distampi.core.batch import Samples
from distampi.core.spaces import Array
from distampi.rkhs.actions import ActionFeatures
from distampi.rkhs.features import Features
from distampi.rkhs.function import QFunction

Precision = Literal["float32", "float64"]
#: The share of Q below which float64 resolves nothing.
RESOLUTION = 1e-11


def inner(a: Array, b: Array) -> float:
    return float(np.einsum("i,i->", a.ravel(), b.ravel()))  # BLAS would wake its threads


class Fit(NamedTuple):
    """The next Q, with the root mean square of the noise, and of the error that it causes."""

    q: QFunction
    noise: float
    statistical_error: float
    #: ‖Q − offset‖² in the RKHS.
    energy: float = 0.0


class Coarse(NamedTuple):
    """A few smooth functions from a basis's span, about orthonormal in the RKHS."""

    vectors: Array  #: (count, M), as weights
    images: Array  #: (count, M), as coefficients
    values: Callable[[Array], Array]  #: from (n, d) states to (n, count)


class Basis(Protocol):
    """A finite span in the RKHS, with its penalty and a preconditioner. It lives on the head."""

    kind: str
    ridge: float  #: λ
    tolerance: float  #: the solver's error, as a share of the statistical error
    #: Whether a fit must reach the tolerance even where rows' weights or float32 make that slow.
    strict: bool
    one_pass: bool  #: whether a regression reads each sample only once

    @property
    def features(self) -> Features: ...

    @property
    def actions(self) -> ActionFeatures: ...

    @property
    def freedom(self) -> float:
        """The trace of the smoother that takes targets to a fit: its degrees of freedom."""

    @property
    def dimension(self) -> float:
        """The trace of its square: noise of variance σ² leaves an error of σ²·dimension/n."""

    def regress(self, samples: Samples, start: QFunction, *, centred: bool) -> Fit:
        """Equation 8 on the samples' targets, to `tolerance`, starting near `start`.

        With `centred`, Q gets a constant that is not penalised, so nothing shrinks towards zero.
        """

    def function(self, weights: Array, offset: float) -> QFunction: ...

    def weights(self, q: QFunction) -> Array:
        """A warm start: the weights of `q`, or of a function near it."""

    def coefficients(self, weights: Array) -> Array:
        """A·weights."""

    def penalty(self, weights: Array) -> Array:
        """P·weights."""

    def preconditioner(self, samples: Samples) -> Callable[[Array], Array]:
        """Roughly the inverse of G·A + λP, for these samples."""

    def coarse(self, count: int) -> Coarse: ...

    def resolves(self, weights: Array, error: float) -> bool:
        """Whether the working precision gives a function with these weights within this error."""

    def widen(self) -> bool:
        """Move on to float64, if it is allowed and not yet in use. Say whether it did."""


def statistical_error(basis: Basis, variance: float, n: int) -> float:
    return math.sqrt(max(variance, 0.0) * min(basis.dimension / n, 1.0))
