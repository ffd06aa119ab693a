"""Reads ONNX models of opset 7 and later."""

import copy
import graphlib
import inspect
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import ShapeInferencePass

from graphferry import opsets
from graphferry.errors import ModelError, UnsupportedError
from graphferry.graph import IR_VERSION, OPSET, OPSET_IMPORTS, op_name, shapes, subgraphs
from graphferry.graph.composites import DECOMPOSITIONS
from graphferry.opsets import constants, functions, schemas
from graphferry.opsets.upgrades import SOFTMAXES
from graphferry.readers import onnx_custom
from graphferry.readers.onnx_weights import Weights, densify
from graphferry.registry import Decline

# Ops of these domains are left as they are, for ONNX Runtime.
PASSED_DOMAINS = ("ai.onnx.ml", "com.microsoft")
# ONNX Runtime's optimizer writes these into the standard domain of any opset. Each is a later standard op.
_EARLY_OPS = {
    "LayerNormalization": ("LayerNormalization", 17),
    "SimplifiedLayerNormalization": ("RMSNormalization", 23),
}
_MAX_FILE_BYTES = 2**31
MOST_SPARSE_ELEMENTS = 250_000_000  # They are made dense.
MOST_NODES = 1_000_000
DEEPEST = 8  # loops within loops; inferring their shapes can take twice as long for each


def recognizes(path: Path) -> bool:
    """Whether the file starts as every ONNX writer's does, with the IR version."""
    with path.open("rb") as file:
        return file.read(1) == b"\x08"


def read(path: Path) -> ir.Model:
    if path.stat().st_size >= _MAX_FILE_BYTES:
        raise ModelError(f"{path} is not an ONNX model: one holds under 2 GB, with larger weights in a side file")
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(f"{path} has branches nested deeper than protobuf reads, which is about 30") from error
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import) and not 0 < proto.ir_version < 3:
        cut_off = recognizes(path)
        raise ModelError(
            f"{path} is {'cut off or damaged; fetch it again' if cut_off else 'not a Paddle or ONNX model'}"
        )
    return _convert(proto, path)


def read_proto(proto: onnx.ModelProto) -> ir.Model:
    if not proto.graph.output:
        raise ModelError("the model has no outputs")
    return _convert(copy.deepcopy(proto), None)


def _convert(proto: onnx.ModelProto, path: Path | None) -> ir.Model:
    label = path or "the model"
    imports = _imports(proto.opset_import)
    version = imports.get("", OPSET if imports else 1)
    if (
        version < opsets.OLDEST_READ
        and not proto.functions
        and all(_is_unchanged(n, version) for n in proto.graph.node)
    ):
        version = opsets.OLDEST_READ
    if not opsets.OLDEST_READ <= version <= opsets.NEWEST:
        raise ModelError(f"{label} is of ONNX opset {version}; opsets {opsets.OLDEST_READ} to {opsets.NEWEST} are read")
    weights = Weights(path)
    try:
        model = _deserialize(proto, version, imports)
        _check_depth(model.graph)
        _check_wiring(model)
        constants.lift(model)
        _load_weights(model, weights)
    except (ValueError, TypeError, IndexError, NotImplementedError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{label} is not a valid ONNX model: {cause}") from error

    # Files often carry shapes from before an edit, which ONNX Runtime ignores. Only the inputs' are trusted.
    declared = [value.shape for value in model.graph.outputs]
    _forget_shapes(model)
    refused = _check_ops(model, imports)
    model.opset_imports.update({n.domain: imports.get(n.domain, 1) for n in model.graph.all_nodes()} | {"": version})
    if refused := refused + _upgrade(model, rest_is_sound=not refused) or onnx_custom.expand(model):
        raise UnsupportedError(f"read {label}", refused)
    model.opset_imports.update(OPSET_IMPORTS)
    model.meta["declared_shapes"] = declared
    model.meta["sources"] = [path, *weights.files] if path else []
    return model


def _is_unchanged(node: onnx.NodeProto, version: int) -> bool:
    """Whether a node of an opset that is too old means the same in the oldest that is read."""
    if not isinstance(node.op_type, str) or any(_graphs([node])) or not onnx.defs.has(node.op_type, opsets.OLDEST_READ):
        return False
    return schemas.find(node.op_type, opsets.OLDEST_READ).since_version <= version


def _imports(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in entries}


def _graphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute if attribute.HasField("g")):
        yield attribute.g
        yield from _graphs(attribute.g.node)


