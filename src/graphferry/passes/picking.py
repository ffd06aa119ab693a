"""Where only some rows of a result are kept, such as a transformer's class token, computes only those rows."""

from collections.abc import Callable

import onnx_ir as ir

from graphferry.graph import constant, is_used, op_name
from graphferry.graph.dims import shape_of
from graphferry.passes.matching import Rewriter, Rules, ints, operands

RULES = Rules()
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Cast", "Erf", "Gelu", "HardSwish", "Relu", "Sigmoid", "Tanh"}
_MOST_NODES = 64


def _row_inputs(node: ir.Node, axis: int) -> list[ir.Value] | None:
    """The inputs that vary along the axis, which counts from the end. None unless each row depends on itself alone."""
    name, result = op_name(node), shape_of(node.outputs[0])
    shapes = [None if x is None else shape_of(x) for x in node.inputs]
    if result is None or any(shape is None for x, shape in zip(node.inputs, shapes, strict=True) if x):
        return None
    if name == "MatMul":
        rows, weights = operands(node)
        return [rows] if axis < -1 and len(shapes[1] or ()) == 2 and rows is not weights else None
    if name == "LayerNormalization":
        if node.attributes.get_int("axis", -1) % len(result) <= axis % len(result):
            return None
    elif name not in _ELEMENTWISE:
        return None
    sizes = {
        x: shape[axis] for x, shape in zip(node.inputs, shapes, strict=True) if x and shape and -axis <= len(shape)
    }
    varying = [x for x, size in sizes.items() if size != 1]
    return varying if varying and all(sizes[x] == result[axis] for x in varying) else None


def _narrowed(g: Rewriter, root: ir.Node, axis: int, pick: Callable[[ir.Value], ir.Value]) -> ir.Value | None:
    """The root's first input, with `pick` moved up through the nodes that only the root needs."""
    region: dict[ir.Node, list[ir.Value]] = {root: operands(root)[:1]}  # Each node comes after all its readers.
    pending = list(region[root])
    while pending and len(region) < _MOST_NODES:
        value = pending.pop()
        node = value.producer()
        if node is None or node in region or node.graph is not root.graph or any(map(is_used, node.outputs[1:])):
            continue
        only_by_rows = all(value in region.get(use.node, ()) for use in value.uses()) and not value.is_graph_output()
        if only_by_rows and (varying := _row_inputs(node, axis)) is not None:
            region[node] = varying
            pending += varying
    (whole,) = region.pop(root)
    if not any(node.op_type == "MatMul" for node in region):
        return None
    narrow: dict[ir.Value, ir.Value] = {}
    for node, varying in reversed(region.items()):
        for x in varying:
            narrow[x] = narrow[x] if x in narrow else pick(x)
        narrow[node.outputs[0]] = g.like(node, *(narrow[x] if x in varying else x for x in node.inputs))
    g.origin = root.name or ""
    return narrow[whole]


@RULES("Gather")
def gather_first(g: Rewriter, node: ir.Node) -> ir.Value | None:
    x, index = operands(node)
    if not x.shape or index.const_value is None or index.const_value.size != 1:
        return None
    if (place := constant(index)) is None or place.ndim > 1:
        return None
    axis = node.attributes.get_int("axis", 0) % len(x.shape) - len(x.shape)
    rows = _narrowed(g, node, axis, lambda value: g.Gather(value, place.reshape(1), axis=axis))
    return g.Squeeze(rows, [axis]) if rows is not None and place.ndim == 0 else rows


@RULES("Slice")
def slice_first(g: Rewriter, node: ir.Node) -> ir.Value | None:
    x, starts, ends, axes, steps = operands(node, 5)
    if not x.shape or len(chosen := ints(axes) or []) != 1:
        return None
    axis = chosen[0] % len(x.shape) - len(x.shape)
    return _narrowed(g, node, axis, lambda value: g.Slice(value, starts, ends, g.constant([axis], axes.dtype), steps))
