"""ONNX leaves open whether a NaN wins a maximum or a ranking. A model whose source says that it does carries a mark.

The cuda kernels let it win in any case. For a runtime that doesn't, `guard` spells it out.
"""

import math
from typing import Any

import onnx_ir as ir

from graphferry.graph import attributes, clone, composites, op_name
from graphferry.graph.builder import Builder
from graphferry.graph.editing import replace

MARK = "graphferry.nan_wins"  # a key of the model's metadata
_ON_FLAGS = {"ReduceMin": "ReduceMax"} | {op: op for op in ("ReduceMax", "MaxPool", "GlobalMaxPool", "ScatterElements")}
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)


def guard(model: ir.Model) -> ir.Model:
    """A marked model's copy, in which each such node first sums its data, and takes a slower way if that is NaN."""
    if MARK not in model.metadata_props:
        return model
    composites.expand(model := clone(model))
    for node in list(filter(_compares, model.graph.all_nodes())):
        _guard(node)
    return model


def _compares(node: Any) -> bool:
    if (op := op_name(node)) == "ScatterElements" and node.attributes.get_string("reduction") not in ("max", "min"):
        return False
    return op in (*_ON_FLAGS, "ArgMax", "ArgMin", "TopK") and node.inputs[0].dtype in _FLOATS


def _guard(node: Any) -> None:
    g = Builder(node.graph, node.name or "", before=node)
    careful, usual = (Builder(ir.Graph([], [], nodes=[], name="body"), g.origin) for _ in range(2))

    def again(h: Builder) -> Any:
        return h.node(node.op_type, *node.inputs, outputs=len(node.outputs), **attributes(node))

    if node.op_type == "TopK":  # A sort must not meet a NaN at all.
        careful.graph.outputs.extend(_ranked(careful, *node.inputs, **attributes(node)))
        usual.graph.outputs.extend(again(usual))
    elif len(node.outputs) == 1:
        y = again(g)  # Outside the branch, it keeps the layout of the convolutions before it.
        careful.graph.outputs.append(_corrected(careful, node, y))
        usual.graph.outputs.append(usual.Identity(y))
    else:
        return
    sums = [g.ReduceSum(x, keepdims=0) for x in node.inputs if x is not None and x.dtype in _FLOATS]
    total = g.Add(*sums) if sums[1:] else sums[0]
    total = g.Sub(total, total) if node.op_type.endswith("Pool") else total  # An infinity then counts too.
    branches = {"then_branch": careful.graph, "else_branch": usual.graph}
    results = g.If(g.IsNaN(total), outputs=len(node.outputs), **branches)
    replace(node, results if isinstance(results, tuple) else [results])


def _flags(g: Builder, x: ir.Value) -> ir.Value:
    return g.Cast(g.IsNaN(x), to=ir.DataType.FLOAT)


def _corrected(g: Builder, node: Any, y: ir.Value) -> ir.Value:
    """The node's own op, on ones in place of NaN and zeros elsewhere, finds the results that a NaN reaches."""
    inputs = [_flags(g, x) if x is not None and x.dtype in _FLOATS else x for x in node.inputs]
    options: dict[str, Any] = attributes(node)
    if node.op_type == "ScatterElements":
        options["reduction"] = "max"
    if node.op_type.endswith("Pool"):  # ONNX Runtime gives the lowest finite number for a window that is all -inf.
        lowest = g.constant(-math.inf, y.dtype)
        above = g.node(node.op_type, g.Cast(g.Greater(node.inputs[0], lowest), to=ir.DataType.FLOAT), **options)
        y = g.Where(g.Cast(above, to=ir.DataType.BOOL), y, lowest)
    if node.op_type in _ON_FLAGS:
        reached, winner = g.node(_ON_FLAGS[node.op_type], *inputs, **options), g.constant(math.nan, y.dtype)
    else:
        reached = g.ReduceMax(*inputs, [options.get("axis", 0)], keepdims=options.get("keepdims", 1))
        winner = g.ArgMax(*inputs, **options)
    return g.Where(g.Greater(reached, g.constant(0, ir.DataType.FLOAT)), winner, y)


def _ranked(g: Builder, x: ir.Value, count: ir.Value, *, axis: int = -1, largest: int = 1, **_: Any) -> list[ir.Value]:
    """NaN ranks above infinity. TopK keeps the order of ties, so this ranks by value, and then by being NaN."""
    options = {"axis": axis, "largest": largest, "outputs": 2}
    numbers = g.Where(g.IsNaN(x), g.constant(0, x.dtype), x)
    order = g.TopK(numbers, g.Gather(g.Shape(x), [axis]), **options)[1]
    chosen = g.TopK(g.GatherElements(_flags(g, x), order, axis=axis), count, **options)[1]
    places = g.GatherElements(order, chosen, axis=axis)
    return [g.GatherElements(x, places, axis=axis), places]
