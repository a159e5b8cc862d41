"""A kernel's profile as data: the few operations that the CPU's and the GPU's loops can emit.

A profile is called once on a symbol, which notes what is done to it. The result is text, so it can
key numba's cache, and one compiled loop serves every kernel with that formula.
"""

import json
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

#: JSON: a list of [ufunc, operand, ...]. A float is a constant, and an integer i the value of step
#: i, where the argument is step 0. The last step is the result.
Formula = str

PRIMITIVES = ("add", "subtract", "multiply", "divide", "negative", "sqrt", "exp", "log", "maximum")
#: Whole and half powers up to this are products, which are faster and more exact than exp and log.
_MULTIPLIED = 32


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, _Symbol) or 2 * exponent % 1 or not 0 < abs(exponent) <= _MULTIPLIED:
        return np.exp(exponent * np.log(base))
    if exponent < 0:
        return 1 / _power(base, -exponent)
    if exponent % 1:
        return np.sqrt(base) if exponent < 1 else np.sqrt(base) * _power(base, exponent - 0.5)
    if exponent % 2:
        return base if exponent == 1 else base * _power(base, exponent - 1)
    return _power(base * base, exponent / 2)


DERIVED: dict[str, Callable[..., Any]] = {
    "power": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "log1p": lambda x: np.log(1 + x),
    "absolute": lambda x: np.maximum(x, -x),
    "minimum": lambda x, y: -np.maximum(-x, -y),
    "positive": lambda x: x,
}


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """The value of the last of these steps so far."""

    def __init__(self, steps: list[list[Any]]) -> None:
        self.steps, self.index = steps, len(steps)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or not all(isinstance(x, _Symbol | numbers.Real) for x in inputs):
            raise TypeError(f"np.{name} is applied to something other than single numbers")
        if name in DERIVED:
            return DERIVED[name](*inputs)
        if name not in PRIMITIVES:
            raise TypeError(f"it uses {name}")
        if name == "divide" and not isinstance(inputs[1], _Symbol):
            return self * (1 / inputs[1])
        self.steps.append(
            [name, *(x.index if isinstance(x, _Symbol) else float(x) for x in inputs)]
        )
        return _Symbol(self.steps)

    def clip(self, low: Any = None, high: Any = None, **_: Any) -> Any:
        clipped = self if low is None or low == -math.inf else np.maximum(self, low)
        return clipped if high is None or high == math.inf else np.minimum(clipped, high)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("it needs its argument as an array")

    def __bool__(self) -> bool:
        raise TypeError("it branches on its argument")


def trace(profile: Callable[[Any], Any]) -> Formula:
    """It raises whatever the profile does on meeting a symbol, such as a TypeError."""
    result = profile(_Symbol(steps := list[list[Any]]()))
    if not (isinstance(result, _Symbol) and result.index):
        raise TypeError("it does not compute anything from its argument")
    return json.dumps(steps[: result.index], allow_nan=False)


def evaluate(formula: Formula, square: Any) -> Any:
    """On anything that NumPy's ufuncs take, such as the values of a code generator."""
    values = [square]
    for name, *operands in json.loads(formula):
        values.append(getattr(np, name)(*(values[x] if type(x) is int else x for x in operands)))
    return values[-1]
