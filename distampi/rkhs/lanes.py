"""SIMD vectors for numba intrinsics, with NumPy's syntax.

Left to itself, LLVM vectorises the kernel loops at half the machine's width and stops at `exp`.
A `Lanes` stands for one vector while numba generates code: arithmetic on it, and the ufuncs that a
kernel's formula is made of, emit vector instructions.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from distampi.system.compiling import VECTOR_BYTES as VECTOR_BYTES

_FLAGS = ("contract", "nnan", "ninf", "nsz", "arcp")  # not "reassoc": exp relies on rounding
_INDEX = ir.IntType(32)


@cache
def _exp2_coefficients(degree: int) -> list[float]:
    """A near-minimax polynomial for 2^f on [−½, ½], highest power first."""
    series = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[-0.5, 0.5])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


@cache
def _log_coefficients(degree: int) -> list[float]:
    """The same for log((1 + s)/(1 − s))/s, in s², where that ratio lies between √½ and √2."""
    series = np.polynomial.Chebyshev.interpolate(
        lambda z: 2 * np.arctanh(np.sqrt(z)) / np.sqrt(z), degree, domain=[0, 0.02944]
    )
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _operator(instruction: str, *, swap: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        operands = (self.value, self.like(other).value)
        emit = getattr(self.builder, instruction)
        return Lanes(self.builder, emit(*(operands[::-1] if swap else operands), flags=_FLAGS))

    return apply


class Lanes:
    """One vector of floats in the code being generated."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__ = _operator("fsub")
    __rsub__ = _operator("fsub", swap=True)
    __truediv__ = _operator("fdiv")
    add, multiply, subtract, divide = __add__, __mul__, __sub__, __truediv__

    def negative(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fneg(self.value, flags=_FLAGS))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "Lanes":
        return getattr(Lanes, ufunc.__name__)(*map(self.like, inputs))

    @property
    def bits(self) -> int:
        return 32 if isinstance(self.value.type.element, ir.FloatType) else 64

    def like(self, other: Any) -> "Lanes":
        """A number or an LLVM scalar, repeated in every lane of a vector of this type."""
        if isinstance(other, Lanes):
            return other
        return splat(self.builder, other, self.value.type)

    def _call(self, name: str, result: ir.Type, *args: ir.Value, flags: Any = _FLAGS) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        name = f"llvm.{name}.v{self.value.type.count}f{self.bits}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args, fastmath=flags)

    def sqrt(self) -> "Lanes":
        return Lanes(self.builder, self._call("sqrt", self.value.type, self.value))

    def maximum(self, other: Any) -> "Lanes":
        larger = self._call("maxnum", self.value.type, self.value, self.like(other).value)
        return Lanes(self.builder, larger)

    def _polynomial(self, coefficients: list[float]) -> "Lanes":
        total = self.like(coefficients[0])
        for coefficient in coefficients[1:]:
            total = total * self + coefficient
        return total

    def _integers(self, value: int) -> ir.Constant:
        count = self.value.type.count
        return ir.Constant(ir.VectorType(ir.IntType(self.bits), count), [value] * count)

    def log(self) -> "Lanes":
        """For x > 0, to a few ulp: x is 2ᵉ·m, and log m a series in s = (m − 1)/(m + 1)."""
        builder, kind = self.builder, self.value.type
        fraction, degree, dtype = (23, 2, "4") if self.bits == 32 else (52, 7, "8")
        root = np.array(0.5**0.5, "f" + dtype).view("i" + dtype).item()
        shift = self._integers(fraction)
        bits = builder.bitcast(self.value, shift.type)
        whole = builder.ashr(builder.sub(bits, self._integers(root)), shift)
        m = Lanes(builder, builder.bitcast(builder.sub(bits, builder.shl(whole, shift)), kind))
        if self.bits == 64:  # AVX2 cannot convert 64-bit integers
            whole = builder.trunc(whole, ir.VectorType(_INDEX, kind.count))
        s, power = (m - 1) / (m + 1), Lanes(builder, builder.sitofp(whole, kind))
        return s * (s * s)._polynomial(_log_coefficients(degree)) + power * math.log(2)

    def exp(self) -> "Lanes":
        """e^x below overflow, to a few ulp. It levels off far above the slow subnormal range."""
        builder = self.builder
        fraction, degree, floor = (23, 5, -50.0) if self.bits == 32 else (52, 11, -300.0)
        x = self.maximum(floor)
        shifter = 1.5 * 2.0**fraction  # adding it leaves the nearest integer in the low bits
        shifted = x * math.log2(math.e) + shifter
        rest = x * math.log2(math.e) - (shifted - shifter)
        power, shift = rest._polynomial(_exp2_coefficients(degree)), self._integers(fraction)
        exponent = builder.shl(builder.bitcast(shifted.value, shift.type), shift)
        scaled = builder.add(builder.bitcast(power.value, shift.type), exponent)
        return Lanes(builder, builder.bitcast(scaled, self.value.type))

    def part(self, start: int, count: int) -> "Lanes":
        """Some of its lanes."""
        places = ir.Constant(ir.VectorType(_INDEX, count), list(range(start, start + count)))
        return Lanes(self.builder, self.builder.shuffle_vector(self.value, self.value, places))

    def total(self) -> ir.Value:
        """The sum of the lanes, as a float64 scalar."""
        element = self.value.type.element
        flags = (*_FLAGS, "reassoc")
        total = self._call("vector.reduce.fadd", element, element(0), self.value, flags=flags)
        return self.builder.fpext(total, ir.DoubleType())


