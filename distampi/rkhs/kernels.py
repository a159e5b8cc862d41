"""Stationary kernels. Length scales are shares of the box's width: one, or one per axis."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from distampi.errors import SettingsError
from distampi.spaces import Array
from distampi.spec import FROM_NUMPY, Spec

#: A kernel as a function of the squared, scaled distance. It takes NumPy arrays and `Lanes`.
Profile = Callable[[Any], Any]


def matern12(square: Any) -> Any:
    return np.exp(-np.sqrt(square))


def matern32(square: Any) -> Any:
    t = np.sqrt(square)
    return (1 + t) * np.exp(-t)


def matern52(square: Any) -> Any:
    t = np.sqrt(square)
    return (1 + t + square / 3) * np.exp(-t)


def gaussian(square: Any) -> Any:
    return np.exp(-square)


CLOSED_FORMS: dict[float, Profile] = {
    0.5: matern12,
    1.5: matern32,
    2.5: matern52,
    math.inf: gaussian,
}


class _Kernel(Spec):
    lengthscale: Annotated[PositiveFloat | tuple[PositiveFloat, ...] | None, FROM_NUMPY] = None

    def lengthscales(self, axes: int) -> Array:
        """One length scale per axis."""
        given = np.atleast_1d(np.asarray(self.lengthscale, dtype=float))
        if len(given) not in (1, axes):
            raise SettingsError(
                f"{type(self).__name__}.lengthscale has {len(given)} entries, but there are "
                f"{axes} axes (those of the states, then those of continuous actions). "
                "Give one number, or one per axis."
            )
        return np.broadcast_to(given, axes)


class Matern(_Kernel):
    """k = 2^(1−ν)/Γ(ν) · tᵛ·Kᵥ(t), with t = √(2ν)·‖(x − z)/ℓ‖₂.

    The paper's smoothness is α = ν + d/2. `Nystrom` takes ν = 0.5, 1.5 or 2.5, and `Grid` any.
    """

    kind: Literal["matern"] = "matern"
    nu: Annotated[float, Field(gt=0, le=50)] | None = None

    @property
    def smoothness(self) -> float:
        assert self.nu is not None
        return self.nu

    def scales(self, axes: int) -> Array:
        """The factors that turn differences in the unit cube into the profile's argument."""
        return math.sqrt(2 * self.smoothness) / self.lengthscales(axes)

    def profile(self, square: Array) -> Array:
        """The kernel at squared, scaled distances."""
        nu = self.smoothness
        if nu in CLOSED_FORMS:
            return CLOSED_FORMS[nu](square)
        from scipy.special import kv

        t = np.sqrt(square)
        apart = t > 10 ** (-200 / max(nu, 1))  # any closer, Kᵥ overflows and the kernel is 1
        values = np.ones_like(t)
        values[apart] = 2 ** (1 - nu) / math.gamma(nu) * (t[apart] ** nu * kv(nu, t[apart]))
        return values

    def spectrum(self, square: Array, dim: int) -> Array:
        """The profile's Fourier transform in `dim` dimensions, at squared frequencies."""
        alpha = self.smoothness + dim / 2
        scale = (4 * math.pi) ** (dim / 2) * math.gamma(alpha) / math.gamma(self.smoothness)
        return scale * (1 + square) ** -alpha


class Gaussian(_Kernel):
    """k = exp(−½·‖(x − z)/ℓ‖₂²)."""

    kind: Literal["gaussian"] = "gaussian"

    @property
    def smoothness(self) -> float:
        return math.inf

    def scales(self, axes: int) -> Array:
        return math.sqrt(0.5) / self.lengthscales(axes)

    def profile(self, square: Array) -> Array:
        return gaussian(square)

    def spectrum(self, square: Array, dim: int) -> Array:
        return math.pi ** (dim / 2) * np.exp(-square / 4)


Kernel = Annotated[Matern | Gaussian, Field(discriminator="kind")]
