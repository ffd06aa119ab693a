"""Normalisation layers."""

from collections.abc import Sequence

from onnx_ir import Value

from graphferry.readers.paddle.context import Context, dtype_of, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.pointwise import dropout


def affine(g: Context, x: Value, scale: Value | None, bias: Value | None, axis: int = 1) -> Value:
    shape = [-1] + [1] * (rank(x) - 1 - axis % rank(x))
    x = x if scale is None else g.Mul(x, g.cast(g.reshape(scale, shape), x.dtype))
    return x if bias is None else g.Add(x, g.cast(g.reshape(bias, shape), x.dtype))


def _or_filled(g: Context, x: Value, parameter: Value | None, fill: float) -> Value:
    return g.full([g.size(x, 1)], fill, dtype_of(x)) if parameter is None else g.cast(parameter, x.dtype)


def standardized(g: Context, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = g.Sub(x, g.reduce("Mean", x, axes, True))
    return g.Div(centred, g.Sqrt(g.add(g.reduce("Mean", g.Mul(centred, centred), axes, True), epsilon)))


@op("batch_norm batch_norm_ sync_batch_norm sync_batch_norm_", "X Mean Variance Scale Bias", "Y")
def batch_norm(
    g: Context,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    is_test: bool = True,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Value:
    original, x = x.dtype, g.cast(g.channels_first(x, data_format), mean.dtype)
    # Paddle's predictor puts every op of a legacy model in test mode, whatever the file says.
    if use_global_stats or ((is_test or not g.scope.program.is_pir) and not trainable_statistics):
        y = g.BatchNormalization(
            x, _or_filled(g, x, scale, 1), _or_filled(g, x, bias, 0), mean, variance, epsilon=epsilon
        )
    else:
        y = affine(g, standardized(g, x, [0, *range(2, rank(x))], epsilon), scale, bias)
    return g.channels_back(g.cast(y, original), data_format)


@op("layer_norm", "X Scale Bias", "Y Mean Variance")
def layer_norm(
    g: Context,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Value:
    shape = g.sizes(x, begin_norm_axis)
    scale = g.full(shape, 1, dtype_of(x)) if scale is None else scale
    parameters = [
        g.cast(p if rank(p) == len(shape) else g.reshape(p, shape), x.dtype) for p in (scale, bias) if p is not None
    ]
    return g.LayerNormalization(x, *parameters, axis=begin_norm_axis, epsilon=epsilon)


@op("instance_norm", "X Scale Bias", "Y")
def instance_norm(
    g: Context, x: Value, scale: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-5
) -> Value:
    if rank(x) == 2:
        return g.squeeze(instance_norm(g, g.unsqueeze(x, 2), scale, bias, epsilon=epsilon), 2)
    return g.InstanceNormalization(x, _or_filled(g, x, scale, 1), _or_filled(g, x, bias, 0), epsilon=epsilon)


@op("group_norm", "X Scale Bias", "Y")
def group_norm(
    g: Context,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Value:
    x = g.channels_first(x, data_format)
    grouped = instance_norm(g, g.Reshape(x, [0, groups, -1]), epsilon=epsilon)
    return g.channels_back(affine(g, g.reshape(grouped, g.sizes(x)), scale, bias), data_format)


@op("affine_channel", "X Scale Bias")
def affine_channel(g: Context, x: Value, scale: Value, bias: Value, *, data_format: str = "NCHW") -> Value:
    return affine(g, x, scale, bias, 1 if data_format == "NCHW" else -1)


@op("data_norm", "X BatchSize BatchSum BatchSquareSum scale_w bias", "Y")
def data_norm(
    g: Context,
    x: Value,
    count: Value,
    total: Value,
    squares: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    slot_dim: int = -1,
    enable_scale_and_shift: bool = False,
) -> Value:
    y = g.Mul(g.Sub(x, g.Div(total, count)), g.Sqrt(g.Div(count, squares)))
    y = affine(g, y, scale, bias) if enable_scale_and_shift else y
    if slot_dim <= 0:
        return y
    # A slot whose first entry, its show count, is zero stays zero.
    shows = g.Gather(x, g.mul(g.Div(g.arange(g.size(x, 1)), slot_dim), slot_dim), axis=1)
    return g.Where(g.Less(g.Abs(shows), g.like(x, 1e-7)), g.like(x, 0), y)


@op("lrn")
def local_response_norm(
    g: Context,
    x: Value,
    *,
    n: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: str = "NCHW",
) -> Value:
    return g.channels_back(
        g.LRN(g.channels_first(x, data_format), size=n, alpha=alpha * n, beta=beta, bias=k), data_format
    )


@op("fused_bias_dropout_residual_layer_norm", "X Residual Bias LnScale LnBias", "Y")
def fused_residual_layer_norm(
    g: Context,
    x: Value,
    residual: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    *,
    dropout_rate: float = 0.5,
    dropout_implementation: str = "downgrade_in_infer",
    is_test: bool = True,
    ln_epsilon: float = 1e-5,
) -> Value:
    x = dropout(g, affine(g, x, None, bias, -1), p=dropout_rate, mode=dropout_implementation, is_test=is_test)
    return layer_norm(g, g.Add(residual, x), scale, shift, epsilon=ln_epsilon, begin_norm_axis=rank(x) - 1)
