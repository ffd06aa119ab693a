"""Computes a node's outputs now, if they don't depend on the inputs' values."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant
from graphferry.graph.builder import Builder
from graphferry.graph.contents import contents
from graphferry.graph.evaluation import EVALUATORS, evaluate
from graphferry.graph.shorthand import Shorthand

# A result may always be as large as its largest operand, and this many elements even if that is more.
_MOST_ELEMENTS = 2**20
_MOST_JOINED = 2**24  # if it is no larger than all its operands together
_MOST_REPEATED = 2**14
_REPEATING = ("Expand", "ConstantOfShape", "Tile", "Range", "Pad")
_TYPES = frozenset(ir.DataType.from_numpy(np.dtype(code)) for code in "?bBhHiIqQefd")


def fold(g: Builder, node: ir.Node) -> list[ir.Value] | None:
    """The node's outputs as constants."""
    if all(x is None or (x.const_value is not None and not x.is_graph_input()) for x in node.inputs):
        results = evaluate(node, [constant(x) for x in node.inputs]) if _is_worth_folding(node) else None
        if results is not None and all(y.shape == r.shape for y, r in zip(node.outputs, results, strict=True)):
            return [g.constant(np.asarray(r, order="C"), y.dtype) for y, r in zip(node.outputs, results, strict=True)]
    known: list[Any] = [contents(y) for y in node.outputs]
    if all(k is not None and all(isinstance(n, int) for n in k.flat) for k in known):
        return [g.constant(k, y.dtype) for y, k in zip(node.outputs, known, strict=True)]
    return None


class Folding(Shorthand):
    """Folds each node as it is added, so that what follows sees constant axes, steps and sizes as such."""

    def node(self, op: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
        made = super().node(op, *inputs, outputs=outputs, domain=domain, **attributes)
        folded = outputs == 1 and not domain and fold(self, made.producer())
        return folded[0] if folded else made


def _is_worth_folding(node: ir.Node) -> bool:
    values = [x for x in (*node.inputs, *node.outputs) if x is not None]
    if node.op_type not in EVALUATORS or any(x.dtype not in _TYPES or x.shape is None for x in values):
        return False
    if not all(y.shape is not None and y.shape.is_static() for y in node.outputs):
        return False
    given, made = (sum(map(_size, xs)) for xs in (node.inputs, node.outputs))
    if node.op_type in ("MatMul", "Erf"):  # Slow.
        return given + made <= _MOST_ELEMENTS
    largest = max(map(_size, node.inputs), default=0)
    return made <= max(
        largest, min(given, _MOST_JOINED), _MOST_REPEATED if node.op_type in _REPEATING else _MOST_ELEMENTS
    )


def _size(value: ir.Value | None) -> int:
    return 0 if value is None or value.shape is None else math.prod(value.shape.numpy())
