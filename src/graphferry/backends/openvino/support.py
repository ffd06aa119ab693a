"""Which nodes OpenVINO computes exactly, and for which values.

It computes int64 in int32, divides integers as floats, drops NaN in Relu and others, and reads zeros for a stray index.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import attributes, constant, is_used, op_name
from graphferry.graph.builder import Builder
from graphferry.graph.contents import contents
from graphferry.registry import Decline, Registry

_ANY_TYPE = """And Cast Concat ConstantOfShape DepthToSpace Equal Expand Flatten Gather GatherElements Greater
GreaterOrEqual Identity Less LessOrEqual Not Or Pad Reshape Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose
Trilu Unsqueeze Where Xor"""
_SIGNED = "Add Div Max Min Mod Mul Neg Range Sub"
_FLOAT = """Abs ArgMax ArgMin AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum Elu Exp Floor Gelu
Gemm GlobalAveragePool GlobalMaxPool GroupNormalization HardSigmoid HardSwish InstanceNormalization IsNaN
LayerNormalization LeakyRelu Log LogSoftmax MatMul MaxPool Mish Pow PRelu Reciprocal ReduceL2 ReduceMax ReduceMean
ReduceMin ReduceSum Relu Resize Round Selu Sigmoid Sin Softmax Sqrt Sum Tanh"""
_T = ir.DataType
_ALL_TYPES = (_T.FLOAT, _T.INT64, _T.INT32, _T.UINT8, _T.BOOL)
_KINDS = {_ANY_TYPE: _ALL_TYPES, _SIGNED: _ALL_TYPES[:3], _FLOAT: _ALL_TYPES[:1]}
OPS = {op: types for ops, types in _KINDS.items() for op in ops.split()}  # op -> the types of its first input

_INT32 = np.iinfo(np.int32)
_LIMITS = Registry()  # op -> function of its inputs and attributes that is false for the forms that differ
# The position from which an op's inputs must be constants. Otherwise it ignores some, and crashes on others.
_FIXED_FROM = {"Slice": 3} | dict.fromkeys(
    ("Clip", "CumSum", "Pad", "Split", "Squeeze", "Tile", "Trilu", "Unsqueeze"), 1
)
_FIXED_FROM |= {op: 1 for op in OPS if op.startswith("Reduce")}
_MAY_EMPTY = ("ConstantOfShape", "Expand", "Range", "Slice")
_CARRYING = {*_ANY_TYPE.split(), "Add", "LogSoftmax", "Mul", "Neg", "Sub"}  # These keep a NaN.
_EXACT_UP_TO = {"Add": 2**29, "Sub": 2**29, "Neg": 2**29, "Mul": 2**15, "Div": 2**23, "Mod": 2**23, "Range": 2**23}


def check(node: ir.Node) -> None:
    """Raises Decline, with the reason, unless OpenVINO gives ONNX's result for the node."""
    op, values = op_name(node), [value for value in (*node.inputs, node.outputs[0]) if value is not None]
    if op not in OPS:
        raise Decline("this op is not supported")
    for value, types in zip(values, [OPS[op], *[_ALL_TYPES] * len(values)], strict=False):
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise Decline("it handles sequences, or values of unknown type or rank")
        if value.dtype not in types:
            raise Decline(f"{value.type.dtype.name.lower()} tensors are not supported")
        if 0 in list(value.shape) and not (op == "Resize" and value in node.inputs[1:3]):
            raise Decline("empty tensors are not supported")
        wide = constant(value) if value.dtype == _T.INT64 and (op != "Slice" or value is values[0]) else None
        if wide is not None and wide.size and not _INT32.min <= wide.min() <= wide.max() <= _INT32.max:
            raise Decline("a constant needs more than 32 bits")
    if op != "Split" and any(map(is_used, node.outputs[1:])):
        raise Decline("only its first output is supported")
    ranks = [len(value.shape or ()) for value in values if constant(value) is None]
    if op in ("Add", "Div", "Mul", "Pow", "Sub") and ranks[-1] > max(ranks[:-1], default=0):
        raise Decline("OpenVINO may lose the axes that a constant adds")
    if op in _FIXED_FROM and any(x is not None and constant(x) is None for x in node.inputs[_FIXED_FROM[op] :]):
        raise Decline("its options must be constants")
    if op in _LIMITS and not _LIMITS[op](*node.inputs, **attributes(node)):
        raise Decline("OpenVINO differs from ONNX on this form of it")


