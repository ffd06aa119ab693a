"""One rule for each version of an op where going back takes more than dropping attributes that are at their defaults.

A rule edits the node in place, or returns the value that replaces it. It declines before it edits.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant
from graphferry.graph.builder import Builder
from graphferry.graph.contents import contents
from graphferry.graph.dims import shape_of
from graphferry.opsets.upgrades import GRID_SAMPLE_MODES, MOVED_TO_INPUTS, SOFTMAXES, operand, put, set_inputs, take
from graphferry.registry import Decline, Registry

DOWNGRADES = Registry()


def _known(value: ir.Value | None, what: str) -> Any:
    if (array := constant(value)) is None:
        raise Decline(f"{what} computed at run time needs a later opset")
    return array.tolist()


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _refuse(node: ir.Node, name: str, values: tuple[str, ...], opset: int) -> None:
    if (value := node.attributes.get_string(name)) in values:
        raise Decline(f"{name} {value} needs opset {opset}")


@DOWNGRADES(*(key for key, names in MOVED_TO_INPUTS.items() if len(names) == 1 and key != "TopK-10"))
def input_to_attribute(g: Builder, node: ir.Node) -> None:
    name = "split" if node.op_type == "Split" else "axes"
    values = [] if operand(node, 1) is None else _known(node.inputs[1], name)
    if values:
        put(node, **{name: values})
        take(node, "noop_with_empty_axes")
    elif operand(node, 1) is not None and node.op_type in ("Squeeze", "Unsqueeze"):
        node.op_type = "Identity"
    set_inputs(node, node.inputs[0])


@DOWNGRADES("Split-18")
def split(g: Builder, node: ir.Node) -> None:
    """Only since opset 18 may the last of the equal parts be shorter."""
    if count := take(node, "num_outputs"):
        x: Any = node.inputs[0]
        axis = node.attributes.get_int("axis", 0)
        if x.shape is not None and isinstance(length := x.shape[axis], int):
            part = -(-length // count)
            sizes = g.constant([part] * (count - 1) + [length - part * (count - 1)], ir.DataType.INT64)
        else:
            length = g.Gather(g.Shape(x), [axis])
            parts = g.Div(g.Add(length, count - 1), count)
            sizes = g.Concat(*[parts] * (count - 1), g.Sub(length, g.Mul(parts, count - 1)), axis=0)
        set_inputs(node, x, sizes)


@DOWNGRADES(*SOFTMAXES)
def softmax(g: Builder, node: ir.Node) -> ir.Value | None:
    x, axis = node.inputs[0], node.attributes.get_int("axis", -1)
    rank = _rank(x)
    if axis == -1 or (rank and axis == rank - 1):
        put(node, axis=axis)
        return None
    if rank is None:
        raise Decline("an inner axis of a tensor of unknown rank needs opset 13")
    swap = list(range(rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return g.Transpose(g.node(node.op_type, g.Transpose(x, perm=swap), axis=-1), perm=swap)


@DOWNGRADES("Shape-15")
def shape(g: Builder, node: ir.Node) -> ir.Value | None:
    if not node.attributes:
        return None
    start, end = take(node, "start", 0), take(node, "end", np.iinfo(np.int64).max)
    return g.Slice(g.Shape(node.inputs[0]), [start], [end])


@DOWNGRADES("Reshape-14")
def reshape(g: Builder, node: ir.Node) -> None:
    """A size of 0 used to mean the input's size there. That is harmless where the two are equal, and -1 serves once."""
    x: Any = node.inputs[0]
    if not node.attributes.get_int("allowzero") or (known := contents(node.inputs[1])) is None:
        return
    sizes, own = known.tolist(), shape_of(x) or []
    if -1 not in sizes:  # Beside a -1, no size may be 0.
        for axis, size in enumerate(sizes):
            if not (isinstance(size, int) and size > 0):
                sizes[axis] = 0 if size is not None and own[axis : axis + 1] == [size] else -1
        if sizes.count(-1) > 1:
            return
        node.replace_input_with(1, g.constant(sizes, ir.DataType.INT64))
    take(node, "allowzero")


@DOWNGRADES("Resize-13")
def resize_required_inputs(g: Builder, node: ir.Node) -> None:
    x, roi, scales, sizes = (operand(node, index) for index in range(4))
    empty = np.zeros(0, np.float32)
    set_inputs(node, x, roi or g.constant(empty), scales or g.constant(empty), sizes)


@DOWNGRADES("Resize-19")
def resize_mapping(g: Builder, node: ir.Node) -> None:
    _refuse(node, "coordinate_transformation_mode", ("half_pixel_symmetric",), 19)


@DOWNGRADES("Pad-19")
def pad(g: Builder, node: ir.Node) -> None:
    _refuse(node, "mode", ("wrap",), 19)


@DOWNGRADES("ScatterElements-18", "ScatterND-18")
def scatter(g: Builder, node: ir.Node) -> None:
    _refuse(node, "reduction", ("max", "min"), 18)


@DOWNGRADES("AveragePool-19", "LpPool-18")
def pool(g: Builder, node: ir.Node) -> None:
    if set(node.attributes.get_ints("dilations", ())) <= {1}:
        take(node, "dilations")


@DOWNGRADES("QuantizeLinear-13", "DequantizeLinear-13")
def quantize(g: Builder, node: ir.Node) -> None:
    if _rank(node.inputs[1]) != 0:
        raise Decline("a scale per axis needs opset 13")
    take(node, "axis")


