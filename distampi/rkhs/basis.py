"""What the solvers need from a basis, in the notation (C + λP)·w = b."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from distampi.batch import Samples
from distampi.rkhs.actions import ActionFeatures
from distampi.rkhs.features import Features
from distampi.rkhs.function import QFunction
from distampi.spaces import Array

Precision = Literal["float32", "float64"]


class Residual(NamedTuple):
    """The residuals e = y − offset − Φw, summed up."""

    gradient: Array  #: Φᵀe/n = b − Cw
    mean: float
    mean_square: float


class Equations(Protocol):
    """The data's half of one regression: C and b. Vectors are (J, M)."""

    @property
    def offset(self) -> float:
        """The constant that was taken off the targets."""

    def residual(self, weights: Array) -> Residual: ...

    def product(self, direction: Array) -> tuple[Array, float, Array]:
        """C·direction, the mean of Φ·direction, and P·direction."""


class Coarse(NamedTuple):
    """A few smooth functions from a basis's span, orthonormal in the RKHS."""

    vectors: Array  #: (count, M), in the basis's weights
    values: Callable[[Array], Array]  #: from (n, d) states to (n, count)


class Basis(Protocol):
    """A finite span in the RKHS, with its penalty and a preconditioner. It lives on the head."""

    kind: str
    ridge: float  #: λ
    tolerance: float  #: the solver's error, as a share of the statistical error
    one_pass: bool  #: whether a regression reads each sample only once
    patience: int  #: the solver's steps before it asks for `sharpen`

    @property
    def features(self) -> Features: ...

    @property
    def actions(self) -> ActionFeatures: ...

    @property
    def freedom(self) -> float:
        """tr((C + λP)⁻¹C), the degrees of freedom of a fit."""

    @property
    def dimension(self) -> float:
        """tr((C + λP)⁻¹C)²: noise of variance σ² leaves a fit an error of σ²·dimension/n."""

    def function(self, weights: Array, offset: float) -> QFunction: ...

    def weights(self, q: QFunction) -> Array:
        """A warm start: the weights of `q`, or of a function near it."""

    def coefficients(self, weights: Array) -> Array:
        """The symmetric linear map from weights to the coefficients of `features`."""

    def equations(self, samples: Samples, *, centred: bool) -> Equations:
        """With `centred`, the mean target is taken off first."""

    def penalty(self, weights: Array) -> Array:
        """P·weights."""

    def precondition(self, gradient: Array) -> Array:
        """Roughly (C + λP)⁻¹·gradient."""

    def coarse(self, count: int) -> Coarse: ...

    def rounding(self, weights: Array) -> float:
        """The error that the working precision may add to a function with these weights."""

    def widen(self) -> bool:
        """Move on to float64, if it is allowed and not yet in use. Say whether it did."""

    def sharpen(self, samples: Samples) -> None:
        """Improve the preconditioner with these very samples, because the solver is slow."""
