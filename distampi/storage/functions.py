"""A Q function as plain values and arrays, and back. What is read is checked before it is used."""

from typing import Any

import numpy as np
from pydantic import PositiveInt, TypeAdapter

from distampi.core.errors import SettingsError, StorageError
from distampi.core.extending import is_users
from distampi.core.spaces import Actions, Box
from distampi.rkhs.actions import ActionAxis, ActionKernel, OneHot, axis_boxes, class_count
from distampi.rkhs.features import Features, KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.grid import MOST_AXES
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.limiter import Limiter
from distampi.rkhs.regions import Regions
from distampi.rkhs.splines import SplineFeatures

#: A user's profile is stored at these squares, to know it again.
_SQUARES = np.array([0.01, 0.3, 1.0, 4.0])


class _MissingKernel(Kernel):
    """Stands in for a user's kernel, so that all else of a solution can be read."""

    stored: dict[str, Any]
    values: list[float]

    @property
    def is_users(self) -> bool:
        return True

    def profile(self, square: Any) -> Any:
        raise SettingsError(
            f"This solution's Q depends on the kernel {self.stored['kind']}, which is code and was "
            "not stored. Load it with da.load(path, kernel=...)."
        )


def _describe_kernel(features: KernelFeatures) -> dict[str, Any]:
    kernel, centers = features.kernel, features.centers
    if isinstance(kernel, _MissingKernel):
        return {"kernel": kernel.stored, "centers": centers, "profile": kernel.values}
    known_by = {"profile": kernel.profile(_SQUARES).tolist()} if kernel.is_users else {}
    return {"kernel": kernel.model_dump(mode="json"), "centers": centers} | known_by


def _kernel(stored: dict[str, Any], own: Kernel | None) -> Kernel:
    dump = stored["kernel"]
    if is_users(dump) and own is None:
        return _MissingKernel(
            lengthscale=dump["lengthscale"], stored=dump, values=stored["profile"]
        )
    kernel = Kernel.restored(dump, own)
    if kernel.is_users and not np.allclose(kernel.profile(_SQUARES), stored["profile"], 1e-9):
        raise SettingsError(
            f"{type(kernel).__name__}.profile gives other values than it did when this solution "
            "was fitted. Pass the kernel as it was then, or solve again."
        )
    return kernel


def _kernel_features(
    box: Box, stored: dict[str, Any], precision: str, own: Kernel | None
) -> KernelFeatures:
    if stored["centers"].shape[1:] != (box.dim,) or precision not in ("float32", "float64"):
        raise StorageError("The stored centres do not match their box.")
    return KernelFeatures(box, _kernel(stored, own), stored["centers"], precision)


def _describe_limiter(limiter: Limiter) -> dict[str, Any]:
    regions = limiter.regions
    return {
        "normals": regions.normals,
        "cuts": regions.cuts,
        "low": limiter.low,
        "high": limiter.high,
    }


def _limiter(stored: dict[str, Any], box: Box, space: Actions) -> Limiter:
    regions, low, high = (
        Regions(box, stored["normals"], stored["cuts"]),
        stored["low"],
        stored["high"],
    )
    if not (
        regions.normals.shape == (len(regions.cuts), box.dim)
        and regions.count.bit_count() == 1
        and low.shape == high.shape == (regions.count, class_count(space))
    ):
        raise StorageError("The stored limiter does not match its domain.")
    return Limiter(regions, low, high)


def describe(q: QFunction) -> dict[str, Any]:
    features, actions = q.features, q.actions
    if isinstance(features, KernelFeatures):
        states = {"kind": "nystrom", "precision": features.precision, **_describe_kernel(features)}
    else:
        assert isinstance(features, SplineFeatures)
        states = {"kind": "grid", "cells": features.cells}
    axes = [
        _describe_kernel(axis.features) | {"transform": axis.transform, "shares": axis.shares}
        for axis in getattr(actions, "axes", ())
    ]
    return {
        "offset": q.offset,
        "known": q.known,
        "weights": q.weights,
        "states": states | {"box": features.box.model_dump(mode="json")},
        "actions": {"space": actions.space.model_dump(mode="json"), "axes": axes},
        "limiter": q.limiter and _describe_limiter(q.limiter),
    }


def _state_features(stored: dict[str, Any], kernel: Kernel | None) -> Features:
    box = Box(**stored["box"])
    if stored["kind"] == "nystrom":
        return _kernel_features(box, stored, stored["precision"], kernel)
    cells = TypeAdapter(tuple[PositiveInt, ...]).validate_python(stored["cells"])
    if not len(cells) == box.dim <= MOST_AXES:
        raise StorageError("The stored grid does not match its box.")
    return SplineFeatures(box, cells)


def restore(stored: dict[str, Any], kernel: Kernel | None) -> QFunction:
    """`kernel` is the user's, if the function has one of their own class."""
    features = _state_features(stored["states"], kernel)
    space: Actions = TypeAdapter(Actions).validate_python(stored["actions"]["space"])
    actions: OneHot | ActionKernel
    if isinstance(space, Box):
        axes = [
            ActionAxis(
                _kernel_features(box, axis, "float64", kernel), axis["transform"], axis["shares"]
            )
            for box, axis in zip(axis_boxes(space), stored["actions"]["axes"], strict=True)
        ]
        actions = ActionKernel(space, tuple(axes))
    else:
        actions = OneHot(space)
    if stored["weights"].shape != (actions.size, features.size):  # the loops check no bounds
        raise StorageError("The stored weights do not match their basis.")
    limiter = stored.get("limiter") and _limiter(stored["limiter"], features.box, space)
    return QFunction(
        features, actions, stored["weights"], stored["offset"], limiter, stored.get("known", 1.0)
    )
