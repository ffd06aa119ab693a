"""Sequences, as MNN's tensor arrays. Each op takes a handle first, which says nothing, and the array last."""

from functools import reduce
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph.shorthand import T, is_float, rank
from graphferry.mnn_format.schema import Table
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import Context


def _emit(g: Context, kind: str, items: Value, *operands: Any, **options: Any) -> Value:
    main = Table("TensorArray", type="float32" if is_float(items) else "int32", **options)
    return g.emit(f"TensorArray{kind}", main, items, *operands, items)


def _place(g: Context, items: Value, index: Value | int) -> Value:
    return g.wrapped(g.scalar(index, T.INT64), g.SequenceLength(items))


@op("SequenceEmpty")
def empty(g: Context, dtype: int = T.FLOAT) -> Value:
    main = Table("TensorArray", type="float32" if is_float(g.result) else "int32")
    return g.emit("TensorArray", main, 0, like=[g.result] * 2)[1]


@op("SequenceLength")
def length(g: Context, items: Value) -> Value:
    size = g.emit("TensorArraySize", Table("TensorArray"), items, items, like=ir.val("size", T.INT64, [1]))
    return g.reshape(size, [])


@op("SequenceInsert")
def insert(g: Context, items: Value, x: Value, index: Value | None = None) -> Value:
    return _emit(g, "Insert", items, g.SequenceLength(items) if index is None else _place(g, items, index), x)


op("SequenceAt")(lambda g, items, index: _emit(g, "Read", items, _place(g, items, index)))
op("SequenceErase")(lambda g, items, index=None: _emit(g, "Erase", items, _place(g, items, index or -1)))
op("SequenceConstruct")(lambda g, *xs: reduce(g.SequenceInsert, xs, g.SequenceEmpty(dtype=int(xs[0].dtype))))
op("ConcatFromSequence")(
    lambda g, items, axis, new_axis=0: _emit(g, "Concat", items, axis=axis, new_axis=bool(new_axis))
)


@op("SplitToSequence")
def split(g: Context, x: Value, lengths: Value | None = None, axis: int = 0, keepdims: int = 1) -> Value:
    size = g.scalar(g.size(x, axis), T.INT64)
    if lengths is None or not rank(lengths):
        step = g.scalar(lengths or 1, T.INT64)
        cuts = g.Concat(g.Range(0, size, step), g.reshape(size, [1]), axis=0)
    else:
        cuts = g.pad(g.CumSum(g.cast(lengths, T.INT64), 0), [1, 0], [0])

    def append(h: Context, index: Value, state: list[Value]) -> tuple[None, list[Value]]:
        item = h.slice(x, axis, h.Gather(cuts, index), h.Gather(cuts, h.add(index, 1)))
        return None, [h.SequenceInsert(state[0], item if keepdims or lengths else h.squeeze(item, axis))]

    return g.loop([g.SequenceEmpty(dtype=int(x.dtype or T.FLOAT))], append, g.compute("Sub", g.size(cuts, 0), 1))[0]
