"""TensorRT computes in no integer narrower than 32 bits, so such tensors are held wider, and wrapped where needed."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph import constant
from graphferry.graph.shorthand import Shorthand, T

WIDER = dict.fromkeys((T.INT8, T.UINT8, T.INT16, T.UINT16), T.INT32) | {T.UINT32: T.INT64}
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_BY_WIDTH = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_OVERFLOWING = {"Abs", "Add", "BitShift", "BitwiseNot", "Cast", "CumSum", "Div", "Einsum", "MatMul", "Mul", "Neg"}
_OVERFLOWING |= {"Pow", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Sub", "Sum"}
_OVERFLOWING |= {"ScatterElements", "ScatterND"}


def cannot_widen(node: ir.Node) -> bool:
    """Whether the op's meaning may depend on the width of a narrow tensor that it handles."""
    interpolates = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest"
    depends = bool(node.domain) or node.op_type in _BY_WIDTH or interpolates
    return depends and any(x is not None and x.dtype in WIDER for x in (*node.inputs, *node.outputs))


def widen(model: ir.Model) -> None:
    """The model's inputs and outputs keep their types. So do the tensors between quantizers, which TensorRT fuses."""
    graph = model.graph
    ends = [(index, y, y.dtype) for index, y in enumerate(graph.outputs) if y.dtype in WIDER]
    for each in list(model.graphs()):
        nodes = list(each)
        for x in (*each.inputs, *each.initializers.values()):
            if x.dtype in WIDER:
                _widen_source(each, x, outermost=each is graph)
        for node, following in itertools.zip_longest(nodes, nodes[1:]):
            if node.op_type not in _QUANTIZERS:
                _widen_results(Shorthand(each, node.name or "", before=following), node)
    for index, y, dtype in ends:
        g = Shorthand(graph, _origin(y))
        wide = graph.outputs[index]
        graph.outputs[index] = result = g.Cast(g.Cast(wide, to=T.FLOAT), to=dtype)
        y.name, result.name = result.name, y.name


def _origin(value: Value) -> str:
    return next((node.name or "" for node in (value.producer(), *value.consumers()) if node is not None), "")


def _widen_source(graph: ir.Graph, x: Value, outermost: bool) -> None:
    assert x.dtype is not None
    g, dtype = Shorthand(graph, _origin(x), before=graph[0] if len(graph) else None), WIDER[x.dtype]
    uses = [use for use in x.uses() if use.node.op_type not in _QUANTIZERS]
    if x.is_graph_input() and not outermost:
        x.type = ir.TensorType(dtype)
    elif uses or x.is_graph_output():
        # uint8 casts only to and from floats, which hold it exactly.
        wide = g.Cast(g.Cast(x, to=T.FLOAT), to=dtype) if (known := constant(x)) is None else g.constant(known, dtype)
        _redirect(x, wide, uses)


def _widen_results(g: Shorthand, node: ir.Node) -> None:
    for y in [y for y in node.outputs if y.dtype in WIDER]:
        assert y.dtype is not None
        limits, dtype = np.iinfo(y.dtype.numpy()), WIDER[y.dtype]
        y.type = ir.TensorType(dtype)
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", dtype)
        elif node.op_type == "ConstantOfShape":
            fill = node.attributes["value"].as_tensor().numpy().astype(dtype.numpy())
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill))
        if node.op_type in _OVERFLOWING:
            uses = list(y.uses())
            wrapped = g.add(g.Mod(g.add(y, -limits.min), g.like(y, 2**limits.bits)), limits.min)
            _redirect(y, wrapped, uses)


def _redirect(old: Value, new: Value, uses: list[Any]) -> None:
    for user, position in uses:
        user.replace_input_with(position, new)
    assert old.graph is not None
    for index, y in enumerate(old.graph.outputs):
        if y is old:
            old.graph.outputs[index] = new
