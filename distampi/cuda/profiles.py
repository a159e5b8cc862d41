"""A kernel's formula, as straight-line code for a GPU.

Compiled as Python, `1 + t` would turn float32 into float64, and `exp` would be a library call. So,
as with `Lanes` on the CPU, it is evaluated on an object that emits each operation. CUDA's
simulator evaluates it on NumPy's scalars.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils
from numba.cuda.extending import intrinsic
from numpy.lib.mixins import NDArrayOperatorsMixin

from distampi.rkhs.formulas import Formula, evaluate

_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul"}
#: In float32 each is one instruction. Those of the special function unit are good to 2 ulp.
_FAST = {
    "sqrt": "sqrt.approx",
    "exp": "ex2.approx",
    "log": "lg2.approx",
    "divide": "div.approx",
    "maximum": "max",
}


class _Scalar(NDArrayOperatorsMixin):
    """One float in the code being generated."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Any:
        name, kind = ufunc.__name__, self.value.type
        if name == "negative":
            return -1.0 * self
        if name == "exp" and isinstance(kind, ir.FloatType):
            inputs = (self * math.log2(math.e),)
        values = [x.value if isinstance(x, _Scalar) else kind(float(x)) for x in inputs]
        builder, signature = self.builder, ir.FunctionType(kind, [kind] * len(values))
        if name in _INSTRUCTIONS:
            return _Scalar(builder, getattr(builder, _INSTRUCTIONS[name])(*values))
        if isinstance(kind, ir.DoubleType):
            if name == "divide":
                return _Scalar(builder, builder.fdiv(*values))
            called = "__nv_fmax" if name == "maximum" else f"__nv_{name}"
            function = cgutils.get_or_insert_function(builder.module, signature, called)
            return _Scalar(builder, builder.call(function, values))
        operands = ", ".join(f"${k}" for k in range(len(values) + 1))
        code, constraints = f"{_FAST[name]}.ftz.f32 {operands};", "=f" + ",f" * len(values)
        result = _Scalar(builder, builder.asm(signature, code, constraints, values, False))
        return result * math.log(2) if name == "log" else result


def on_device(formula: Formula) -> Callable[[Any], Any]:
    """The formula as a function that kernels can call."""
    if cuda.config.ENABLE_CUDASIM:
        return np.errstate(divide="ignore")(partial(evaluate, formula))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return evaluate(formula, _Scalar(builder, values[0])).value

    return intrinsic(lambda _, square: (square(square), generate))
