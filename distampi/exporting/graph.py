"""An ONNX graph that is written as NumPy's arithmetic."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from distampi.core.errors import SettingsError

OPSET = 18
_OPERATORS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.true_divide: "Div",
    np.power: "Pow",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.sin: "Sin",
    np.minimum: "Min",
    np.maximum: "Max",
    np.matmul: "MatMul",
    np.greater: "Greater",
    np.less: "Less",
    np.greater_equal: "GreaterOrEqual",
    np.less_equal: "LessOrEqual",
}


class Graph:
    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[NodeProto] = []
        self._numbers = numbers or itertools.count()

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> "Tensor":
        """Add a node. An input that is no `Tensor` is a constant."""
        names = [(x if isinstance(x, Tensor) else self.constant(x)).name for x in inputs]
        output = Tensor(self, f"v{next(self._numbers)}")
        self.nodes.append(helper.make_node(operator, names, [output.name], **attributes))
        return output

    def constant(self, value: Any) -> "Tensor":
        return self("Constant", value=numpy_helper.from_array(np.array(value, order="C")))

    def either(
        self, condition: "Tensor", *branches: Callable[["Graph"], "dict[str, Tensor]"]
    ) -> "dict[str, Tensor]":
        """The outputs of the first branch if the condition holds, and else of the second."""
        bodies: list[GraphProto] = []
        for branch in branches:
            outputs = branch(inner := Graph(self._numbers))
            ends = [helper.make_empty_tensor_value_info(each.name) for each in outputs.values()]
            bodies.append(helper.make_graph(inner.nodes, "branch", [], ends))
        found = {key: Tensor(self, f"v{next(self._numbers)}") for key in outputs}
        names, (then, other) = [each.name for each in found.values()], bodies
        self.nodes.append(
            helper.make_node("If", [condition.name], names, then_branch=then, else_branch=other)
        )
        return found


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """Arithmetic is in float64, and so are indices until they are used."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **_: Any) -> "Tensor":
        if method != "__call__" or ufunc not in _OPERATORS:
            raise SettingsError(f"ONNX has no form of np.{ufunc.__name__} here.")
        return self._apply(_OPERATORS[ufunc], *inputs)

    def _apply(self, operator: str, *inputs: Any) -> "Tensor":
        cast = (x if isinstance(x, Tensor) else np.asarray(x, np.float64) for x in inputs)
        return self.graph(operator, *cast)

    def to(self, dtype: Any) -> "Tensor":
        return self.graph("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def floor(self) -> "Tensor":
        """Older runtimes have no such operator for float64."""
        towards_zero = self.to(np.int64).to(float)
        return towards_zero - (towards_zero > self).to(float)

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self._apply("Min", self._apply("Max", self, low), high)

    def column(self, axis: int) -> "Tensor":
        """One entry of the last axis, which stays."""
        return self.graph("Gather", self, [axis], axis=-1)

    def widened(self, axis: int) -> "Tensor":
        return self.graph("Unsqueeze", self, [axis])

    def sum(self, axis: int = -1, *, keep: bool = False) -> "Tensor":
        return self.graph("ReduceSum", self, [axis], keepdims=int(keep))

    def argmax(self, *, keep: bool = False) -> "Tensor":
        return self.graph("ArgMax", self, axis=1, keepdims=int(keep))

    def reshape(self, *shape: int) -> "Tensor":
        """A 0 keeps that axis's length."""
        return self.graph("Reshape", self, shape)

    def looked_up(self, table: Any) -> "Tensor":
        """table[self]"""
        return self.graph("Gather", np.asarray(table, np.float64), self.to(np.int64))

    def picked(self, index: "Tensor") -> "Tensor":
        """np.take_along_axis(self, index, axis=1)"""
        return self.graph("GatherElements", self, index.to(np.int64), axis=1)

    def beside(self, *others: "Tensor") -> "Tensor":
        return self.graph("Concat", self, *others, axis=-1)
