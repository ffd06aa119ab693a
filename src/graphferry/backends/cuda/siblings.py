"""Joins products that share their input, such as attention's query, key and value, into one wider product."""

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant, op_name
from graphferry.graph.builder import Builder


def _linear(node: ir.Node) -> tuple[np.ndarray, np.ndarray, ir.Value] | None:
    """The weights, bias and result of a MatMul by a constant matrix, with the Add that may follow it."""
    weights = constant(node.inputs[1]) if op_name(node) == "MatMul" else None
    if weights is None or weights.ndim != 2 or weights.dtype.kind != "f" or weights.shape[1] % 8:
        return None
    result = node.outputs[0]
    if len(uses := result.uses()) == 1 and not result.is_graph_output():
        ((add, slot),) = uses
        bias = constant(add.inputs[1 - slot]) if op_name(add) == "Add" and add.graph is node.graph else None
        if bias is not None and bias.shape == weights.shape[1:]:
            return weights, bias, add.outputs[0]
    return weights, np.zeros(weights.shape[1], weights.dtype), result


def join_siblings(graph: ir.Graph) -> None:
    families: dict[ir.Value | None, list[tuple[ir.Node, np.ndarray, np.ndarray, ir.Value]]] = {}
    for node in graph:
        if (linear := _linear(node)) and not linear[2].is_graph_output():
            families.setdefault(node.inputs[0], []).append((node, *linear))
    for family in families.values():
        if len(family) < 2:
            continue
        nodes, weights, biases, results = zip(*family, strict=True)
        g = Builder(graph, " + ".join(node.name or "" for node in nodes), before=nodes[0])
        wide = g.Add(g.MatMul(nodes[0].inputs[0], np.concatenate(weights, 1)), np.concatenate(biases))
        parts = g.Split(wide, np.array([len(bias) for bias in biases], np.int64), axis=-1, outputs=len(nodes))
        for node, result, part in zip(nodes, results, parts, strict=True):
            result.replace_all_uses_with(part)
            graph.remove({result.producer(), node}, safe=True)
