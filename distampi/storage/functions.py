"""A Q function as plain values and arrays, and back. What is read is checked before it is used."""

from typing import Any

from pydantic import PositiveInt, TypeAdapter

from distampi.errors import StorageError
from distampi.rkhs.actions import ActionAxis, ActionKernel, OneHot, axis_boxes, class_count
from distampi.rkhs.features import Features, KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.grid import MOST_AXES
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.limiter import Limiter
from distampi.rkhs.regions import Regions
from distampi.rkhs.splines import SplineFeatures
from distampi.spaces import Actions, Box


def _describe_kernel(features: KernelFeatures) -> dict[str, Any]:
    return {"kernel": features.kernel.model_dump(mode="json"), "centers": features.centers}


def _kernel_features(box: Box, stored: dict[str, Any], precision: str) -> KernelFeatures:
    if stored["centers"].shape[1:] != (box.dim,) or precision not in ("float32", "float64"):
        raise StorageError("The stored centres do not match their box.")
    kernel = TypeAdapter(Kernel).validate_python(stored["kernel"])
    return KernelFeatures(box, kernel, stored["centers"], precision)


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


def _state_features(stored: dict[str, Any]) -> Features:
    box = Box(**stored["box"])
    if stored["kind"] == "nystrom":
        return _kernel_features(box, stored, stored["precision"])
    cells = TypeAdapter(tuple[PositiveInt, ...]).validate_python(stored["cells"])
    if not len(cells) == box.dim <= MOST_AXES:
        raise StorageError("The stored grid does not match its box.")
    return SplineFeatures(box, cells)


def restore(stored: dict[str, Any]) -> QFunction:
    features = _state_features(stored["states"])
    space: Actions = TypeAdapter(Actions).validate_python(stored["actions"]["space"])
    actions: OneHot | ActionKernel
    if isinstance(space, Box):
        axes = [
            ActionAxis(_kernel_features(box, axis, "float64"), axis["transform"], axis["shares"])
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