@_LIMITS("AveragePool", "MaxPool")
def _pool(x: Any, *, ceil_mode: int = 0, dilations: Sequence[int] = (), **options: Any) -> bool:
    plain = all(step == 1 for step in dilations) and options.get("auto_pad", "NOTSET") == "NOTSET"
    covered = min(options["kernel_shape"]) >= max(options.get("strides", [1])) and not any(options.get("pads", ()))
    return plain and (not ceil_mode or (covered and not options.get("count_include_pad")))


@_LIMITS("ConvTranspose")
def _transposed(*inputs: Any, auto_pad: str = "NOTSET", output_shape: Sequence[int] = (), **options: Any) -> bool:
    return auto_pad == "NOTSET" and not output_shape


@_LIMITS("GatherElements")
def _elements(x: Any, indices: Any, *, axis: int = 0) -> bool:
    return all(a == b for n, (a, b) in enumerate(zip(x.shape, indices.shape, strict=True)) if n != axis % len(x.shape))


@_LIMITS("Pad")
def _pad(x: Any, pads: Any, fill: Any = None, axes: Any = None, *, mode: str = "constant") -> bool:
    finite = fill is None or np.isfinite(fill.const_value.numpy()).all()
    return bool(mode != "wrap" and finite and (pads.const_value.numpy() >= 0).all())


