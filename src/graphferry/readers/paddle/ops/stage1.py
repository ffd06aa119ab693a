"""The ops of common convolutional models."""
# ruff: noqa
# mypy: ignore-errors

from typing import Any

import numpy as np

from graphferry.readers.paddle.context import dtype_of, fixed_int, fixed_ints, number, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.convolution import explicit_pads, same_pads
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline

for _name, _onnx in {"relu": "Relu", "sigmoid": "Sigmoid", "hard_swish hardswish": "HardSwish"}.items():
    op(_name)(lambda g, x, *, onnx=_onnx: g.node(onnx, x))
for _name, _onnx in {"add elementwise_add": "Add", "multiply elementwise_mul": "Mul"}.items():
    op(_name, "X Y")(
        lambda g, x, y, *, axis=-1, onnx=_onnx: g.node(
            onnx, x, g.unsqueeze(y, *range(rank(y), rank(x) - axis if axis >= 0 else 0))
        )
    )
op("assign")(lambda g, x: x)
op("hard_sigmoid hardsigmoid")(lambda g, x, *, slope=0.2, offset=0.5: g.HardSigmoid(x, alpha=slope, beta=offset))
op("swish silu")(lambda g, x, *, beta=1.0: g.Mul(x, g.Sigmoid(x if beta == 1 else g.Mul(x, g.like(x, beta)))))
op("softmax")(lambda g, x, *, axis=-1: g.Softmax(x, axis=axis))
op("transpose transpose2", axis="perm")(lambda g, x, *, perm: g.transpose(x, perm))
op("concat", "X* AxisTensor")(lambda g, x, axis=0: g.concat(x, fixed_int(axis, "axis")))
op("shape", "Input")(lambda g, x: g.cast(g.Shape(x), T.INT32))
op("reshape reshape2", "X ShapeTensor*|Shape")(lambda g, x, shape: g.Reshape(x, g.vector(shape)))
op("squeeze2")(
    lambda g, x, *, axes: (
        g.Squeeze(x)
        if not axes
        else g.squeeze(
            x,
            *(
                a
                for a in axes
                if x.shape[a] == 1 or not isinstance(x.shape[a], int) and len(g.declared().dims) < rank(x)
            ),
        )
    )
)
op("fill_constant", "ShapeTensor|ShapeTensorList*")(lambda g, shape, *, value, dtype: g.full(shape, value, dtype))
op("flatten_contiguous_range")(
    lambda g, x, *, start_axis, stop_axis: g.Reshape(
        x, g.vector([0] * start_axis + [-1] + g.sizes(x, stop_axis % rank(x) + 1))
    )
)
op("layer_norm", "X Scale Bias", "Y")(
    lambda g, x, scale, bias, *, epsilon, begin_norm_axis: g.LayerNormalization(
        x, scale, bias, axis=begin_norm_axis, epsilon=epsilon
    )
)
op("batch_norm", "X Mean Variance Scale Bias", "Y")(
    lambda g, x, mean, variance, scale, bias, *, epsilon: g.BatchNormalization(
        x, scale, bias, mean, variance, epsilon=epsilon
    )
)
op("nearest_interp_v2")(
    lambda g, x, *, scale: g.Resize(
        x,
        None,
        np.float32([1, 1, *scale]),
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
)


@op("prelu", "X Alpha")
def prelu(g: Any, x: Any, alpha: Any, *, mode: str) -> Any:
    return g.PRelu(x, g.reshape(alpha, [-1] + [1] * (rank(x) - 2)) if mode == "channel" else alpha)


@op("dropout")
def dropout(g: Any, x: Any, *, dropout_prob: float, dropout_implementation: str = "downgrade_in_infer") -> Any:
    return x if dropout_implementation == "upscale_in_train" else g.Mul(x, g.like(x, 1 - dropout_prob))


@op("scale", "X ScaleTensor")
def scale_op(g: Any, x: Any, scale: Any = 1.0, *, bias: float = 0.0, bias_after_scale: bool = True) -> Any:
    if bias and not bias_after_scale:
        x = g.Add(x, g.like(x, bias))
    if number(scale) != 1:
        x = g.Mul(x, g.scalar(scale, dtype_of(x)))
    return g.Add(x, g.like(x, bias)) if bias and bias_after_scale else x


@op("slice", "Input StartsTensor|StartsTensorList* EndsTensor|EndsTensorList*")
def slice_op(g: Any, x: Any, starts: Any, ends: Any, *, axes: Any, decrease_axis: Any = ()) -> Any:
    y = g.Slice(x, g.vector(starts), g.vector(ends), g.vector(axes))
    return y if rank(x) == 1 and g.declared().dims == (1,) else g.squeeze(y, *decrease_axis)


@op(
    "matmul matmul_v2",
    "X Y",
    trans_x="transpose_x",
    trans_y="transpose_y",
    transpose_X="transpose_x",
    transpose_Y="transpose_y",
)
def matmul(g: Any, x: Any, y: Any, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0) -> Any:
    z = g.MatMul(g.move_axis(x, -1, -2) if transpose_x else x, g.move_axis(y, -1, -2) if transpose_y else y)
    return z if alpha == 1 else g.Mul(z, g.like(z, alpha))


@op("pool2d", ksize="kernel_size")
def pool(
    g: Any,
    x: Any,
    kernel_size: Any,
    *,
    strides: Any,
    paddings: Any,
    pooling_type: str,
    ceil_mode: bool = False,
    exclusive: bool = True,
    adaptive: bool = False,
    global_pooling: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Any:
    kernel, kind = fixed_ints(kernel_size, "kernel size"), "Max" if pooling_type == "max" else "Average"
    if global_pooling or (adaptive and set(kernel) == {1}):
        return g.node(f"Global{kind}Pool", x)
    if adaptive:
        raise Decline("adaptive")
    pads = (
        same_pads(x, kernel, strides) if padding_algorithm == "SAME" else explicit_pads(paddings, padding_algorithm, 2)
    )
    extra = {} if kind == "Max" else {"count_include_pad": int(not exclusive)}
    return g.node(
        f"{kind}Pool",
        x,
        kernel_shape=kernel,
        strides=strides,
        pads=pads,
        auto_pad=None if pads else "SAME_UPPER",
        ceil_mode=int(ceil_mode),
        **extra,
    )
