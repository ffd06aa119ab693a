"""`load`, and the model it returns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry import passes, readers
from graphferry.backends.onnxruntime import run_once
from graphferry.errors import InputError
from graphferry.examples import Example, Ranges, check_example
from graphferry.files import StrPath, check_target, replacing
from graphferry.graph import clone
from graphferry.graph.shapes import name_input_dims
from graphferry.passes.cpu import tuned_for
from graphferry.passes.fp16 import to_float16
from graphferry.passes.ranges import overflowing
from graphferry.signature import TensorSpec
from graphferry.writers import mnn as mnn_writer
from graphferry.writers import onnx as onnx_writer
from graphferry.writers import tensorrt


@dataclass(frozen=True, eq=False)
class Model:
    """A model in graphferry's own form, simplified and ready to compile or save."""

    graph: ir.Model = field(repr=False)
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    example: dict[str, np.ndarray] | None = field(repr=False)
    shapes: dict[str, Ranges]
    sources: list[Path]

    def save(self, path: StrPath, opset: int | None = None, precision: str = "fp32") -> None:
        """Writes an .onnx, .mnn or .plan file, whole or not at all. With 'fp16', inputs and outputs keep their types.

        For an .mnn file, `precision` is how the weights are stored, and may also be 'int8'. A TensorRT plan may
        be in 'tf32', and takes the sizes in `shapes`, or else those of the example.
        """
        path = Path(path)
        if path.suffix.lower() == ".mnn":
            if opset is not None or precision not in mnn_writer.PRECISIONS:
                raise InputError("an .mnn file has no opset, and holds its weights in fp32, fp16 or int8")
            check_target(path, self.sources)
            return mnn_writer.write(tuned_for("mnn", self.graph), path, precision, self.sources)
        if path.suffix.lower() in tensorrt.SUFFIXES:
            if opset is not None or precision not in ("fp32", "tf32", "fp16"):
                raise InputError("a TensorRT plan has no opset, and computes in fp32, tf32 or fp16")
            with replacing(path, self.sources) as draft:
                draft.write_bytes(tensorrt.build(self.graph_in(precision), self.profile(), precision == "tf32"))
            return None
        if path.suffix.lower() != ".onnx":
            raise InputError(f"cannot write {path}: a model is saved as .onnx, .mnn or .plan, and an engine as .gfe")
        if precision not in ("fp32", "fp16"):
            raise InputError(f"an ONNX file is saved in fp32 or fp16, not {precision!r}")
        check_target(path, self.sources)
        graph = onnx_writer.standardize(self.graph_in(precision), opset)
        for value, spec in zip(graph.graph.outputs, self.outputs, strict=True):
            if spec.shape is not None:  # ONNX's checker wants a rank; a name that says nothing is left out.
                value.shape = ir.Shape([d if isinstance(d, int) or d.isidentifier() else None for d in spec.shape])
        onnx_writer.write(graph, path, self.sources)

    def graph_in(self, precision: str) -> ir.Model:
        graph = self.graph
        if precision == "fp16":
            to_float16(graph := clone(graph), keep=self._overflowing())
        return graph

    def profile(self) -> tensorrt.Profile:
        """The sizes that a TensorRT plan of it takes."""
        return tensorrt.profiles.of_inputs(self.graph.graph, self.shapes, self.example)

    def _overflowing(self) -> set[str]:
        if self.example is None:
            return set()
        inputs = list(self.example.values())
        return overflowing(self.graph, lambda probe: run_once(probe, inputs))


