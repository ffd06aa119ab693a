"""Tensor lists. One is a Python list while its length is known, and an ONNX sequence after that."""

from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph.control import ITEM_RANK
from graphferry.readers.paddle.context import Context, Size, Sizes, number
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.program import T

TensorList = list[Value] | Value


def is_list(x: Any) -> bool:
    return isinstance(x, list) or isinstance(x.type, ir.SequenceType)


def as_value(g: Context, x: TensorList, dtype: T | None) -> Value:
    """A tensor as it is, and a list as a sequence. `dtype` is for an empty one."""
    if not isinstance(x, list):
        return x
    sequence = g.SequenceConstruct(*x) if x else g.SequenceEmpty(dtype=int(dtype or T.FLOAT))
    sequence.meta[ITEM_RANK] = len(x[0].shape) if x and x[0].shape is not None else None
    return sequence


op("create_array create_array_like", "")(lambda g: [])


@op("array_length lod_array_length")
def length(g: Context, items: TensorList) -> Value:
    return g.vector(len(items)) if isinstance(items, list) else g.reshape(g.SequenceLength(items), [1])


@op("array_read read_from_array", "X I")
def read(g: Context, items: TensorList, index: Size) -> Value:
    if isinstance(items, list) and number(index) is not None:
        return items[int(number(index))]
    sequence = as_value(g, items, g.declared().dtype)
    return g.with_rank(g.SequenceAt(sequence, g.scalar(index, T.INT64)), sequence.meta.get(ITEM_RANK))


@op("array_write_ write_to_array", "Out X I")
def write(g: Context, items: TensorList, x: Value, index: Value) -> TensorList:
    if isinstance(items, list) and (at := number(index)) is not None and at <= len(items):
        return [*items[:at], x, *items[at + 1 :]]
    before, place = as_value(g, items, x.dtype), g.scalar(index, T.INT64)
    if before.dtype != x.dtype and before.meta.get(ITEM_RANK) is None:
        before = g.SequenceEmpty(dtype=int(x.dtype or T.FLOAT))  # Lists start out as float32, whatever they will hold.
    if not _is_length(index, before):
        [before] = g.branch(
            g.Less(place, g.SequenceLength(before)), lambda h: [h.SequenceErase(before, place)], lambda h: [before]
        )
        after = g.SequenceInsert(before, x, place)
    else:
        after = g.SequenceInsert(before, x)
    after.meta[ITEM_RANK] = None if x.shape is None else len(x.shape)
    return after


def _is_length(index: Value, sequence: Value) -> bool:
    node = index.producer()
    while node is not None and node.op_type in ("Reshape", "Cast") and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "SequenceLength" and node.inputs[0] is sequence


@op("array_pop")
def pop(g: Context, items: TensorList, *, index: int = -1) -> tuple[TensorList, Value]:
    if isinstance(items, list):
        return [x for i, x in enumerate(items) if i != index % len(items)], items[index]
    rest = g.SequenceErase(items, index)
    rest.meta[ITEM_RANK] = items.meta.get(ITEM_RANK)
    return rest, read(g, items, index)


@op("slice_array")
def slice_list(g: Context, items: TensorList, starts: Sizes, ends: Sizes = (), *, one: bool = False) -> TensorList:
    [start] = g.entries(starts)
    if one:
        return read(g, items, start)
    [end] = g.entries(ends)
    if isinstance(items, list) and isinstance(start, int) and isinstance(end, int):
        return items[start:end]
    sequence = as_value(g, items, g.declared().dtype)
    places = g.slice(g.arange(length(g, sequence)), 0, start, end)
    [taken] = g.loop(
        [g.SequenceEmpty(dtype=int(sequence.dtype or T.FLOAT))],
        lambda h, step, state: (None, [h.SequenceInsert(state[0], h.SequenceAt(sequence, h.Gather(places, step)))]),
        count=g.size(places, 0),
    )
    taken.meta[ITEM_RANK] = sequence.meta.get(ITEM_RANK)
    return taken


op("slice_array_dense")(lambda g, items, starts: slice_list(g, items, starts, one=True))


@op("array_to_tensor tensor_array_to_tensor", outputs="Out OutIndex")
def join(g: Context, items: TensorList, *, axis: int = 0, use_stack: bool = False) -> tuple[Value, Value | None]:
    if isinstance(items, list):
        joined = g.concat([g.unsqueeze(x, axis) if use_stack else x for x in items], axis)
    else:
        rank = items.meta.get(ITEM_RANK)
        joined = g.ConcatFromSequence(items, axis=axis, new_axis=int(use_stack))
        joined = g.with_rank(joined, None if rank is None else rank + use_stack)
    if not g.uses(1):
        return joined, None

    sequence = as_value(g, items, None)

    def add_size(h: Context, step: Value, state: list[Value]) -> tuple[None, list[Value]]:
        return None, [h.Concat(state[0], h.Gather(h.Shape(h.SequenceAt(sequence, step)), [axis]), axis=0)]

    return joined, g.cast(g.loop([g.vector([])], add_size, count=length(g, sequence))[0], T.INT32)
