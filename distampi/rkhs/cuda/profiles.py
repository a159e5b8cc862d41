"""The profiles of `kernels`, as straight-line code for a GPU.

Compiled as Python, `1 + t` would turn float32 into float64, and `exp` would be a library call. So,
as with `Lanes` on the CPU, a profile is called on an object that emits each operation. CUDA's
simulator calls it on NumPy's scalars.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils
from numba.cuda.extending import intrinsic
from numpy.lib.mixins import NDArrayOperatorsMixin

from distampi.rkhs.kernels import Profile

_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul"}


class _Scalar(NDArrayOperatorsMixin):
    """One float in the code being generated."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Any:
        name, kind = ufunc.__name__, self.value.type
        if name == "negative":
            return -1.0 * self
        if name == "divide" and not isinstance(inputs[1], _Scalar):
            return self * (1 / inputs[1])
        if name in _INSTRUCTIONS:
            values = (x.value if isinstance(x, _Scalar) else kind(float(x)) for x in inputs)
            return _Scalar(self.builder, getattr(self.builder, _INSTRUCTIONS[name])(*values))
        if name not in ("sqrt", "exp"):
            return NotImplemented
        signature = ir.FunctionType(kind, [kind])
        if isinstance(kind, ir.DoubleType):
            function = cgutils.get_or_insert_function(
                self.builder.module, signature, f"__nv_{name}"
            )
            return _Scalar(self.builder, self.builder.call(function, [self.value]))
        # Each is one instruction of the special function unit, good to 2 ulp.
        name, x = ("ex2", self * math.log2(math.e)) if name == "exp" else (name, self)
        code = f"{name}.approx.ftz.f32 $0, $1;"
        return _Scalar(self.builder, self.builder.asm(signature, code, "=f,f", [x.value], False))


def on_device(profile: Profile) -> Profile:
    """The profile as a function that kernels can call."""
    if cuda.config.ENABLE_CUDASIM:
        return profile

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return profile(_Scalar(builder, values[0])).value

    return intrinsic(lambda _, square: (square(square), generate))
