"""A NumPy `Generator` whose draws with a row for each state are made from given uniform numbers."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distampi.core.spaces import Array
from distampi.sampling.quantiles import QUANTILES

#: Whole numbers from a wider range are seeds, which have to use all their bits.
_WIDEST_RANGE = 2**24


class RowGenerator(np.random.Generator):
    """`uniforms` is (k, n). A draw of shape (n, …) or (…, n) inverts the next of those k columns.

    Every other draw comes from the bit generator, as do all once the columns are used up. NumPy
    builds `choice` and `multivariate_normal` on the methods here, so they are covered too.
    """

    def __init__(self, bits: np.random.BitGenerator, uniforms: Array | None = None) -> None:
        super().__init__(bits)
        self.uniforms, self.used = np.empty((0, 0)) if uniforms is None else uniforms, 0

    def take(self, shape: tuple[int, ...]) -> Array | None:
        """The next columns, in this shape. None if it has no row for each state."""
        (columns, n), start = self.uniforms.shape, self.used
        if not n or shape.count(n) != 1 or not 0 < math.prod(shape) // n <= columns - start:
            return None
        axis, self.used = shape.index(n), start + math.prod(shape) // n
        taken = self.uniforms[start : self.used].reshape(*shape[:axis], *shape[axis + 1 :], n)
        return np.array(np.moveaxis(taken, -1, axis), order="C")

    def _uniforms_for(self, size: Any, parameters: list[Array]) -> Array | None:
        if any(each.dtype.kind not in "fiu" for each in parameters):
            return None
        shapes = [each.shape for each in parameters]
        shape = np.broadcast_shapes(*shapes) if size is None else np.broadcast_shapes(size)
        return self.take(shape) if np.broadcast_shapes(shape, *shapes) == shape else None

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
    ) -> Any:
        ends = [np.asarray(end) for end in ((0, low) if high is None else (low, high))]
        if np.dtype(dtype) == np.int64 and all(end.dtype.kind == "i" for end in ends):
            count = ends[1].astype(float) - ends[0] + endpoint
            usual = np.all((count >= 1) & (count <= _WIDEST_RANGE))
            if usual and (u := self._uniforms_for(size, ends)) is not None:
                return ends[0] + (u * count).astype(np.int64)
        return super().integers(low, high, size, dtype, endpoint)


def _by_inversion(quantile: Callable[..., Array | None]) -> Callable[..., Any]:
    """The method of the quantile's name. Options such as `dtype` and `out` are left to NumPy."""
    ordinary, name = getattr(np.random.Generator, quantile.__name__), quantile.__name__
    parameters = list(inspect.signature(quantile).parameters.values())[1:]
    size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    signature = inspect.Signature([*parameters, size])

    def draw(self: RowGenerator, *args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return ordinary(self, *args, **kwargs)
        size, arrays = given.pop("size", None), {k: np.asarray(v) for k, v in given.items()}
        u = self._uniforms_for(size, list(arrays.values()))
        if name != "binomial":
            arrays = {k: v.astype(float) if u is not None else v for k, v in arrays.items()}
        found = None if u is None else quantile(u, **arrays)
        return ordinary(self, *args, **kwargs) if found is None else found

    draw.__name__, draw.__doc__ = name, ordinary.__doc__
    return draw


for _quantile in QUANTILES:
    setattr(RowGenerator, _quantile.__name__, _by_inversion(_quantile))
