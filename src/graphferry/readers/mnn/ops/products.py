"""Convolutions, matrix products and recurrent layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.errors import ModelError, printable
from graphferry.graph.shorthand import Size, T, known, rank, static_size
from graphferry.mnn_format import packing
from graphferry.mnn_format.codec import Damaged
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, op
from graphferry.readers.mnn.ops.pointwise import to_levels
from graphferry.registry import Decline


def _geometry(w: Table) -> Table:
    """Either kind of window as a Window3D, with padding for both ends of each axis."""
    if w.kind == "Window":
        shared = {name: getattr(w, name) for name in ("padding", "outputs", "relu", "relu6", "group", "out_pads")}
        w = Table(
            "Window3D",
            kernel=[w.kernel_y, w.kernel_x],
            strides=[w.stride_y, w.stride_x],
            dilations=[w.dilate_y, w.dilate_x],
            pads=w.pads or [w.pad_y, w.pad_x],
            **shared,
        )
    if min(*w.kernel, *w.strides, *w.dilations, w.group) < 1:
        raise Decline("its kernel, strides, dilations and groups must be positive")
    w.pads = w.pads * 2 if len(w.pads) == len(w.kernel) else w.pads or [0] * 2 * len(w.kernel)
    return w


def _weights(g: Context, p: Table) -> tuple[np.ndarray, np.ndarray]:
    """The flat float weights and the bias, however they are stored."""
    packed = getattr(p, "packed", None)
    if packed is None or packed.type == packing.FLOATS:
        weights, bias = g.stored(p, "weight", "bias") if packed is None else (g.stored(p, "weight")[0], p.bias)
    else:
        bias = p.bias
        if len(p.external) > 2 and not packed.buffer.size:
            packed.buffer, alpha, *rest = g.scope.pieces(g.op, p.external)
            packed.alpha16, packed.alpha = (alpha.view("<f2"), None) if packed.half_alpha else (None, alpha.view("<f4"))
            bias = rest[0].view("<f4") if rest and rest[0].size else bias
            packed.index = rest[1].view("<u4") if len(rest) > 1 else packed.index
        weights = packing.unpack(packed) if packed.buffer.size or packed.index.size else p.weight
    if not weights.size:
        raise ModelError(
            printable(f"{g.scope.weights.path} has no weights for {g.origin!r}: it is a benchmark file, a graph only")
        )
    return weights, bias


def _shaped(g: Context, weights: np.ndarray, *shape: int) -> Value:
    if (fixed := -math.prod(shape)) <= 0 or weights.size % fixed:
        raise Damaged(f"the {weights.size} weights of {g.origin!r} don't fit its shape")
    return g.constant(weights.reshape(shape))


def same_padding(g: Context, x: Value, spans: Sequence[int], strides: Sequence[int]) -> list[Size]:
    """What SAME adds in all to each axis. It may be negative."""
    totals: list[Size] = []
    for size, span, stride in zip(g.sizes(x, 2), spans, strides, strict=True):
        last = 0 if stride == 1 else g.compute("Mod", g.compute("Sub", size, 1), stride)
        totals.append(g.compute("Sub", span - 1, last))
    return totals


def _halves(g: Context, totals: Sequence[Size]) -> list[Size]:
    begins = [int(total / 2) if isinstance(total, int) else g.compute("Div", total, 2) for total in totals]
    return begins + [g.compute("Sub", total, begin) for total, begin in zip(totals, begins, strict=True)]


def _convolve(g: Context, w: Table, x: Value, weights: Value, bias: Any) -> Value:
    channels, each = static_size(x, 1), static_size(weights, 1)
    group = w.outputs if "Depthwise" in g.op.type and w.outputs else channels // each if channels and each else w.group
    if group < 1 or (channels and each and channels != group * each):
        raise Decline(f"its weights don't fit its input's {channels} channels")
    options = {"group": group, "strides": w.strides, "dilations": w.dilations}
    pads = w.pads if w.padding != "VALID" else [0] * len(w.pads)
    if w.padding == "SAME":
        spans = [(k - 1) * d + 1 for k, d in zip(known(g.sizes(weights, 2)) or w.kernel, w.dilations, strict=True)]
        pads = _halves(g, same_padding(g, x, spans, w.strides))
        if known(pads) is None and max(w.dilations) == 1 and max(w.strides) <= min(spans) + 1:
            return g.Conv(x, weights, bias, auto_pad="SAME_UPPER", **options)
    if known(pads) is None or min(pads) < -1 or min(pads[: len(w.kernel)]) < 0 or (w.padding != "SAME" and -1 in pads):
        return g.Conv(g.pad(x, pads, range(2, rank(x))), weights, bias, **options)
    return g.Conv(x, weights, bias, pads=[max(n, 0) for n in pads], **options)


def _activated(g: Context, w: Table, y: Value) -> Value:
    return g.Clip(y, np.float32(0), np.float32(6)) if w.relu6 else g.Relu(y) if w.relu else y


def _on_grid(g: Context, p: Table, x: Value, index: int) -> Value:
    """In a calibrated model, MNN rounds a quantised convolution's input and output to 8 bits."""
    ends = [g.scope.described.get(i) for i in (g.op.inputs[0], g.op.outputs[0])]
    if not getattr(p, "packed", None) or not all(end and end.levels and end.levels.scale for end in ends):
        return x
    q = g.scope.described[index].levels
    return g.mul(g.add(to_levels(g, g.add(g.div(x, q.scale), q.zero), q.low, q.high), -q.zero), q.scale)


