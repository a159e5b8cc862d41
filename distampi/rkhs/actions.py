"""Functions of the action that Q is built from: Q(s, a) = offset + Σⱼ ψⱼ(a)·qⱼ(s).

For a finite set, ψ is one-hot and qⱼ is the Q of action j. For a box, ψ holds features of a
kernel over actions, which makes the kernel over pairs the product k(s, s′)·k(a, a′). Either way
the penalty is Σⱼ ‖qⱼ‖², and one row of the state kernel serves every action.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from distampi.core.spaces import Actions, Array, Box, Discrete, Domain, Joint
from distampi.rkhs.features import KernelFeatures, Mix
from distampi.rkhs.kernels import Kernel

#: The actions whose kernel values stay in the cache.
_CHUNK = 4096
#: The bins on each axis of continuous actions. Each holds a node of the coarsest rule.
BINS = {1: 6, 2: 4, 3: 3}


def action_count(domain: Domain) -> int:
    """The functions of the state that are fitted apart."""
    return 1 if isinstance(domain.actions, Box) else domain.actions.n


def class_count(space: Actions) -> int:
    if not isinstance(space, Box):
        return space.n
    return len(space.choices) * BINS[space.quantity.dim] ** space.quantity.dim


def classes(space: Actions, actions: Array) -> Array:
    """A number for each action: its own, or that of its choice and its quantity's bin."""
    if not isinstance(space, Box):
        return space.index(actions)
    dim = space.quantity.dim
    bins, unit = BINS[dim], space.quantity.to_unit(actions[..., -dim:])
    digits = np.minimum(unit * bins, bins - 1).astype(np.int64)
    found = digits @ bins ** np.arange(dim)[::-1]
    return found if dim == space.dim else found + bins**dim * actions[..., 0].astype(np.int64)


@dataclass(frozen=True)
class OneHot:
    """One function of the state per action."""

    space: Discrete | Joint

    @property
    def size(self) -> int:
        return self.space.n

    @property
    def shares(self) -> Array:
        """E ψⱼ² under uniform actions."""
        return np.full(self.size, 1 / self.size)

    def mix(self, actions: Array) -> Mix:
        return Mix(self.space.index(actions), np.ones((len(actions), 1)))

    def at(self, rows: Array, actions: Array) -> Array:
        """Σⱼ ψⱼ(actions)·rows[:, j], for one action per row."""
        return rows[np.arange(len(rows)), self.space.index(actions)]


@dataclass(frozen=True, eq=False)
class ActionAxis:
    """ψ(a) = k(a, centers)·transform on one axis. E ψψᵀ is diag(shares) for uniform a."""

    features: KernelFeatures
    transform: Array
    shares: Array

    @staticmethod
    def build(box: Box, kernel: Kernel, count: int) -> "ActionAxis":
        if box.categorical or (box.integer and box.width[0] < count):
            unit = (np.arange(box.width[0] + 1) + 0.5) / (box.width[0] + 1)
        elif box.periodic:
            unit = np.arange(count) / count
        else:  # closer together at the ends, where a kernel has neighbours on one side only
            unit = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
        features = KernelFeatures(box, kernel, box.from_unit(unit[:, None]))
        spectrum, vectors = np.linalg.eigh(features.matrix(features.centers))
        kept = spectrum > 1e-11 * spectrum[-1]
        whiten = vectors[:, kept] / np.sqrt(spectrum[kept])
        even = features.matrix(box.from_unit((np.arange(512.0)[:, None] + 0.5) / 512)) @ whiten
        shares, rotation = np.linalg.eigh(even.T @ even / len(even))
        transform = (whiten @ rotation)[:, ::-1]
        transform *= np.where(
            transform[0] < 0, -1, 1
        )  # LAPACK's choice of signs varies with the machine
        return ActionAxis(features, np.ascontiguousarray(transform), shares[::-1].copy())

    def __call__(self, actions: Array) -> Array:
        """ψ at an array of numbers, on a new last axis."""
        column = np.ascontiguousarray(actions).reshape(-1, 1)
        out = np.empty((len(column), len(self.shares)))
        for start in range(0, len(column), _CHUNK):
            part = slice(start, start + _CHUNK)
            np.matmul(self.features.transposed(column[part]).T, self.transform, out=out[part])
        return out.reshape(*actions.shape, len(self.shares))


@dataclass(frozen=True, eq=False)
class ActionKernel:
    """The product of one kernel per axis of a box of actions."""

    space: Box
    axes: tuple[ActionAxis, ...]

    @staticmethod
    def build(space: Box, kernels: list[Kernel], count: int) -> "ActionKernel":
        axes = zip(axis_boxes(space), kernels, strict=True)
        return ActionKernel(space, tuple(ActionAxis.build(*axis, count) for axis in axes))

    @property
    def size(self) -> int:
        return math.prod(len(axis.shares) for axis in self.axes)

    @property
    def shares(self) -> Array:
        return reduce(np.kron, [axis.shares for axis in self.axes])

    def mix(self, actions: Array) -> Mix:
        product = np.ones((len(actions), 1))
        for axis, column in zip(self.axes, actions.T, strict=True):
            size = product.shape[1] * len(axis.shares)
            product = (product[:, :, None] * axis(column)[:, None, :]).reshape(len(actions), size)
        return Mix.dense(product)

    def at(self, rows: Array, actions: Array) -> Array:
        return np.einsum("nj,nj->n", rows, self.mix(actions).weights)

    def on_nodes(self, nodes: list[Array]) -> list[Array]:
        """ψ of each axis at its nodes, which are (n, count), or (1, count) for all states."""
        return [axis(points) for axis, points in zip(self.axes, nodes, strict=True)]


def contract(rows: Array, matrices: list[Array]) -> Array:
    """Multiply each row by the Kronecker product of its matrices, which are (n or 1, out, in)."""
    for matrix in matrices:  # each turn uses up the first axis and appends a new last one
        (n, size), (_, new, old) = rows.shape, matrix.shape
        leading = rows.reshape(n, old, size // old)
        rows = (leading.swapaxes(1, 2) @ matrix.swapaxes(1, 2)).reshape(n, size // old * new)
    return rows


def axis_boxes(box: Box) -> list[Box]:
    """Each axis as a box of its own."""
    return [Box.of_axes([axis]) for axis in box.axes]


ActionFeatures: TypeAlias = OneHot | ActionKernel
