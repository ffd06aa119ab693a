"""Walks a net, hands each op to its converter, and gathers every refusal."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphferry.errors import UnsupportedError
from graphferry.graph import IR_VERSION, OPSET_IMPORTS, custom
from graphferry.graph.builder import Builder
from graphferry.mnn_format.codec import Damaged
from graphferry.mnn_format.schema import PRODUCER, STATIC, Table
from graphferry.readers.mnn.context import CONVERTERS, PARAMETERS, Context, computed_type
from graphferry.readers.onnx_weights import Weights
from graphferry.registry import Decline

Held = tuple[ir.Value, str]  # A value and its format.

_DEEPEST = 32
_MOST_REPEATS = 10_000  # A subgraph is translated anew for each use, and nesting multiplies the uses.


class Refused(Exception):
    """An op needs the result of one that was refused, so it is not at fault itself."""


@dataclass
class Scope:
    """One graph being built from `body`, the net or one of its subgraphs, and what each tensor holds so far."""

    net: Table
    weights: Weights
    body: Table
    graph: ir.Graph
    open_batch: bool
    held: dict[int, Held | None] = field(default_factory=dict)
    refusals: list[tuple[str, str, str]] = field(default_factory=list)
    depth: int = 0
    repeats: count = field(default_factory=count)

    def __post_init__(self) -> None:
        self.described = {each.index: each for each in self.body.described}

    def name_of(self, op: Table) -> str:
        return op.name or (self.tensor_name(op.outputs[0]) if op.outputs else str(op.type))

    def tensor_name(self, index: int) -> str:
        if not 0 <= index < len(self.body.tensors):
            raise Damaged(f"it names tensor {index}, but has {len(self.body.tensors)}")
        return self.body.tensors[index]

    def get(self, index: int) -> Held:
        if index not in self.held:
            raise Damaged(f"tensor {self.tensor_name(index)!r} is read before anything writes it")
        if (found := self.held[index]) is None:
            raise Refused
        return found

    def pieces(self, op: Table, external: Sequence[int]) -> list[np.ndarray]:
        """Consecutive runs of bytes in the side file. `external` is an offset, then their lengths."""
        assert self.weights.path is not None
        location = op.side_file or f"{self.weights.path.name}.weight"
        tensors = (
            ir.ExternalTensor(location, start, size, ir.DataType.UINT8, shape=ir.Shape([size]), name=self.name_of(op))
            for start, size in zip(accumulate(external), external[1:], strict=False)
        )
        return [self.weights.load(tensor).numpy() for tensor in tensors]

    def subgraph(self, name: str) -> Table:
        if found := next((each for each in self.net.subgraphs if each.name == name), None):
            return found
        raise Damaged(f"it has no subgraph {name!r}")

    def call(self, body: Table, graph: ir.Graph, arguments: dict[int, Held]) -> "Scope":
        """Builds a subgraph's ops into `graph`."""
        if self.depth == _DEEPEST or next(self.repeats) > _MOST_REPEATS:
            raise Damaged("its subgraphs call each other without end")
        inner = replace(self, body=body, graph=graph, held=dict(arguments), depth=self.depth + 1)
        inner.run()
        return inner

    def run(self) -> None:
        for op in self.body.ops:
            try:
                if op.type != "Input" or not self.depth:
                    self._convert(op)
            except Refused:
                self._refuse(op, None)
            except Decline as reason:
                self._refuse(op, str(reason))
            except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError) as error:
                self._refuse(op, f"its inputs or parameters are malformed ({error})")

    def _convert(self, op: Table) -> None:
        if isinstance(op.type, int):
            raise Decline("no op of MNN 3.6 has this number")
        is_extra = op.type == "Extra" and op.tag == "Extra" and op.main
        converter, kind = (_extra(op.main), "Extra") if is_extra else (CONVERTERS[op.type], PARAMETERS[op.type])
        inputs = [self.get(index) if index >= 0 else (None, "NCHW") for index in op.inputs]
        g = Context(self, op, [layout for _, layout in inputs])
        results = converter(g, op.main if op.main and op.tag == kind else Table(kind), *(x for x, _ in inputs))
        results = [results] if isinstance(results, ir.Value) else results
        if len(results) < len(op.outputs):
            raise Decline(f"its output {len(results)} is not supported")
        if self.net.usage == STATIC:  # Ops were simplified on the understanding that each result has its stated shape.
            blobs = [self.described[index].blob for index in op.outputs]
            results = [g.reshape(y, blob.dims) for y, blob in zip(results, blobs, strict=False)]
            g.format = [blob.format for blob in blobs]
        formats = [g.format] * len(results) if not isinstance(g.format, list) else g.format
        self.held.update({i: (g.narrowed(y), f) for i, y, f in zip(op.outputs, results, formats, strict=False)})

    def _refuse(self, op: Table, reason: str | None) -> None:
        if reason is not None:
            self.refusals.append((self.name_of(op), str(op.type), reason))
        self.held.update(dict.fromkeys(op.outputs))


