"""Linear algebra beyond the plain product."""

from functools import reduce

from onnx_ir import Value

from graphferry.readers.paddle.context import Context, dtype_of, rank, static_size
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.creation import eye
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline

op("multi_dot", "X*")(lambda g, xs: reduce(g.MatMul, xs))
op("det determinant", "Input")(lambda g, x: g.Det(x))


@op("inverse", "Input", "Output")
def inverse(g: Context, x: Value) -> Value:
    """Gauss-Jordan elimination with row pivoting, in float64."""
    size = g.size(x, -1)
    rows = g.unsqueeze(g.arange(size), 1)

    def eliminate(h: Context, step: Value, state: list[Value]) -> tuple[None, list[Value]]:
        [both], here = state, h.unsqueeze(step, 0)
        sizes = h.Where(h.Less(rows, step), -1.0, h.Abs(h.Gather(both, here, axis=-1)))
        chosen = h.Equal(rows, h.ArgMax(sizes, axis=-2))
        pivot = h.reduce("Sum", h.Where(chosen, both, 0.0), [-2], True)
        pivot = h.Div(pivot, h.Gather(pivot, here, axis=-1))
        both = h.Where(chosen, h.Gather(both, here, axis=-2), both)
        return None, [h.Where(h.Equal(rows, step), pivot, h.Sub(both, h.Mul(h.Gather(both, here, axis=-1), pivot)))]

    start = g.Concat(g.cast(x, T.DOUBLE), g.Expand(eye(g, size, dtype=T.DOUBLE), g.shape(x)), axis=-1)
    return g.cast(g.slice(g.loop([start], eliminate, count=size)[0], -1, size), x.dtype)


@op("cross", "X Y")
def cross(g: Context, x: Value, y: Value, *, axis: int = 9) -> Value:
    if axis == 9:  # Not given.
        axis = [static_size(x, a) for a in range(rank(x))].index(3)
    (x1, x2), (y1, y2) = ([g.Gather(v, order, axis=axis) for order in ([1, 2, 0], [2, 0, 1])] for v in (x, y))
    return g.Sub(g.Mul(x1, y2), g.Mul(x2, y1))


@op("kron", "X Y")
def kron(g: Context, x: Value, y: Value) -> Value:
    count = max(rank(x), rank(y))
    x, y = (g.unsqueeze(v, *range(count - rank(v))) for v in (x, y))
    product = g.Mul(g.unsqueeze(x, *range(1, 2 * count, 2)), g.unsqueeze(y, *range(0, 2 * count, 2)))
    return g.reshape(product, [g.compute("Mul", a, b) for a, b in zip(g.sizes(x), g.sizes(y), strict=True)])


@op("bilinear bilinear_tensor_product", "X Y Weight Bias")
def bilinear(g: Context, x: Value, y: Value, weight: Value, bias: Value | None = None) -> Value:
    result = g.transpose(g.reduce("Sum", g.Mul(g.MatMul(x, weight), y), [2]), [1, 0])
    return result if bias is None else g.Add(result, bias)


@op("spectral_norm", "Weight U V")
def spectral_norm(
    g: Context, weight: Value, u: Value, v: Value, *, axis: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> Value:
    def unit(x: Value) -> Value:
        return g.Div(x, g.add(g.reduce("L2", x, []), eps))

    matrix, u, v = g.Flatten(g.move_axis(weight, axis, 0)), g.reshape(u, [1, -1]), g.reshape(v, [1, -1])
    transposed = g.transpose(matrix, [1, 0])
    if power_iters > 100:
        raise Decline("it has more than 100 iterations")
    for _ in range(power_iters):
        v = unit(g.MatMul(u, matrix))
        u = unit(g.MatMul(v, transposed))
    return g.Div(weight, g.reduce("Sum", g.Mul(g.MatMul(u, matrix), v), []))


@op("diag_embed", "Input")
def diag_embed(
    g: Context, x: Value, *, offset: int = 0, dim1: int = -2, dim2: int = -1, padding_value: float = 0.0
) -> Value:
    columns = g.Pad(x, [max(offset, 0), max(-offset, 0)], None, [-1])
    places, count = g.arange(g.size(columns, -1)), rank(x) + 1
    on = g.Equal(g.Sub(places, g.unsqueeze(places, 1)), offset)
    y = g.where(on, g.unsqueeze(columns, -2), g.scalar(padding_value, dtype_of(x)))
    order = list(range(count - 2))
    for target, source in sorted([(dim1 % count, count - 2), (dim2 % count, count - 1)]):
        order.insert(target, source)
    return g.transpose(y, order)


@op("diagonal", "Input")
def diagonal(g: Context, x: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    pair = [axis1 % rank(x), axis2 % rank(x)]
    x = g.transpose(x, [axis for axis in range(rank(x)) if axis not in pair] + pair)
    x = g.slice(x, -1 if offset > 0 else -2, abs(offset))
    rows, columns = g.sizes(x, -2)
    flat = g.reshape(x, [*g.sizes(x, 0, -2), g.compute("Mul", rows, columns)])
    return g.Gather(
        flat, g.Mul(g.arange(g.compute("Min", rows, columns)), g.vector(g.compute("Add", columns, 1))), axis=-1
    )


@op("trace", "Input")
def trace(g: Context, x: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return g.reduce("Sum", diagonal(g, x, offset=offset, axis1=axis1, axis2=axis2), [-1])


@op("diag diag_v2")
def diag(g: Context, x: Value, *, offset: int = 0, padding_value: float = 0.0) -> Value:
    if rank(x) == 2:
        return diagonal(g, x, offset=offset)
    return diag_embed(g, g.reshape(x, [-1]), offset=offset, padding_value=padding_value)


@op("tril_triu")
def triangle(g: Context, x: Value, *, diagonal: int = 0, lower: bool = True) -> Value:
    return g.where(g.node("LessOrEqual" if lower else "GreaterOrEqual", g.diagonals(x), diagonal), x, g.like(x, 0))


op("tril")(lambda g, x, *, diagonal=0: triangle(g, x, diagonal=diagonal))
op("triu")(lambda g, x, *, diagonal=0: triangle(g, x, diagonal=diagonal, lower=False))


@op("tril_indices triu_indices", "", "out", row="rows", col="cols")
def triangle_indices(g: Context, *, rows: int, cols: int, offset: int = 0, dtype: T = T.INT64) -> Value:
    inside = triangle(g, g.full([rows, cols], 1, T.INT32), diagonal=offset, lower=g.op.type == "tril_indices")
    return g.cast(g.NonZero(inside), dtype)
