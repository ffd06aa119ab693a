"""Spells out single ops that one CPU runtime computes several times slower than their parts."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from graphferry.graph import attributes, constant
from graphferry.graph.dims import Size, shape_of
from graphferry.graph.folding import Folding
from graphferry.passes.layers import REPEATING, repeats
from graphferry.passes.matching import Rewriter, Rules, ints, operands

ONNXRUNTIME, OPENVINO = Rules(), Rules()
BY_BACKEND = {"onnxruntime": ONNXRUNTIME, "openvino": OPENVINO}
_SMALLEST_PLANE = 64
_MANY_THREADS = 16
_MISH_IS_LINEAR = np.float32(20)  # From here up, to within float32's rounding.


def _float_shape(x: ir.Value) -> list[Size]:
    """Empty unless it is a float32 tensor of known rank."""
    return (shape_of(x) or []) if x.dtype == ir.DataType.FLOAT else []


def _is_plane(sizes: Sequence[Size]) -> bool:
    """Whether these axes may hold enough elements to vectorise along."""
    return math.prod(n if isinstance(n, int) else _SMALLEST_PLANE for n in sizes) >= _SMALLEST_PLANE


def _planes(shape: list[Size], axis: int) -> int:
    """How many lie along the axis, if that is known and the later axes make up a plane. Otherwise 0."""
    return count if isinstance(count := shape[axis], int) and _is_plane(shape[axis:][1:]) else 0


@ONNXRUNTIME("DepthToSpace")
def shuffle_by_axes(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Its kernel goes element by element, where a Transpose that moves one axis is vectorised."""
    x, block = operands(node)[0], attributes(node)["blocksize"]
    if len(_float_shape(x)) != 4:
        return None
    h = Folding(g.graph, g.origin, before=node)
    batch, channels, height, width = h.sizes(x)
    planes, wide = h.compute("Div", channels, block**2), h.compute("Mul", width, block)
    if node.attributes.get_string("mode", "DCR") == "DCR":
        outer, rows = batch, h.compute("Mul", planes, height)
    else:
        outer, rows = h.compute("Mul", batch, planes), height
    x = h.move_axis(h.reshape(x, [h.compute("Mul", outer, block), block, h.compute("Mul", rows, width)]), 1, 2)
    x = h.move_axis(h.reshape(x, [outer, block, rows, wide]), 1, 2)
    return h.reshape(x, [batch, planes, h.compute("Mul", height, block), wide])


@ONNXRUNTIME("Softmax", "LogSoftmax")
def softmax_by_planes(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Its kernel moves the axis to the end and back."""
    shape, axis = _float_shape(x := operands(node)[0]), node.attributes.get_int("axis", -1)
    if not shape or not _planes(shape, axis):
        return None
    shifted = g.Sub(x, g.ReduceMax(x, [axis % len(shape)]))
    total = g.ReduceSum(powers := g.Exp(shifted), [axis % len(shape)])
    return g.Div(powers, total) if node.op_type == "Softmax" else g.Sub(shifted, g.Log(total))


@ONNXRUNTIME("ReduceSum", "ReduceMean")
def sum_of_planes(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Its kernel is vectorised only if the axes before this one have an entry for each thread."""
    x, given = operands(node, 2)
    shape, axes = _float_shape(x), ints(given) or []
    if not shape or len(axes) != 1 or not (count := _planes(shape, axes[0])):
        return None
    axis = axes[0] % len(shape)
    if math.prod(n for n in shape[:axis] if isinstance(n, int)) >= _MANY_THREADS:
        return None
    h = Folding(g.graph, g.origin, before=node)
    outer, plane = h.sizes(x, 0, axis), h.sizes(x, axis + 1)
    shares = np.full((1, count), 1 if node.op_type == "ReduceSum" else 1 / count, np.float32)
    rows = h.Expand(shares, h.vector([*outer, 1, count]))  # Release 1.30 can't broadcast them to an empty batch.
    total = h.MatMul(rows, h.reshape(x, [*outer, count, h.product(plane)]))
    return h.reshape(total, [*outer, *[1] * (node.attributes.get_int("keepdims") != 0), *plane])


@ONNXRUNTIME("Resize")
def plain_repeats(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Only one of the ways to ask for repeated pixels has a fast kernel."""
    plain = REPEATING.items() <= attributes(node).items()
    return g.like(node, *node.inputs, **REPEATING) if repeats(node) > 1 and not plain else None


@ONNXRUNTIME("Conv")
def depthwise_as_image(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """It has depthwise kernels only for two axes."""
    (x, weight, bias), options = operands(node, 3), attributes(node)
    w = constant(weight)
    if len(_float_shape(x)) != 3 or w is None or w.shape[1] != 1 or not len(w) == options.get("group", 1) > 1:
        return None
    changes = {name: [1, *options[name]] for name in ("kernel_shape", "strides", "dilations") if name in options}
    pads = options.get("pads") and [0, options["pads"][0], 0, options["pads"][1]]
    return g.Squeeze(g.like(node, g.Unsqueeze(x, [2]), w[:, :, None], bias, pads=pads or None, **changes), [2])


@ONNXRUNTIME("PRelu")
def prelu_without_branches(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Its kernel takes a branch for each element."""
    x, slope = operands(node)
    if not _is_plane(_float_shape(x)) or (known := constant(slope)) is None or not np.isfinite(known).all():
        return None
    return g.Add(g.Relu(x), g.Mul(g.Clip(x, np.float32(-np.inf), np.float32(0)), slope))


@ONNXRUNTIME("Mish")
def mish_by_one_exponential(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """tanh(log(1 + e)) is n / (n + 2), where n = e * (e + 2). Its logarithm is not vectorised."""
    if not _is_plane(_float_shape(x := operands(node)[0])):
        return None
    e, two = g.Exp(g.Clip(x, None, _MISH_IS_LINEAR)), np.float32(2)
    n = g.Mul(e, g.Add(e, two))
    return g.Mul(x, g.Div(n, g.Add(n, two)))


@OPENVINO("HardSigmoid")
def hard_sigmoid_as_clip(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Its kernel is not vectorised, and doesn't fuse with a convolution."""
    if not _float_shape(x := operands(node)[0]):
        return None
    alpha, beta = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
    return g.Clip(g.Add(g.Mul(x, np.float32(alpha)), np.float32(beta)), np.float32(0), np.float32(1))


@OPENVINO("Softmax")
def short_rows_as_columns(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """It vectorises along the last axis, which a few classes don't fill."""
    shape = _float_shape(x := operands(node)[0])
    if len(shape) < 3 or node.attributes.get_int("axis", -1) not in (-1, len(shape) - 1):
        return None
    if shape[-1] not in range(2, 9) or not _is_plane(shape[-2:-1]):
        return None
    if any(reader.op_type == "IsNaN" for reader in node.successors()):  # The backend looks for that pair.
        return None
    *batch, rows, columns = range(len(shape))
    swap = partial(g.Transpose, perm=[*batch, columns, rows])
    return swap(g.Softmax(swap(x), axis=rows))