def load(source: Any, example: Example | None = None, shapes: Mapping[str, str] | None = None) -> Model:
    """Reads a model from a file, a folder, a Paddle prefix, an onnx.ModelProto, or a torch Module or ExportedProgram.

    `example` is typical input: a dict of arrays by name, or a tuple in input order. `shapes` gives sizes by input name,
    as in '1:8x3x32:1280x32:1280'; a dimension given as one size is fixed in the graph.
    """
    if isinstance(source, Model):
        if example is None and not shapes:
            return source
        graph, sources = clone(source.graph) if shapes else source.graph, source.sources
        declared = [spec.shape and ir.Shape(spec.shape) for spec in source.outputs]
        example, ranges = source.example if example is None else example, source.shapes
        graph.meta.update(source.graph.meta)
    else:
        graph, ranges = readers.read(source, example, _parse_shapes(shapes or {})), {}
        example = graph.meta.pop("example", example)
        sources = [Path(path).absolute() for path in graph.meta["sources"]]
        declared = graph.meta.get("declared_shapes") or [None] * len(graph.graph.outputs)

    ranges = ranges | _apply_shapes(graph, shapes or {})
    name_input_dims(graph.graph)
    inputs = [_describe_input(value) for value in graph.graph.inputs]
    arrays = None if example is None else check_example(inputs, example, ranges)
    if shapes or not isinstance(source, Model):
        passes.optimize(graph)
    outputs = [_describe_output(v, shape, inputs) for v, shape in zip(graph.graph.outputs, declared, strict=True)]
    return Model(graph, inputs, outputs, arrays, ranges, sources)


def parse_ranges(name: str, text: str) -> Ranges:
    """'1:8x3' -> ((1, 8), (3, 3))."""
    parts = re.split("[xX×]", text) if isinstance(text, str) else [""]  # noqa: RUF001
    found = [re.fullmatch(r"\s*([0-9]{1,18})\s*(?::\s*([0-9]{1,18})\s*)?", part) for part in parts]
    ranges = tuple((int(match[1]), int(match[2] or match[1])) for match in found if match)
    if len(ranges) != len(parts) or any(low > high for low, high in ranges):
        raise InputError(
            f"the shape of {name!r} must be sizes or min:max joined by x, as in 1:8x3x224x224; got {text!r}"
        )
    return ranges


def _parse_shapes(shapes: Mapping[str, str]) -> dict[str, Ranges]:
    if not isinstance(shapes, Mapping):
        raise InputError("shapes must be a dict by input name, as in {'x': '1:8x3x224x224'}")
    return {name: parse_ranges(name, text) for name, text in shapes.items()}


def _apply_shapes(graph: ir.Model, shapes: Mapping[str, str]) -> dict[str, Ranges]:
    name_input_dims(graph.graph)
    values = {value.name: value for value in graph.graph.inputs}
    result = {}
    for name, ranges in _parse_shapes(shapes).items():
        if name not in values:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(map(repr, values))}")
        value, text = values[name], shapes[name]
        dims = [None] * len(ranges) if value.shape is None else list(value.shape)
        pairs = list(zip(dims, ranges, strict=False))
        if len(dims) != len(ranges) or any(
            isinstance(dim, int) and not low <= dim <= high for dim, (low, high) in pairs
        ):
            raise InputError(f"the shape {text} doesn't fit input {name!r}, which is {value.shape}")
        ranges = tuple((dim, dim) if isinstance(dim, int) else limits for dim, limits in pairs)
        value.shape = ir.Shape([low if low == high else dim for dim, (low, high) in pairs])
        result[name] = ranges
    return result


def _describe_input(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType):
        return TensorSpec(value.name or "", np.dtype(object), None)
    dims = None if value.shape is None else tuple(d if isinstance(d, int) else d.value or "?" for d in value.shape)
    return TensorSpec(value.name or "", value.type.dtype.numpy(), dims)


def _describe_output(value: ir.Value, declared: Any, inputs: list[TensorSpec]) -> TensorSpec:
    """Dynamic sizes keep the source's names. Its declared sizes may be stale, so inference comes first."""
    if not isinstance(value.type, ir.TensorType):
        return TensorSpec(value.name or "", np.dtype(object), None)
    shape = declared if value.shape is None else value.shape
    if shape is None:
        return TensorSpec(value.name or "", value.type.dtype.numpy(), None)
    names = {dim for spec in inputs for dim in spec.shape or () if isinstance(dim, str)}
    dims = [dim if isinstance(dim, int) else dim.value or "?" for dim in shape]
    if declared is not None and len(declared) == len(dims):
        for axis, (dim, told) in enumerate(zip(dims, declared, strict=True)):
            if isinstance(dim, str) and dim not in names:
                dims[axis] = dim if isinstance(told, int) else told.value or dim
    return TensorSpec(value.name or "", value.type.dtype.numpy(), tuple(dims))
