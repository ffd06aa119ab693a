"""If, While and tensor arrays."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph.control import ITEM_RANK
from graphferry.graph.shorthand import T, dtype_of, known, number, rank
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, computed_type, op
from graphferry.readers.mnn.ops.regions import command_loop
from graphferry.registry import Decline

Held = tuple[Value, str]


def _call(g: Context, body: Table, arguments: dict[str, Held]) -> dict[str, Held]:
    """Builds a subgraph where `g` builds. Its inputs and outputs go by name."""
    given = {index: arguments[body.tensors[index]] for index in body.inputs if body.tensors[index] in arguments}
    scope = g.scope.call(body, g.graph, given)
    return {body.tensors[index]: scope.get(index) for index in body.outputs}


def _by_alias(g: Context, aliases: Sequence[Table], xs: Sequence[Value]) -> dict[str, Held]:
    return {name: held for each, *held in zip(aliases, xs, g.formats, strict=False) for name in each.names}  # type: ignore[misc]


def _holds(g: Context, condition: Value) -> Value:
    return g.reshape(g.positive(condition), [])


@op("If", "If")
def branch(g: Context, p: Table, *xs: Value) -> list[Value]:
    def side(number: int, name: str) -> Callable[[Context], list[Value]]:
        def build(h: Context) -> list[Value]:
            body = g.scope.subgraph(name)
            results = _call(h, body, _by_alias(g, p.inputs, xs))
            names = [each.names[number] for each in p.outputs] or [body.tensors[index] for index in body.outputs]
            g.format = [results[name][1] for name in names]
            return [results[name][0] for name in names]

        return build

    return g.branch(_holds(g, xs[0]), side(0, p.then_graph), side(1, p.else_graph))


@op("While", "While")
def loop(g: Context, p: Table, *xs: Value) -> list[Value]:
    if g.op.tag == "Loop":
        return command_loop(g, g.op.main, *xs)
    return (_tested_loop if p.condition else _counted_loop)(g, p, g.scope.subgraph(p.body), xs)


def _counted_loop(g: Context, p: Table, body: Table, xs: Sequence[Value]) -> list[Value]:
    """As ONNX's Loop. What the body reads from outside is carried too, unchanged; here it stays outside."""
    names, outputs = ([body.tensors[index] for index in side] for side in (body.inputs, body.outputs))
    copies = {
        y: x for each in body.ops if each.type == "Identity" for x, y in zip(each.inputs, each.outputs, strict=False)
    }
    after = [copies.get(index, index) for index in body.outputs]
    moving = [i for i in range(2, len(xs)) if after[i - 1] != body.inputs[i]]

    def step(h: Context, count: Value, state: list[Value]) -> tuple[Value, list[Value]]:
        values = [h.narrowed(count), *xs[1:]]
        for i, x in zip(moving, state, strict=True):
            values[i] = x
        results = _call(h, body, dict(zip(names, zip(values, ["NCHW", *g.formats[1:]], strict=True), strict=True)))
        g.format = [results[name][1] for name in outputs[1:]]
        wanted = [*(outputs[i - 1] for i in moving), *outputs[len(xs) - 1 :]]
        return _holds(h, results[outputs[0]][0]), [results[name][0] for name in wanted]

    finals = g.loop([xs[i] for i in moving], step, xs[0], _holds(g, xs[1]))
    carried = dict(zip(moving, finals, strict=False))
    return [carried.get(i, xs[i]) for i in range(2, len(xs))] + finals[len(moving) :]


def _tested_loop(g: Context, p: Table, body: Table, xs: Sequence[Value]) -> list[Value]:
    """As TensorFlow's while: a subgraph of its own decides, and names say which output feeds which input."""
    test, outer = g.scope.subgraph(p.condition), _by_alias(g, p.inputs, xs)
    made = {body.tensors[index] for index in body.outputs}
    updates = {target: source for source, target in (each.names for each in p.updates)}
    if not made.issuperset(updates.values()):
        raise Decline("its body reads a result of its condition")
    moving = [name for name in updates if name in outer]

    def with_state(state: Sequence[Value]) -> dict[str, Held]:
        return outer | {name: (x, outer[name][1]) for name, x in zip(moving, state, strict=True)}

    def goes_on(h: Context, variables: dict[str, Held]) -> Value:
        return _holds(h, next(iter(_call(h, test, variables).values()))[0])

    def step(h: Context, _: Value, state: list[Value]) -> tuple[Value, list[Value]]:
        results = _call(h, body, with_state(state))
        after = [results[updates[name]][0] for name in moving]
        return goes_on(h, with_state(after)), after

    finals = with_state(g.loop([outer[name][0] for name in moving], step, None, goes_on(g, outer)))
    finals |= {updates[name]: finals[name] for name in moving if updates[name] not in finals}
    if any(name not in finals for name in p.outputs):
        raise Decline("one of its results is not among its variables")
    g.format = [finals[name][1] for name in p.outputs]
    return [finals[name][0] for name in p.outputs]


