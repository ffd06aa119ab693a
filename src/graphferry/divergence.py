"""Finds the node at which two runs of a model part, by running copies of it that return inner values."""

import bisect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphferry import files, progress
from graphferry.accuracy import Comparison, compare
from graphferry.backends.onnxruntime import Runner
from graphferry.examples import Arrays
from graphferry.graph import clone, is_used, op_name, shapes
from graphferry.partition import Part, as_model, operands
from graphferry.passes.rewriting import prune
from graphferry.writers import onnx as onnx_writer

Execute = Callable[[ir.Model, list[np.ndarray]], list[np.ndarray]]
_AT_ONCE = 100  # values in one run, which bounds its memory


@dataclass(frozen=True)
class Layer:
    """A node, by the source model's name, and how far its output is from the reference's."""

    node: str
    op: str
    status: str
    error: float | None
    reason: str


@dataclass(frozen=True)
class Side:
    """A graph, and the way to run it and its copies."""

    model: ir.Model
    execute: Execute

    def values(self, wanted: Sequence[ir.Value], inputs: Arrays) -> list[np.ndarray]:
        probe = clone(self.model)
        twins = dict(zip(_computed(self.model), _computed(probe), strict=True))
        twins |= zip(self.model.graph.inputs, probe.graph.inputs, strict=True)
        probe.graph.outputs.clear()
        probe.graph.outputs.extend(twins[value] for value in wanted)
        prune(probe.graph)
        return self.execute(probe, [inputs[value.name or ""] for value in probe.graph.inputs])


def _computed(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph for value in node.outputs]


def _keyed(model: ir.Model) -> dict[Hashable, ir.Value]:
    """Inner values by what another file's would share with them: the source's name, or else their node's."""
    seen: Counter[Hashable] = Counter()
    found: dict[Hashable, ir.Value] = {}
    for node in model.graph:
        for value in node.outputs:
            if value.name and isinstance(value.type, ir.TensorType) and is_used(value):
                seen[kind := (node.name, node.op_type)] += 1
                found[(kind, seen[kind]) if value.name.startswith("gf.") else value.name] = value
    return found


class Search:
    """Compares every value that `subject` has in common with the source, which runs on the CPU."""

    def __init__(self, source: ir.Model, subject: Side, inputs: Arrays, tolerance: float, threads: int | None) -> None:
        self._source = Side(source, lambda model, arrays: Runner(model, threads).run(arrays))
        self._subject, self._inputs, self._tolerance = subject, inputs, tolerance
        for model in {source, subject.model}:
            shapes.infer(model)
        theirs = _keyed(subject.model)
        self._twins = {value: theirs[key] for key, value in _keyed(source).items() if key in theirs}
        values = list(self._twins)
        self._results: dict[ir.Value, Comparison] = {}
        for start in progress.bar(range(0, len(values), _AT_ONCE), "comparing layers"):
            self._results |= self._compared(values[start : start + _AT_ONCE])

    def _compared(self, values: Sequence[ir.Value]) -> dict[ir.Value, Comparison]:
        wanted = self._source.values(values, self._inputs)
        got = self._subject.values([self._twins[value] for value in values], self._inputs)
        return {value: compare(a, b, self._tolerance) for value, a, b in zip(values, got, wanted, strict=True)}

    def layers(self) -> list[Layer]:
        """One entry for each of the source's nodes: that of the last value that it was read into."""
        return list({layer.node: layer for layer in map(_layer, self._results.items())}.values())

    def first(self, failed: Sequence[str]) -> Layer | None:
        """The earliest wrong value whose error reaches one of these outputs."""
        outputs = [value for value in self._source.model.graph.outputs if value.name in failed]
        reached = set(outputs)
        for node in reversed(self._source.model.graph):
            if any(y in reached and (y not in self._results or _is_wrong(self._results[y])) for y in node.outputs):
                reached.update(operands(node))
        wrong = [entry for entry in self._results.items() if entry[0] in reached and _is_wrong(entry[1])]
        wrong = wrong or self._by_halving()
        if not wrong:
            return None
        layer, culprit = _layer(wrong[0]), wrong[0][0].producer()
        if culprit and any(value.producer() and value not in self._twins for value in operands(culprit)):
            return replace(layer, reason=f"{layer.reason}; the fault may lie earlier, where names don't match")
        return layer

    def _by_halving(self) -> list[tuple[ir.Value, Comparison]]:
        """A fault in fusing or rewriting goes once inner values are outputs, so this only cuts the graph short."""
        graph = self._source.model.graph
        place = {node: number for number, node in enumerate(graph)}
        last_use = {value: place[node] for node in graph for value in operands(node)}
        last_use |= dict.fromkeys(graph.outputs, len(place))

        def wrong_after(cut: int) -> list[tuple[ir.Value, Comparison]]:
            live = [y for node in graph[: cut + 1] for y in node.outputs if last_use.get(y, 0) > cut]
            live = [value for value in live if value in self._twins]
            return [entry for entry in self._compared(live).items() if _is_wrong(entry[1])] if live else []

        if not place or not wrong_after(len(place) - 1):
            return []
        return wrong_after(bisect.bisect_left(range(len(place) - 1), True, key=lambda cut: bool(wrong_after(cut))))

    def save(self, name: str, folder: Path) -> None:
        """Writes the source's node as model.onnx, with inputs.npz and expected.npz from the reference run."""
        model = self._source.model
        nodes = [node for node in model.graph if node.name == name]
        own = [value for node in nodes for value in node.outputs]
        read = dict.fromkeys(value for node in nodes for value in operands(node))
        inputs = [value for value in read if value not in own and not value.is_initializer()]
        outputs = [y for y in own if y.is_graph_output() or any(use.node not in nodes for use in y.uses())]
        arrays = self._source.values([*inputs, *outputs], self._inputs)
        small = as_model(model, Part(nodes, inputs=inputs, outputs=outputs))
        names = [*(f"input{n}" for n in range(len(inputs))), *(f"output{n}" for n in range(len(outputs)))]
        for value, label, array in zip((*small.graph.inputs, *small.graph.outputs), names, arrays, strict=True):
            value.name, value.shape = label, ir.Shape(array.shape)
        named = list(zip(names, arrays, strict=True))
        with files.new_folder(folder) as draft:
            onnx_writer.write(onnx_writer.standardize(small), draft / "model.onnx")
            files.write_arrays(draft / "inputs.npz", dict(named[: len(inputs)]))
            files.write_arrays(draft / "expected.npz", dict(named[len(inputs) :]))


def _is_wrong(result: Comparison) -> bool:
    return result.status == "failed"


def _layer(entry: tuple[ir.Value, Comparison]) -> Layer:
    node, result = entry[0].producer(), entry[1]
    assert node is not None
    return Layer(node.name or "", op_name(node), result.status, result.error, result.reason)
