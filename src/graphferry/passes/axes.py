"""Counts a reduction's axes from the front. Before 1.32, ONNX Runtime ignores negative ones if the input is empty."""

import onnx_ir as ir

from graphferry.graph.shape_rules import REDUCTIONS
from graphferry.passes.matching import Rewriter, Rules, ints, operands

RULES = Rules()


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


@RULES("ArgMax", "ArgMin")
def position(g: Rewriter, node: ir.Node) -> ir.Value | None:
    (x,) = operands(node)
    return g.like(node, x, axis=axes[0]) if (axes := _from_front(x, [node.attributes.get_int("axis", 0)])) else None
