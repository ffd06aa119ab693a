"""Shape rules for the common ops, and for those where ONNX's own inference is wrong or loses track of symbols.

A rule takes the node's inputs by position and its attributes as keywords. It returns the (dtype, sizes) of its output,
or a list of them. Sizes are None where the rank is not known; a rule that raises says that only the types are known.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphferry.graph import DOMAIN, constant, dims
from graphferry.graph.contents import contents
from graphferry.graph.dims import Size, broadcast_shapes, is_natural, product, shape_of, unknown
from graphferry.graph.evaluation import clamped_slice
from graphferry.registry import Decline, Registry

Value = ir.Value
Result: TypeAlias = tuple[ir.DataType | None, Sequence[Any] | None]
Ints: TypeAlias = Sequence[int]
RULES = Registry()

UNARY = frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "  # noqa: SIM905
    "HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign "
    "Sqrt Tan Tanh ThresholdedRelu".split()
)
ARITHMETIC = frozenset("Add Sub Mul Div Pow Mod Min Max Sum Mean PRelu".split())  # noqa: SIM905
COMPARISONS = frozenset(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
REDUCTIONS = frozenset(f"Reduce{kind}" for kind in "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split())  # noqa: SIM905


def _sizes(x: Value) -> list[Size]:
    if (shape := shape_of(x)) is None:
        raise Decline("the rank is not known")
    return shape


def _elements(x: Value) -> list[Any]:
    """An int, a Dim or None for each element."""
    if (known := contents(x)) is None:
        raise Decline("the length is not known")
    return list(known.flat)


def _ints(x: Value) -> list[int]:
    known = constant(x)
    elements = _elements(x) if known is None else known.ravel().tolist()
    if not all(isinstance(n, int) for n in elements):
        raise Decline("not a constant")
    return elements


def _or_unknown(sizes: Sequence[Any]) -> list[Size]:
    return [unknown() if n is None else n for n in sizes]


@RULES(*UNARY, "Softmax", "LogSoftmax", "InstanceNormalization", "GroupNormalization", "CumSum", "Trilu")
def _same(x: Value, *_: Any, **__: Any) -> Result:
    return x.dtype, shape_of(x)


@RULES("BatchNormalization")
def _batch_norm(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, **_: Any) -> list[Result]:
    return [_same(x), _same(mean), _same(variance)]


@RULES("Cast")
def _cast(x: Value, *, to: int, **_: Any) -> Result:
    return ir.DataType(to), shape_of(x)


@RULES(*ARITHMETIC, "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
def _elementwise(*xs: Value, **_: Any) -> Result:
    return xs[0].dtype, broadcast_shapes(*map(_sizes, xs))


@RULES(*COMPARISONS)
def _comparison(*xs: Value) -> Result:
    return ir.DataType.BOOL, _elementwise(*xs)[1]


@RULES("Where")
def _where(condition: Value, a: Value, b: Value) -> Result:
    return _elementwise(a, b, condition)


@RULES(*REDUCTIONS)
def _reduce(x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Result:
    shape = _sizes(x)
    if axes is not None and keepdims and constant(axes) is None:
        return x.dtype, [None] * len(shape)
    chosen = [] if axes is None else [axis % len(shape) for axis in _ints(axes)]
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(len(shape)))
    return x.dtype, [1 if axis in chosen else n for axis, n in enumerate(shape) if keepdims or axis not in chosen]


@RULES("MatMul")
def _matmul(a: Value, b: Value) -> Result:
    left, right = _sizes(a), _sizes(b)
    return a.dtype, [*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]


@RULES(f"{DOMAIN}.Require")
def _require(x: Value, holds: Value) -> Result:
    return x.dtype, shape_of(x)


@RULES(f"{DOMAIN}.Attention")
def _attention(q: Value, k: Value, v: Value, bias: Value | None = None, **_: Any) -> Result:
    if any(x is not None and x.shape is None for x in (q, k, v, bias)):
        return v.dtype, None
    rows = broadcast_shapes(_sizes(q)[:-1], *([*_sizes(x)[:-2], 1] for x in (k, v)), (shape_of(bias) or [])[:-1])
    return v.dtype, [*rows, _sizes(v)[-1]]


@RULES(f"{DOMAIN}.AdaptiveAveragePool", f"{DOMAIN}.AdaptiveMaxPool")
def _adaptive_pool(x: Value, sizes: Value | None = None, *, output_size: Ints = ()) -> Result:
    shape = shape_of(x)
    if sizes is not None and contents(sizes) is None:
        return x.dtype, shape and [*shape[:2], *[None] * (len(shape) - 2)]
    return x.dtype, [*(shape or [unknown(), unknown()])[:2], *(output_size if sizes is None else _elements(sizes))]


def _windows(
    lengths: Sequence[Size],
    kernel_shape: Sequence[Size],
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **_: Any,
) -> list[Any]:
    """How many windows fit along each spatial axis."""
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    counts: list[Any] = []
    for axis, (length, stride) in enumerate(zip(lengths, strides, strict=True)):
        reach = (kernel_shape[axis] - 1) * dilations[axis] + 1
        room = length + (pads[axis] + pads[rank + axis] - reach)
        if auto_pad.startswith("SAME"):
            counts.append((length + stride - 1) // stride if dilations[axis] == 1 else None)
        elif isinstance(room, int) and room < 0:
            counts.append(None)
        elif ceil_mode:  # A last window that would start in the padding is dropped.
            counts.append((length + pads[axis] + min(pads[rank + axis] - reach + stride, 0) + stride - 1) // stride)  # type: ignore[type-var]
        else:
            counts.append(room // stride + 1)
    return counts


@RULES("Conv")
def _conv(x: Value, w: Value, bias: Value | None = None, **options: Any) -> Result:
    filters, _, *kernel = _sizes(w)
    batch, _, *lengths = shape_of(x) or [unknown() for _ in _sizes(w)]
    return x.dtype, [batch, filters, *_windows(lengths, **{"kernel_shape": kernel, **options})]


@RULES("MaxPool", "AveragePool", "LpPool")
def _pool(x: Value, **options: Any) -> list[Result]:
    batch, channels, *lengths = shape_of(x) or [unknown() for _ in range(len(options["kernel_shape"]) + 2)]
    shape = [batch, channels, *_windows(lengths, **options)]
    return [(x.dtype, shape), (ir.DataType.INT64, shape)]


@RULES("ConvTranspose")
def _conv_transpose(x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **options: Any) -> Result:
    _, filters, *kernel = _sizes(w)
    batch, _, *lengths = shape_of(x) or [unknown() for _ in _sizes(w)]
    rank = len(kernel)
    if "output_shape" in options:
        return x.dtype, [batch, filters * group, *options["output_shape"][-rank:]]
    strides, dilations = (options.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extra = options.get("pads", [0] * 2 * rank), options.get("output_padding", [0] * rank)
    sizes: list[Any] = []
    for i, length in enumerate(lengths):
        full = (length - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 + extra[i]
        if options.get("auto_pad", "").startswith("SAME"):
            sizes.append(length * strides[i] if is_natural(full - length * strides[i]) else None)
        else:
            sizes.append(full - pads[i] - pads[rank + i])
    return x.dtype, [batch, filters * group, *sizes]


@RULES("Resize")
def _resize(
    x: Value, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None, **options: Any
) -> Result:
    shape: list[Any] = _sizes(x)
    factors, wanted = constant(scales), contents(sizes)
    for i, axis in enumerate(options.get("axes", range(len(shape)))):
        if wanted is not None and wanted.size:
            shape[axis] = wanted[i] if options.get("keep_aspect_ratio_policy", "stretch") == "stretch" else None
        elif (
            factors is None or not factors.size or options.get("coordinate_transformation_mode", "").startswith("tf_c")
        ):
            shape[axis] = None
        elif factors[i] % 1 == 0:
            shape[axis] *= int(factors[i])
        elif isinstance(shape[axis], int):  # Runtimes multiply in float32 or in float64.
            single, double = int(np.float32(shape[axis]) * factors[i]), int(shape[axis] * float(factors[i]))
            shape[axis] = single if single == double else None
        else:
            shape[axis] = dims.opaque("scaled", shape[axis], float(factors[i]))
    return x.dtype, shape


@RULES("STFT")
def _short_time_transform(x: Value, *_: Value | None, **options: Any) -> Result:
    """ONNX's own rule gives not even the rank unless the signal's length is known."""
    return x.dtype, [_sizes(x)[0], None, None, 2]


@RULES("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Result:
    return ir.DataType.INT64, [None if x.shape is None else len(x.shape[start:end])]


def _or_copied(size: Any, source: list[Any] | None, axis: int) -> Any:
    """A Reshape's size, where 0 means 'as the input', even if it is computed."""
    if size == 0:
        return None if source is None else source[axis]
    if is_natural(size - 1):
        return size
    if source is None:
        return dims.unknown()
    # A size that is 0 only for an empty input is taken at its word, which attention's views rely on. The result is
    # then empty as well, though not always along the axis that the source would have made so.
    return size if axis >= len(source) or dims.empties(size, source) else dims.opaque("nonzero", size, source[axis])


