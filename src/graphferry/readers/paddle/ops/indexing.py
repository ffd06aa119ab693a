"""Gathers and scatters."""

from onnx_ir import Value

from graphferry.readers.paddle.context import Context, Size, dtype_of, fixed_int, is_float, rank, static_size
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.arithmetic import floor_divide
from graphferry.readers.paddle.ops.layout import broadcast_tensors, stack
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline


@op("gather index_select", "X Index Axis")
def gather(g: Context, x: Value, index: Value, axis: Size = 0) -> Value:
    # Paddle takes an [n, 1] index as [n].
    return g.Gather(x, g.reshape(index, [-1]) if rank(index) == 2 else index, axis=fixed_int(axis, "axis"))


@op("gather_nd", "X Index")
def gather_nd(g: Context, x: Value, index: Value) -> Value:
    if static_size(index, -1) == 0:
        return g.Expand(x, g.vector(g.sizes(index, 0, -1) + g.sizes(x)))
    return g.GatherND(x, g.cast(index, T.INT64))


@op("embedding lookup_table_v2", "Ids W")
def embedding(g: Context, ids: Value, weight: Value, *, padding_idx: int = -1) -> Value:
    ids = ids if ids.dtype in (T.INT32, T.INT64) else g.cast(ids, T.INT64)
    rows = g.Gather(weight, ids)
    if padding_idx == -1:
        return rows
    return g.Where(g.unsqueeze(g.Equal(ids, g.like(ids, padding_idx)), -1), g.like(rows, 0), rows)


@op("lookup_table", "W Ids")
def lookup_table(g: Context, weight: Value, ids: Value, *, padding_idx: int = -1) -> Value:
    return embedding(g, g.squeeze(ids, -1), weight, padding_idx=padding_idx)


op("index_sample", "X Index")(lambda g, x, index: g.GatherElements(x, index, axis=1))
op("take_along_axis", "Input Index", "Result", Axis="axis")(
    lambda g, x, index, *, axis: g.GatherElements(x, index, axis=axis)
)


@op("nonzero where_index", "Condition")
def nonzero(g: Context, x: Value) -> Value:
    return g.Transpose(g.NonZero(g.cast(x, T.BOOL)), perm=[1, 0])


@op("masked_select", "X Mask", "Y")
def masked_select(g: Context, x: Value, mask: Value) -> Value:
    x, mask = broadcast_tensors(g, [x, mask])
    return g.Compress(g.reshape(x, [-1]), g.reshape(mask, [-1]), axis=0)


@op("put_along_axis", "Input Index Value", "Result", Axis="axis", Reduce="reduce", Include_self="include_self")
def put_along_axis(
    g: Context, x: Value, index: Value, values: Value, *, axis: int, reduce: str = "assign", include_self: bool = True
) -> Value:
    values = g.Slice(g.cast(values, x.dtype), g.vector([0] * rank(index)), g.shape(index))
    if reduce == "assign":
        return g.ScatterElements(x, index, values, axis=axis)
    kind = {"add": "add", "mean": "add", "mul": "mul", "multiply": "mul", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        start = values if kind in ("max", "min") else g.full(g.shape(index), kind == "mul", dtype_of(x))
        x = g.ScatterElements(x, index, start, axis=axis)
    y = g.ScatterElements(x, index, values, axis=axis, reduction=kind)
    if reduce != "mean":
        return y
    counts = (g.full(g.shape(v), n, dtype_of(x)) for v, n in ((x, include_self), (index, 1)))
    counted = g.ScatterElements(next(counts), index, next(counts), axis=axis, reduction="add")
    counted = g.Max(counted, g.like(x, 1))
    return g.Div(y, counted) if is_float(x) or g.version < (3, 3) else floor_divide(g, y, counted)


@op("scatter", "X Ids Updates")
def scatter(g: Context, x: Value, index: Value, updates: Value, *, overwrite: bool = True) -> Value:
    index = g.reshape(g.cast(index, T.INT64), [-1, 1])
    updates = g.unsqueeze(updates, 0) if rank(updates) < rank(x) else g.slice(updates, 0, 0, g.size(index, 0))
    if overwrite:
        return _scatter_rows(g, x, index, updates, "none")
    cleared = g.ScatterND(x, index, g.full(g.shape(updates), 0, dtype_of(x)))
    return _scatter_rows(g, cleared, index, updates, "add")


def _scatter_rows(g: Context, x: Value, index: Value, updates: Value, reduction: str) -> Value:
    """ScatterND, in order. ONNX Runtime's own runs in parallel, so it loses updates when an index repeats."""
    if (depth := static_size(index, -1)) is None:
        raise Decline("the length of its indices is only known at run time")
    sizes = g.sizes(x)
    index, lengths = g.reshape(index, [g.product(g.sizes(index, 0, -1)), depth]), g.vector(sizes[:depth])
    strides = g.vector([g.product(sizes[axis + 1 : depth]) for axis in range(depth)])
    rows = g.reduce("Sum", g.Mul(g.Where(g.Less(index, 0), g.Add(index, lengths), index), strides), [1], True)
    shape = [g.size(rows, 0), g.product(sizes[depth:])]
    table = g.reshape(x, [g.product(sizes[:depth]), shape[1]])
    y = g.ScatterElements(table, g.Expand(rows, g.vector(shape)), g.reshape(updates, shape), reduction=reduction)
    return g.reshape(y, sizes)


@op("scatter_nd_add", "X Index Updates")
def scatter_nd_add(g: Context, x: Value, index: Value, updates: Value) -> Value:
    return _scatter_rows(g, x, g.cast(index, T.INT64), updates, "add")


@op("index_add", "X Index AddValue")
def index_add(g: Context, x: Value, index: Value, values: Value, *, axis: int = 0) -> Value:
    places = g.Expand(g.unsqueeze(index, *range(1, rank(x) - axis % rank(x))), g.shape(values))
    return g.ScatterElements(x, places, values, axis=axis, reduction="add")


@op("index_put", "x indices* value", "out")
def index_put(g: Context, x: Value, indices: list[Value], value: Value, *, accumulate: bool = False) -> Value:
    value = g.cast(value, x.dtype)
    if len(indices) == 1 and indices[0].dtype == T.BOOL and value.shape in ((), (1,)):
        mask = g.unsqueeze(indices[0], *range(rank(indices[0]), rank(x)))
        return g.where(mask, g.Add(x, value) if accumulate else value, x)
    columns = []
    for index in indices:
        if index.dtype == T.BOOL:
            found = g.NonZero(index)
            columns += [g.Gather(found, axis) for axis in range(rank(index))]
        else:
            columns.append(g.cast(index, T.INT64))
    places = stack(g, broadcast_tensors(g, columns), axis=-1)
    updates = g.Expand(value, g.vector(g.sizes(places, 0, -1) + g.sizes(x, len(columns))))
    return _scatter_rows(g, x, places, updates, "add" if accumulate else "none")


@op("searchsorted", "SortedSequence Values")
def searchsorted(g: Context, edges: Value, values: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    edges = edges if rank(edges) == 1 else g.unsqueeze(edges, -2)
    after = g.node("Greater" if right else "GreaterOrEqual", edges, g.unsqueeze(g.cast(values, edges.dtype), -1))
    return g.reduce("Sum", g.cast(g.Not(after), T.INT32 if out_int32 else T.INT64), [-1])
