"""Pooling. MNN keeps a last window that starts in the padding, and a maximum there repeats the edge."""

from typing import Any

from onnx_ir import Value

from graphferry.graph.shorthand import Size, T, known, rank, static_size
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, op
from graphferry.readers.mnn.ops.pointwise import to_levels
from graphferry.readers.mnn.ops.products import same_padding
from graphferry.registry import Decline


@op("Pooling", "Pool")
def pool(g: Context, p: Table, x: Value) -> Any:
    if x.dtype == T.INT8:
        return g.cast(to_levels(g, pool(g, p, g.cast(x, T.FLOAT)), -128, 127), T.INT8)
    x = g.planar(x)
    if p.whole:
        return g.restored(g.node(f"Global{p.type.title()}Pool", x))
    pads = p.pads if len(p.pads) == 4 else [p.pad_y, p.pad_x] * 2
    if len(p.pads) == 2:  # One axis. MNN sizes the result by these, yet starts where pad_y says.
        pads = [p.pad_y, 0, sum(p.pads) - p.pad_y, 0]
    counted = p.counting == "WITH_PADDING" or (p.counting == "DEFAULT" and p.padding == "EXPLICIT" and not p.pads)
    kernel, strides, flat = [p.kernel_y, p.kernel_x], [p.stride_y, p.stride_x], rank(x) == 3
    x = g.unsqueeze(x, 3) if flat else x
    results = [_pool(g, p, x, kernel, strides, pads, p.ceil, counted)]
    if len(g.op.outputs) == 2:  # The place of each maximum in its own plane.
        if (node := results[0].producer()) is None or node.inputs[0] is not x:
            raise Decline("it has no valid indices for a window that lies in the padding")
        places = g.MaxPool(x, outputs=2, **{name: a.value for name, a in node.attributes.items()})[1]
        results.append(g.Mod(places, g.vector(g.product(g.sizes(x, 2)))))
    return [g.restored(g.squeeze(y, 3) if flat else y) for y in results]


@op("Pooling3D", "Pool3D")
def pool_3d(g: Context, p: Table, x: Value) -> Value:
    x = g.planar(x)
    if p.whole:
        return g.restored(g.node(f"Global{p.type.title()}Pool", x))
    pads, counted = (p.pads or [0] * 3)[:3], p.padding == "EXPLICIT"
    # The planes are pooled first. The depth's padding is never counted.
    x = _pool(g, p, x, [1, *p.kernel[1:]], [1, *p.strides[1:]], [0, *pads[1:]] * 2, False, counted)
    return g.restored(_pool(g, p, x, [p.kernel[0], 1, 1], [p.strides[0], 1, 1], [pads[0], 0, 0] * 2, False, False))


def _pool(
    g: Context, p: Table, x: Value, kernel: list[int], strides: list[int], pads: list[int], ceil: bool, counted: bool
) -> Value:
    count = len(kernel)
    if min(*kernel, *strides) < 1 or min(pads) < 0 or rank(x) != count + 2:
        raise Decline("its window doesn't fit its input")
    begins: list[Any] = pads[:count]
    ends: list[Any] = pads[count:]  # How far the windows may reach past the input.
    if p.padding == "SAME":
        totals = [g.compute("Max", total, 0) for total in same_padding(g, x, kernel, strides)]
        begins = [g.compute("Div", total, 2) for total in totals]
        ends = [g.compute("Sub", total, begin) for total, begin in zip(totals, begins, strict=True)]
    elif p.padding == "VALID":
        begins, ends = [0] * count, [0] * count
    for axis, stride in enumerate(strides if p.padding != "SAME" else ()):
        ends[axis] += (stride - 1) * (ceil and p.padding == "EXPLICIT")
        if (size := static_size(x, axis + 2)) is not None:  # Only as far as the last window does. There is always one.
            room = size + begins[axis] - kernel[axis]
            ends[axis] = max(max(room + ends[axis], 0) // stride * stride - room, 0)
    window = {"kernel_shape": kernel, "strides": strides}
    touching = known(begins + ends) and all(n < k for n, k in zip(begins + ends, kernel * 2, strict=True))
    axes = list(range(2, 2 + count))
    if p.type == "MAX":
        if touching:
            return g.MaxPool(x, pads=begins + ends, **window)
        return g.MaxPool(g.pad(x, begins + ends, axes, mode="edge"), **window)
    counted = counted and (known(begins) is None or any(begins))
    if touching and (not counted or all(end <= begin for begin, end in zip(begins, ends, strict=True))):
        return g.AveragePool(x, pads=begins + ends, count_include_pad=int(counted), **window)

    def mean(of: Value, amounts: list[Size]) -> Value:
        return g.AveragePool(g.pad(of, amounts, axes), **window)

    # Padding that counts is as wide at the end as at the start.
    margins: list[Any] = begins if counted else [0] * count
    extent = [g.compute("Add", n, g.compute("Mul", m, 2)) for n, m in zip(g.sizes(x, 2), margins, strict=True)]
    beyond = [g.compute("Sub", n, m) for n, m in zip(begins + ends, margins * 2, strict=True)]
    share = mean(g.full([1, 1, *extent], 1, T.FLOAT), beyond)
    return g.Div(mean(x, begins + ends), g.Max(share, g.like(x, 1e-20)))
