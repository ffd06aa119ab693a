"""Builds If and Loop nodes from Python functions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from onnx_ir import Value

from graphferry.registry import Decline

if TYPE_CHECKING:
    from graphferry.graph.shorthand import Shorthand

T = ir.DataType
Branch = Callable[[Any], list[Value]]
# Takes the step's number and the state. Returns whether to go on (None for always) and the next state,
# followed by any values that are to be stacked over the steps.
Body = Callable[[Any, Value, list[Value]], tuple[Value | None, list[Value]]]

ITEM_RANK = "graphferry.item_rank"  # The rank of a sequence's items, which ONNX's inference forgets.


def branch(g: "Shorthand", condition: Value, yes: Branch, no: Branch) -> list[Value]:
    sides = g.nested(), g.nested()
    pairs = [list(pair) for pair in zip(yes(sides[0]), no(sides[1]), strict=True)]
    for pair in pairs:
        if pair[0].dtype != pair[1].dtype:
            blank = int(_is_placeholder(pair[1]))
            pair[blank] = _retyped(sides[blank], pair[blank], pair[1 - blank])
    if not pairs:
        return []
    for index, side in enumerate(sides):
        side.graph.outputs.extend(side.Identity(pair[index]) for pair in pairs)
    graphs = {"then_branch": sides[0].graph, "else_branch": sides[1].graph}
    return _results(g.If(g.scalar(condition, T.BOOL), outputs=len(pairs), **graphs), pairs)


def loop(
    g: "Shorthand", starts: list[Value], body: Body, count: Any = None, condition: Value | None = None
) -> list[Value]:
    """The body is built for the shapes that the state starts with, and again with fewer known while they change."""
    shapes, refusals = [_common(x.shape, x.shape) for x in starts], len(g.refusals)
    ranks = [x.meta.get(ITEM_RANK) for x in starts]
    for _ in range(8 * len(starts) + 1):
        del g.refusals[refusals:]
        h = g.nested()
        step, going = h.argument(ir.TensorType(T.INT64), []), h.argument(ir.TensorType(T.BOOL), [])
        state = [h.argument(x.type, shape) for x, shape in zip(starts, shapes, strict=True)]
        for x, rank in zip(state, ranks, strict=True):
            x.meta[ITEM_RANK] = rank
        again, results = body(h, step, state)
        after = results[: len(starts)]
        if any(a.dtype != b.dtype for a, b in zip(starts, after, strict=True)):
            starts = [a if a.dtype == b.dtype else _retyped(g, a, b) for a, b in zip(starts, after, strict=True)]
            shapes = [_common(x.shape, x.shape) for x in starts]
        elif (weaker := [_common(shape, x.shape) for shape, x in zip(shapes, after, strict=True)]) == shapes:
            break
        else:
            shapes = weaker
        ranks = [x.meta.get(ITEM_RANK) for x in after]
    else:
        raise Decline("the types of its variables keep changing")
    h.graph.outputs.extend(h.Identity(x) for x in (going if again is None else again, *results))
    limit = None if count is None else g.scalar(count, T.INT64)
    finals = g.Loop(limit, True if condition is None else condition, *starts, body=h.graph, outputs=len(results))
    return _results(finals, [[*starts[i : i + 1], x] for i, x in enumerate(results)])


def _common(a: Any, b: Any) -> list[int | None] | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return [m if isinstance(m, int) and m == n else None for m, n in zip(a, b, strict=True)]


def _results(outputs: Any, sources: list[list[Value]]) -> list[Value]:
    results = [outputs] if isinstance(outputs, Value) else list(outputs)
    for result, options in zip(results, sources, strict=True):
        ranks = {x.meta.get(ITEM_RANK) for x in options} - {None}
        result.meta[ITEM_RANK] = ranks.pop() if len(ranks) == 1 else None
    return results


def _is_placeholder(x: Value) -> bool:
    """Frameworks give a variable that one path leaves unset some constant, or an empty list, of any type."""
    return x.const_value is not None or (isinstance(x.type, ir.SequenceType) and x.meta.get(ITEM_RANK) is None)


def _retyped(g: "Shorthand", x: Value, like: Value) -> Value:
    if not _is_placeholder(x) or like.dtype is None:
        raise Decline("a variable's type depends on the path taken")
    return g.SequenceEmpty(dtype=int(like.dtype)) if isinstance(like.type, ir.SequenceType) else g.cast(x, like.dtype)
