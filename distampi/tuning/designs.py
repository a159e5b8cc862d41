"""The part of a kernel's trial that does not depend on the targets, and can serve again.

For each group of rows the design is K·W, where K is the kernel between the rows and the centres,
and W whitens the kernel among the centres. The quick way to its Gram matrix, Wᵀ(KᵀK)W, takes a
third of the arithmetic of (KW)ᵀ(KW). But W magnifies the rounding of KᵀK, so it serves only where
n·λ is large enough to hide that.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from distampi.core.spaces import Array
from distampi.rkhs.features import KernelFeatures
from distampi.system import machine

#: The quick way leaves out the directions in which the centres' kernel is smaller than this.
_FAINT = 1e-9
#: How far n·λ must be above the rounding of the quick Gram matrix.
_HEADROOM = 25
#: The rows that a thread takes at a time.
_PIECE = 1024


class Designs:
    def __init__(self, features: KernelFeatures, points: Array, groups: list[Array]) -> None:
        self.features, self._points, self._groups = features, points, groups
        spectrum, vectors = np.linalg.eigh(features.matrix(features.centers))
        usable = spectrum > 1e-13 * spectrum[-1]
        self._whiten = vectors[:, usable] / np.sqrt(spectrum[usable])
        self._faint = np.count_nonzero(spectrum[usable] < _FAINT)
        rounding = np.finfo(float).eps * len(groups[0]) / max(spectrum[0], _FAINT)
        #: The least n·λ at which the quick way is accurate.
        self.floor = _HEADROOM * rounding
        #: For each way and group: the Gram matrix's eigenvalues and eigenvectors.
        self._spectra: dict[bool, list[Any]] = {}

    def _whitening(self, quick: bool) -> Array:
        return self._whiten[:, self._faint :] if quick else self._whiten

    def project(self, y: Array, *, quick: bool) -> tuple[Array, Array]:
        """All the groups' eigenvalues, and designᵀ·y along their eigenvectors."""
        whiten, known = self._whitening(quick), quick in self._spectra

        def sums(rows: Array) -> tuple[Any, Array]:
            design = self.features.matrix(self._points[rows])
            if not quick:
                design = design @ whiten
            return 0 if known else design.T @ design, y[rows] @ design

        def spectrum_of(gram: Any) -> Any:
            return np.linalg.eigh(whiten.T @ gram @ whiten if quick else gram)

        spectra, moments = [], []
        with ThreadPoolExecutor(min(machine.cores(), 8)) as threads:
            pieces = (np.array_split(rows, -(-len(rows) // _PIECE)) for rows in self._groups)
            for parts in [threads.map(sums, piece) for piece in pieces]:
                gram, moment = map(sum, zip(*parts, strict=True))
                moments.append(moment @ whiten if quick else moment)
                if not known:
                    spectra.append(threads.submit(spectrum_of, gram))
        seen, turns = zip(
            *self._spectra.setdefault(quick, [future.result() for future in spectra]), strict=True
        )
        along = [moment @ turn for moment, turn in zip(moments, turns, strict=True)]
        return np.maximum(np.concatenate(seen), 1e-300), np.concatenate(along)

    def weights(self, along: Array, *, quick: bool) -> Array:
        """(groups, M): the centres' weights, from coefficients in the order of `project`."""
        parts = zip(self._spectra[quick], np.split(along, len(self._groups)), strict=True)
        return np.stack([self._whitening(quick) @ (turn @ part) for (_, turn), part in parts])
