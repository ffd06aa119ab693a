"""Copies models. The IR's own `clone` gives every node and value of both copies empty tables, a third of their size."""

from typing import Any

import onnx_ir as ir


def clone(model: ir.Model) -> ir.Model:
    """A copy without the notes that a source left on its nodes. Weights, types and shapes are shared: replace them."""
    graph = _graph(model.graph, {})
    return ir.Model(graph, ir_version=model.ir_version, metadata_props=dict(model.metadata_props))


def _with_meta(old: Any, new: Any) -> Any:
    if old._metadata:  # To ask for `meta` would make one.
        new.meta.update(old.meta)
    return new


def _graph(graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Graph:
    def value(x: ir.Value) -> ir.Value:
        if x not in copies:
            copies[x] = _with_meta(x, ir.Value(name=x.name, type=x.type, shape=x.shape, const_value=x.const_value))
        return copies[x]

    def node(old: ir.Node) -> ir.Node:
        inputs = [None if x is None else copies[x] for x in old.inputs]
        attributes = [
            ir.AttrGraph(a.name, _graph(a.value, copies)) if a.type == ir.AttributeType.GRAPH else a
            for a in old.attributes.values()
        ]
        named: dict[str, Any] = {"overload": old.overload, "version": old.version, "name": old.name}
        outputs = [*map(value, old.outputs)]
        return _with_meta(old, ir.Node(old.domain, old.op_type, inputs, attributes, outputs=outputs, **named))

    inputs, initializers = [*map(value, graph.inputs)], [*map(value, graph.initializers.values())]
    nodes, outputs = [*map(node, graph)], [copies[y] for y in graph.outputs]
    named: dict[str, Any] = {"opset_imports": graph.opset_imports.copy(), "name": graph.name}
    return _with_meta(graph, ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, **named))
