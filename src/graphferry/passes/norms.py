"""Recognises layer normalisation that an exporter has spelled out. Its scale and bias are folded in later."""

import numpy as np
import onnx_ir as ir

from graphferry.graph.dims import shape_of
from graphferry.passes.matching import (
    FUSIBLE,
    Rewriter,
    Rules,
    either_order,
    ints,
    made_by,
    number,
    operands,
    with_number,
)

RULES = Rules()


def squared(value: ir.Value | None) -> ir.Value | None:
    """The x of which `value` is the square."""
    if (product := made_by(value, "Mul")) and product.inputs[0] is product.inputs[1]:
        return product.inputs[0]
    found = with_number(made_by(value, "Pow"))
    return found[0] if found and found[1] == 2 else None


def _mean(value: ir.Value | None) -> tuple[ir.Value, list[int]] | None:
    """What `value` is the mean of, and over which axes."""
    node = made_by(value, "ReduceMean")
    if node is None or not node.attributes.get_int("keepdims", 1):
        return None
    x, axes = operands(node, 2)
    return (x, sorted({axis % len(x.shape) for axis in chosen})) if x.shape and (chosen := ints(axes)) else None


def _root(value: ir.Value | None) -> ir.Value | None:
    """The x of which `value` is the square root."""
    if node := made_by(value, "Sqrt"):
        return node.inputs[0]
    found = with_number(made_by(value, "Pow"))
    return found[0] if found and found[1] == 0.5 else None


def _inverse_root(value: ir.Value) -> ir.Value | None:
    if node := made_by(value, "Reciprocal"):
        return _root(node.inputs[0])
    if (node := made_by(value, "Div")) and number(node.inputs[0]) == 1:
        return _root(node.inputs[1])
    found = with_number(made_by(value, "Pow"))
    return found[0] if found and found[1] == -0.5 else None


def _normalised(g: Rewriter, node: ir.Node, centred: ir.Value, padded_variance: ir.Value | None) -> ir.Value | None:
    difference, found = made_by(centred, "Sub"), with_number(made_by(padded_variance, "Add"))
    if difference is None or found is None or (variance := _mean(found[0])) is None:
        return None
    x, mean = operands(difference)
    (square, axes), epsilon, shape = variance, found[1], shape_of(x)
    if squared(square) is not centred or _mean(mean) != (x, axes) or x.dtype not in FUSIBLE or epsilon < 0:
        return None
    if (
        shape is None
        or shape != shape_of(node.outputs[0])
        or not all(isinstance(shape[a], int) and shape[a] for a in axes)
    ):
        return None
    ones = g.constant(np.ones([shape[axis] for axis in axes]), x.dtype)  # type: ignore[type-var]
    if axes == list(range(axes[0], len(shape))):
        return g.LayerNormalization(x, ones, axis=-len(axes), epsilon=epsilon)
    if len(axes) > 1:
        return None
    order = [axis for axis in range(len(shape)) if axis not in axes] + axes
    y = g.LayerNormalization(g.Transpose(x, perm=order), ones, axis=-1, epsilon=epsilon)
    return g.Transpose(y, perm=np.argsort(order).tolist())


@RULES("Div")
def divided_by_deviation(g: Rewriter, node: ir.Node) -> ir.Value | None:
    centred, deviation = operands(node)
    return _normalised(g, node, centred, _root(deviation))


@RULES("Mul")
def times_inverse_deviation(g: Rewriter, node: ir.Node) -> ir.Value | None:
    for centred, factor in either_order(node):
        if result := _normalised(g, node, centred, _inverse_root(factor)):
            return result
    return None
