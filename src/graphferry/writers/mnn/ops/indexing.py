"""Gathering, scattering, searching and sorting. MNN's indices never count from the end."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph import is_used
from graphferry.graph.shorthand import T, dtype_of, is_float, number, rank, static_size
from graphferry.mnn_format.schema import Table
from graphferry.registry import Decline
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import Context

_REDUCTIONS = {"none": "NONE", "add": "ADD", "mul": "MUL"}
_MOST_SORTED = 46340  # The square of this fits 32 bits.


@op("Gather")
def gather(g: Context, x: Value, indices: Value, axis: int = 0) -> Value:
    return g.emit("GatherV2", None, x, g.wrapped(indices, g.size(x, axis)), axis % rank(x))


@op("GatherElements")
def gather_elements(g: Context, x: Value, indices: Value, axis: int = 0) -> Value:
    return g.emit("GatherElements", None, x, g.wrapped(indices, g.size(x, axis)), axis % rank(x))


def _coordinates(g: Context, x: Value, indices: Value, first: int = 0) -> Value:
    if (count := static_size(indices, -1)) is None:
        raise Decline("the length of its indices is only known at run time")
    return g.wrapped(indices, g.vector(g.sizes(x, first, first + count)))


@op("GatherND")
def gather_nd(g: Context, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    indices, column = _coordinates(g, x, indices, batch_dims), g.vector([*g.sizes(indices, 0, -1), 1])
    batches = [g.Expand(g.along(g.arange(g.size(x, i)), i, rank(indices)), column) for i in range(batch_dims)]
    return g.emit("GatherND", None, x, g.concat([*batches, indices], -1))


def _combining(reduction: str) -> Table:
    if reduction not in _REDUCTIONS:
        raise Decline(f"MNN can't scatter by {reduction}")
    return Table("BinaryOp", op=_REDUCTIONS[reduction])


@op("ScatterND")
def scatter_nd(g: Context, x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    """On a matrix, with one index for each row. MNN miscounts the elements of other forms."""
    indices, sizes = _coordinates(g, x, indices), g.sizes(x)
    depth = static_size(indices, -1) or 0
    steps = g.vector([g.product(sizes[axis + 1 : depth]) for axis in range(depth)])
    rows = g.reshape(g.reduce("Sum", g.Mul(g.cast(indices, T.INT64), steps), [-1]), [-1, 1])
    matrix = g.reshape(x, [g.product(sizes[:depth]), width := g.product(sizes[depth:])])
    operands = rows, g.reshape(updates, [g.size(rows, 0), width]), g.shape(matrix), matrix
    return g.reshape(g.emit("ScatterNd", _combining(reduction), *operands, like=matrix), sizes)


@op("ScatterElements")
def scatter_elements(g: Context, x: Value, indices: Value, new: Value, axis: int = 0, reduction: str = "none") -> Value:
    indices = g.wrapped(indices, g.size(x, axis))
    return g.emit("ScatterElements", _combining(reduction), x, indices, new, axis % rank(x))


@op("OneHot")
def one_hot(g: Context, indices: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    [count], axis = g.entries(g.cast(depth, T.INT64)), axis % (rank(indices) + 1)
    places = g.unsqueeze(g.wrapped(g.cast(indices, T.INT64), count), axis)
    return g.Where(
        g.Equal(places, g.along(g.arange(count), axis, rank(places))), *(g.Gather(values, i) for i in (1, 0))
    )


@op("TopK")
def top_k(g: Context, x: Value, count: Value, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    if number(count) == 1:
        index = g.node("ArgMax" if largest else "ArgMin", x, axis=axis)
        return g.GatherElements(x, index, axis=axis), index
    if axis % rank(x) != rank(x) - 1:
        results = g.TopK(g.move_axis(x, axis, -1), count, largest=largest, outputs=2)
        return [g.move_axis(y, -1, axis) for y in results]

    def best(of: Value, descending: int) -> Any:
        like = [ir.val("best", dtype, g.result.shape) for dtype in (of.dtype, T.INT64)]
        return g.emit("TopKV2", Table("TopK", sorted=True, largest=bool(descending)), of, count, like=like)

    values = best(x, largest)[0]
    if not is_used(g.source.outputs[1]):
        return [values]
    if (number(count) or 0) > _MOST_SORTED:
        raise Decline(f"the indices of more than {_MOST_SORTED} elements are not supported")
    # MNN takes equal elements in any order. So the winners are chosen again by keys that differ, and then ordered.
    size, last, k = g.scalar(g.size(x, -1), T.INT64), g.slice(values, -1, -1), g.scalar(count, T.INT64)
    tier = g.Sub(*(g.cast(test, T.INT64) for test in (g.Less(x, last), g.Greater(x, last))[:: 1 if largest else -1]))
    winners = best(g.Add(g.Mul(tier, size), g.arange(size)), 0)[1]
    order = best(g.GatherElements(x, winners, axis=-1), largest)[1]
    changes = g.Not(g.Equal(values, g.pad(g.slice(values, -1, 0, -1), [1, 0], [-1])))
    k = k if number(k) is not None else g.require(k, g.LessOrEqual(k, _MOST_SORTED))
    keys = best(g.Add(g.Mul(g.CumSum(g.cast(changes, T.INT64), rank(x) - 1), k), order), 0)[0]
    return values, g.GatherElements(winners, g.binary("MOD", keys, k, like=keys), axis=-1)


@op("ArgMax", "ArgMin")
def arg_extreme(g: Context, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    name, axis = g.source.op_type, axis % rank(x)
    if not is_float(x):  # MNN searches floats only, and those can't hold every integer.
        name, x = "ArgMax", g.cast(g.Equal(x, g.reduce(name[3:], x, [axis], keep=True)), T.FLOAT)
    x = g.slice(x, axis, -1, -(2**31), -1) if select_last_index else x
    like = ir.val("index", T.INT64, ir.Shape([n for i, n in enumerate(x.shape or ()) if i != axis]))
    y = g.emit(name, Table("ArgMax", axis=axis, top=1), x, like=like)
    y = g.Sub(g.add(g.scalar(g.size(x, axis), T.INT64), -1), y) if select_last_index else y
    return g.unsqueeze(y, axis) if keepdims else y


@op("Hardmax")
def hardmax(g: Context, x: Value, axis: int = -1) -> Value:
    return g.cast(g.Equal(g.ArgMax(x, axis=axis), g.along(g.arange(g.size(x, axis)), axis, rank(x))), dtype_of(x))


@op("NonZero")
def nonzero(g: Context, x: Value) -> Value:
    if not rank(x):
        raise Decline("its input has no axes")
    rows = g.emit("Where", Table("Extra"), g.cast(x, T.BOOL), like=ir.val("rows", T.INT64, [None, rank(x)]))
    return g.Transpose(rows, perm=[1, 0])


@op("Compress")
def compress(g: Context, x: Value, condition: Value, axis: int | None = None) -> Value:
    return g.Gather(g.reshape(x, [-1]) if axis is None else x, g.Squeeze(g.NonZero(condition), [0]), axis=axis or 0)


@op("NonMaxSuppression")
def suppress(g: Context, boxes: Value, scores: Value, *limits: Value | None, center_point_box: int = 0) -> Value:
    if center_point_box:
        centres, halves = g.slice(boxes, 2, 0, 2), g.mul(g.slice(boxes, 2, 2), 0.5)
        boxes = g.Concat(g.Sub(centres, halves), g.Add(centres, halves), axis=2)
    defaults = (0, np.float32(0), np.float32(-np.inf))
    given = [default if x is None else x for x, default in zip([*limits, None, None, None], defaults, strict=False)]
    return g.emit("NonMaxSuppressionV2", None, boxes, scores, *given)


@op("CumSum")
def running_sum(g: Context, x: Value, axis: Value, exclusive: int = 0, reverse: int = 0) -> Value:
    return g.emit("CumSum", Table("CumSum", exclusive=bool(exclusive), reverse=bool(reverse)), x, axis)
