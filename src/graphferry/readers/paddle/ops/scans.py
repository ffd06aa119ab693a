"""Running totals and the like."""

from collections.abc import Callable

from onnx_ir import Value

from graphferry.readers.paddle.context import END, Context, Scalar, is_float, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.layout import flip
from graphferry.readers.paddle.program import T


@op("cumsum")
def cumsum(
    g: Context, x: Value, axis: Scalar = -1, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Value:
    if x.shape == () and not flatten:
        return x
    x, axis = (g.reshape(x, [-1]), 0) if flatten else (x, axis)
    return g.CumSum(x, g.scalar(axis, T.INT64), exclusive=int(exclusive), reverse=int(reverse))


def _scan(
    g: Context, xs: list[Value], axis: int, join: Callable[[Context, list[Value], list[Value]], list[Value]]
) -> list[Value]:
    """Each step joins every element to the one that lies twice as far back as in the step before."""
    size = g.vector(g.size(xs[0], axis))

    def step(h: Context, _: Value, state: list[Value]) -> tuple[Value, list[Value]]:
        gap, *ys = state
        joined = join(h, [h.slice(y, axis, 0, h.Neg(gap)) for y in ys], [h.slice(y, axis, gap, END) for y in ys])
        ys = [h.Concat(h.slice(y, axis, 0, gap), rest, axis=axis) for y, rest in zip(ys, joined, strict=True)]
        return h.scalar(h.Less(gap := h.mul(gap, 2), size), T.BOOL), [gap, *ys]

    finals = g.loop([g.vector(1), *xs], step)[1:]
    return [g.reshape(y, g.sizes(x)) for x, y in zip(xs, finals, strict=True)]


@op("cumprod")
def cumprod(g: Context, x: Value, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    if x.shape == ():
        return x
    x = flip(g, x, [axis] * reverse)
    if exclusive:
        x = g.Pad(x, [1, -1], g.like(x, 1), [axis])
    return flip(g, _scan(g, [x], axis, lambda h, a, b: [h.Mul(a[0], b[0])])[0], [axis] * reverse)


@op("cummax cummin", "x", "out indices")
def running_extreme(g: Context, x: Value, *, axis: int = -1, dtype: T = T.INT64) -> tuple[Value, ...]:
    def join(h: Context, early: list[Value], late: list[Value]) -> list[Value]:
        wins = h.node("GreaterOrEqual" if g.op.type == "cummax" else "LessOrEqual", late[0], early[0])
        wins = h.Or(wins, h.IsNaN(late[0])) if is_float(x) else wins
        return [h.Where(wins, b, a) for a, b in zip(early, late, strict=True)]

    places = g.unsqueeze(g.arange(g.size(x, axis), dtype), *range(1, rank(x) - axis % rank(x)))
    return tuple(_scan(g, [x, g.Expand(places, g.shape(x))], axis, join))


@op("gather_tree", "Ids Parents")
def gather_tree(g: Context, ids: Value, parents: Value) -> Value:
    """Follows each beam back from the last step."""
    last = g.Expand(g.arange(g.size(ids, 2), T.INT64), g.vector([1, *g.sizes(ids, 1)]))
    hops = g.Concat(last, flip(g, g.slice(g.cast(parents, T.INT64), 0, 1), [0]), axis=0)
    [beams] = _scan(g, [hops], 0, lambda h, a, b: [h.GatherElements(b[0], a[0], axis=2)])
    return g.GatherElements(ids, flip(g, beams, [0]), axis=2)