def splat(builder: ir.IRBuilder, scalar: Any, vector: ir.VectorType) -> Lanes:
    """A number or an LLVM scalar in every lane."""
    if not isinstance(scalar, ir.Value):
        return Lanes(builder, ir.Constant(vector, [float(scalar)] * vector.count))
    first = builder.insert_element(ir.Constant(vector, ir.Undefined), scalar, _INDEX(0))
    zeros = ir.Constant(ir.VectorType(_INDEX, vector.count), None)
    return Lanes(builder, builder.shuffle_vector(first, first, zeros))


class Accumulator:
    """A running sum that lives across the turns of a loop, in a register."""

    def __init__(self, start: Lanes) -> None:
        self._builder = start.builder
        self._slot = cgutils.alloca_once(start.builder, start.value.type)
        start.builder.store(start.value, self._slot)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot))

    def add(self, term: Lanes) -> None:
        self._builder.store((self.get() + term).value, self._slot)


class Vectors:
    """A C-contiguous array argument of an intrinsic, read and written `width` numbers at a time."""

    def __init__(
        self, context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value, width: int
    ) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.vector = ir.VectorType(context.get_data_type(kind.dtype), width)

    def _address(self, index: Any) -> ir.Value:
        offset = cgutils.intp_t(0)
        for size, i in zip(self.shape, index if isinstance(index, tuple) else [index], strict=True):
            i = cgutils.intp_t(i) if isinstance(i, int) else i
            offset = self._builder.add(self._builder.mul(offset, size), i)
        return self._builder.gep(self._data, [offset])

    def __getitem__(self, index: Any) -> Lanes:
        pointer = self._builder.bitcast(self._address(index), self.vector.as_pointer())
        return Lanes(self._builder, self._builder.load(pointer, align=4))

    def __setitem__(self, index: Any, lanes: Lanes) -> None:
        pointer = self._builder.bitcast(self._address(index), self.vector.as_pointer())
        self._builder.store(lanes.value, pointer, align=4)

    def broadcast(self, *index: Any) -> Lanes:
        """One element in every lane."""
        return splat(self._builder, self._builder.load(self._address(index)), self.vector)

    def prefetch(self, *index: Any) -> None:
        """Ask for an element's cache line, to be written soon."""
        pointer = self._builder.bitcast(self._address(index), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, _INDEX, _INDEX, _INDEX])
        call = cgutils.get_or_insert_function(self._builder.module, signature, "llvm.prefetch.p0")
        self._builder.call(call, [pointer, _INDEX(1), _INDEX(3), _INDEX(1)])

    def put(self, index: Any, scalar: ir.Value) -> None:
        """Write one element."""
        self._builder.store(scalar, self._address(index))

    def accumulator(self) -> Accumulator:
        """A sum of vectors like this array's, starting at zero."""
        return Accumulator(splat(self._builder, 0.0, self.vector))


@contextmanager
def loop(builder: ir.IRBuilder, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """`for i in range(0, stop, step)` in the generated code."""
    with cgutils.for_range_slice(builder, stop.type(0), stop, stop.type(step)) as (index, _):
        yield index
