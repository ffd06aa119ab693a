"""Raster and its loops: copies between strided views of flat tensors, which make up files saved for fixed shapes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph.shorthand import T, dtype_of, fixed_ints
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import CONVERTERS, Context, computed_type, op
from graphferry.registry import Decline

_MOST_ELEMENTS = 2**26  # Each costs an index.


def _count(*sizes: int) -> int:
    if min(sizes, default=0) < 0 or math.prod(max(n, 1) for n in sizes) > _MOST_ELEMENTS:
        raise Decline(f"it moves more than {_MOST_ELEMENTS} elements")
    return math.prod(sizes)


def _view(offset: int, *strides: int) -> Table:
    return Table("View", offset=offset, strides=strides)


def _places(view: Table, size: Sequence[int]) -> np.ndarray:
    _count(*size)
    return view.offset + sum(np.ix_(*(np.arange(n) * step for n, step in zip(size, view.strides, strict=True))))


def _taken(g: Context, flat: Value, places: np.ndarray) -> Value:
    [length] = fixed_ints(g.sizes(flat), "input size")
    if places.size and not 0 <= places.min() <= places.max() < length:
        raise Decline("it reads outside its input")
    if places.size == length and np.array_equal(places.ravel(), np.arange(length)):
        return g.reshape(flat, places.shape)
    return g.Gather(flat, places.astype(np.int32))


@op("Raster", "Extra")
def raster(g: Context, p: Table, *xs: Value) -> Value:
    lists = {each.key: each.list.i for each in p.attributes if each.list}
    if "region" in lists:
        shape, rows = lists.get("shape", []), np.reshape(lists["region"], (-1, 11)).tolist()
        regions = [Table("Region", source=_view(*row[:4]), target=_view(*row[4:8]), size=row[8:]) for row in rows]
        g.format = next((("NCHW", "NHWC", "NC4HW4")[a.i] for a in p.attributes if a.key == "format"), g.formats[0])
        dtype = dtype_of(xs[0])
    else:
        described = g.scope.described[g.op.outputs[0]]
        shape, g.format, dtype = described.blob.dims, described.blob.format, computed_type(described.blob.type)
        regions = described.regions
    _count(sum(_count(*region.size) for region in regions))
    # One gather from all the sources, laid end to end. What no region writes reads a zero that comes last.
    sources, start, places = {}, 0, np.full(_count(*shape), -1)
    for x, region in zip(xs, regions, strict=True):
        if x not in sources:
            sources[x], start = start, start + math.prod(fixed_ints(g.sizes(x), "input size"))
        places[_places(region.target, region.size)] = sources[x] + _places(region.source, region.size)
    flats = [g.reshape(x, [-1]) for x in sources] + [g.full([1], 0, dtype)] * bool((places == -1).any())
    return _taken(g, g.concat(flats, 0), np.where(places == -1, start, places).reshape(shape))


def command_loop(g: Context, p: Table, *xs: Value) -> list[Value]:
    """Runs all steps of each command at once, which holds where no step reads what an earlier one wrote."""
    flats = {slot: g.reshape(x, [-1]) for slot, x in zip(p.inputs, xs, strict=True)}
    blobs = [each.blob for each in p.described] or [g.scope.described[index].blob for index in g.op.outputs]
    for slot, blob in zip(p.outputs, blobs, strict=True):
        flats[slot] = g.full([_count(*blob.dims)], 0, computed_type(blob.type))
    for command, count in [*((each, 1) for each in p.setup), *((each, p.count) for each in p.commands)]:
        if command.op is None:  # It clears its target.
            continue
        in_place = not set(g.op.inputs).isdisjoint(g.op.outputs)
        if in_place or not set(command.tensors[1:]) <= set(p.inputs) or command.tensors[0] not in p.outputs:
            raise Decline("the steps of its loop depend on each other")
        _count(count, *command.size)
        _run(g, command, count, flats)
    g.format = [blob.format for blob in blobs]
    return [g.reshape(flats[slot], blob.dims) for slot, blob in zip(p.outputs, blobs, strict=True)]


def _run(g: Context, command: Table, count: int, flats: dict[int, Value]) -> None:
    def places(operand: int, size: Sequence[int]) -> Any:
        step = command.steps[operand] if command.steps else 0
        inner = _places(command.views[operand], size)
        if not command.iterators or command.iterators[operand] < 0:
            return np.arange(count).reshape(-1, 1, 1, 1) * step + inner
        numbers = g.cast(g.slice(flats[command.iterators[operand]], 0, 0, count), T.INT64)
        return g.Add(g.mul(g.reshape(numbers, [-1, 1, 1, 1]), step), inner)

    def read(operand: int, size: Sequence[int]) -> Value:
        flat, where = flats[command.tensors[operand]], places(operand, size)
        return g.Gather(flat, where) if isinstance(where, Value) else _taken(g, flat, where)

    size, inner = command.size, command.op
    if inner.type == "MatMul":
        rows, depth, columns = size
        a, b = g.squeeze(read(1, [rows, depth, 1]), 3), g.squeeze(read(2, [1, depth, columns]), 1)
        result, size = g.unsqueeze(g.MatMul(a, b), 2), [rows, 1, columns]
        result = g.Add(result, read(3, [1, 1, columns])) if len(command.tensors) > 3 else result
    else:
        result, *others = (read(operand, size) for operand in range(1, len(command.tensors)))
        if inner.main is not None:
            if inner.type not in ("UnaryOp", "BinaryOp"):
                raise Decline(f"its loop holds a {inner.type}")
            result = g.narrowed(CONVERTERS[inner.type](g, inner.main, result, *others))
    target, where = flats[command.tensors[0]], places(0, size)
    result, reduction = g.reshape(result, [-1]), {"NONE": "none", "ADD": "add", "MUL": "mul"}[command.fuse]
    whole = not isinstance(where, Value) and np.array_equal(where.ravel(), np.arange(g.sizes(target)[0]))
    if not whole or reduction != "none":
        where = g.reshape(where, [-1]) if isinstance(where, Value) else where.ravel()
        result = g.ScatterElements(target, where, result, reduction=reduction)
    flats[command.tensors[0]] = result
