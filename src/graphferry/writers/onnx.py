"""Writes ONNX files that any runtime reads."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

import graphferry
from graphferry import files, opsets
from graphferry.errors import InputError, UnsupportedError
from graphferry.graph import OPSET, clone, composites, custom, shapes
from graphferry.opsets import constants
from graphferry.writers import pooling, wire
from graphferry.writers.wire import SMALL_BYTES

# Protobuf ends at 2 GB. Past this much weight, a side file takes it.
MAX_INLINE_BYTES = 1_800_000_000
_ALIGNMENT = 4096
_PATH = re.compile(r"""(^|[\s"'=(])(~?/[\w.-]+/|[A-Za-z]:[\\/]\w)|File ".*", line""")


def standardize(model: ir.Model, opset: int | None = None) -> ir.Model:
    """A copy with no composites, at `opset`, with unique names and nothing that tells where it was made."""
    opset = opsets.least(model) if opset is None else opset
    if not isinstance(opset, int) or not opsets.OLDEST_WRITTEN <= opset <= opsets.NEWEST:
        raise InputError(f"cannot write opset {opset!r}; choose one from {opsets.OLDEST_WRITTEN} to {opsets.NEWEST}")
    model = clone(model)
    composites.expand(model)
    if opset < OPSET:
        infer_with_independent_sizes(model)
    if refused := custom.unwritable(model) + pooling.spell_out(model) + opsets.convert(model, opset):
        raise UnsupportedError(f"write opset {opset}", refused)
    constants.lift(model)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)

    for graph in model.graphs():
        for node in graph:
            for attribute in node.attributes.values():
                attribute.doc_string = None
            for value in node.outputs:
                if not value.is_graph_output():
                    value.type = value.shape = None
        graph.name = "main" if graph is model.graph else "body"
    imports = {node.domain: model.opset_imports[node.domain] for node in model.graph.all_nodes()} | {"": opset}
    model.opset_imports.clear()
    model.opset_imports.update(imports)
    result = ir.Model(
        model.graph,
        ir_version=onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]),
        producer_name="graphferry",
        producer_version=graphferry.__version__,
    )
    # Applications read class names and the like from here.
    result.metadata_props.update({k: v for k, v in model.metadata_props.items() if not _PATH.search(v)})
    return result


def infer_with_independent_sizes(model: ir.Model) -> None:
    """Sources give one name to sizes that differ, so the rules for older opsets must not take those to be equal."""
    declared = {x: x.shape for x in model.graph.inputs if x.shape is not None}
    for x, shape in declared.items():
        x.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
    shapes.infer(model)
    for x, shape in declared.items():
        x.shape = shape


def large_weights(graphs: Iterable[ir.Graph]) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    """The initializers that are worth keeping outside the protobuf."""
    pairs = [(value, value.const_value) for graph in graphs for value in graph.initializers.values()]
    return [(v, t) for v, t in pairs if t is not None and t.dtype != ir.DataType.STRING and t.nbytes > SMALL_BYTES]


def refer_outside(value: ir.Value, location: str, offset: int) -> None:
    """Makes an initializer a reference to its bytes in the file `location`."""
    tensor = value.const_value
    assert tensor is not None and value.name
    shape = ir.Shape(tensor.shape.numpy())
    value.const_value = ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name)


def raw_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    """As ONNX stores the tensor; a view of it where possible."""
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def write(model: ir.Model, path: Path, sources: Iterable[Path] = ()) -> None:
    """Writes, and uses up, a model from `standardize`. Large weights go to `path` + '.data'."""
    weights = large_weights(model.graphs())
    stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    with files.replacing(path, sources) as temporary:
        if sum(tensor.nbytes for tensor in stored if tensor is not None) > MAX_INLINE_BYTES:
            side = temporary.with_name(f"{path.name}.data")
            with side.open("wb") as file:
                for value, tensor in weights:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    refer_outside(value, side.name, file.tell())
                    file.write(raw_bytes(tensor).data)
            weights = []
        with temporary.open("wb") as file:
            stream(model, [(v, t) for v, t in weights if v.graph is model.graph], file)


def stream(model: ir.Model, weights: list[tuple[ir.Value, ir.TensorProtocol]], file: BinaryIO) -> None:
    """Protobuf would hold two more copies of the weights, so their fields are appended to the graph's one by one."""
    heads = []
    for value, tensor in weights:
        del model.graph.initializers[value.name or ""]
        head = onnx.TensorProto(name=value.name, data_type=int(tensor.dtype), dims=tensor.shape.numpy())
        inner = head.SerializeToString() + wire.opening(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        heads.append(wire.opening(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(inner) + tensor.nbytes) + inner)
    graph = bytearray()
    for node in model.graph:  # One by one, which takes a fraction of the memory.
        graph += wire.field(onnx.GraphProto.NODE_FIELD_NUMBER, ir.serde.serialize_node(node))
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        small = ir.serde.serialize_tensor(value.const_value)
        small.name = value.name or ""
        graph += wire.field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, small)
    model.graph.remove(list(model.graph))
    model.graph.initializers.clear()
    proto = ir.to_proto(model)
    graph += proto.graph.SerializeToString()
    proto.ClearField("graph")
    size = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for _, tensor in weights)
    start = proto.SerializeToString() + wire.opening(onnx.ModelProto.GRAPH_FIELD_NUMBER, size)
    if len(start) + size > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("cannot write ONNX: apart from its large weights, the model is past protobuf's 2 GB")
    file.write(start + graph)
    for opening, (_, tensor) in zip(heads, weights, strict=True):
        file.write(opening)
        file.write(raw_bytes(tensor).data)
