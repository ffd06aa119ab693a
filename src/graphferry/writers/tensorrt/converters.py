"""Rewrites what TensorRT's ONNX parser rejects or gets wrong into ops that it takes.

A converter takes a builder and the node. It returns what replaces the node's outputs, or None to leave the node to the
parser, or raises Decline. The nodes that it adds are converted in turn.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Node, Value

from graphferry.graph import OPSET, attributes, constant, is_used
from graphferry.graph.shorthand import END, Shorthand, T, dtype_of, is_float, known, rank, static_size
from graphferry.opsets import functions
from graphferry.registry import Decline, Registry

CONVERTERS = Registry()
QUANTIZERS = Registry()  # These see the narrow integer types, and the rest don't.


def _inputs(node: Node, count: int) -> list[Any]:
    return [*node.inputs, *[None] * count][:count]


@QUANTIZERS("DynamicQuantizeLinear", "CastLike")
@CONVERTERS("AffineGrid", "Bernoulli", "BlackmanWindow", "CenterCropPad", "HammingWindow", "HannWindow", "CastLike")
@CONVERTERS("GroupNormalization", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def by_definition(g: Shorthand, node: Node) -> None:
    """GroupNormalization is here because older parsers take its scale for each group, as opset 18 had it."""
    functions.expand(node, onnx.defs.get_schema(node.op_type, OPSET), OPSET)


@CONVERTERS("LayerNormalization")
def layer_norm(g: Shorthand, node: Node) -> None:
    if any(map(is_used, node.outputs[1:])):
        by_definition(g, node)


def _is_symmetric(node: Node) -> bool:
    x, scale, zero = _inputs(node, 3)
    stored = x if node.op_type == "DequantizeLinear" else node.outputs[0]
    scales, zeros = constant(scale), 0 if zero is None else constant(zero)
    fixed = scales is not None and zeros is not None and bool((scales > 0).all()) and not np.any(zeros)
    return fixed and stored.dtype == T.INT8 and not node.attributes.get_int("block_size")


def _stays_quantized(stored: Value) -> bool:
    """TensorRT's int8 kernels take symmetric tensors that go from a quantizer or a weight straight to dequantizers."""
    source, users = stored.producer(), stored.consumers()
    made = stored.is_initializer() if source is None else source.op_type == "QuantizeLinear" and _is_symmetric(source)
    read = all(user.op_type == "DequantizeLinear" and _is_symmetric(user) for user in users)
    return made and read and not stored.is_graph_output()


@QUANTIZERS("QuantizeLinear", "DequantizeLinear")
def quantize(g: Shorthand, node: Node) -> Value | None:
    x, scale, zero = _inputs(node, 3)
    stored = x if node.op_type == "DequantizeLinear" else node.outputs[0]
    if dtype_of(stored).is_floating_point() or dtype_of(stored).bitwidth < 8 or _stays_quantized(stored):
        return None
    if node.attributes.get_int("block_size"):
        raise Decline("TensorRT has no 8-bit quantization by blocks")

    def along_axis(values: Value) -> Value:
        later = rank(x) - 1 - attributes(node).get("axis", 1) % max(rank(x), 1)
        values = g.cast(values, T.FLOAT)
        return g.reshape(values, [] if rank(values) == 0 or static_size(values, 0) == 1 else [-1] + [1] * later)

    offset = g.constant(0, T.FLOAT) if zero is None else along_axis(zero)
    if stored is x:
        return g.cast(g.Mul(g.Sub(g.cast(x, T.FLOAT), offset), along_axis(scale)), scale.dtype)
    limits = np.iinfo(dtype_of(stored).numpy())
    steps = g.Add(g.Round(g.Div(g.cast(x, T.FLOAT), along_axis(scale))), offset)
    return g.Cast(g.Clip(steps, np.float32(limits.min), np.float32(limits.max)), to=stored.dtype)


