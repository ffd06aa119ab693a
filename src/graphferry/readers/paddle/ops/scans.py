"""Running totals and the like."""

from collections.abc import Callable

from onnx_ir import Value

from graphferry.readers.paddle.context import END, Context, Scalar, dtype_of, is_float, rank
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


@op("viterbi_decode", "Input Transition Length", "Scores Path")
def viterbi_decode(
    g: Context, x: Value, transitions: Value, lengths: Value, *, include_bos_eos_tag: bool = True
) -> tuple[Value, Value]:
    """Each row's best path is followed by zeros, up to the longest length."""
    left = g.unsqueeze(g.cast(lengths, T.INT64), 1)
    longest, tags = g.reduce("Max", left, []), g.arange(g.size(x, 2))
    start, stop = (g.Gather(transitions, row) if include_bos_eos_tag else g.like(x, 0) for row in (-1, -2))

    def forward(h: Context, step: Value, state: list[Value]) -> tuple[None, list[Value]]:
        """Past its length, a row keeps its totals, and each tag leads back to itself."""
        sums = h.Add(h.unsqueeze(state[0], 2), transitions)
        sums = h.Where(h.Equal(step, 0), start, sums)
        totals, going = h.Add(h.reduce("Max", sums, [1]), h.Gather(x, step, axis=1)), h.Less(step, left)
        return None, [h.Where(going, totals, state[0]), h.Where(going, h.ArgMax(sums, axis=1, keepdims=0), tags)]

    blank = g.full([g.size(x, 0), g.size(x, 2)], 0, dtype_of(x))
    totals, sources = g.loop([blank], forward, count=longest)
    totals = g.Add(totals, stop)

    def backward(h: Context, step: Value, state: list[Value]) -> tuple[None, list[Value]]:
        earlier = h.GatherElements(h.Gather(sources, h.Sub(-1, step)), state[0], axis=1)
        return None, [earlier, h.squeeze(state[0], 1)]

    path = flip(g, g.transpose(g.loop([g.ArgMax(totals, axis=1)], backward, count=longest)[1], [1, 0]), [1])
    return g.reduce("Max", totals, [1]), g.Where(g.Less(g.arange(longest), left), path, 0)
