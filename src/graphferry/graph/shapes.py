"""Types and symbolic shapes. Whatever is recorded on a value is true for every input that the model accepts.

Only the graph's inputs and constants are believed: shapes that a source declares for other values are worked out anew.
Common ops have rules of their own (`RULES`), control flow is handled here, and ONNX's inference covers the rest.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from graphferry.graph import OPSET, attributes, constant, contents, dims, op_name, subgraphs
from graphferry.graph.dims import Dim, shape_of
from graphferry.graph.shape_rules import RULES
from graphferry.registry import Decline

__all__ = ["RULES", "infer", "infer_node", "name_input_dims"]

_RANK_ONLY = ("DFT", "MaxUnpool", "ConvInteger", "QLinearConv", "MaxRoiPool")  # ONNX's sizes can be wrong.


def infer(model: ir.Model) -> None:
    """Works out what can be known of every value."""
    name_input_dims(model.graph)
    declared = [(y, len(y.shape)) for y in model.graph.outputs if y.shape is not None]
    _infer_graph(model.graph)
    for y, rank in declared:
        if y.shape is None and not y.uses() and isinstance(y.type, ir.TensorType):
            _record(y, y.type, [None] * rank)  # ONNX's checker wants a rank, and no node can be misled by this one.


def name_input_dims(graph: ir.Graph) -> None:
    """Gives a name of its own to each dynamic size that has none, a placeholder, or one that its input repeats."""
    for x in graph.inputs:
        if x.shape is not None:
            counts, sizes = Counter(x.shape), []
            for axis, dim in enumerate(x.shape):
                if isinstance(dim, Dim) or (isinstance(dim, int) and dim >= 0):
                    sizes.append(dim)
                elif not isinstance(dim, int) and counts[dim] == 1 and dims.is_meaningful(dim.value):
                    sizes.append(dims.symbol(str(dim.value)))
                else:
                    sizes.append(dims.symbol(f"{x.name}_dim{axis}"))
            x.shape = ir.Shape(sizes)


def infer_node(node: ir.Node) -> None:
    """Works out what can be known of one node's outputs, from what is known of its inputs."""
    name = op_name(node)
    if name in _CONTROL_FLOW:
        _CONTROL_FLOW[name](node)
    elif name == "Identity" and (x := node.inputs[0]) is not None:
        _record(node.outputs[0], x.type, shape_of(x))
    elif name in RULES:
        _apply_rule(node)
    else:
        for graph in subgraphs(node):
            for x in graph.inputs:
                x.shape = None
            _infer_graph(graph)
        if not _ask_onnx(node, with_shapes=True):
            _ask_onnx(node, with_shapes=False)
    contents.propagate(node)


