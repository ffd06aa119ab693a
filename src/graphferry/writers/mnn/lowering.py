"""Rewrites a graph until only MNN's own ops, If and Loop are left."""

from collections.abc import Container, Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphferry.errors import UnsupportedError
from graphferry.graph import OPSET, attributes, clone, composites, custom, is_used, op_name, subgraphs
from graphferry.graph.editing import replace
from graphferry.graph.folding import fold
from graphferry.graph.shapes import infer_node
from graphferry.graph.shorthand import T
from graphferry.opsets import constants, functions
from graphferry.registry import Decline
from graphferry.writers import scalars
from graphferry.writers.mnn import integers
from graphferry.writers.mnn.context import CONVERTERS, IMAGE, NATIVE, Context
from graphferry.writers.onnx import infer_with_independent_sizes

_MOST_AXES = 8
_TYPES = (T.FLOAT, T.FLOAT16, T.BOOL, T.INT8, T.UINT8, T.INT16, T.UINT16, T.INT32, T.INT64)
_PACKING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize")
_UNPACKING = ("Reshape", "Transpose", "MatMul", "Softmax", "LayerNormalization", "Gather", "Expand")


def lower(source: ir.Model) -> ir.Model:
    """A copy that `emitting` can write. Refuses every node that has no exact form in MNN."""
    model = clone(source)
    composites.expand(model, keep=CONVERTERS)
    infer_with_independent_sizes(model)
    _mark_images(model.graph)
    refused = dict.fromkeys(custom.uses(model), custom.UNWRITABLE)
    ops = {node.name: node.op_type for node in source.graph.all_nodes()}
    with np.errstate(all="ignore"):
        scalars.narrow(model.graph, Context)
        RemoveUnusedNodesPass()(model)
        refused.update(integers.confine(model.graph))
        while nodes := list(_pending(model.graph, refused)):
            for node in nodes:
                try:
                    if node.graph is not None and node.op_type != "Constant":  # Those are lifted below.
                        _convert(node)
                except Decline as reason:
                    refused[node] = str(reason)
            constants.lift(model)
            RemoveUnusedNodesPass()(model)
    found = [(node.name or "", ops.get(node.name, node.op_type), reason) for node, reason in refused.items()]
    if found := found + _odd_ends(model.graph):
        raise UnsupportedError("write this model for MNN", dict.fromkeys(found))
    return model


def _pending(graph: ir.Graph, refused: Container[ir.Node]) -> Iterator[ir.Node]:
    """A body waits for its node, whose conversion may infer its shapes again."""
    for node in graph:
        if NATIVE not in node.meta and node not in refused:
            yield node
        else:
            for inner in subgraphs(node):
                yield from _pending(inner, refused)


def _mark_images(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        follows = node.op_type not in _UNPACKING and any(x is not None and IMAGE in x.meta for x in node.inputs)
        for y in node.outputs if follows or node.op_type in _PACKING else ():
            if y.shape is not None and len(y.shape) == 4 and y.dtype == T.FLOAT:
                y.meta[IMAGE] = True


def _odd_ends(graph: ir.Graph) -> list[tuple[str, str, str]]:
    """The inputs and outputs that an .mnn file can't declare."""
    ends = [(x, x.shape is None) for x in graph.inputs] + [(y, False) for y in graph.outputs]
    return [
        (next((n.name or "" for n in (v.producer(), *v.consumers()) if n), v.name or ""), "input or output", reason)
        for v, rankless in ends
        if rankless or not isinstance(v.type, ir.TensorType) or v.dtype not in _TYPES
        for reason in [f"MNN can't take or return {v.name!r}, which is {v.type} of shape {v.shape}"]
    ]


def _convert(node: ir.Node) -> None:
    g, name = Context(node), op_name(node)
    if any(y.shape is None for y in node.outputs) and not subgraphs(node):
        infer_node(node)
    if name == "Identity":
        node.meta[NATIVE] = None
        return
    results = fold(g, node)
    if results is None:
        _check_values(node)
        if name not in CONVERTERS and _expand_definition(node):
            return
        results = CONVERTERS[name](g, *node.inputs, **attributes(node))
    if results is None:  # An If or a Loop, which stays.
        node.meta[NATIVE] = None
        return
    results = [results] if isinstance(results, ir.Value) else list(results)
    for old, new in zip(node.outputs, results, strict=False):
        if new.shape is None:
            new.shape = old.shape
    if any(map(is_used, node.outputs[len(results) :])):
        raise Decline(f"its output {len(results)} is not supported")
    replace(node, results)


def _check_values(node: ir.Node) -> None:
    for value in (*node.inputs, *filter(is_used, node.outputs)):
        if value is not None and value.dtype not in _TYPES:
            raise Decline(f"MNN has no {value.dtype.name.lower()} tensors" if value.dtype else "a type is unknown")
        if value is not None and len(value.shape or ()) > _MOST_AXES:
            raise Decline(f"MNN's tensors have at most {_MOST_AXES} axes")


def _expand_definition(node: ir.Node) -> bool:
    if node.domain or not onnx.defs.has(node.op_type, OPSET):
        return False
    return functions.expand(node, onnx.defs.get_schema(node.op_type, OPSET), OPSET)