def convolution(g: Context, p: Table, x: Value, weights: Value | None = None, bias: Any = None) -> Value:
    if x.dtype == T.INT8:
        return integer_convolution(g, p, x)
    w = _geometry(p.window)
    if weights is None:
        flat, bias = _weights(g, p)
        weights, bias = _shaped(g, flat, w.outputs, -1, *w.kernel), bias[: w.outputs] if bias.size else None
    elif w.outputs and static_size(weights, 0) != w.outputs:
        weights = g.reshape(weights, [w.outputs, -1, *w.kernel])
    y = _convolve(g, w, _on_grid(g, p, g.planar(x), g.op.inputs[0]), weights, bias)
    return g.restored(_on_grid(g, p, _activated(g, w, y), g.op.outputs[0]))


op("Convolution ConvolutionDepthwise", "Convolution")(convolution)
op("Convolution3D", "Convolution3D")(convolution)


@op("ConvInt8 DepthwiseConvInt8", "Convolution")
def integer_convolution(g: Context, p: Table, x: Value) -> Value:
    """Computed in float32, in units of the output's step."""
    w, q = _geometry(p.window), p.quantized
    if q.bias.size and q.scale.size:
        levels = q.weight if q.weight.size else packing.levels(p.packed)
        flat, bias = levels.reshape(w.outputs, -1) * q.scale[: w.outputs, None], (q.bias * q.scale)[: w.outputs]
    else:
        flat, bias = _weights(g, p)
        flat, bias = flat * (p.packed.scale_in / p.packed.scale_out), bias / p.packed.scale_out
    weights = _shaped(g, flat.astype(np.float32), w.outputs, -1, *w.kernel)
    y = _convolve(g, w, g.add(g.cast(g.planar(x), T.FLOAT), -q.zero), weights, (bias + q.output_zero).astype("f"))
    return g.restored(g.cast(to_levels(g, y, q.output_zero if w.relu or w.relu6 else q.low, q.high), T.INT8))


