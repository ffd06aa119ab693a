"""MNN holds every integer in 32 bits. This makes narrower ones wrap, and keeps int64 ones from doing so unnoticed.

An int64 input must fit 32 bits, as the file declares it so. A result that may not fit is harmless where only its low
bits matter, as in an index. Otherwise a product of the inputs' values is refused, and the rest fail the run if they
do overflow.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph import attributes, constant
from graphferry.graph.editing import replace
from graphferry.graph.shorthand import T
from graphferry.writers.mnn.context import LARGEST, Context

_NARROW = (T.INT8, T.UINT8, T.INT16, T.UINT16)
_SUMS = {"Add", "Sub", "Sum", "CumSum", "ReduceSum", "ReduceL1", "ReduceMean", "ScatterND", "ScatterElements"}
_PRODUCTS = {"Mul", "Pow", "MatMul", "Gemm", "Einsum", "ReduceProd", "ReduceSumSquare", "ReduceL2"}
_MOVES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"}
_MOVES |= {"Concat", "Where", "Gather", "GatherElements", "GatherND", "Pad"}
_MODULAR = _MOVES | {"Add", "Sub", "Sum", "Neg", "Mul", "CumSum", "ReduceSum", "ReduceProd"}
# After their first input, these take indices and sizes, which fit if they are valid.
_ADDRESSING = {"Gather", "GatherElements", "GatherND", "Reshape", "Expand", "Tile", "Split", "Resize", "TopK"}
_COUNTS = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "SequenceLength"}


def confine(graph: ir.Graph) -> Iterator[tuple[ir.Node, str]]:
    """Adds the wrapping and the checks. Yields the nodes that are refused."""
    bounds: dict[Value, float] = {}
    from_data = set(graph.inputs)
    low_bits_suffice, checked, narrow = cache(lambda y: _low_bits_suffice(y, low_bits_suffice)), [], []
    for node in graph.all_nodes():
        op, y, xs = node.op_type, node.outputs[0], [x for x in node.inputs if x is not None]
        if op not in _COUNTS and not from_data.isdisjoint(xs):
            from_data.update(each for each in node.outputs if each.dtype != T.BOOL)
        if any(_is_wide(x) and not _may_saturate(node, index) for index, x in enumerate(node.inputs)):
            yield node, "one of its constants doesn't fit the 32 bits in which MNN holds integers"
        elif y.dtype in _NARROW and op in {*_SUMS, *_PRODUCTS, "Neg", "Abs", "Cast", "BitShift", "BitwiseNot"}:
            narrow.append(node)
        elif y.dtype == T.INT64:
            bound = _bound(node, [_given_bound(x, bounds) for x in xs])
            bounds[y] = min(bound, LARGEST)
            if bound > LARGEST and not low_bits_suffice(y):
                if op in _PRODUCTS and y in from_data:
                    yield node, "MNN computes int64 in 32 bits, which this product may pass; if it can't, use int32"
                else:
                    checked.append(node)
    for node in (*checked, *narrow):
        g = Context(node)
        if node in checked and node.op_type == "Cast":
            node.replace_input_with(0, _made_finite(g, node.inputs[0]))  # type: ignore[arg-type]
        y = g.node(node.op_type, *node.inputs, **attributes(node))
        replace(node, [_checked(g, y) if node in checked else _wrapped(g, y)])


def _made_finite(g: Context, x: Value) -> Value:
    """No integer is defined for infinity or NaN, so they are no overflow. T5's buckets cast log(0), then discard it."""
    x = g.cast(x, T.FLOAT)
    return g.Where(g.Less(g.Abs(x), np.float32(np.inf)), x, np.float32(-(2**30)))


def _is_wide(x: Value | None) -> bool:
    fixed = constant(x) if x is not None and x.dtype == T.INT64 else None
    return fixed is not None and (fixed.max(initial=0) > LARGEST or fixed.min(initial=0) < -LARGEST - 1)


