"""Products, normalisations and attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import check_types, op
from graphferry.registry import Decline


@op("matmul mm bmm mv dot")
def matmul(g: Context, a: Tensor, b: Tensor) -> Any:
    check_types(a, b)
    if g.recorder.sizes.settled(a.shape[-1] == 0):
        return g.zeros()
    dtype = a.dtype if a.dtype.itemsize >= 4 or a.is_floating_point() else torch.int32
    return g.MatMul(g.value(a, dtype), g.value(b, dtype))


@op("linear")
def linear(g: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_types(x, weight)
    torch._check(x.shape[-1] == weight.shape[-1], lambda: f"linear can't apply {weight.shape} weights to {x.shape}")
    y = g.MatMul(x, g.Transpose(weight, perm=[1, 0]) if weight.ndim == 2 else weight)
    return g.tensor(y if bias is None else g.Add(y, bias), [*x.shape[:-1], *weight.shape[:-1]], x.dtype)


@op("addmm baddbmm addmv")
def add_product(g: Context, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


def _or_filled(x: Tensor | None, fill: float, sizes: Any, like: Tensor) -> Tensor:
    return like.new_full(sizes, fill) if x is None else x.to(like.dtype)


@op("batch_norm")
def batch_norm(
    g: Context, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, epsilon: float
) -> Any:
    if g.recorder.sizes.settled(x.numel() == 0):
        return x.clone()
    if training and mean is not None:
        raise Decline("it updates its running statistics: call eval() before the model is traced or exported")
    if training:
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    torch._check(x.shape[1] == mean.shape[0])
    weight, bias = _or_filled(weight, 1, mean.shape, x), _or_filled(bias, 0, mean.shape, x)
    y = g.BatchNormalization(x, weight, bias, mean.to(x.dtype), variance.to(x.dtype), epsilon=float(epsilon))
    return g.tensor(y, x.shape, x.dtype)


@op("layer_norm")
def layer_norm(g: Context, x: Tensor, sizes: Any, weight: Any, bias: Any, epsilon: float) -> Tensor:
    for size, wanted in zip(x.shape[-len(sizes) :], sizes, strict=True):
        torch._check(size == wanted)
    weight, bias = _or_filled(weight, 1, sizes, x), g.value(bias, x.dtype)
    return g.tensor(g.LayerNormalization(x, weight, bias, axis=-len(sizes), epsilon=float(epsilon)), x.shape, x.dtype)


@op("group_norm")
def group_norm(g: Context, x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float) -> Tensor:
    if g.recorder.sizes.settled(x.numel() == 0):
        return x.clone()
    for given in (weight, bias):
        torch._check(given is None or x.shape[1] == given.shape[0])
    y = g.InstanceNormalization(
        g.Reshape(x, [0, groups, -1]), x.new_ones(groups), x.new_zeros(groups), epsilon=float(epsilon)
    )
    y, per_channel = g.reshape(y, x.shape), [-1] + [1] * (x.ndim - 2)
    y = y if weight is None else g.Mul(y, weight.to(x.dtype).view(per_channel))
    return g.tensor(y if bias is None else g.Add(y, bias.to(x.dtype).view(per_channel)), x.shape, x.dtype)


@op("instance_norm")
def instance_norm(
    g: Context, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: float, epsilon: float
) -> Any:
    if not own or mean is not None:
        return batch_norm(g, x, weight, bias, mean, variance, own, 0, epsilon)
    weight, bias = _or_filled(weight, 1, x.shape[1:2], x), _or_filled(bias, 0, x.shape[1:2], x)
    torch._check(x.shape[1] == weight.shape[0])
    return g.tensor(g.InstanceNormalization(x, weight, bias, epsilon=float(epsilon)), x.shape, x.dtype)


@op("scaled_dot_product_attention")
def attention(
    g: Context,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if dropout:
        raise Decline("it applies dropout: call eval() before the model is traced or exported")
    torch._check(q.shape[-1] == k.shape[-1])
    torch._check(k.shape[-2] == v.shape[-2])
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (x if _same(g, x.shape[:-2], batch) else x.expand(*batch, -1, -1) for x in (q, k, v))
    may_hide_a_row = mask is not None  # PyTorch gives such a row zeros.
    if causal:
        mask = torch.arange(q.shape[-2])[:, None] >= torch.arange(k.shape[-2])
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros([]), -math.inf)
    scale = 1 / math.sqrt(int(q.shape[-1]) or 1) if scale is None else float(scale)
    y = g.composite("Attention", q, k, v, g.value(mask, q.dtype), scale=scale, zero_nan=may_hide_a_row)
    return g.tensor(y, [*q.shape[:-1], v.shape[-1]], q.dtype)


def _same(g: Context, a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(g.recorder.sizes.settled(m == n) for m, n in zip(a, b, strict=True))


@op("_native_multi_head_attention")
def multi_head_attention(
    g: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool = False,
    average: bool = False,
    mask_type: int | None = None,
) -> Any:
    """nn.MultiheadAttention's fast path. A mask of type 1 is per key; a set or non-zero element hides."""
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    y = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, None if not need_weights else weights.mean(1) if average else weights


@op("_transformer_encoder_layer_fwd")
def encoder_layer(g: Context, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """nn.TransformerEncoderLayer's fast path."""
    projections, (gelu, norm_first, epsilon), norms, dense, (mask, mask_type) = (
        rest[start:end] for start, end in ((0, 4), (4, 7), (7, 11), (11, 15), (15, 17))
    )

    def attend(y: Tensor) -> Tensor:
        return multi_head_attention(g, y, y, y, width, heads, *projections, mask, mask_type=mask_type)[0]  # type: ignore[call-arg, misc]

    def feed(y: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(y, *dense[:2])), *dense[2:])

    for block, norm in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], norm[0], norm[1], epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], norm[0], norm[1], epsilon)
    return x