def deconvolution(g: Context, p: Table, x: Value, *rest: Value) -> Value:
    w, x = _geometry(p.window), g.planar(x)
    wanted = g.entries(rest[-1])[1:-1] if p.window.has_output_shape else None
    weights, bias = [*rest[: len(rest) - p.window.has_output_shape], None, None][:2]
    group = w.outputs if "Depthwise" in g.op.type else w.group
    if weights is None:
        flat, stored = _weights(g, p)
        weights = _shaped(g, flat, -1, w.outputs // group, *w.kernel)
        bias = g.constant(stored[: w.outputs]) if stored.size else None
    count = len(w.kernel)
    spans = [(k - 1) * d + 1 for k, d in zip(w.kernel, w.dilations, strict=True)]
    # What is cut from each end of the full result.
    begins: list[Any] = w.pads[:count]
    ends: list[Any] = [end - extra for end, extra in zip(w.pads[count:], w.out_pads or [0] * count, strict=True)]
    if wanted or w.padding == "SAME":
        totals: list[Size] = [span - stride for span, stride in zip(spans, w.strides, strict=True)]
        for axis, size in enumerate(wanted or ()):
            full = g.compute("Add", g.compute("Mul", g.size(x, axis + 2), w.strides[axis]), totals[axis])
            totals[axis] = g.compute("Sub", full, size)
        if w.padding == "SAME":  # MNN leaves the dilation out of this.
            undilated = [g.compute("Add", t, k - span) for t, k, span in zip(totals, w.kernel, spans, strict=True)]
            begins = _halves(g, undilated)[:count]
        ends = [g.compute("Sub", total, begin) for total, begin in zip(totals, begins, strict=True)]
    options = {"group": group, "strides": w.strides, "dilations": w.dilations}
    if known(begins + ends) and min(begins) >= 0 and all(-end < s for end, s in zip(ends, w.strides, strict=True)):
        pads, extra = begins + [max(end, 0) for end in ends], [max(-end, 0) for end in ends]
        y = g.ConvTranspose(x, weights, bias, pads=pads, output_padding=extra, **options)
    else:
        y = g.pad(g.ConvTranspose(x, weights, **options), g.Neg(g.vector(begins + ends)), range(2, 2 + count))
        y = y if bias is None else g.Add(y, g.reshape(bias, [-1] + [1] * count))
    return g.restored(_activated(g, w, y))


op("Deconvolution DeconvolutionDepthwise", "Convolution")(deconvolution)
op("ConvTranspose3D", "Convolution3D")(deconvolution)


@op("InnerProduct", "InnerProduct")
def inner_product(g: Context, p: Table, x: Value) -> Value:
    y = g.Gemm(g.Flatten(x), _shaped(g, p.weight, p.outputs, -1), p.bias if p.bias.size else None, transB=1)
    return g.unsqueeze(y, *range(2, rank(x)))


def matmul(g: Context, p: Table, a: Value, b: Value, bias: Value | None = None) -> Value:
    a, b = (g.move_axis(x, -1, -2) if on and rank(x) > 1 else x for x, on in ((a, p.transpose_a), (b, p.transpose_b)))
    y = g.MatMul(a, b)
    return y if bias is None else g.Add(y, bias)


op("MatMul", "MatMul")(matmul)
op("BatchMatMul", "BatchMatMul")(matmul)


def _direction(count: int | None) -> str:
    return "bidirectional" if count == 2 else "forward"


@op("LSTM RNN", "LSTM")
def recurrent(g: Context, p: Table, x: Value, *operands: Value) -> Any:
    """As ONNX's, with the two biases already added and no lengths."""
    if len(operands) < 3:
        raise Decline("Caffe's form of it is not supported")
    w, r, bias, *state = operands
    biases = g.Concat(bias, g.full(g.shape(bias), 0, T.FLOAT), axis=1)
    options = {"hidden_size": p.units, "direction": _direction(static_size(w, 0))}
    return g.node(g.op.type, x, w, r, biases, None, *state, outputs=2 + (g.op.type == "LSTM"), **options)


@op("RNNSequenceGRU", "GRU")
def gru(g: Context, p: Table, x: Value, *operands: Value) -> Any:
    """Each direction has five operands. A weight's rows are those for the input, then those for the state."""
    ways, weights, biases = 1 + p.bidirectional, [], []
    for way in range(ways):
        gates, gate_bias, candidate, candidate_bias, recurrent_bias = operands[5 * way : 5 * way + 5]
        weights.append(g.unsqueeze(g.transpose(g.Concat(gates, candidate, axis=1), [1, 0]), 0))
        biases.append(g.concat([g.reshape(b, [1, -1]) for b in (gate_bias, candidate_bias, recurrent_bias)], 1))
    both, state = g.concat(weights, 0), operands[5 * ways :]
    w, r = g.slice(both, 2, 0, -p.units), g.slice(both, 2, -p.units)
    options = {"hidden_size": p.units, "direction": _direction(ways), "linear_before_reset": int(p.linear_before_reset)}
    steps, last = g.GRU(x, w, r, g.concat(biases, 0), None, *state[-1:], outputs=2, **options)
    return [steps, last] if p.all_steps else last