@RULES("Reshape")
def _reshape(x: Value, target: Value, *, allowzero: int = 0) -> Result:
    source = shape_of(x)
    shape = [n if n is not None and is_natural(n) else None for n in _elements(target)]
    if not allowzero:
        shape = [None if n is None else _or_copied(n, source, axis) for axis, n in enumerate(shape)]
    if source is not None and shape.count(None) == 1 and 0 not in shape:
        shape[shape.index(None)] = dims.quotient(source, [n for n in shape if n is not None])
    return x.dtype, shape


@RULES("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Result:
    shape = shape_of(x)
    return x.dtype, [None, None] if shape is None else [product(shape[:axis]), product(shape[axis:])]


@RULES("Squeeze")
def _squeeze(x: Value, axes: Value | None = None) -> Result:
    shape = _sizes(x)
    if axes is None:
        return x.dtype, [n for n in shape if n != 1] if all(isinstance(n, int) for n in shape) else None
    chosen = [axis % len(shape) for axis in _ints(axes)]
    return x.dtype, [n for axis, n in enumerate(shape) if axis not in chosen] if chosen else None


@RULES("Unsqueeze")
def _unsqueeze(x: Value, axes: Value) -> Result:
    shape, added = _sizes(x), _ints(axes)
    for axis in sorted(axis % (len(shape) + len(added)) for axis in added):
        shape.insert(axis, 1)
    return x.dtype, shape


@RULES("Transpose")
def _transpose(x: Value, *, perm: Ints = ()) -> Result:
    shape = shape_of(x)
    return x.dtype, [shape and shape[axis] for axis in perm] if perm else _sizes(x)[::-1]


@RULES("Concat")
def _concat(*xs: Value, axis: int) -> Result:
    shapes = [_sizes(x) for x in xs]
    # ONNX Runtime lets an empty input differ in its other sizes, so only a size that all share is certain.
    certain = [shape for shape in shapes if all(is_natural(n - 1) for n in shape)] or shapes
    result: list[Any] = [min(sizes, key=lambda n: not isinstance(n, int)) for sizes in zip(*certain, strict=True)]
    result[axis] = sum(shape[axis] for shape in shapes)
    return xs[0].dtype, result


@RULES("Split")
def _split(x: Value, sizes: Value | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Result]:
    shape = _sizes(x)
    axis %= len(shape)
    if sizes is None:
        part = (shape[axis] + num_outputs - 1) // num_outputs
        lengths = [part] * (num_outputs - 1) + [shape[axis] - part * (num_outputs - 1)]
    else:
        lengths = _elements(sizes)
    return [(x.dtype, [*shape[:axis], n, *shape[axis + 1 :]]) for n in lengths]


def _slice_length(start: Any, end: Any, step: Any, length: Size) -> "Size | None":
    if all(isinstance(n, int) for n in (start, end, step, length)):
        return len(range(length)[clamped_slice(start, end, step, length)])  # type: ignore[arg-type]
    if not isinstance(step, int) or step < 0:
        return length if start == step == -1 and isinstance(end, int) and end <= 1 - 2**31 else None

    def place(index: Any) -> "Size | None":
        if isinstance(index, int) and abs(index) >= 2**31 - 1:
            return length if index > 0 else 0
        if isinstance(index, int) and index < 0:
            return dims.at_least_zero(length + index)
        return dims.minimum(index, length) if index is not None and is_natural(index) else None

    first, last = place(start), place(end)
    return None if first is None or last is None else (dims.at_least_zero(last - first) + step - 1) // step


@RULES("Slice")
def _slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Result:
    shape: list[Any] = _sizes(x)
    if axes is None and contents(starts) is None:
        return x.dtype, [None] * len(shape)
    for i, axis in enumerate(range(len(_elements(starts))) if axes is None else _ints(axes)):
        start, end, step = (None if (known := contents(v)) is None else known[i] for v in (starts, ends, steps))
        shape[axis] = _slice_length(start, end, 1 if steps is None else step, shape[axis])
    return x.dtype, shape


@RULES("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Result:
    shape = _sizes(x)
    axis %= len(shape)
    return x.dtype, [*shape[:axis], *_sizes(indices), *shape[axis + 1 :]]


@RULES("Expand")
def _expand(x: Value, shape: Value) -> Result:
    return x.dtype, broadcast_shapes(_sizes(x), [dims.as_natural(n) for n in _or_unknown(_elements(shape))])


@RULES("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: ir.TensorProtocol | None = None) -> Result:
    return ir.DataType.FLOAT if value is None else value.dtype, _elements(shape)


@RULES("Tile")
def _tile(x: Value, repeats: Value) -> Result:
    shape = _sizes(x)
    counts = [None] * len(shape) if contents(repeats) is None else _elements(repeats)
    return x.dtype, [None if count is None else n * count for n, count in zip(shape, counts, strict=True)]


@RULES("Pad")
def _pad(x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, **_: Any) -> Result:
    shape: list[Any] = _sizes(x)
    chosen = range(len(shape)) if axes is None else _ints(axes)
    amounts = [None] * 2 * len(chosen) if contents(pads) is None else _elements(pads)
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        shape[axis] = None if before is None or after is None else shape[axis] + before + after
    return x.dtype, shape


@RULES("Range")
def _range(*bounds: Value) -> Result:
    known = [contents(x) if (fixed := constant(x)) is None else fixed for x in bounds]
    start, limit, delta = (None if x is None else x.item() for x in known)
    start, limit, delta = (int(n) if isinstance(n, float) and n % 1 == 0 else n for n in (start, limit, delta))
    if not isinstance(delta, int) or not all(isinstance(n, int | dims.Dim) for n in (start, limit)):
        return bounds[0].dtype, [None]
    span = limit - start if delta > 0 else start - limit  # type: ignore[operator]
    return bounds[0].dtype, [(dims.at_least_zero(span) + abs(delta) - 1) // abs(delta)]
