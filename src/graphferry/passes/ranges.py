"""Finds, by running the model on a real input, the values that don't fit float16."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphferry.graph import clone, op_name, subgraphs
from graphferry.graph.builder import Builder
from graphferry.passes.rewriting import prune
from graphferry.passes.risks import LARGE, TINY


def overflowing(model: ir.Model, run: Callable[[ir.Model], list[np.ndarray]]) -> set[str]:
    """The names of the float32 values that are too large for float16, with a margin, or too small throughout.

    `run` is given a model with the same inputs, and returns its outputs. `model` is not changed.
    """
    probe = clone(model)
    names, peaks = _measure(probe.graph)
    if not names:
        return set()
    probe.graph.outputs.clear()
    probe.graph.outputs.append(peaks)
    prune(probe.graph)
    [largest] = run(probe)
    return {name for name, peak in zip(names, largest, strict=True) if not peak < LARGE or 0 < peak < TINY}


def _measure(graph: ir.Graph) -> tuple[list[str], ir.Value]:
    """Adds a vector of the largest magnitude of each float32 value. Returns their names and that vector."""
    nodes, g = list(graph), Builder(graph)
    names: list[str] = []
    parts = [g.constant(np.zeros(0, np.float32))]
    # ONNX Runtime works back from the last node listed. In this order it measures and frees each value as it goes.
    for node in [*reversed(nodes), None]:
        for value in graph.inputs if node is None else node.outputs:
            if value.name and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT:
                names.append(value.name)
                parts.append(g.ReduceMax(g.Reshape(g.Abs(value), [-1]), keepdims=1))
        if node is not None and op_name(node) in ("If", "Loop", "Scan"):
            inner_names, inner_peaks = _measure_inside(g, node)
            names += inner_names
            parts.append(inner_peaks)
    return names, g.Concat(*parts, axis=0)


def _measure_inside(g: Builder, node: ir.Node) -> tuple[list[str], ir.Value]:
    """Gives a control-flow node one more output: the peaks of the branch taken, or those of each iteration."""
    bodies = subgraphs(node)
    measured = [_measure(body) for body in bodies]
    names = [name for found, _ in measured for name in found]
    start = 0
    for body, (found, peaks) in zip(bodies, measured, strict=True):
        body.outputs.append(Builder(body).Pad(peaks, [start, len(names) - start - len(found) + 1]))  # Never empty.
        start += len(found)
    for option in ("scan_output_axes", "scan_output_directions"):
        if option in node.attributes:
            node.attributes[option] = ir.AttrInt64s(option, [*node.attributes[option].as_ints(), 0])
    node.resize_outputs(len(node.outputs) + 1)
    each = node.outputs[-1]
    each.name, each.type = f"{bodies[0].outputs[-1].name}.all", ir.TensorType(ir.DataType.FLOAT)
    return names, g.Slice(g.ReduceMax(g.Reshape(each, [-1, len(names) + 1]), [0], keepdims=0), [0], [len(names)])