def _deserialize(proto: onnx.ModelProto, version: int, imports: dict[str, int]) -> ir.Model:
    """The model with its functions inlined, and every node named and marked with its opset. Extends `imports`."""
    graphs = [proto.graph, *_graphs(proto.graph.node)]
    sparse = [a.sparse_tensor for graph in graphs for node in graph.node for a in node.attribute]
    sparse += [tensor for graph in graphs for tensor in graph.sparse_initializer]
    if sum(math.prod(map(abs, tensor.dims)) for tensor in sparse if tensor.dims) > MOST_SPARSE_ELEMENTS:
        raise ModelError(f"the model's sparse tensors have over {MOST_SPARSE_ELEMENTS:,} elements, counting the zeros")
    for graph in graphs:
        _check_names(graph)
        graph.initializer.extend(map(densify, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for attribute in (a for node in graph.node for a in node.attribute if a.name == "sparse_value"):
            attribute.CopyFrom(onnx.helper.make_attribute("value", densify(attribute.sparse_tensor)))
        for node in graph.node:
            node.name = node.name or next(iter(node.output), "")
        for info in (*graph.output, *graph.value_info):
            if info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type"):
                info.ClearField("type")  # The IR has no map type; ONNX Runtime infers it again.
    model = ir.Model(ir.serde.deserialize_graph(proto.graph), ir_version=IR_VERSION)
    model.metadata_props.update({entry.key: entry.value for entry in proto.metadata_props})
    for node in model.graph.all_nodes():
        node.version = version

    local = {(function.domain, function.name, function.overload): function for function in proto.functions}
    calls = {
        key: [(n.domain, n.op_type, n.overload) for g in (function, *_graphs(function.node)) for n in g.node]
        for key, function in local.items()
    }
    sizes: dict[tuple[str, str, str], int] = {}
    for key in graphlib.TopologicalSorter(calls).static_order():  # It refuses a function that calls itself.
        sizes[key] = 1 + sum(sizes[called] for called in calls.get(key, ()))
    if sum(sizes.get(node.op_identifier(), 1) for node in model.graph.all_nodes()) > MOST_NODES:
        raise ModelError(f"the model has over {MOST_NODES:,} nodes, counting those of its functions at each call")
    while nodes := [n for n in model.graph.all_nodes() if n.op_identifier() in local]:
        for node in nodes:
            function = local[node.op_identifier()]
            own = _imports(function.opset_import)
            imports.update(own | imports)
            try:
                functions.inline(node, function, own.get("", version))
            except Decline as reason:
                raise ValueError(f"node {node.name!r}: {reason}") from None
    return model


def _check_names(graph: onnx.GraphProto) -> None:
    """Protobuf hands over a name that isn't UTF-8 as bytes."""
    names = [item.name for item in (*graph.input, *graph.output, *graph.initializer)]
    names += [dim.dim_param for item in (*graph.input, *graph.output) for dim in item.type.tensor_type.shape.dim]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute)]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name is not UTF-8 text")


def _check_depth(graph: ir.Graph, loops: int = 0) -> None:
    if loops > DEEPEST:
        raise ModelError(f"the model's loops are nested over {DEEPEST} deep")
    for node in graph:
        for body in subgraphs(node):
            _check_depth(body, loops + (node.op_type != "If"))


def _check_wiring(model: ir.Model) -> None:
    for graph in model.graphs():
        read = [value for node in graph for value in node.inputs if value is not None]
        for value in (*read, *graph.outputs):
            if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
                raise ValueError(f"nothing produces {value.name!r}")
    for value in model.graph.inputs:
        if not value.dtype and not value.is_initializer():
            raise ValueError(f"input {value.name!r} has no type")
    model.graph.sort()


def _load_weights(model: ir.Model, weights: Weights) -> None:
    # An input that has a default is a constant: before IR version 4, every weight had to be listed as an input.
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    for graph in model.graphs():
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = tensor = weights.load(value.const_value)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, weights.load(attribute.value))


def _forget_shapes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None


def _check_ops(model: ir.Model, imports: dict[str, int]) -> list[opsets.Refusal]:
    """Finds the unknown and malformed nodes, and marks them so that no rule is tried on them."""
    refused = []
    for node in model.graph.all_nodes():
        node.version = node.version or OPSET
        try:
            if op_name(node) in DECOMPOSITIONS:
                _check_composite(node)
                continue
            if onnx_custom.definition(node):
                continue
            if node.domain and (node.domain not in PASSED_DOMAINS or node.domain not in imports):
                raise Decline("this op is not supported")
            if node.domain == "com.microsoft":
                continue
            if not node.domain and node.op_type in _EARLY_OPS and not onnx.defs.has(node.op_type, node.version):
                node.op_type, node.version = _EARLY_OPS[node.op_type]
            schema = schemas.find(node.op_type, imports[node.domain] if node.domain else node.version, node.domain)
            if schema.deprecated and node.op_type in ("Scatter", "Upsample"):
                node.version = schema.since_version - 1
            schemas.check_signature(node, schema)
        except Decline as reason:
            refused.append((node.name or "", op_name(node), str(reason)))
            node.version = None
    return refused


def _check_composite(node: ir.Node) -> None:
    try:
        inspect.signature(DECOMPOSITIONS[op_name(node)]).bind(None, *node.inputs, **node.attributes)
    except TypeError as error:
        raise Decline(str(error)) from None


def _upgrade(model: ir.Model, rest_is_sound: bool) -> list[opsets.Refusal]:
    """Brings the model to `OPSET`, first finding the types and ranks that the rules ask for."""
    versions = {node: node.version or OPSET for node in model.graph.all_nodes() if not node.domain}
    if not all(11 <= version <= OPSET for version in versions.values()):
        # Unlike graph.shapes, ONNX's own inference knows every opset.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    # An old softmax stays one node if its axis is known to be the last, so it waits until ranks can be inferred.
    waiting = [node for node, version in versions.items() if f"{node.op_type}-13" in SOFTMAXES and version < 13]
    for node in waiting:
        node.version = None
    refused = opsets.convert(model, OPSET, keep_later=True)
    constants.lift(model)
    if waiting and rest_is_sound and not refused:
        shapes.infer(model)
        for node in waiting:
            node.version = versions[node]
        refused = opsets.convert(model, OPSET, keep_later=True)
    _forget_shapes(model)
    return refused
