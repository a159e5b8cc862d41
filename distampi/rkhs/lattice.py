"""Operators on a regular grid: the kernel, and modes that suit both it and the samples."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import scipy  # it imports scipy.fft on first use, which loading a solution never makes
from scipy import linalg

from distampi.core.spaces import Array
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.spline_loops import bsplines
from distampi.rkhs.splines import SplineFeatures

#: Lags beyond the grid, over which the splines' prefilter dies out: it decays like 0.27ᵏ.
_MARGIN = 28
#: A single axis longer than this uses cosines as its modes, and no eigenvectors.
_DENSE_AXIS = 768


def _coefficient_lags(kernel: Kernel, scales: Array, cells: tuple[int, ...], wraps: Array) -> Array:
    """The covariance of spline coefficients at each lag, so that the splines interpolate k."""
    from scipy.ndimage import spline_filter1d

    squares = []
    for scale, count, periodic in zip(scales, cells, wraps, strict=True):
        lag = np.arange(count + 3 + _MARGIN) / count
        squares.append((scale * (np.sin(np.pi * lag) / np.pi if periodic else lag)) ** 2)
    table = kernel.profile(reduce(np.add.outer, squares))
    for axis, count in enumerate(cells):
        for _ in range(2):  # once for each argument of the kernel
            table = spline_filter1d(table, axis=axis, mode="mirror")
        table = table.take(range(count + 3), axis)
    return table


def _along_axes(values: Array, matrices: list[Array]) -> Array:
    """Multiply (J, M) values by one matrix per axis."""
    count = len(values)
    for matrix in matrices:  # each turn uses up the first axis and appends a new last one
        values = values.reshape(count, matrix.shape[1], -1).swapaxes(1, 2) @ matrix.T
    return values.reshape(count, -1)


class Lattice:
    """K, the covariance of the coefficients, as an operator on (J, M) arrays.

    K is Toeplitz, so it is applied on a torus of twice the size. That is exact: nothing wraps
    around unless its axis is periodic.
    """

    def __init__(self, features: SplineFeatures, kernel: Kernel) -> None:
        box = features.box
        self.nodes = features.nodes
        self.lags = _coefficient_lags(kernel, kernel.scales(box.dim), features.cells, box.wraps)
        self._torus = [scipy.fft.next_fast_len(2 * count - 1, real=True) for count in self.nodes]
        around = np.pad(self.lags, [(0, 1)] * box.dim)
        for axis, (size, count) in enumerate(zip(self._torus, self.nodes, strict=True)):
            lag = np.minimum(np.arange(size), size - np.arange(size))
            around = around.take(np.minimum(lag, count), axis)
        self._symbol = scipy.fft.rfftn(around).real

    def __call__(self, weights: Array) -> Array:
        # One axis at a time, which skips the lines that are all padding.
        last, leading = self._torus[-1], list(enumerate(self._torus[:-1], 1))
        waves = scipy.fft.rfft(weights.reshape(-1, *self.nodes), last)
        for axis, size in reversed(leading):
            waves = scipy.fft.fft(waves, size, axis, overwrite_x=True)
        waves *= self._symbol
        for axis, _ in leading:
            waves = scipy.fft.ifft(waves, axis=axis, overwrite_x=True)
            waves = waves[(slice(None),) * axis + (slice(self.nodes[axis - 1]),)]
        return scipy.fft.irfft(waves, last)[..., : self.nodes[-1]].reshape(weights.shape)


def _mass(cells: int, density: Array) -> Array:
    """E φφᵀ on one axis, for a density that is given on equal bins."""
    points, weights = np.polynomial.legendre.leggauss(4)
    values = np.array(bsplines(points / 2))
    block = (values * weights / 2) @ values.T / cells
    mass = np.zeros((cells + 3, cells + 3))
    for cell in range(cells):
        mass[cell : cell + 4, cell : cell + 4] += density[cell * len(density) // cells] * block
    return mass


class Modes:
    """A transform W for which W·K·Wᵀ is nearly diag(`variances`), and E φφᵀ nearly WᵀW.

    It is a product of one eigenbasis per axis. Unlike Fourier modes, those know where the box
    ends and how dense τ's marginals are, so the solver's steps do not grow as λ shrinks.
    """

    backward: Callable[[Array], Array]  #: Wᵀ
    measure: Callable[[Array], Array]  #: its inverse

    def __init__(
        self, features: SplineFeatures, kernel: Kernel, lattice: Lattice, densities: list[Array]
    ) -> None:
        nodes, box = features.nodes, features.box
        if box.dim == 1 and nodes[0] > _DENSE_AXIS:
            self._use_cosines(kernel, features.cells[0], nodes[0])
            return
        matrices, correlations = [], []
        for axis, (scale, cells) in enumerate(
            zip(kernel.scales(box.dim), features.cells, strict=True)
        ):
            lags = _coefficient_lags(kernel, np.array([scale]), (cells,), box.wraps[[axis]])
            root = np.linalg.cholesky(_mass(cells, densities[axis]))
            matrix = (root @ np.linalg.eigh(root.T @ linalg.toeplitz(lags) @ root)[1]).T
            power = np.abs(scipy.fft.rfft(matrix, 2 * len(matrix))) ** 2
            correlation = scipy.fft.irfft(power)[:, : len(matrix)]
            correlation[:, 1:] *= 2  # the negative lags
            matrices.append(matrix)
            correlations.append(correlation)
        self.variances = np.maximum(_along_axes(lattice.lags[None], correlations).ravel(), 0)
        transposed = [matrix.T for matrix in matrices]
        inverses = [np.linalg.inv(matrix) for matrix in transposed]
        self.measure = lambda x: _along_axes(x, inverses)
        self.backward = lambda x: _along_axes(x, transposed)

    def _use_cosines(self, kernel: Kernel, cells: int, nodes: int) -> None:
        angle, scale = math.pi * np.arange(nodes) / nodes, kernel.scales(1)[0]
        mass = np.polynomial.chebyshev.chebval(np.cos(angle), [2416, 2382, 240, 2]) / 5040
        aliases = cells * (angle + 2 * math.pi * np.arange(-3, 4)[:, None]) / scale
        spectrum = kernel.spectrum(aliases**2, 1).sum(axis=0) / scale
        self.variances = mass * spectrum / ((2 + np.cos(angle)) / 3) ** 2
        root = np.sqrt(mass / cells)
        self.measure = lambda x: scipy.fft.dct(x, norm="ortho") / root
        self.backward = lambda x: scipy.fft.idct(root * x, norm="ortho")