def _may_saturate(node: ir.Node, index: int) -> bool:
    """Whether this operand means the same when it is cut down to the largest int32, as the end of a slice does."""
    op, y = node.op_type, node.outputs[0]
    if op in ("Slice", "NonMaxSuppression", "Loop") and (index == 0) == (op == "Loop"):
        return True
    if op in ("Clip", "Min", "Max") and (fixed := constant(node.inputs[index])) is not None:
        return bool((fixed >= -LARGEST if op == "Min" or (op, index) == ("Clip", 2) else fixed <= LARGEST).all())
    return op in _MOVES and not y.is_graph_output() and all(_may_saturate(*use) for use in y.uses())


def _low_bits_suffice(y: Value, again: "cache") -> bool:  # type: ignore[valid-type]
    def takes_low_bits(node: ir.Node, index: int) -> bool:
        op, result = node.op_type, node.outputs[0]
        if op in ("Shape", "Size", "ConstantOfShape") or (index > 0 and op in _ADDRESSING):
            return True
        if op == "Cast":
            return result.dtype in (*_NARROW, T.INT32)
        return op in _MODULAR and (op != "Slice" or not index) and all(map(again, node.outputs))

    return not y.is_graph_output() and all(takes_low_bits(*use) for use in y.uses())


def _given_bound(x: Value, bounds: dict[Value, float]) -> float:
    if x.dtype == T.BOOL:
        return 1
    if x.dtype in _NARROW:
        return 2.0**x.dtype.bitwidth
    if (fixed := constant(x)) is not None:
        return max(abs(float(fixed.max(initial=0))), abs(float(fixed.min(initial=0))))
    return math.inf if x.dtype and x.dtype.is_floating_point() else bounds.get(x, LARGEST)


def _bound(node: ir.Node, given: list[float]) -> float:
    """The largest magnitude of the node's first output."""
    op, first = node.op_type, node.inputs[0] if node.inputs else None
    shape = None if first is None else first.shape
    count = math.prod(shape.numpy()) if shape is not None and shape.is_static() else LARGEST
    if op in ("Add", "Sub", "Sum"):
        return sum(given)
    if op == "Mul":
        return math.prod(given)
    if op.startswith("Scatter"):
        return max(given) if node.attributes.get_string("reduction") not in ("add", "mul") else math.inf
    if op in _SUMS:
        return given[0] * count
    if op in _PRODUCTS:
        return 1 if op in ("Pow", "ReduceProd") and given[0] <= 1 else math.inf
    if op in ("Concat", "Where", "Pad", "Min", "Max", "Range", "Mod"):
        return min(max(given), LARGEST)
    if op in (*_MOVES, "Cast", "Neg", "Abs", "Div", "ReduceMax", "ReduceMin", "TopK"):
        return given[0]
    return min(count, LARGEST) if op in _COUNTS else LARGEST


def _checked(g: Context, y: Value) -> Value:
    """The same is computed in float32, which shows an overflow."""
    node = g.source
    positions = (0, 2) if node.op_type.startswith("Scatter") else (0,) if "Reduce" in node.op_type else range(99)
    floats = [
        g.cast(x, T.FLOAT) if x and index in positions and (node.op_type, index) != ("CumSum", 1) else x
        for index, x in enumerate(node.inputs)
    ]
    op = "ReduceSum" if node.op_type == "ReduceMean" else node.op_type
    estimate = floats[0] if op == "Cast" else g.node(op, *floats, **attributes(node))
    return g.require(y, g.Less(g.Abs(estimate), np.float32(2**31)))  # type: ignore[arg-type]


def _wrapped(g: Context, y: Value) -> Value:
    limits = np.iinfo(y.dtype.numpy())  # type: ignore[union-attr]
    low_bits = g.BitwiseAnd(g.add(g.cast(y, T.INT32), -limits.min), np.int32(limits.max - limits.min))
    return g.cast(g.add(low_bits, limits.min), y.dtype)