@_LIMITS("Resize")
def _resize(x: Any, roi: Any = None, scales: Any = None, sizes: Any = None, **options: Any) -> bool:
    mapping = options.get("coordinate_transformation_mode", "half_pixel")
    if mapping not in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric") or len(x.shape) != 4:
        return False
    if (
        options.get("antialias")
        or options.get("axes")
        or options.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return False
    # Runtimes round a coordinate that lies half-way, and a size that isn't whole, each in their own way.
    factors, mode = constant(scales), options.get("mode", "nearest")
    if sizes is not None:
        return mode == "linear"
    return mode != "cubic" and factors is not None and set(factors.tolist()) <= {1, 2, 4, 8, 16, 32}


@_LIMITS("Shape")
def _shape(x: Any, *, start: int = 0, end: int = 0) -> bool:
    return max(-start, -end) <= len(x.shape)


@_LIMITS("Split")
def _split(x: Any, lengths: Any = None, *, axis: int = 0, num_outputs: int = 1) -> bool:
    return lengths is not None or (isinstance(x.shape[axis], int) and x.shape[axis] % num_outputs == 0)


def input_bound(x: ir.Value) -> int:
    """An integer input must lie in range(-bound, bound). Checking that before a run is quicker than watching it."""
    return min([2**31, *filter(None, (_fixed_length(node) for node, slot in x.uses() if slot == 1))])


def _fixed_length(node: Any) -> int | None:
    """Of the axis that a node gathers from, if it is such a node and that is known."""
    if node.op_type not in ("Gather", "GatherElements"):
        return None
    return length if isinstance(length := node.inputs[0].shape[node.attributes.get_int("axis", 0)], int) else None


def watch(graph: ir.Graph) -> bool:
    """Adds a last output, which is finite unless a node met values that it would mistreat. False if none can."""
    nodes, g = list(graph), Builder(graph)
    signs = [g.ReduceSum(sign, keepdims=0) for node in nodes for sign in _signs(g, node)]
    signs += [g.ReduceSum(sign, keepdims=0) for sign in _masking_signs(g, nodes)]
    if sizes := list(_positive_sizes(g, nodes, {size for x in graph.inputs for size in x.shape or ()})):
        signs.append(g.Reciprocal(g.ReduceMin(g.Cast(g.Concat(*sizes, axis=0), to=_T.FLOAT), keepdims=0)))
    if signs:
        graph.outputs.append(g.Sum(*signs))
    return bool(signs)


def _positive_sizes(g: Builder, nodes: list[ir.Node], given: set[Any]) -> Iterator[ir.Value]:
    """Vectors that must hold no 0. The inputs' sizes are `given`, as the runner sends no empty input."""
    for node in nodes:
        y, shape = node.outputs[0], list(node.outputs[0].shape or ())
        if node.op_type in _MAY_EMPTY and any(not isinstance(size, int) and size not in given for size in shape):
            yield g.Shape(y)
        strided = node.op_type == "Conv" and node.attributes.get_ints("strides", [1])[-1] > 1
        if strided and not isinstance(shape[-1], int):  # A lone column can come out wrong.
            yield g.Sub(g.Shape(y, start=-1), np.array([1]))


def _masking_signs(g: Builder, nodes: list[ir.Node]) -> Iterator[ir.Value]:
    """An infinite constant gives NaN in a product with 0, or in a softmax that it masks wholly."""
    infinite: set[ir.Value] = set()
    for node in nodes:
        op, y = node.op_type, node.outputs[0]
        read = [x for x in node.inputs[: 1 if op == "Clip" else None] if x is not None and x.dtype == _T.FLOAT]
        reached = [x for x in read if x in infinite or ((c := constant(x)) is not None and not np.isfinite(c).all())]
        if not reached or y.dtype == _T.BOOL:
            continue
        if op in _CARRYING:
            infinite.update(node.outputs)
        elif op != "Softmax":
            infinite.add(y)
            yield from (g.Where(g.IsNaN(x), np.float32(math.inf), np.float32(0)) for x in reached)
        elif not any(reader.op_type == "IsNaN" for reader in y.consumers()):  # Such a model expects the NaN.
            yield y


def _signs(g: Builder, node: ir.Node) -> list[ir.Value]:
    def outside(x: ir.Value, low: Any, high: Any) -> ir.Value:
        low, high = (n if isinstance(n, ir.Value) else g.constant(n, x.dtype) for n in (low, high))
        return g.Where(g.And(g.GreaterOrEqual(x, low), g.Less(x, high)), np.float32(0), np.float32(math.inf))

    inputs: Any = node.inputs
    op, y = node.op_type, node.outputs[0]
    assert y.dtype is not None
    sized = (known := contents(y)) is not None and None not in list(known.flat)  # Shape arithmetic.
    if op in ("Gather", "GatherElements") and not sized:
        if _fixed_length(node) and (constant(inputs[1]) is not None or inputs[1].is_graph_input()):
            return []
        size = g.Cast(g.Gather(g.Shape(inputs[0]), node.attributes.get_int("axis", 0)), to=inputs[1].dtype)
        return [outside(inputs[1], g.Neg(size), size)]
    if y.dtype.is_integer() and op in _EXACT_UP_TO and (not sized or op in ("Div", "Mod")):
        signs = [outside(x, -_EXACT_UP_TO[op], _EXACT_UP_TO[op]) for x in inputs]
        return signs + [g.Reciprocal(g.Cast(x, to=_T.FLOAT)) for x in inputs[1:] if op in ("Div", "Mod")]
    if y.dtype.is_integer() and op == "Cast" and not sized and inputs[0].dtype not in (_T.BOOL, _T.UINT8):
        return [outside(inputs[0], *((0, 256) if y.dtype == _T.UINT8 else (-(2**30), 2**30)))]
    if op in ("ReduceMax", "ReduceMin"):  # It gives the largest finite number for an infinity.
        return [outside(y, -3e38, 3e38)]
    divides = op in ("Div", "Mod") and ((divisor := constant(inputs[1])) is None or not divisor.all())
    return [y] if y.dtype == _T.FLOAT and (divides or op in ("Exp", "Log", "Pow", "Reciprocal", "Sqrt")) else []
