"""Rewrites a model until TensorRT's parser can take it."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphferry import plugins
from graphferry.graph import clone, composites, custom, op_name, shapes
from graphferry.graph.editing import replace
from graphferry.graph.shorthand import Shorthand, T
from graphferry.opsets import constants
from graphferry.registry import Decline, Registry
from graphferry.writers import pooling, scalars
from graphferry.writers.tensorrt import narrow, profiles
from graphferry.writers.tensorrt.api import Reasons
from graphferry.writers.tensorrt.converters import CONVERTERS, QUANTIZERS

# The parser would quietly compute float64 in float32.
_MISSING = (T.DOUBLE, T.UINT64, T.STRING, T.COMPLEX64, T.COMPLEX128)
_NOT_AT_THE_ENDS = (*_MISSING, T.INT16, T.UINT16, T.UINT32)
_MOST_ROUNDS = 32


class _Context(Shorthand):
    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        super().__init__(node.graph, node.name or "", before=node)
        self.result, self.refusals = node.outputs[0], []

    def require(self, x: ir.Value, condition: ir.Value) -> ir.Value:
        return self.composite("Require", x, condition)


def lower(source: ir.Model, profile: profiles.Profile) -> tuple[ir.Model, Reasons]:
    """A rewritten copy, and the reason for each node that is declined, by name."""
    plugins.load_installed()
    model, declined = clone(source), Reasons()
    profiles.confine(graph := model.graph, profile)
    shapes.infer(model)
    with np.errstate(all="ignore"):
        scalars.narrow(graph, _Context)
    composites.expand(model, keep=CONVERTERS)
    declined.update({name: (op, reason) for name, op, reason in custom.unwritable(model) + pooling.spell_out(model)})
    RemoveUnusedNodesPass()(model)
    for node in graph.all_nodes():
        if reason := next(filter(None, map(_type_fault, filter(None, (*node.inputs, *node.outputs)))), None):
            declined[node.name or ""] = node.op_type, reason
        elif narrow.cannot_widen(node) and op_name(node) not in CONVERTERS:
            declined.setdefault(node.name or "", (node.op_type, "TensorRT has no form of it for narrow integers"))
    _separate_outputs(graph)
    with np.errstate(all="ignore"):
        _convert(model, QUANTIZERS, declined)
        narrow.widen(model)
        _convert(model, CONVERTERS, declined)
    profiles.confine(graph, profile)
    return model, declined


def _type_fault(value: ir.Value) -> str | None:
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return "TensorRT has no sequences or optional values"
    at_an_end = value.is_graph_input() or value.is_graph_output()
    if value.dtype is not None and value.dtype in (_NOT_AT_THE_ENDS if at_an_end else _MISSING):
        return f"TensorRT has no {'float64' if value.dtype == T.DOUBLE else value.dtype.name.lower()} tensors"
    return None


def _separate_outputs(graph: ir.Graph) -> None:
    """A plan's inputs and outputs all have names of their own. An output that can't keep its name gains a `_`."""
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    for index, y in enumerate(graph.outputs):
        if y.is_graph_input() or y in graph.outputs[:index]:
            name = y.name or ""
            while name in taken:
                name += "_"
            taken.add(name)
            graph.outputs[index] = Shorthand(graph, name).Identity(y)
            graph.outputs[index].name = name


def _convert(model: ir.Model, converters: Registry, declined: Reasons) -> None:
    seen: set[ir.Node] = set()
    for turn in range(_MOST_ROUNDS + 1):
        nodes = [node for node in model.graph.all_nodes() if op_name(node) in converters and node not in seen]
        if not nodes:
            return
        seen.update(nodes)
        for node in nodes:
            if node.graph is None or node.name in declined:
                continue
            try:
                if turn == _MOST_ROUNDS:
                    raise Decline("its converter keeps adding nodes that it converts again")
                results = converters[op_name(node)](_Context(node), node)
                if results is not None:
                    replace(node, [results] if isinstance(results, ir.Value) else results)
            except Decline as reason:
                declined[node.name or ""] = node.op_type, str(reason)
        constants.lift(model)
        RemoveUnusedNodesPass()(model)
