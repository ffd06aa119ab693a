"""Stores tensors and weights as float16 wherever that is safe, with Casts at the borders.

Each node computes wholly in one type. The inputs and outputs of every graph, loop bodies and branches included, keep
theirs, and so does any op not listed here.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant, op_name, shapes
from graphferry.graph.builder import Builder
from graphferry.graph.shape_rules import ARITHMETIC, UNARY
from graphferry.passes.rewriting import prune
from graphferry.passes.risks import ATTENTION, MOVES, NORMS, POOLS, PRODUCTS, TINY, risky_values

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_HALF_OPS = (UNARY - {"Celu"} | ARITHMETIC | MOVES | NORMS | POOLS | PRODUCTS) | {
    ATTENTION, "BatchNormalization", "Cast", "ConstantOfShape", "LogSoftmax", "ReduceMax", "ReduceMean", "ReduceMin",
    "Resize", "Softmax",
}  # fmt: skip
_EITHER_TYPE = ("Shape", "Size", "Cast")
_DATA_INPUTS = {ATTENTION: 3, "Resize": 1}  # Later inputs have a type of their own.
_DIVISORS = {"Div": 1, "BatchNormalization": 4}


def to_float16(model: ir.Model, keep: Collection[str] = ()) -> None:
    """Converts in place. Values named in `keep`, and those known to be at risk, stay float32."""
    shapes.infer(model)
    graphs, names = list(model.graphs()), set(keep)
    values = [x for graph in graphs for x in (*graph.inputs, *graph.initializers.values())]
    values += [y for node in model.graph.all_nodes() for y in node.outputs]
    kept = risky_values(model.graph) | {x for x in values if x.name in names}
    halved = {node for node in model.graph.all_nodes() if _can_halve(node, kept)}
    converter = _Converter({x for x in values if _is_float(x)})
    for graph in graphs:  # Outer graphs come first, so a value's type is settled before a subgraph reads it.
        for node in list(graph):
            converter.convert(node, node in halved)
    prune(model.graph)
    shapes.infer(model)


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == FLOAT


def _can_halve(node: ir.Node, kept: set[ir.Value]) -> bool:
    op = op_name(node)
    values = [x for x in (*node.inputs[: _DATA_INPUTS.get(op)], *node.outputs) if x is not None]
    if op not in _HALF_OPS or any(x in kept or not isinstance(x.type, ir.TensorType) for x in values):
        return False
    if "Normalization" in op and len(node.outputs) > 1:  # Its statistics are float32.
        return False
    if op in _DIVISORS and (divisor := constant(node.inputs[_DIVISORS[op]])) is not None:
        return divisor.dtype.kind != "f" or not np.any(np.abs(divisor) < TINY)
    return True


class _Converter:
    def __init__(self, floats: set[ir.Value]) -> None:
        self.floats = floats  # The values that were float32.
        self.copies: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}  # Each in the other type.

    def convert(self, node: ir.Node, halve: bool) -> None:
        op = op_name(node)
        for index, x in enumerate(node.inputs):
            is_data = index < _DATA_INPUTS.get(op, len(node.inputs))
            if x in self.floats and op not in _EITHER_TYPE and (is_data or op != ATTENTION or not halve):
                node.replace_input_with(index, self._as(x, HALF if halve and is_data else FLOAT, node))  # type: ignore[arg-type]
        outputs = [y for y in node.outputs if y in self.floats]
        if not halve or not outputs:
            return
        if op == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", HALF)
        elif op == "ConstantOfShape":
            fill = node.attributes["value"].as_tensor().numpy() if "value" in node.attributes else np.zeros(1)
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.astype(np.float16)))
        for y in outputs:
            y.type = ir.TensorType(HALF)
            if y.is_graph_output():
                _restore_output(node, y)

    def _as(self, x: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
        if x.dtype == dtype:
            return x
        assert reader.graph is not None and x.graph is not None
        known = constant(x)
        key = x, reader.graph if known is None else x.graph
        if key not in self.copies:
            if known is None:
                self.copies[key] = Builder(reader.graph, reader.name or "", before=reader).Cast(x, to=dtype)
            else:
                self.copies[key] = Builder(x.graph).constant(known, dtype)
        return self.copies[key]


def _restore_output(node: ir.Node, y: ir.Value) -> None:
    """Hands the output's name and place to a float32 copy of `y`."""
    graph = node.graph
    assert graph is not None
    wide = Builder(graph, node.name or "").Cast(y, to=FLOAT)
    wide.name, y.name = y.name, wide.name
    for index, output in enumerate(graph.outputs):
        if output is y:
            graph.outputs[index] = wide
