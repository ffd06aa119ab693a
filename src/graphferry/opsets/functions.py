"""Replaces a node by a function's body: a model's own function, or the one that defines a standard op."""

import itertools

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from graphferry.graph import OPSET, subgraphs
from graphferry.graph.editing import replace
from graphferry.graph.shapes import infer_node
from graphferry.registry import Decline

_serial = itertools.count()


def expand(node: ir.Node, schema: OpSchema, version: int) -> bool:
    """Inlines the definition of a standard op. False if it has none."""
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= version]:  # type: ignore[attr-defined]
        if any(value is not None and value.type is None for value in node.inputs):
            raise Decline("its definition depends on the types of its inputs, which aren't known")
        types = [onnx.TypeProto() if v is None else ir.serde.serialize_value(v).type for v in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), ir.serde.serialize_node(node).SerializeToString(), [t.SerializeToString() for t in types]
        )
    elif versions := [v for v in schema.function_opset_versions if v <= version]:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        return False
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        return False
    del function.output[len(node.outputs) :]
    function.ClearField("attribute")  # Listed there too, an attribute would lose its default.
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    made = {name for inner in function.node for name in inner.output}
    function.output[:] = [name if name in made else function.input[0] for name in function.output]  # Left-out outputs.
    for inner in inline(node, function, version):
        if version == OPSET:
            infer_node(inner)
    return True


def inline(node: ir.Node, proto: onnx.FunctionProto, version: int) -> list[ir.Node]:
    """Replaces `node` by a body written in opset `version`. Returns the new nodes, which take its name."""
    function = ir.serde.deserialize_function(proto)
    if len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs):
        raise Decline("it has more inputs or outputs than its function")
    arguments = dict(itertools.zip_longest(function.inputs, node.inputs))
    given = {name: a for name, a in function.attributes.items() if a.value is not None} | dict(node.attributes)
    prefix = f"gf.inlined.{next(_serial)}."
    for inner in list(function.all_nodes()):
        inner.name, inner.version = node.name, version
        for index, value in enumerate(inner.inputs):
            if value in arguments:
                inner.replace_input_with(index, arguments[value])
        local = [v for graph in subgraphs(inner) if graph for v in (*graph.inputs, *graph.initializers.values())]
        for value in (*inner.outputs, *local):
            value.name = value.name and prefix + value.name
        for name, attribute in list(inner.attributes.items()):
            if attribute.ref_attr_name in given:
                inner.attributes[name] = ir.Attr(name, attribute.type, given[attribute.ref_attr_name].value)
            elif attribute.is_ref():
                del inner.attributes[name]

    results = [arguments.get(value, value) for value in function.outputs][: len(node.outputs)]
    nodes = list(function)
    function.outputs.clear()
    function.remove(nodes)
    assert node.graph is not None
    node.graph.insert_before(node, nodes)
    replace(node, results)
    return nodes