def _extra(p: Table) -> Any:
    """The converter for an op that MNN's own left as it was. A zero attribute is stored without its type."""
    if (definition := custom.find(p.type, any_domain=True)) is None:
        raise Decline(f"MNN's converter left {p.engine} op {p.type} untranslated; MNN can't run it")
    if any(a.tensor for a in p.attributes):
        raise Decline("it has a tensor as an attribute")
    options = {a.key: (a.list.i or a.list.f or a.list.s) if a.list else a.s or a.f or a.b or a.i for a in p.attributes}
    options.pop("onnx_opset_version", None)
    return lambda g, _, *inputs: definition.apply(g, inputs, options, len(g.op.outputs))


def _add_input(g: Context, p: Table) -> ir.Value:
    name, g.format = g.scope.tensor_name(g.op.outputs[0]), p.format
    if not name or any(name == other.name for other in g.graph.inputs):
        raise Damaged(f"an input has no name of its own ({name!r})")
    dims = p.dims or [-1] * 4 * (p.format == "NC4HW4")
    if g.scope.open_batch and dims[:1] == [1]:
        dims = [-1, *dims[1:]]
    shape = [n if n > 0 else f"{name}_{axis}" for axis, n in enumerate(dims)]
    g.graph.inputs.append(ir.val(name, computed_type(p.type), shape))
    return g.graph.inputs[-1]


CONVERTERS["Input"], PARAMETERS["Input"] = _add_input, "Input"


def output_indices(net: Table) -> list[int]:
    """Old files name no outputs. Then they are the results that nothing reads."""
    if not net.output_names:
        read = {index for op in net.ops for index in op.inputs}
        made = (index for op in net.ops if op.type not in ("Input", "Const") for index in op.outputs)
        return [index for index in dict.fromkeys(made) if index not in read]
    indices = {name: index for index, name in enumerate(net.tensors)}
    if missing := [name for name in net.output_names if name not in indices]:
        raise Damaged(f"it has no tensor for its output {missing[0]!r}")
    return [indices[name] for name in dict.fromkeys(net.output_names)]


def translate(net: Table, path: Path) -> ir.Model:
    """MNN's converter writes 1 for a dynamic first axis. So a leading 1 is dynamic, unless the ops fix it."""
    inputs = [op.main.dims for op in net.ops if op.type == "Input" and op.tag == "Input" and op.main]
    if any(dims[:1] == [1] for dims in inputs) and net.usage != STATIC and net.producer != PRODUCER:
        with suppress(UnsupportedError):
            model = _translate(net, path, open_batch=True)
            leading = [y.shape[0] for y in model.graph.outputs if y.shape]
            if any(n <= 0 for dims in inputs for n in dims) or not any(isinstance(n, int) for n in leading):
                return model
    return _translate(net, path, open_batch=False)


def _translate(net: Table, path: Path, open_batch: bool) -> ir.Model:
    if not (outputs := output_indices(net)):
        raise Damaged("it has no outputs")
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(OPSET_IMPORTS), name="mnn")
    scope = Scope(net, Weights(path), net, graph, open_batch)
    with np.errstate(all="ignore"):
        scope.run()
    if scope.refusals:
        raise UnsupportedError("read this MNN model", dict.fromkeys(scope.refusals))
    taken: set[Any] = {x.name for x in graph.inputs}
    for index in outputs:
        name, (y, _) = scope.tensor_name(index) or "output", scope.get(index)
        if not isinstance(y.type, ir.TensorType):
            raise UnsupportedError("read this MNN model", [(name, "output", "it is not a tensor of a known type")])
        if not (y.is_graph_input() and y.name == name):
            y = Builder(graph, name).Identity(y)
            while name in taken:
                name += "_"
            taken.add(name)
            y.name = name
        graph.outputs.append(y)
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="graphferry")
    RemoveUnusedNodesPass()(model)
    model.meta["sources"] = [path, *scope.weights.files]
    return model
