"""One rule for each version of an op that an older node can't simply be relabelled as.

A rule edits the node in place, or returns the value that replaces it.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant, is_used
from graphferry.graph.builder import Builder, fresh_name
from graphferry.registry import Decline, Registry

UPGRADES = Registry()

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The attributes that became integer inputs, in the inputs' order.
MOVED_TO_INPUTS = {
    "Slice-10": ("starts", "ends", "axes"),
    "TopK-10": ("k",),
    "Split-13": ("split",),
    "Squeeze-13": ("axes",),
    "Unsqueeze-13": ("axes",),
    "ReduceSum-13": ("axes",),
    **{f"Reduce{kind}-18": ("axes",) for kind in _REDUCTIONS},
}
SOFTMAXES = ("Softmax-13", "LogSoftmax-13", "Hardmax-13")
GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic", "nearest": "nearest"}


def take(node: ir.Node, name: str, default: Any = None) -> Any:
    """Removes an attribute and returns its value."""
    return node.attributes.pop(name).value if name in node.attributes else default


def put(node: ir.Node, **attributes: Any) -> None:
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes[attribute.name] = attribute


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def set_inputs(node: ir.Node, *inputs: ir.Value | None) -> None:
    node.resize_inputs(max(index for index, value in enumerate(inputs) if value is not None) + 1)
    for index in range(len(node.inputs)):
        node.replace_input_with(index, inputs[index])


def _number_like(g: Builder, number: float | None, like: Any) -> ir.Value | None:
    if number is None:
        return None
    if like.dtype == ir.DataType.STRING:
        raise Decline("it takes numbers, not strings")
    with np.errstate(over="ignore"):
        return g.constant(number, like.dtype) if like.dtype else g.CastLike(np.float32(number), like)


def _require_one_output(node: ir.Node, reason: str) -> None:
    if any(map(is_used, node.outputs[1:])):
        raise Decline(reason)
    node.resize_outputs(1)


@UPGRADES(*MOVED_TO_INPUTS)
def attributes_to_inputs(g: Builder, node: ir.Node) -> None:
    (names,) = [names for key, names in MOVED_TO_INPUTS.items() if key.startswith(f"{node.op_type}-")]
    values = [np.array(take(node, name, ()), np.int64).reshape(-1) for name in names]
    set_inputs(node, node.inputs[0], *(g.constant(value) if value.size else None for value in values))


@UPGRADES("Split-18")
def split(g: Builder, node: ir.Node) -> None:
    if operand(node, 1) is None:
        put(node, num_outputs=len(node.outputs))


@UPGRADES(*SOFTMAXES)
def softmax(g: Builder, node: ir.Node) -> ir.Value | None:
    """These ops used to work on all the axes from `axis` on, as one."""
    x: Any = node.inputs[0]
    axis = take(node, "axis", 1)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        put(node, axis=-1)
        return None
    return g.Reshape(g.node(node.op_type, g.Flatten(x, axis=axis), axis=-1), g.Shape(x), allowzero=1)


@UPGRADES("Clip-11")
def clip(g: Builder, node: ir.Node) -> None:
    x = node.inputs[0]
    set_inputs(node, x, _number_like(g, take(node, "min"), x), _number_like(g, take(node, "max"), x))


@UPGRADES("Pad-11")
def pad(g: Builder, node: ir.Node) -> None:
    x = node.inputs[0]
    set_inputs(node, x, g.constant(take(node, "pads"), ir.DataType.INT64), _number_like(g, take(node, "value"), x))


@UPGRADES("Dropout-12")
def dropout(g: Builder, node: ir.Node) -> ir.Value | None:
    _require_one_output(node, "its mask has no defined value before opset 12")
    return node.inputs[0]


@UPGRADES("BatchNormalization-9")
def batch_norm_per_element(g: Builder, node: ir.Node) -> ir.Value | None:
    if take(node, "spatial", 1):
        return None
    batch_norm(g, node)
    x, scale, bias, mean, variance = node.inputs
    deviation = g.Sqrt(g.Add(variance, _number_like(g, take(node, "epsilon", 1e-5), x)))
    return g.Add(g.Mul(g.Sub(x, mean), g.Div(scale, deviation)), bias)


@UPGRADES("BatchNormalization-14")
def batch_norm(g: Builder, node: ir.Node) -> None:
    if any(value.name for value in node.outputs[1:]):
        raise Decline("it is in training mode; export the model for inference")
    node.resize_outputs(1)


@UPGRADES("GroupNormalization-21")
def group_norm(g: Builder, node: ir.Node) -> None:
    """Scale and bias used to be per group, and are now per channel."""
    x, *affine = node.inputs
    repeats = g.Div(g.Shape(x, start=1, end=2), [node.attributes["num_groups"].value])
    set_inputs(node, x, *(g.Reshape(g.Expand(g.Unsqueeze(value, [1]), repeats), [-1]) for value in affine))


@UPGRADES("Upsample-9")
def upsample_scales(g: Builder, node: ir.Node) -> None:
    set_inputs(node, node.inputs[0], g.constant(take(node, "scales"), ir.DataType.FLOAT))


@UPGRADES("Upsample-10")
def upsample(g: Builder, node: ir.Node) -> ir.Value:
    x, scales = node.inputs
    return _asymmetric_resize(g, x, scales, take(node, "mode", "nearest"), "floor")


@UPGRADES("Resize-11")
def resize_asymmetric(g: Builder, node: ir.Node) -> ir.Value:
    """Nearest used to round down on the axes that grow, and up on those that shrink."""
    x, scales = node.inputs
    mode, known = take(node, "mode", "nearest"), constant(scales)
    if mode != "nearest" or (known is not None and (known >= 1).all()):
        return _asymmetric_resize(g, x, scales, mode, "floor")
    shrunk = _asymmetric_resize(g, x, g.Min(scales, np.float32(1)), mode, "ceil")
    return _asymmetric_resize(g, shrunk, g.Max(scales, np.float32(1)), mode, "floor")


def _asymmetric_resize(g: Builder, x: Any, scales: Any, mode: str, rounding: str) -> ir.Value:
    return g.Resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@UPGRADES("Resize-13")
def resize_optional_inputs(g: Builder, node: ir.Node) -> None:
    x, roi, scales, sizes = (operand(node, index) for index in range(4))
    mapping = node.attributes.get_string("coordinate_transformation_mode")
    if mapping == "tf_half_pixel_for_nn":
        mode, rounding = node.attributes.get_string("mode", "nearest"), node.attributes.get_string("nearest_mode")
        if (mode, rounding) != ("nearest", "floor"):
            raise Decline("tf_half_pixel_for_nn, other than with nearest and floor, has no form in later opsets")
        put(node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")
    if (known := constant(sizes)) is not None and not known.size:
        sizes = None
    set_inputs(node, x, roi if mapping == "tf_crop_and_resize" else None, scales if sizes is None else None, sizes)


@UPGRADES("Scatter-11")
def scatter(g: Builder, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


@UPGRADES("Scan-9")
def scan(g: Builder, node: ir.Node) -> None:
    """It had a batch axis, which becomes a Scan round it."""
    lengths, *inputs = node.inputs
    if lengths is not None:
        raise Decline("the sequence lengths of opset 8 have no form in later opsets")
    items = [ir.Value(name=fresh_name("item"), type=x.type) for x in inputs if x is not None]
    inner = ir.Node("", "Scan", items, num_outputs=len(node.outputs), name=node.name, version=9)
    put(inner, body=take(node, "body"), num_scan_inputs=take(node, "num_scan_inputs"))
    if directions := take(node, "directions"):
        put(inner, scan_input_directions=directions)
    for y in inner.outputs:
        y.name = fresh_name("Scan")
    set_inputs(node, *inputs)
    put(node, body=ir.Graph(items, inner.outputs, nodes=[inner], name="body"), num_scan_inputs=len(items))


@UPGRADES("RoiAlign-16")
def roi_align(g: Builder, node: ir.Node) -> None:
    put(node, coordinate_transformation_mode="output_half_pixel")


@UPGRADES("GridSample-20")
def grid_sample(g: Builder, node: ir.Node) -> None:
    mode = take(node, "mode", "bilinear")
    put(node, mode=GRID_SAMPLE_MODES.get(mode, mode))


@UPGRADES("DFT-20")
def dft(g: Builder, node: ir.Node) -> None:
    set_inputs(node, node.inputs[0], operand(node, 1), g.constant(take(node, "axis", 1), ir.DataType.INT64))


@UPGRADES("HammingWindow-29")
def hamming_window(g: Builder, node: ir.Node) -> None:
    put(node, alpha=25 / 46, beta=21 / 46)