def _bitwise_and(g: Shorthand, a: Value, b: Value) -> Value:
    for x, mask in ((a, constant(b)), (b, constant(a))):
        if mask is not None and mask.ndim == 0 and 0 <= (n := int(mask)) < 2**30 and n & (n + 1) == 0:
            return g.Mod(x, g.like(x, n + 1))
    dtype = dtype_of(a)
    zero, sign = g.like(a, 0), g.like(a, np.iinfo(dtype.numpy()).min)
    signs = [g.Where(g.Less(x, zero), sign, zero) for x in (a, b)]
    rests = [g.Unsqueeze(g.Sub(x, own), [-1]) for x, own in zip((a, b), signs, strict=True)]
    total = g.Max(*signs)
    # 32 bits at a time, so that the sum is exact even where it is taken in float64.
    for powers in np.array_split(1 << np.arange(dtype.bitwidth - 1), dtype.bitwidth // 32):
        places = g.constant(powers, dtype)
        bits = [g.Mod(g.Div(rest, places), g.like(a, 2)) for rest in rests]
        total = g.Add(total, g.ReduceSum(g.Mul(g.Mul(*bits), places), [-1], keepdims=0))
    return total


@CONVERTERS("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(g: Shorthand, node: Node) -> Value:
    a, b = _inputs(node, 2)
    both = _bitwise_and(g, a, b)
    if node.op_type == "BitwiseAnd":
        return both
    return g.Add(a if node.op_type == "BitwiseOr" else g.Sub(a, both), g.Sub(b, both))


@CONVERTERS("BitwiseNot")
def bitwise_not(g: Shorthand, node: Node) -> Value:
    [x] = _inputs(node, 1)
    return g.Sub(g.like(x, -1), x)


@CONVERTERS("BitShift")
def bit_shift(g: Shorthand, node: Node) -> Value:
    """The operands were unsigned and at most half as wide, so a shift by that half or more leaves nothing."""
    x, count = _inputs(node, 2)
    half = dtype_of(x).bitwidth // 2
    factor = g.Gather(g.constant(1 << np.arange(half + 1), x.dtype), g.Min(count, g.like(x, half)))
    return g.node("Mul" if attributes(node)["direction"] == "LEFT" else "Div", x, factor)


@CONVERTERS("Relu")
def relu(g: Shorthand, node: Node) -> Value | None:
    [x] = _inputs(node, 1)
    return None if is_float(x) else g.Max(x, g.like(x, 0))


@CONVERTERS("ReduceMax", "ReduceMin", "Pad")
def on_booleans(g: Shorthand, node: Node) -> Value | None:
    if node.outputs[0].dtype != T.BOOL:
        return None
    operands = [g.cast(x, T.INT32) if x is not None and x.dtype == T.BOOL else x for x in node.inputs]
    return g.Greater(g.node(node.op_type, *operands, **attributes(node)), np.int32(0))


@CONVERTERS("MatMul")
def matmul(g: Shorthand, node: Node) -> Value | None:
    a, b = _inputs(node, 2)
    if a.shape is None or b.shape is None:
        return None
    if rank(a) == 1:
        return g.squeeze(g.MatMul(g.unsqueeze(a, 0), b), max(rank(b) - 2, 0))
    if rank(b) == 1:
        return g.squeeze(g.MatMul(a, g.unsqueeze(b, 1)), rank(a) - 1)
    if is_float(a):
        return None
    return g.reduce("Sum", g.Mul(g.unsqueeze(a, rank(a)), g.unsqueeze(b, rank(b) - 2)), [-2])


@CONVERTERS("OneHot")
def one_hot(g: Shorthand, node: Node) -> Value:
    """TensorRT's own layer wants a constant depth, and cuts indices to 32 bits."""
    indices, depth, values = _inputs(node, 3)
    axis = attributes(node).get("axis", -1) % (rank(indices) + 1)
    indices, depth = g.cast(indices, T.INT64), g.scalar(depth, T.INT64)
    indices = g.Where(g.Less(indices, 0), g.Add(indices, depth), indices)
    places = g.unsqueeze(g.Range(0, depth, 1), *range(1, rank(indices) - axis + 1))
    return g.where(g.Equal(g.unsqueeze(indices, axis), places), g.Gather(values, 1), g.Gather(values, 0))


@CONVERTERS("Slice")
def slice_(g: Shorthand, node: Node) -> Value | None:
    x, starts, ends, axes, steps = _inputs(node, 5)
    if (axes is not None and steps is not None) or (count := static_size(starts, 0)) is None:
        return None
    axes = axes or g.constant(range(count), starts.dtype)
    return g.Slice(x, starts, ends, axes, steps or g.constant([1] * count, starts.dtype))


@CONVERTERS("ScatterElements", "ScatterND")
def scatter(g: Shorthand, node: Node) -> None:
    """Only TensorRT's gathers are said to count negative indices from the end."""
    x, indices, _ = _inputs(node, 3)
    if (fixed := constant(indices)) is not None and (fixed >= 0).all():
        return
    if node.op_type == "ScatterElements":
        sizes = g.size(x, attributes(node).get("axis", 0))
    else:
        sizes = g.slice(g.shape(x), 0, 0, g.size(indices, -1))
    from_start = g.Add(indices, g.cast(g.vector([sizes]), indices.dtype))
    node.replace_input_with(1, g.Where(g.Less(indices, g.like(indices, 0)), from_start, indices))


@CONVERTERS("ArgMax", "ArgMin")
def arg_extreme(g: Shorthand, node: Node) -> Value | None:
    [x] = _inputs(node, 1)
    if x.shape is None or rank(x) > 1:
        return None
    options: dict[str, Any] = attributes(node) | {"axis": 1}
    return g.squeeze(g.node(node.op_type, g.unsqueeze(x, 0), **options), 0)


@CONVERTERS("TopK")
def top_k(g: Shorthand, node: Node) -> Sequence[Value] | None:
    options = attributes(node)
    return None if options.pop("sorted", 1) else g.TopK(*node.inputs, outputs=2, **options)


@CONVERTERS("ConvTranspose")
def conv_transpose(g: Shorthand, node: Node) -> Value | None:
    """Strides with dilations fail in the builder, so the dilation becomes zeros in the kernel."""
    (x, weight, bias), options = _inputs(node, 3), attributes(node)
    dilations, kernel = options.pop("dilations", [1]), constant(weight)
    if kernel is None or max(dilations) == 1 or max(options.get("strides", [1])) == 1:
        return None
    spans = [(k - 1) * d + 1 for k, d in zip(kernel.shape[2:], dilations, strict=True)]
    spread = np.zeros((*kernel.shape[:2], *spans), kernel.dtype)
    spread[tuple(slice(None, None, d) for d in (1, 1, *dilations))] = kernel
    return g.ConvTranspose(x, spread, bias, **options | {"kernel_shape": spans})


@CONVERTERS("AveragePool", "MaxPool")
def pool(g: Shorthand, node: Node) -> Value | None:
    """A dilated window is taken tap by tap, one axis after another."""
    [x], options = _inputs(node, 1), attributes(node)
    if any(map(is_used, node.outputs[1:])):
        return None
    if not is_float(x):  # These were bytes.
        return g.cast(g.node(node.op_type, g.cast(x, T.FLOAT), **options), x.dtype)
    if max(options.get("dilations", [1])) == 1:
        return None
    if options.get("ceil_mode") or options.get("auto_pad", "NOTSET").startswith("SAME"):
        raise Decline("TensorRT has no dilated pooling with this padding")
    kernel, largest = options["kernel_shape"], node.op_type == "MaxPool"
    axes, strides = range(2, rank(x)), options.get("strides", [1] * len(kernel))

    def pooled(y: Value, outside: float) -> Value:
        y = g.pad(y, options.get("pads", [0] * 2 * len(kernel)), axes, g.like(y, outside))
        for axis, k, d, stride in zip(axes, kernel, options["dilations"], strides, strict=True):
            taps = [g.slice(y, axis, t * d, (t + 1 - k) * d or END, stride) for t in range(k)]
            y = functools.reduce(g.Max if largest else g.Add, taps)
        return y

    if largest:
        return pooled(x, -np.inf)
    ones = g.full([1, 1, *g.sizes(x, 2)], 1, T.FLOAT)
    return g.cast(g.Div(pooled(g.cast(x, T.FLOAT), 0), pooled(ones, options.get("count_include_pad", 0))), x.dtype)


@CONVERTERS("Loop")
def loop(g: Shorthand, node: Node) -> None:
    body: ir.Graph = attributes(node)["body"]
    count, condition = _inputs(node, 2)
    going = body.outputs[0]
    while (source := going.producer()) is not None and source.op_type == "Identity":
        going = _inputs(source, 1)[0]
    runs_out = (condition is None or known(condition) == [1]) and (going is body.inputs[1] or known(going) == [1])
    if len(node.outputs) > len(node.inputs) - 2 and (count is None or not runs_out):
        raise Decline("TensorRT gives the wrong length to what a loop gathers, if a condition can end the loop")
    for start, before in zip(node.inputs[2:], body.inputs[2:], strict=False):
        if start is not None and start.shape is not None and start.shape.is_static() and before.shape != start.shape:
            raise Decline("a tensor may change its shape between iterations, which TensorRT's loops can't do")