@DOWNGRADES("DequantizeLinear-23")
def dequantize(g: Builder, node: ir.Node) -> None:
    scale: Any = node.inputs[1]
    if node.attributes.get_int("output_dtype") == scale.dtype:
        take(node, "output_dtype")


@DOWNGRADES("Cast-19", "CastLike-19", "Cast-24", "CastLike-24")
def cast(g: Builder, node: ir.Node) -> None:
    """Both attributes concern 8-bit floats alone."""
    if (dtype := node.outputs[0].dtype) is not None and not dtype.name.startswith("FLOAT8"):
        take(node, "saturate")
        take(node, "round_mode")


@DOWNGRADES("RoiAlign-16")
def roi_align(g: Builder, node: ir.Node) -> None:
    if node.attributes.get_string("coordinate_transformation_mode") != "output_half_pixel":
        raise Decline("half-pixel coordinates need opset 16")
    take(node, "coordinate_transformation_mode")


@DOWNGRADES("GridSample-20")
def grid_sample(g: Builder, node: ir.Node) -> None:
    if _rank(node.inputs[0]) != 4:
        raise Decline("an input that isn't known to be 4-D needs opset 20")
    mode = take(node, "mode", "linear")
    put(node, mode={new: old for old, new in GRID_SAMPLE_MODES.items()}.get(mode, mode))


@DOWNGRADES("DFT-20")
def dft(g: Builder, node: ir.Node) -> None:
    put(node, axis=-2 if operand(node, 2) is None else _known(node.inputs[2], "an axis"))
    set_inputs(node, *node.inputs[:2])


@DOWNGRADES("LayerNormalization-17")
def layer_norm(g: Builder, node: ir.Node) -> ir.Value:
    """ONNX's own definition takes the variance as E[x^2] - E[x]^2, which cancels when the mean is large."""
    x: Any = node.inputs[0]
    axis, rank = node.attributes.get_int("axis", -1), _rank(x)
    if any(value.name for value in node.outputs[1:]) or x.dtype is None or (axis >= 0 and rank is None):
        raise Decline("with its statistics, or on a tensor of unknown rank, it needs opset 17")
    axes = list(range(axis, 0 if axis < 0 else rank or 0))
    dtype = ir.DataType.DOUBLE if x.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    wide = _as(g, x, dtype)
    centred = g.Sub(wide, g.ReduceMean(wide, axes))
    variance = g.ReduceMean(g.Pow(centred, g.constant(2, dtype)), axes)
    deviation = g.Sqrt(g.Add(variance, g.constant(node.attributes.get_float("epsilon", 1e-5), dtype)))
    y = g.Mul(_as(g, g.Div(centred, deviation), x.dtype), node.inputs[1])
    return y if operand(node, 2) is None else g.Add(y, node.inputs[2])


@DOWNGRADES("GroupNormalization-21")
def group_norm(g: Builder, node: ir.Node) -> ir.Value:
    x: Any = node.inputs[0]
    if (rank := _rank(x)) is None or x.dtype is None:
        raise Decline("on a tensor of unknown rank, it needs opset 21")
    ones = np.ones(node.attributes["num_groups"].value, x.dtype.numpy())
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    y = g.InstanceNormalization(g.Reshape(x, [0, len(ones), -1]), ones, ones * 0, epsilon=epsilon)
    scale, bias = (g.Reshape(value, [-1] + [1] * (rank - 2)) for value in node.inputs[1:])
    return g.Add(g.Mul(g.Reshape(y, g.Shape(x)), scale), bias)


def _as(g: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return x if x.dtype == dtype else g.Cast(x, to=dtype)


@DOWNGRADES("Max-12", "Min-12")
def integer_extreme(g: Builder, node: ir.Node) -> ir.Value | None:
    dtype = node.outputs[0].dtype
    if dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    beats = "Greater" if node.op_type == "Max" else "Less"
    return functools.reduce(lambda a, b: g.Where(g.node(beats, a, b), a, b), node.inputs)


@DOWNGRADES("HammingWindow-29", "MeanVarianceNormalization-29")
def changed_meaning(g: Builder, node: ir.Node) -> None:
    raise Decline("it means something else in earlier opsets")


@DOWNGRADES("GatherND-29", "ScatterND-29", "ScatterElements-29")
def narrow_indices(g: Builder, node: ir.Node) -> None:
    _refuse(node, "reduction", ("mean",), 29)
    indices: Any = node.inputs[1]
    node.replace_input_with(1, _as(g, indices, ir.DataType.INT64))


@DOWNGRADES("Mod-28")
def floored_remainder(g: Builder, node: ir.Node) -> ir.Value | None:
    """Floats used to have only C's remainder, which takes the sign of the dividend."""
    a, b = node.inputs
    if (dtype := node.outputs[0].dtype) is None:
        raise Decline("its meaning depends on its type, which isn't known")
    if node.attributes.get_int("fmod") or dtype.is_integer():
        return None
    rest = g.Mod(a, b, fmod=1)
    opposed = g.Less(g.Mul(g.Sign(rest), g.Sign(b)), g.constant(0, dtype))
    return g.Where(opposed, g.Add(rest, b), rest)


@DOWNGRADES("Gemm-29")
def gemm(g: Builder, node: ir.Node) -> None:
    if _rank(node.inputs[0]) != 2:
        raise Decline("a first operand that isn't known to be a matrix needs opset 29")
