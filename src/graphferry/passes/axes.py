"""Counts a reduction's axes from the front. Before 1.32, ONNX Runtime ignores negative ones if the input is empty."""

import onnx_ir as ir

from graphferry.graph import clone, op_name
from graphferry.graph.editing import replace
from graphferry.graph.shape_rules import REDUCTIONS
from graphferry.passes.matching import Rewriter, Rules, ints, operands

RULES = Rules()
_POSITIONS = ("ArgMax", "ArgMin")


def _from_front(x: ir.Value, axes: list[int] | None) -> list[int] | None:
    """None if they can stay as they are."""
    if not axes or x.shape is None or not -len(x.shape) <= min(axes) < 0:
        return None
    never_empty = all(isinstance(size, int) and size for size in x.shape)
    return None if never_empty else [axis + len(x.shape) * (axis < 0) for axis in axes]


@RULES(*REDUCTIONS)
def reduction(g: Rewriter, node: ir.Node) -> ir.Value | None:
    x, given = operands(node, 2)
    return g.like(node, x, axes) if (axes := _from_front(x, ints(given))) else None


@RULES(*_POSITIONS)
def position(g: Rewriter, node: ir.Node) -> ir.Value | None:
    (x,) = operands(node)
    return g.like(node, x, axis=axes[0]) if (axes := _from_front(x, [node.attributes.get_int("axis", 0)])) else None


def _is_open(node: ir.Node) -> bool:
    """Whether it may have a negative axis that the rules can't settle."""
    if op_name(node) not in RULES:
        return False
    x, given = operands(node, 2)
    axes = [node.attributes.get_int("axis", 0)] if given is None else ints(given)
    return axes is None or (x.shape is None and min(axes, default=0) < 0)


def settled_at_run_time(model: ir.Model) -> ir.Model:
    """For a rank or axes that are known only then. Other runtimes need constant axes, so this is no rule."""
    if not any(map(_is_open, model.graph.all_nodes())):
        return model
    model = clone(model)
    for node in list(filter(_is_open, model.graph.all_nodes())):
        g, (x, axes) = Rewriter(node), operands(node, 2)
        if node.op_type in _POSITIONS:  # Their axis is an attribute, so it is the result's shape that is put right.
            axis = node.attributes.get_int("axis", 0)
            kept = [[1]] if node.attributes.get_int("keepdims", 1) else []
            after = [g.Shape(x, start=axis + 1)] if axis < -1 else []
            shape = g.Concat(g.Shape(x, end=axis), *kept, *after, axis=0)
            replace(node, [g.Reshape(g.like(node, x), shape, allowzero=1)])
        else:
            node.replace_input_with(1, g.Where(g.Less(axes, 0), g.Add(axes, g.Size(g.Shape(x))), axes))
    return model
