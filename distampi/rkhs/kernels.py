"""Stationary kernels. Length scales are shares of the box's width: one, or one per axis."""

import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from distampi.core.errors import SettingsError
from distampi.core.extending import Extensible
from distampi.core.spaces import Array
from distampi.core.spec import FROM_NUMPY
from distampi.rkhs import formulas

#: The values of ν at which Matérn's kernel has a closed form. ∞ is the Gaussian.
CLOSED_FORMS = (0.5, 1.5, 2.5, math.inf)
#: Differences of this order at 0 show any ν below half of it.
_ORDER = 8


class Kernel(Extensible):
    """k(x, z) = profile(‖(x − z)/ℓ‖₂²), where ℓ is `lengthscale`. A subclass writes `profile`.

    >>> class Cauchy(Kernel):
    ...     def profile(self, square):
    ...         return 1 / (1 + square)
    """

    lengthscale: Annotated[PositiveFloat | tuple[PositiveFloat, ...] | None, FROM_NUMPY] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if type(self).profile is Kernel.profile:
            raise SettingsError(f"{type(self).__name__} needs the method profile(self, square).")
        return self

    def __hash__(self) -> int:
        return hash((type(self), self.lengthscale))

    def profile(self, square: Any) -> Any:
        """The kernel at squared, scaled distances. It is 1 at 0."""
        raise NotImplementedError

    def spectrum(self, square: Array, dim: int) -> Array:
        """The profile's Fourier transform in `dim` dimensions, at squared frequencies.

        Only `Grid` needs it.
        """
        raise NotImplementedError

    @property
    def has_spectrum(self) -> bool:
        """One that was inherited from above `profile` is another kernel's."""
        owner = next(c for c in type(self).__mro__ if {"profile", "spectrum"} & vars(c).keys())
        return owner is not Kernel and "spectrum" in vars(owner)

    @property
    def family_is_open(self) -> bool:
        """Whether the default may choose ν."""
        return False

    def completed(self) -> Self:
        """With a value for each setting but the length scale."""
        return self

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

    def scales(self, axes: int) -> Array:
        """The factors that turn differences in the unit cube into the profile's argument."""
        return 1 / self.lengthscales(axes)

    @cached_property
    def formula(self) -> formulas.Formula:
        """The profile, for the fused loops."""
        try:
            return formulas.trace(self.completed().profile)
        except SettingsError:
            raise
        except (TypeError, AttributeError, ValueError) as error:
            known = ", ".join(sorted([*formulas.PRIMITIVES[5:], *formulas.DERIVED, "clip"]))
            raise SettingsError(
                f"{type(self).__name__}.profile cannot be compiled: {error}. Write it with "
                f"arithmetic and NumPy's {known}."
            ) from error

    @property
    def smoothness(self) -> float:
        """ν, for which the profile is as rough at 0 as r^2ν. The paper's α is ν + d/2."""
        return self._measured_smoothness

    @cached_property
    def _measured_smoothness(self) -> float:
        """A high difference with the step h shrinks like h^2ν. Beyond ν = 3.7 it counts as ∞."""
        distances = np.geomspace(1e-6, 1e6, 241)
        reach = distances[np.argmax(self.profile(distances**2) < 0.5)]
        places = np.arange(_ORDER + 1) - _ORDER / 2
        wide, narrow = (
            abs(np.diff(self.profile((share * reach * places) ** 2), _ORDER)[0]) + 1e-300
            for share in (0.03, 0.015)
        )
        nu = math.log2(wide / narrow) / 2
        return max(round(4 * nu) / 4, 0.25) if nu < 3.7 and narrow > 1e-13 else math.inf

    def check(self, dim: int) -> None:
        """Raise unless it is a kernel on so many axes, as far as a few random points show."""
        name, points = type(self).__name__, np.random.default_rng(0).normal(size=(160, dim))
        squares = np.sum((points[:, None] - points) ** 2, axis=2) / dim
        with np.errstate(all="ignore"):
            grams = [np.asarray(self.profile(scale * squares)) for scale in (0.03, 0.3, 3, 30, 3e3)]
        if not all(gram.shape == squares.shape and np.isfinite(gram).all() for gram in grams):
            raise SettingsError(
                f"{name}.profile must give a finite number at each square from 0 up."
            )
        if abs(grams[0][0, 0] - 1) > 1e-9:
            raise SettingsError(
                f"{name}.profile is {grams[0][0, 0]:.6g} at 0, and must be 1. Divide it by that: a "
                "factor on the kernel only divides the ridge."
            )
        if (least := min(np.linalg.eigvalsh(gram)[0] for gram in grams)) < -1e-9:
            raise SettingsError(
                f"{name} is not positive definite in {dim} dimensions: a matrix of its values has "
                f"the eigenvalue {least:.2g}. Its argument is the distance squared."
            )


class Matern(Kernel):
    """k = 2^(1−ν)/Γ(ν) · tᵛ·Kᵥ(t), with t = √(2ν)·‖(x − z)/ℓ‖₂.

    The paper's smoothness is α = ν + d/2. `Nystrom` takes ν = 0.5, 1.5 or 2.5, and `Grid` any.
    """

    kind: Literal["matern"] = "matern"
    nu: Annotated[float, Field(gt=0, le=50)] | None = None

    @property
    def family_is_open(self) -> bool:
        return self.nu is None and not self.is_users

    def completed(self) -> Self:
        return self if self.nu else self.replace(nu=2.5)

    @property
    def smoothness(self) -> float:
        return (self.nu or 2.5) if self.has_spectrum else self._measured_smoothness

    def scales(self, axes: int) -> Array:
        return math.sqrt(2 * (self.nu or 2.5)) / self.lengthscales(axes)

    def profile(self, square: Any) -> Any:
        nu, t = self.nu or 2.5, np.sqrt(square)
        if nu == 0.5:
            return np.exp(-t)
        if nu in CLOSED_FORMS:
            return (1 + t if nu == 1.5 else 1 + t + square / 3) * np.exp(-t)
        from scipy.special import kv

        apart = t > 10 ** (-200 / max(nu, 1))  # any closer, Kᵥ overflows and the kernel is 1
        values = np.ones_like(t)
        values[apart] = 2 ** (1 - nu) / math.gamma(nu) * (t[apart] ** nu * kv(nu, t[apart]))
        return values

    def spectrum(self, square: Array, dim: int) -> Array:
        alpha = self.smoothness + dim / 2
        scale = (4 * math.pi) ** (dim / 2) * math.gamma(alpha) / math.gamma(self.smoothness)
        return scale * (1 + square) ** -alpha


class Gaussian(Kernel):
    """k = exp(−½·‖(x − z)/ℓ‖₂²)."""

    kind: Literal["gaussian"] = "gaussian"

    @property
    def smoothness(self) -> float:
        return math.inf if self.has_spectrum else self._measured_smoothness

    def scales(self, axes: int) -> Array:
        return math.sqrt(0.5) / self.lengthscales(axes)

    def profile(self, square: Any) -> Any:
        return np.exp(-square)

    def spectrum(self, square: Array, dim: int) -> Array:
        return math.pi ** (dim / 2) * np.exp(-square / 4)


def needs_grid(kernel: Kernel | None) -> bool:
    """Whether only the grid can take it, because its profile cannot be compiled."""
    try:
        return bool(kernel and kernel.has_spectrum and not kernel.formula)
    except SettingsError:
        return True