# A tensor array is a sequence. Each op takes a handle first, which says nothing, and the array last.


def _of_rank(items: Value, count: int | None) -> Value:
    items.meta[ITEM_RANK] = count
    return items


def _unstacked(g: Context, x: Value, axis: int = 0, keep: bool = False) -> Value:
    return _of_rank(g.SplitToSequence(x, axis=axis, keepdims=int(keep)), rank(x) - (not keep))


def _for_items_like(g: Context, items: Value, x: Value) -> Value:
    """An array that is still empty may have been declared with another type."""
    return items if items.dtype == x.dtype else g.SequenceEmpty(dtype=int(dtype_of(x)))


@op("TensorArray", "TensorArray")
def create(g: Context, p: Table, size: Value) -> list[Value]:
    g.format, dtype = g.op.format, computed_type(p.type)
    if number(size) == 0:
        return [g.SequenceEmpty(dtype=int(dtype))] * 2
    items = _unstacked(g, g.full([g.entries(size)[0], *(max(n, 1) for n in p.item_shape)], 0, dtype))
    return [_of_rank(items, len(p.item_shape) or None)] * 2


op("TensorArraySize")(lambda g, p, _, items: g.reshape(g.SequenceLength(items), [1]))


@op("TensorArrayRead")
def read(g: Context, p: Table, _: Value, index: Value, items: Value) -> Value:
    g.format = g.formats[2]
    return g.with_rank(g.SequenceAt(items, g.scalar(index, T.INT64)), items.meta.get(ITEM_RANK))


@op("TensorArrayErase")
def erase(g: Context, p: Table, _: Value, index: Value, items: Value) -> Value:
    return _of_rank(g.SequenceErase(items, g.scalar(index, T.INT64)), items.meta.get(ITEM_RANK))


@op("TensorArrayWrite TensorArrayInsert")
def write(g: Context, p: Table, _: Value, index: Value, x: Value, items: Value) -> Value:
    g.format, place, before = g.formats[2], g.scalar(index, T.INT64), _for_items_like(g, items, x)
    rest = before
    if g.op.type == "TensorArrayWrite":
        present = g.Less(place, g.SequenceLength(before))
        [rest] = g.branch(present, lambda h: [h.SequenceErase(before, place)], lambda h: [before])
    return _of_rank(g.SequenceInsert(rest, x, place), None if x.shape is None else rank(x))


def _joined(g: Context, items: Value, axis: int, new_axis: bool) -> Value:
    count = items.meta.get(ITEM_RANK)
    joined = g.ConcatFromSequence(items, axis=axis, new_axis=int(new_axis))
    return g.with_rank(joined, None if count is None else count + new_axis)


op("TensorArrayConcat", "TensorArray")(lambda g, p, _, items: _joined(g, items, p.axis, p.new_axis))
op("TensorArrayGather")(lambda g, p, _, indices, items: g.Gather(_joined(g, items, 0, True), indices))


@op("TensorArrayScatter")
def scatter(g: Context, p: Table, _: Value, indices: Value, x: Value, items: Value) -> Value:
    if (made := items.producer()) is None or made.op_type not in ("SequenceEmpty", "SplitToSequence"):
        raise Decline("it writes to an array that is already in use")
    g.format = g.formats[2]
    return _unstacked(g, g.ScatterND(x, g.reshape(g.cast(indices, T.INT64), [-1, 1]), x))


@op("TensorArraySplit", "TensorArray")
def split(g: Context, p: Table, _: Value, x: Value, lengths: Value, items: Value) -> Value:
    g.format = g.formats[1]
    if known(lengths) == [1] or not p.keep:
        return _unstacked(g, x, p.axis, p.keep)
    single = lengths.shape in ((), ir.Shape([1]))
    return _of_rank(
        g.SplitToSequence(x, g.scalar(lengths, T.INT64) if single else g.vector(lengths), axis=p.axis), rank(x)
    )