def _infer_graph(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        tensor = None if value.is_graph_input() else value.const_value
        if tensor is not None and (value.dtype, value.shape) != (tensor.dtype, tensor.shape):
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for node in graph:
        infer_node(node)


def _record(value: ir.Value, kind: ir.TypeProtocol | None, sizes: Sequence[Any] | None) -> None:
    """A type that can't be worked out stays as declared, since runtimes check types. They don't check shapes."""
    if kind is not None and kind != value.type:
        value.type = ir.TensorType(kind.dtype) if isinstance(kind, ir.TensorType) else kind  # Types are mutable.
    if sizes is None or not isinstance(value.type, ir.TensorType):
        value.shape = None
    else:
        known = (n is not None and (isinstance(n, Dim) or n >= 0) for n in sizes)
        value.shape = ir.Shape(
            [dims.as_natural(n) if ok else dims.unknown() for n, ok in zip(sizes, known, strict=True)]
        )


def _apply_rule(node: ir.Node) -> None:
    try:
        results = RULES[op_name(node)](*node.inputs, **attributes(node))
    except (Decline, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        # Too little is known, or the node is invalid, as it may be in a branch that never runs.
        _ask_onnx(node, with_shapes=False)
        return
    results = results if isinstance(results, list) else [results]
    for index, y in enumerate(node.outputs):
        dtype, sizes = results[index] if index < len(results) else (None, None)
        _record(y, dtype and ir.TensorType(dtype), sizes)


def _ask_onnx(node: ir.Node, with_shapes: bool) -> bool:
    """Records ONNX's answer. Returns False if it has none."""
    for y in node.outputs:
        y.shape = None
    if node.domain or subgraphs(node) or any(x is not None and x.type is None for x in node.inputs):
        return True
    names = [f"x{index}" if x is not None else "" for index, x in enumerate(node.inputs)]
    proto = onnx.NodeProto(op_type=node.op_type, input=names, output=[f"y{i}" for i in range(len(node.outputs))])
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    types, data, symbols = {"": onnx.TypeProto()}, {}, {}
    for name, x in zip(names, node.inputs, strict=True):
        if x is not None:
            types[name] = ir.serde.serialize_type(x.type)  # type: ignore[arg-type]
            if with_shapes and isinstance(x.type, ir.TensorType) and (sizes := shape_of(x)) is not None:
                symbols.update({str(n): n for n in sizes if isinstance(n, Dim)})
                ir.serde.serialize_shape_into(types[name], ir.Shape(sizes))
                if x.const_value is not None and x.const_value.size <= 64 and constant(x) is not None:
                    data[name] = ir.serde.serialize_tensor(x.const_value)
    try:
        answers = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(node.op_type, OPSET), proto, types, data)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False
    for name, y in zip(proto.output, node.outputs, strict=True):
        if name in answers:
            shape = ir.serde.deserialize_type_proto_for_shape(answers[name]) if with_shapes else None
            found = None if shape is None else [n if isinstance(n, int) else symbols.get(str(n)) for n in shape]
            if found and node.op_type in _RANK_ONLY:
                found = [None] * len(found)
            _record(y, ir.serde.deserialize_type_proto_for_type(answers[name]), found)
    return True


def _common(a: Sequence[Any] | None, b: Sequence[Any] | None) -> list[Any] | None:
    """What is known of a value that has one of two shapes."""
    if a is None or b is None or len(a) != len(b):
        return None
    return [m if m == n else None for m, n in zip(a, b, strict=True)]


def _infer_if(node: ir.Node) -> None:
    branches = subgraphs(node)
    for branch in branches:
        _infer_graph(branch)
    for y, a, b in zip(node.outputs, *(branch.outputs for branch in branches), strict=False):
        _record(y, a.type or b.type, _common(shape_of(a), shape_of(b)))


def _infer_carried(body: ir.Graph, carried: Sequence[tuple[Any, ir.Value, ir.Value, ir.Value]]) -> None:
    """Assumes that each (initial, before, after, final) keeps its shape, and assumes less until the body agrees."""
    assumed: list[Any] = [shape_of(initial) for initial, *_ in carried]
    while True:
        for (initial, before, _, _), sizes in zip(carried, assumed, strict=True):
            _record(before, initial.type, sizes)
        _infer_graph(body)
        weaker = [_common(sizes, shape_of(after)) for (_, _, after, _), sizes in zip(carried, assumed, strict=True)]
        if weaker == assumed:
            break
        assumed = weaker
    for (initial, _, after, final), sizes in zip(carried, assumed, strict=True):
        _record(final, after.type or initial.type, sizes)


def _infer_loop(node: ir.Node) -> None:
    [body] = subgraphs(node)
    for x, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
        _record(x, ir.TensorType(dtype), [1] * len(x.shape or ()))  # Runtimes pass these at their declared rank.
    carried = list(zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs, strict=False))
    _infer_carried(body, carried)
    for each, y in zip(body.outputs[1 + len(carried) :], node.outputs[len(carried) :], strict=False):
        # With no iteration, there is nothing to give a dynamic size its value.
        _record(y, each.type, None if each.shape is None else [None, *_static(each)])


def _infer_scan(node: ir.Node) -> None:
    [body], options = subgraphs(node), attributes(node)
    count = len(node.inputs) - options["num_scan_inputs"]
    steps = None
    for index, (x, each) in enumerate(zip(node.inputs[count:], body.inputs[count:], strict=False)):
        if sizes := shape_of(x):
            steps = sizes.pop(options["scan_input_axes"][index] if "scan_input_axes" in options else 0)
        _record(each, None if x is None else x.type, sizes)
    _infer_carried(body, list(zip(node.inputs[:count], body.inputs, body.outputs, node.outputs, strict=False)))
    for index, (each, y) in enumerate(zip(body.outputs[count:], node.outputs[count:], strict=False)):
        if (stacked := None if each.shape is None else _static(each)) is not None:
            axis = options["scan_output_axes"][index] if "scan_output_axes" in options else 0
            stacked.insert(axis % (len(stacked) + 1), steps)
        _record(y, each.type, stacked)


def _static(value: ir.Value) -> list[Any]:
    return [n if isinstance(n, int) else None for n in value.shape or ()]


_CONTROL_FLOW = {"If": _infer_if, "Loop": _infer_loop, "Scan": _infer_scan}
