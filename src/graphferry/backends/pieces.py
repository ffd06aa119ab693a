"""Runs a very long ONNX model in pieces. A session takes 5 KB for each node, and more than linear time to open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from graphferry.errors import BackendError

_PIECE_NODES = 2500
_MOST_WHOLE_NODES = 10_000
_WEIGHT_BYTES_PER_NODE = 12_000  # With this much, the nodes add under half to what the weights take.
_NUMPY_TYPES = range(onnx.TensorProto.FLOAT, onnx.TensorProto.UINT64 + 1)


@dataclass
class Pieces:
    """Stands in for a session. Each piece has one of its own, but only while it runs."""

    models: list[bytes]
    outputs: list[str]
    open_session: Callable[[bytes], Any]

    def get_outputs(self) -> list[onnx.ValueInfoProto]:
        return [onnx.ValueInfoProto(name=name) for name in self.outputs]

    def run(self, outputs: Sequence[str], inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        values = dict(inputs)
        for session in map(self.open_session, self.models):
            results = session.run(None, {x.name: values[x.name] for x in session.get_inputs()})
            values.update(zip((y.name for y in session.get_outputs()), results, strict=True))
        return [values[name] for name in outputs]


def cut(serialized: bytes, weight_bytes: int, open_session: Callable[[bytes], Any]) -> Pieces | None:
    """None if the model is short for its weights, or anything is amiss. A session of the whole then judges it."""
    nodes = len(onnx.ModelProto.FromString(serialized).graph.node)
    if nodes <= max(_MOST_WHOLE_NODES, weight_bytes / _WEIGHT_BYTES_PER_NODE):
        return None
    with suppress(ValueError, BackendError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        pieces = Pieces(*_cut(serialized), open_session)
        for model in pieces.models:
            open_session(model)
        return pieces
    return None


def _cut(serialized: bytes) -> tuple[list[bytes], list[str]]:
    """First checks what no piece would show: that the types and shapes agree throughout, and no name is used twice."""
    model = onnx.shape_inference.infer_shapes(serialized, check_type=True, strict_mode=True)
    graph, outputs = model.graph, [y.name for y in model.graph.output]
    made = [y for node in graph.node for y in node.output if y]
    values = [*made, *{x.name for x in graph.input}.union(tensor.name for tensor in graph.initializer)]
    if _repeats(values) or _repeats([node.name for node in graph.node if node.name]) or set(outputs).difference(made):
        raise ValueError("a name is used twice, or no node gives an output")
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        raise ValueError("ONNX Runtime sizes a loop's results by shapes that a cut would hide")
    setting = {"ir_version": model.ir_version, "opset_import": model.opset_import, "functions": model.functions}
    return [onnx.ModelProto(graph=piece, **setting).SerializeToString() for piece in _stretches(graph)], outputs


def _repeats(names: list[str]) -> bool:
    return len(set(names)) < len(names)


def _stretches(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Values between pieces have a type but no shape, as a session would enforce one that ONNX only infers."""
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    given, results = {x.name: x for x in graph.input}, {y.name: y for y in graph.output}
    last_read = {name: index for index, node in enumerate(graph.node) for name in node.input if name}
    for start in range(0, len(graph.node), _PIECE_NODES):
        nodes = graph.node[start : (end := start + _PIECE_NODES)]
        read = dict.fromkeys(name for node in nodes for name in node.input)
        needed = (y for node in nodes for y in node.output if y in results or last_read.get(y, 0) >= end)
        passed = {y: onnx.helper.make_tensor_value_info(y, types.get(y, 0), None) for y in needed}
        if not passed or any(types.get(y) not in _NUMPY_TYPES for y in passed):
            raise ValueError("only arrays pass between pieces")
        inputs, weights = [given[x] for x in read if x in given], [stored[x] for x in read if x in stored]
        yield onnx.helper.make_graph(nodes, graph.name, inputs, [*(results.get(y, passed[y]) for y in passed)], weights)
        given |= passed
