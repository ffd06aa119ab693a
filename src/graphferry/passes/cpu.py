"""Rewrites that suit one CPU runtime's kernels. They are made as an engine is built or an .mnn file written."""

import math
import platform
from functools import partial

import numpy as np
import onnx_ir as ir

from graphferry.graph import clone, constant
from graphferry.passes import detours, layers
from graphferry.passes.affine import along, per_channel
from graphferry.passes.matching import Rewriter, Rules, either_order, ints, keeps_shape, made_by, only_from, operands
from graphferry.passes.rewriting import prune, rewrite

# On x86-64, ONNX Runtime keeps images in blocks of channels for as long as it meets only convolutions and a few others.
# Any other op costs a change of layout on each side.
_BLOCKED, _ALL, _OPENVINO, _PLANAR = Rules(), Rules(), Rules(), Rules()
_BLOCK = 16  # With AVX-512, and half that without.
_FUSED = ("Relu", "HardSwish", "HardSigmoid", "Clip", "LeakyRelu", "Sigmoid", "Tanh")
_FEWEST_TOKENS = 16


def tuned_for(backend: str, model: ir.Model) -> ir.Model:
    """A copy with the same results."""
    blocked = backend == "onnxruntime" and platform.machine().lower() in ("x86_64", "amd64")
    rules = Rules(layers.RULES, _ALL, _OPENVINO if backend == "openvino" else _PLANAR, _BLOCKED if blocked else Rules())
    model = clone(model)
    with np.errstate(all="ignore"):
        rewrite(model.graph, rules, simplify=False)
        if backend in detours.BY_BACKEND:  # Last, as the other rules need the nodes that these take apart.
            rewrite(model.graph, detours.BY_BACKEND[backend], simplify=False)
    prune(model.graph)
    return model


def _before_activation(x: ir.Value) -> ir.Value | None:
    for source, gate in either_order(made_by(x, "Mul")):
        if (sigmoid := made_by(gate, "Sigmoid")) and sigmoid.inputs[0] is source:
            return source
    return node.inputs[0] if (node := made_by(x, *_FUSED)) else x


def _blocked_channels(x: ir.Value, block: int = _BLOCK) -> int:
    """Of a float32 image in whole blocks that comes from a convolution, perhaps through an activation. Otherwise 0."""
    conv = made_by(_before_activation(x), "Conv")
    if x.dtype != ir.DataType.FLOAT or x.shape is None or len(x.shape) != 4 or conv is None:
        return 0
    if not isinstance(channels := x.shape[1], int) or channels % block:
        return 0
    groups = conv.attributes.get_int("group", 1)
    return channels if groups in (1, channels) or channels % (groups * _BLOCK) == 0 else 0


def _scaled(g: Rewriter, x: ir.Value, scales: np.ndarray, shifts: np.ndarray | None = None) -> ir.Value:
    return g.Conv(x, np.array(scales, np.float32).reshape(-1, 1, 1, 1), shifts, group=len(scales))


@_BLOCKED("Add")
def affine_as_convolution(g: Rewriter, node: ir.Node) -> ir.Value | None:
    found = per_channel(node)
    return _scaled(g, *found) if found and _blocked_channels(found[0]) else None


@_BLOCKED("PRelu")
def prelu_as_convolutions(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """relu(x) - slope * relu(-x), all of which stays blocked."""
    x, slope = operands(node)
    channels, known = _blocked_channels(x), constant(slope)
    if not channels or known is None or not keeps_shape(x, slope) or not np.isfinite(known).all():
        return None
    if (slopes := along(known, 4, 1, channels)) is None:
        return None
    return g.Add(g.Relu(x), _scaled(g, g.Relu(_scaled(g, x, -np.ones(channels))), -slopes))


@_BLOCKED("ReduceMean")
def mean_as_pooling(g: Rewriter, node: ir.Node) -> ir.Value | None:
    x, axes = operands(node, 2)
    whole = sorted(axis % 4 for axis in ints(axes) or ()) == [2, 3] and node.attributes.get_int("keepdims") != 0
    return g.GlobalAveragePool(x) if whole and _blocked_channels(x, _BLOCK // 2) else None


@_BLOCKED("Mul")
def gate_at_full_size(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """A product stays blocked only if it doesn't broadcast."""
    for x, gate in either_order(node):
        if _blocked_channels(x, _BLOCK // 2) and _blocked_channels(gate, _BLOCK // 2):
            sides = list(x.shape[2:])
            if list(gate.shape) == [*x.shape[:2], 1, 1] and all(isinstance(n, int) and n > 1 for n in sides):
                return g.Mul(x, g.Resize(gate, None, np.array([1, 1, *sides], np.float32), **layers.REPEATING))
    return None


@_ALL("Add")
def gate_with_residual(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """x + x * gate takes one pass over x, if the gate has one value for each channel."""
    for x, product in either_order(node):
        for first, gate in either_order(only_from(product, node, "Mul")):
            small = gate.dtype == ir.DataType.FLOAT and list(gate.shape or ())[-2:] == [1, 1]
            if first is x and small and made_by(gate, "Sigmoid", "HardSigmoid"):
                return g.Mul(x, g.Add(gate, np.float32(1)))
    return None


def _linear(y: ir.Value, reader: ir.Node) -> tuple[ir.Value, np.ndarray, np.ndarray | None] | None:
    """The input, float32 weights and bias of a linear layer that only `reader` needs."""
    bias = None
    if add := only_from(y, reader, "Add"):
        y, shift = sorted(operands(add), key=lambda value: constant(value) is not None)
        if (bias := constant(shift)) is None:
            return None
    if (product := only_from(y, add or reader, "MatMul")) is None or (w := constant(product.inputs[1])) is None:
        return None
    plain = w.dtype == np.float32 and w.ndim == 2 and (bias is None or bias.shape == w.shape[1:])
    return (operands(product)[0], w, bias) if plain else None


@_OPENVINO("Transpose")
def linear_by_heads(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """A layer whose result is split into heads is computed head by head, so that nothing is left to transpose."""
    order, split = list(node.attributes.get_ints("perm", ())), only_from(node.inputs[0], node, "Reshape")
    if order[-2:] != [1, len(order) - 1] or split is None or (layer := _linear(operands(split)[0], split)) is None:
        return None
    (x, w, bias), shape = layer, operands(node)[0].shape
    if shape is None or not shape.is_static() or x.shape is None or list(x.shape) != [*shape[:2], len(w)]:
        return None  # At dynamic sizes it gains nothing.
    _, tokens, *heads = shape
    if tokens < _FEWEST_TOKENS or heads[-1] % _BLOCK or heads[-1] == w.shape[1]:
        return None  # A head that leaves part of a vector empty is slower.
    x = g.Unsqueeze(x, [position for position, axis in enumerate(order[:-1]) if axis > 1])
    y = g.MatMul(x, w.reshape(1, -1, *heads).transpose(order))
    return y if bias is None else g.Add(y, bias.reshape(1, 1, *heads).transpose(order))


# Only OpenVINO, with its channels last, shuffles many channels cheaply. MNN's 3x3 kernels save products of their own.
_OPENVINO("ConvTranspose")(layers.disjoint_windows)
_OPENVINO("Conv")(partial(layers.repeated_pixels, most_outputs=math.inf))
_OPENVINO("Conv")(layers.pyramid_level)
_PLANAR("ConvTranspose")(layers.narrow_disjoint_windows)
_PLANAR("Conv")(partial(layers.repeated_pixels, most_outputs=32))
