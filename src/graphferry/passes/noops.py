"""Removes nodes that change nothing, and pairs of nodes that undo each other."""

import numpy as np
import onnx_ir as ir

from graphferry.graph import DOMAIN, constant, is_used
from graphferry.graph.dims import shape_of
from graphferry.passes.matching import (
    Rewriter,
    Rules,
    either_order,
    ints,
    keeps_shape,
    made_by,
    number,
    only_from,
    operands,
)

RULES = Rules()
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False}


@RULES("Identity", "Concat", "Sum", "Mean", "Min", "Max")
def single_input(g: Rewriter, node: ir.Node) -> ir.Value | None:
    return node.inputs[0] if len(node.inputs) == 1 else None


@RULES(f"{DOMAIN}.Require")
def met_requirement(g: Rewriter, node: ir.Node) -> ir.Value | None:
    return node.inputs[0] if number(node.inputs[1]) else None


@RULES("Dropout")
def inference_dropout(g: Rewriter, node: ir.Node) -> list[ir.Value | None] | None:
    x, _, training = operands(node, 3)
    if training is not None and number(training) != 0:
        return None
    if any(map(is_used, node.outputs[1:])):
        return [x, g.ConstantOfShape(g.Shape(x), value=ir.tensor(np.array([True])))]
    return [x]


@RULES(*_NEUTRAL)
def neutral_operand(g: Rewriter, node: ir.Node) -> ir.Value | None:
    for x, c in either_order(node)[: 1 if node.op_type in ("Sub", "Div", "Pow") else 2]:
        if (known := constant(c)) is not None and keeps_shape(x, c) and np.all(known == _NEUTRAL[node.op_type]):
            return x
    return None


@RULES("Where")
def uniform_condition(g: Rewriter, node: ir.Node) -> ir.Value | None:
    condition, a, b = operands(node)
    if (known := constant(condition)) is None or known.any() != known.all():
        return None
    chosen, other = (a, b) if known.all() else (b, a)
    return chosen if keeps_shape(chosen, other) and keeps_shape(chosen, condition) else None


@RULES("CastLike")
def known_cast(g: Rewriter, node: ir.Node) -> ir.Value | None:
    x, like = operands(node)
    return None if like.dtype is None else g.Cast(x, to=like.dtype, **node.attributes)


def _holds(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    """Whether every value of one type is exact in another."""
    if wide is None or narrow is None or not {wide.numpy().kind, narrow.numpy().kind} <= set("biuf"):
        return False
    a, b = wide.numpy(), narrow.numpy()
    return a.isbuiltin == b.isbuiltin == 1 and np.can_cast(b, a) and a.itemsize > b.itemsize


@RULES("Cast")
def needless_cast(g: Rewriter, node: ir.Node) -> ir.Value | None:
    [x], wanted = operands(node), node.outputs[0].dtype
    if x.dtype == wanted:
        return x
    if (earlier := made_by(x, "Cast")) and (origin := operands(earlier)[0]).dtype == wanted and _holds(x.dtype, wanted):
        return origin
    return None


@RULES("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile")
def same_shape(g: Rewriter, node: ir.Node) -> ir.Value | None:
    x, shape = node.inputs[0], shape_of(node.outputs[0])
    if shape is None or shape_of(x) == shape:
        return None if shape is None else x
    view = made_by(x, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
    undoes = view is not None and node.op_type not in ("Expand", "Tile") and shape_of(view.inputs[0]) == shape
    return view.inputs[0] if view is not None and undoes else None


@RULES("Slice")
def whole_slice(g: Rewriter, node: ir.Node) -> ir.Value | None:
    x, *_, steps = operands(node, 5)
    forward = steps is None or min(ints(steps) or [0]) > 0
    return x if forward and x.shape is not None and shape_of(x) == shape_of(node.outputs[0]) else None


@RULES("Pad")
def empty_pad(g: Rewriter, node: ir.Node) -> ir.Value | None:
    return None if any(ints(node.inputs[1]) or [1]) else node.inputs[0]


def permutation(node: ir.Node | None) -> list[int] | None:
    """The order in which a Transpose lists its input's axes."""
    if node is None:
        return None
    if "perm" in node.attributes:
        return list(node.attributes["perm"].as_ints())
    shape = shape_of(node.inputs[0])
    return None if shape is None else list(reversed(range(len(shape))))


@RULES("Transpose")
def merged_transposes(g: Rewriter, node: ir.Node) -> ir.Value | None:
    if (order := permutation(node)) is None:
        return None
    if order == list(range(len(order))):
        return node.inputs[0]
    earlier = made_by(node.inputs[0], "Transpose")
    if earlier is None or (first := permutation(earlier)) is None or len(first) != len(order):
        return None
    return g.Transpose(earlier.inputs[0], perm=[first[axis] for axis in order])


@RULES("Reshape")
def transpose_in_a_view(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Merging the leading axes, swapping the last two and splitting the leading ones again is one Transpose."""
    swap = only_from(node.inputs[0], node, "Transpose")
    if swap is None or permutation(swap) != [0, 2, 1] or (view := made_by(swap.inputs[0], "Reshape")) is None:
        return None
    before, merged, after = (shape_of(x) for x in (view.inputs[0], view.outputs[0], node.outputs[0]))
    if before is None or merged is None or before[-2:] != merged[1:] or after != [*before[:-2], *before[:-3:-1]]:
        return None
    *batch, rows, columns = range(len(before))
    return g.Transpose(view.inputs[0], perm=[*batch, columns, rows])


@RULES("Reshape")
def softmax_in_a_view(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Flatten, Softmax, Reshape is how opsets before 13 are upgraded. Over the last axis alone, it is just Softmax."""
    softmax = only_from(node.inputs[0], node, "Softmax", "LogSoftmax")
    if softmax is None or (view := made_by(softmax.inputs[0], "Flatten", "Reshape")) is None:
        return None
    before, flat = shape_of(view.inputs[0]), shape_of(view.outputs[0])
    if not before or not flat or before != shape_of(node.outputs[0]) or before[-1] != flat[-1]:
        return None
    is_last = softmax.attributes.get_int("axis", -1) in (-1, len(flat) - 1)
    return g.like(softmax, view.inputs[0], axis=-1) if is_last else None
