"""Turns a lowered graph into the tables of a net, and gives each tensor a layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph import constant
from graphferry.graph.shorthand import T
from graphferry.mnn_format.schema import PRODUCER, Table
from graphferry.writers.mnn.context import LARGEST, NATIVE, Native

PLAIN, PACKED = "NCHW", "NC4HW4"
_BYTES = {T.UINT8: "uint8"}  # Inputs and outputs keep this type. Every other integer is int32.
_WIDE = ("Cast", "CumSum", "ELU", "Reduction", "ScatterElements", "ScatterNd", "TopKV2")  # These may stay in float32.
_VERSION = "3.6.1"  # The runtime keeps old faults for files that name no version.


def emit(graph: ir.Graph) -> Table:
    net = _Body("", [], {value.name or "" for value in (*graph.inputs, *graph.outputs)})
    for x in graph.inputs:
        index = net.input(x, x.name or "", _BYTES.get(x.dtype))  # type: ignore[arg-type]
        if x.dtype in _BYTES:
            net.held[x] = {PLAIN: net.cast(index, "int32")}
    net.run(graph)
    for y in dict.fromkeys(graph.outputs):
        if not y.is_graph_input():
            net.output(y, y.name or "", _BYTES.get(y.dtype))  # type: ignore[arg-type]
    parts = {"ops": net.ops, "tensors": net.tensors, "output_names": [y.name for y in graph.outputs]}
    parts |= {"subgraphs": net.subgraphs} if net.subgraphs else {}
    return Table("Net", producer=PRODUCER, source="ONNX", info=Table("Info", version=_VERSION), **parts)


def _held_type(value: Value) -> str:
    return "float32" if value.dtype is None or value.dtype.is_floating_point() else "int32"


def _is_float(value: Value) -> bool:
    return _held_type(value) == "float32"


def _captured(graphs: Sequence[ir.Graph]) -> list[Value]:
    """What these subgraphs read from outside, apart from constants."""
    inner = {each for graph in graphs for each in (graph, *graph.subgraphs())}
    read = [x for graph in graphs for node in graph.all_nodes() for x in node.inputs]
    read += [y for graph in graphs for each in (graph, *graph.subgraphs()) for y in each.outputs]
    return [x for x in dict.fromkeys(read) if x is not None and x.graph not in inner and constant(x) is None]


class _Body:
    """The net, or one of its subgraphs. `held` has each value's tensors by layout, the first being the one computed."""

    def __init__(self, name: str, subgraphs: list[Table], taken: set[str]) -> None:
        self.name, self.subgraphs, self.taken = name, subgraphs, taken
        self.tensors: list[str] = []
        self.ops: list[Table] = []
        self.held: dict[Value, dict[str, int]] = {}
        self.origin = ""
        self.ends: set[int] = set()  # The tensors whose names are settled.

    def fresh(self, stem: str) -> str:
        name = f"{stem}#{len(self.taken)}"
        while name in self.taken:
            name += "#"
        self.taken.add(name)
        return name

    def add(self, op: str, main: Table | None, inputs: list[int], count: int = 1) -> list[int]:
        outputs = list(range(len(self.tensors), len(self.tensors) + count))
        self.tensors += [self.fresh(self.origin or op) for _ in outputs]
        fields = {"inputs": inputs} if inputs else {}
        self.ops.append(Table("Op", type=op, main=main, outputs=outputs, name=self.tensors[-1], format=PLAIN, **fields))
        return outputs

    def cast(self, index: int, kind: str) -> int:
        return self.add("Cast", Table("Cast", target=kind), [index])[0]

    def product_with_one(self, index: int) -> int:
        one = self.add("Const", Table("Blob", dims=[], type="float32", float32=np.ones((), np.float32)), [])
        return self.add("BinaryOp", Table("BinaryOp", op="MUL"), [index, *one])[0]

    def widened(self, x: Value, index: int) -> int:
        """A copy in 32 bits, whatever MNN computes in."""
        return self.cast(self.product_with_one(index) if _is_float(x) else index, _held_type(x))

    def input(self, x: Value, name: str = "", kind: str | None = None) -> int:
        dims = [n if isinstance(n, int) else -1 for n in ([-1] if x.shape is None else x.shape)]
        [index] = self.add("Input", Table("Input", dims=dims, type=kind or _held_type(x), format=PLAIN), [])
        self.tensors[index] = self.ops[-1].name = name or self.tensors[index]
        self.held[x] = {PLAIN: index}
        self.ends.add(index)
        return index

    def output(self, y: Value, name: str = "", kind: str | None = None) -> int:
        index = self.tensor(y, PLAIN)
        if kind:
            index = self.cast(index, kind)
        elif index in self.ends:
            [index] = self.add("Identity", None, [index])
        self.tensors[index] = name or self.tensors[index]
        self.ends.add(index)
        return index

    def forms(self, value: Value) -> dict[str, int]:
        if value not in self.held:
            data, kind = constant(value), _held_type(value)
            assert data is not None
            if data.dtype == np.int64:  # Only what means 'to the end' is still wider.
                data = data.clip(-LARGEST - 1, LARGEST)
            blob = Table("Blob", dims=list(data.shape), type=kind, **{kind: np.asarray(data, kind)})
            self.held[value] = {PLAIN: self.add("Const", blob, [])[0]}
            self.ends.add(self.held[value][PLAIN])
        return self.held[value]

    def tensor(self, value: Value, layout: str | None) -> int:
        forms = self.forms(value)
        own = next(iter(forms))
        if layout is not None and layout not in forms:
            [forms[layout]] = self.add("ConvertTensor", Table("Convert", source=own, target=layout), [forms[own]])
        return forms[layout or own]

    def run(self, graph: ir.Graph) -> None:
        for node in graph:
            self.origin, inputs = node.name or "", list[Any](node.inputs)
            if node.op_type == "Identity":
                self.held[node.outputs[0]] = self.forms(inputs[0])
                continue
            layout, native = PLAIN, node.meta[NATIVE]
            if native is None:
                results = self._branch(node) if node.op_type == "If" else self._loop(node)
            else:
                layout = self._layout(native, inputs, node.outputs[0])
                shared = None if native.layout == "ignored" else layout
                layouts = [shared if i < native.data and x.shape != () else PLAIN for i, x in enumerate(inputs)]
                results = self._apply(node, native, list(map(self.tensor, inputs, layouts)))
            self.held.update({y: {layout: index} for y, index in zip(node.outputs, results, strict=False)})

    def _apply(self, node: ir.Node, native: Native, sources: list[int]) -> list[int]:
        return self.add(node.op_type, native.main, sources, len(node.outputs))

    def _layout(self, native: Native, inputs: list[Value], y: Value) -> str:
        if native.layout != "either":
            return PACKED if native.layout == "packed" else PLAIN
        data = [x for x in inputs[: native.data] if x.shape != ()]
        fits = all(len(x.shape or ()) == 4 and _held_type(x) == "float32" for x in (*data, y))
        return PACKED if fits and any(next(iter(self.forms(x))) == PACKED for x in data) else PLAIN

    def _subgraph(
        self,
        kind: "type[_Body]",
        graph: ir.Graph,
        inputs: list[Value],
        outputs: list[Value],
        stacked: Sequence[Value] = (),
    ) -> Table:
        body = kind(self.fresh("graph"), self.subgraphs, self.taken)
        sources = [body.input(x) for x in inputs]
        body.run(graph)
        unchanged = {x: index for x, index in zip(inputs, sources, strict=True) if x.graph is not graph}  # No copies.
        results = [unchanged.pop(y) if y in unchanged else body.output(y) for y in outputs]
        # In float16, MNN would stack copies of the first step's result.
        results += [body.widened(y, body.tensor(y, PLAIN)) for y in stacked]
        parts = {"outputs": results, "tensors": body.tensors, "ops": body.ops}
        self.subgraphs.append(Table("Subgraph", name=body.name, inputs=sources, **parts))
        return self.subgraphs[-1]

    def _branch(self, node: ir.Node) -> list[int]:
        sides = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        inputs = list(dict.fromkeys([node.inputs[0], *_captured(sides)]))
        bodies = [self._subgraph(type(self), side, inputs, list(side.outputs)) for side in sides]  # type: ignore[arg-type]
        aliases = [Table("Names", names=[b.tensors[b.inputs[i]] for b in bodies]) for i in range(len(inputs))]
        main = Table("If", then_graph=bodies[0].name, else_graph=bodies[1].name, inputs=aliases)
        return self.add("If", main, [self.tensor(x, PLAIN) for x in inputs], len(node.outputs))  # type: ignore[arg-type]

    def _loop(self, node: ir.Node) -> list[int]:
        """What the body reads from outside is carried along."""
        graph, count = node.attributes["body"].as_graph(), len(node.inputs) - 2
        outer, results = _captured([graph]), list(graph.outputs)
        carried, stacked = [*results[: count + 1], *outer], results[count + 1 :]
        body = self._subgraph(_Repeated, graph, [*graph.inputs, *outer], carried, stacked)
        inputs = [self.tensor(x, PLAIN) for x in (*node.inputs, *outer)]  # type: ignore[arg-type]
        outputs = self.add("While", Table("While", body=body.name), inputs, len(body.outputs) - 1)
        return outputs[:count] + outputs[count + len(outer) :]


class _Repeated(_Body):
    """A loop's body, or a branch in one.

    Where MNN computes in float16, it copies a tensor between the ops that do and those that stay in 32 bits. It also
    cuts a body into parts, and across a cut it skips that copy if the tensor has the address of the last step's.
    So here the width changes only between two ops of our own, which are never cut apart.
    """

    def _apply(self, node: ir.Node, native: Native, sources: list[int]) -> list[int]:
        wide = node.op_type in _WIDE or not _is_float(node.outputs[0])
        for place, x in enumerate(list[Any](node.inputs) if native.layout != "ignored" else ()):
            if _is_float(x) == wide and isinstance(x.type, ir.TensorType) and constant(x) is None:
                sources[place] = self.widened(x, sources[place])
        results = super()._apply(node, native, sources)
        return list(map(self._narrowed, node.outputs, results)) if wide else results

    def _loop(self, node: ir.Node) -> list[int]:
        results, count = super()._loop(node), len(node.inputs) - 2
        return [*results[:count], *map(self._narrowed, node.outputs[count:], results[count:])]

    def _narrowed(self, y: Value, index: int) -> int:
        return self.product_with_one(self.cast(index, "float32")) if _is_float(y) else index
