"""`inspect`: what is in a model, what it costs, and what each backend would decline."""

import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphferry import assembling, engine_file, passes
from graphferry.backends.onnxruntime import without_kernels
from graphferry.errors import InputError, UnsupportedError, printable
from graphferry.examples import Example, likely_shapes
from graphferry.graph import clone, composites, op_name, subgraphs
from graphferry.model import Model, load
from graphferry.opening import is_engine_file
from graphferry.partition import Part
from graphferry.signature import TensorSpec
from graphferry.writers.mnn.emitting import emit
from graphferry.writers.mnn.lowering import lower

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Einsum")
_MOST_NAMES = 3


@dataclass(frozen=True)
class Declined:
    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Inspection:
    """Of the simplified model. `flops` counts two for each multiply-add in its products, at `flops_shapes`."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    ops: dict[str, int]
    parameters: int
    weight_bytes: int
    flops: int
    flops_shapes: dict[str, list[int]]
    uncounted: list[str]  # nodes with products whose size depends on data
    declined: dict[str, list[Declined]]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {shape}" for name, shape in self.flops_shapes.items())
        lines = [
            *(f"input      {name} {kind}" for name, kind in self.inputs.items()),
            *(f"output     {name} {kind}" for name, kind in self.outputs.items()),
            f"nodes      {sum(self.ops.values())}",
            *(f"  {count:7}  {op}" for op, count in self.ops.items()),
            f"weights    {self.parameters:,} numbers in {self.weight_bytes / 1e6:.2f} MB",
            f"FLOPs      {self.flops:,}" + (f" for {sizes}" if sizes else ""),
            *([f"  without {_some(self.uncounted)}, whose sizes aren't known"] if self.uncounted else []),
        ]
        for backend, nodes in self.declined.items():
            lines.append(f"backend    {backend} " + (f"declines {len(nodes)} node(s)" if nodes else "takes every node"))
            kinds: dict[str, list[str]] = {}
            for entry in nodes:
                kinds.setdefault(f"{entry.op}: {entry.reason}", []).append(entry.node)
            lines += [f"  {kind} ({_some(names)})" for kind, names in kinds.items()]
        return "\n".join(map(printable, lines))


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def inspect(model: Any, example: Example | None = None, shapes: Mapping[str, str] | None = None) -> Inspection:
    """Describes a model or a .gfe file without running it. No backend needs to be installed.

    FLOPs are for the example's sizes, or else for those that generated inputs would have.
    """
    if is_engine_file(model):
        with tempfile.TemporaryDirectory() as folder:
            engine_file.EngineFile(model).extract_model(path := Path(folder, engine_file.MODEL_FILES[0]))
            return inspect(path, example, shapes)
    model = load(model, example, shapes)
    graph = model.graph
    weights = [v.const_value for g in graph.graphs() for v in g.initializers.values() if v.const_value is not None]
    declined = {
        "cuda": _reasons(assembling.gpu_parts(graph, "fp32")[1]),
        "onnxruntime": [Declined(*entry) for entry in without_kernels(graph)],
        "openvino": _reasons(assembling.openvino_parts(graph)[1]),
        "mnn": _unwritable(graph),
    }
    return Inspection(
        _described(model.inputs),
        _described(model.outputs),
        dict(Counter(op_name(node) for node in graph.graph.all_nodes()).most_common()),
        sum(tensor.size for tensor in weights),
        sum(tensor.nbytes for tensor in weights),
        *_flops(model),
        declined,
    )


def _described(specs: list[TensorSpec]) -> dict[str, str]:
    return {s.name: f"{s.dtype}[{'...' if s.shape is None else ', '.join(map(str, s.shape))}]" for s in specs}


def _reasons(parts: list[Part]) -> list[Declined]:
    return [Declined(node.name or "", op_name(node), why) for part in parts for node, why in part.reasons.items()]


def _unwritable(graph: ir.Model) -> list[Declined]:
    try:
        emit(lower(graph).graph)
    except UnsupportedError as error:
        return [Declined(*entry) for entry in error.nodes]
    return []


def _flops(model: Model) -> tuple[int, dict[str, list[int]], list[str]]:
    sizes = {name: list(array.shape) for name, array in (model.example or {}).items()}
    try:
        sizes = sizes or likely_shapes(model.inputs, model.shapes)
    except InputError:
        sizes = {}
    graph = clone(model.graph)
    for value in graph.graph.inputs:
        value.shape = ir.Shape(sizes[value.name or ""]) if sizes else value.shape
    passes.optimize(graph)
    composites.expand(graph)
    counts = {node: _multiplications(node) for node in graph.graph if op_name(node) in _PRODUCTS}
    for node in graph.graph:
        if any(op_name(inner) in _PRODUCTS for body in subgraphs(node) for inner in body.all_nodes()):
            counts[node] = None
    uncounted = [node.name or "" for node, count in counts.items() if count is None]
    return 2 * sum(filter(None, counts.values())), sizes, list(dict.fromkeys(uncounted))


def _multiplications(node: ir.Node) -> int | None:
    op = node.op_type
    values = node.inputs if op == "Einsum" else node.inputs[: 3 if op in ("LSTM", "GRU", "RNN") else 2]
    values = (*values, node.outputs[0]) if op in ("Conv", "MatMul", "Gemm") else values
    shapes = [v.shape.numpy() for v in values if v is not None and v.shape is not None and v.shape.is_static()]
    if len(shapes) < len(values):
        return None
    if op == "Einsum":
        terms = (node.attributes.get_string("equation") or "").replace(" ", "").partition("->")[0].split(",")
        extents: dict[str | int, int] = {}
        for term, shape in zip(terms, shapes, strict=True):
            head, _, tail = term.partition("...")
            for label, size in zip([*head, *range(len(head + tail) - len(shape), 0), *tail], shape, strict=True):
                extents[label] = max(size, extents.get(label, 0))
        return math.prod(extents.values()) if len(terms) > 1 else 0
    first, second, *_, last = *shapes, shapes[-1]
    match op:
        case "Conv":
            return math.prod(last) * math.prod(second[1:])
        case "ConvTranspose":
            return math.prod(first) * math.prod(second[1:])
        case "MatMul":
            return math.prod(last) * first[-1]
        case "Gemm":
            return math.prod(first) * last[1]
    return math.prod(first[:2]) * (math.prod(second) + math.prod(last))
