"""Rewrites that suit one CPU runtime's kernels. They are made as an engine is built, and never written to a file."""

import platform

import numpy as np
import onnx_ir as ir

from graphferry.graph import attributes, clone, constant
from graphferry.passes.affine import along, per_channel
from graphferry.passes.matching import Rewriter, Rules, either_order, keeps_shape, made_by, only_from, operands
from graphferry.passes.rewriting import prune, rewrite

# On x86-64, ONNX Runtime keeps images in blocks of channels for as long as it meets only convolutions and a few others.
# Any other op costs a change of layout on each side.
_BLOCKED, _OPENVINO, _BOTH = Rules(), Rules(), Rules()
_BLOCK = 16
_FUSED = ("Relu", "HardSwish", "HardSigmoid", "Clip", "LeakyRelu", "Sigmoid", "Tanh")


def tuned_for(backend: str, model: ir.Model) -> ir.Model:
    """A copy with the same results."""
    blocked = _BLOCKED if platform.machine().lower() in ("x86_64", "amd64") else Rules()
    model = clone(model)
    with np.errstate(all="ignore"):
        rewrite(model.graph, Rules(_BOTH, _OPENVINO if backend == "openvino" else blocked), simplify=False)
    prune(model.graph)
    return model


def _blocked_channels(x: ir.Value) -> int:
    """Of a float32 image in whole blocks that comes from a convolution, perhaps through an activation. Otherwise 0."""
    source = node.inputs[0] if (node := made_by(x, *_FUSED)) else x
    if x.dtype != ir.DataType.FLOAT or x.shape is None or len(x.shape) != 4 or not made_by(source, "Conv"):
        return 0
    return channels if isinstance(channels := x.shape[1], int) and channels % _BLOCK == 0 else 0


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


@_BOTH("Add")
def gate_with_residual(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """x + x * gate takes one pass over x, if the gate has one value for each channel."""
    for x, product in either_order(node):
        for first, gate in either_order(only_from(product, node, "Mul")):
            small = gate.dtype == ir.DataType.FLOAT and list(gate.shape or ())[-2:] == [1, 1]
            if first is x and small and made_by(gate, "Sigmoid", "HardSigmoid"):
                return g.Mul(x, g.Add(gate, np.float32(1)))
    return None


@_OPENVINO("ConvTranspose")
def disjoint_windows(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Where the windows tile the result, each pixel is a plain product that is then spread over its window."""
    (x, weight, bias), options = operands(node, 3), attributes(node)
    w, b = constant(weight), constant(bias)
    if w is None or (b is None) != (bias is None) or w.dtype != np.float32 or w.ndim != 4:
        return None
    side, extra = w.shape[2], [n for name in ("pads", "output_padding", "output_shape") for n in options.get(name, ())]
    if [w.shape[3], *options.get("strides", (1, 1))] != [side] * 3 or any(extra):
        return None
    if {options.get("group", 1), *options.get("dilations", ())} != {1} or options.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    spread = np.ascontiguousarray(w.transpose(2, 3, 1, 0)).reshape(-1, len(w), 1, 1)
    return g.DepthToSpace(g.Conv(x, spread, None if b is None else np.tile(b, side * side)), blocksize=side)
