"""Recognises softmax(scale * q @ k.T + bias) @ v, in the forms that exporters give it."""

from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph.dims import Size, shape_of
from graphferry.passes.folding import constant_target
from graphferry.passes.matching import (
    FUSIBLE,
    Rewriter,
    Rules,
    either_order,
    keeps_shape,
    made_by,
    number,
    only_from,
    operands,
    scaled,
    times,
)

RULES = Rules()
_SCORE_OPS = ("MatMul", "Add", "Mul", "Div", "Where", "Reshape")
_MOST_STEPS = 8
# Adding this much to a score leaves no trace of the score, so it equals putting it in the score's place.
_ABSORBING = -1e30


@dataclass(frozen=True)
class _Step:
    """A node between q @ k.T and Softmax, and the input by which the scores enter it."""

    node: ir.Node
    scores: ir.Value
    operand: Any = None  # A factor, a bias or a fill value.


def _softmax(weights: ir.Value, reader: ir.Node) -> tuple[ir.Node, bool] | None:
    """The Softmax that gives `weights`, and whether NaN is then replaced by 0."""
    if node := only_from(weights, reader, "Softmax"):
        return node, False
    if (where := only_from(weights, reader, "Where")) is None:
        return None
    condition, zero, plain = operands(where)
    test, node = only_from(condition, where, "IsNaN"), made_by(plain, "Softmax")
    if test is None or node is None or number(zero) != 0 or not keeps_shape(plain, zero):
        return None
    alone = node.graph is reader.graph and set(plain.consumers()) == {test, where} and not plain.is_graph_output()
    return (node, True) if alone else None


def _candidates(node: ir.Node) -> list[_Step]:
    if node.op_type == "Add":
        return [_Step(node, scores, bias) for scores, bias in either_order(node) if scores is not bias]
    if node.op_type == "Where":
        _, a, b = operands(node)
        pairs = ((a, b), (b, a))
        return [_Step(node, x, fill) for x, fill in pairs if (n := number(fill)) is not None and n <= _ABSORBING]
    if node.op_type == "Reshape":
        before, after = shape_of(node.inputs[0]), shape_of(node.outputs[0])
        return [_Step(node, operands(node)[0])] if before and after and before[-2:] == after[-2:] else []
    found = scaled(node)
    return [_Step(node, *found)] if found and found[1] > 0 else []


def _trace(scores: ir.Value, reader: ir.Node, depth: int = _MOST_STEPS) -> tuple[ir.Node, list[_Step]] | None:
    """The MatMul that the scores come from, and what is done to them since, first to last."""
    if depth == 0 or (node := only_from(scores, reader, *_SCORE_OPS)) is None:
        return None
    if node.op_type == "MatMul":
        return node, []
    for step in _candidates(node):
        before, after = shape_of(step.scores), shape_of(scores)
        if before is None or after is None:
            continue
        # A bias may not add rows. It can't add columns, as they have to match the rows of v.
        if (node.op_type == "Reshape" or before[:-1] == after[:-1]) and (found := _trace(step.scores, node, depth - 1)):
            return found[0], [*found[1], step]
    return None


def _frame(steps: list[_Step], shape: list[Size]) -> list[Size] | None:
    """A view of the scores in which every bias and mask lines up. Windowed attention adds its mask in another."""
    terms: list[tuple[Any, Any]] = [
        (shape_of(step.scores), shape_of(x))
        for step in steps
        if step.node.op_type in ("Add", "Where")
        for x in step.node.inputs
        if x is not step.scores
    ]

    def lines_up(frame: list[Size], view: list[Size], term: list[Size]) -> bool:
        varying = len(list(dropwhile(lambda n: n == 1, term)))
        return len(term) <= len(frame) and view[len(view) - varying :] == frame[len(frame) - varying :]

    frames = (shape, *(view for view, _ in terms))
    return next((frame for frame in frames if all(lines_up(frame, *term) for term in terms)), None)


def _bias(g: Rewriter, steps: list[_Step]) -> tuple[float, ir.Value | None]:
    """The steps as one scale followed by one bias."""
    scale, bias = 1.0, None
    for step in steps:
        if step.node.op_type == "Add":
            bias = step.operand if bias is None else g.Add(bias, step.operand)
        elif step.node.op_type == "Where":
            kept = g.constant(0, step.scores.dtype) if bias is None else bias
            bias = g.Where(*(kept if x is step.scores else x for x in step.node.inputs))
        elif step.node.op_type != "Reshape":
            scale, bias = scale * step.operand, bias and times(g, bias, step.operand)
    return scale, bias


def _without_scale(x: ir.Value, reader: ir.Node) -> tuple[ir.Value, float]:
    found = scaled(only_from(x, reader, "Mul", "Div"))
    return found if found and found[1] > 0 else (x, 1.0)


@RULES("MatMul")
def attention(g: Rewriter, node: ir.Node) -> ir.Value | None:
    weights, v = operands(node)
    if v.dtype not in FUSIBLE or (found := _softmax(weights, node)) is None:
        return None
    softmax, zero_nan = found
    shape = shape_of(weights)
    if shape is None or softmax.attributes.get_int("axis", -1) not in (-1, len(shape) - 1):
        return None
    if (traced := _trace(operands(softmax)[0], softmax)) is None:
        return None
    product, steps = traced
    (q, q_scale), (keys, k_scale) = (_without_scale(x, product) for x in operands(product))
    q_shape, k_shape, v_shape = (shape_of(x) or [] for x in (q, keys, v))
    if min(map(len, (q_shape, k_shape, v_shape))) < 2 or k_shape[-1] != v_shape[-2]:
        return None
    if not q_shape[:-2] == k_shape[:-2] == v_shape[:-2] == shape[:-2] or (frame := _frame(steps, shape)) is None:
        return None
    moves = [(q_shape, q_shape[-2:]), ([*k_shape[:-2], *k_shape[:-3:-1]], k_shape[:-3:-1]), (v_shape, v_shape[-2:])]
    targets = [constant_target(source, [*frame[:-2], *last]) for source, last in moves]
    targets.append(constant_target([*frame[:-1], v_shape[-1]], [*shape[:-1], v_shape[-1]]))
    if frame != shape and None in targets:
        return None

    g.origin = softmax.name or ""
    *batch, rows, columns = range(len(k_shape))
    if swap := only_from(keys, product, "Transpose"):  # The scale may also come before the transposition.
        inner, factor = _without_scale(operands(swap)[0], swap)
        keys, k_scale = (keys if factor == 1 else g.like(swap, inner)), k_scale * factor
    inputs = [q, g.Transpose(keys, perm=[*batch, columns, rows]), v]
    if frame != shape:
        inputs = [g.Reshape(x, np.array(target, np.int64)) for x, target in zip(inputs, targets, strict=False)]
    scale, bias = _bias(g, steps)
    g.origin = softmax.name or ""
    options = {"scale": scale * q_scale * k_scale, "zero_nan": 1 if zero_nan else None}
    y = g.composite("Attention", *inputs, *([] if bias is None else [bias]), **options)
    return y if frame == shape else g.Reshape(y, np.array(targets[-1], np.int64))
