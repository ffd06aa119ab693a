"""One row for each op. An input's sizes may name n, h and w, which take other values in the second run."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = ({"n": 2, "h": 7, "w": 8}, {"n": 3, "h": 12, "w": 10})


def draw(make):
    """`draw(make)("n 3")` is a function of the sizes."""
    return lambda text: lambda sizes: make([sizes.get(word) or int(word) for word in text.split()])


floats = draw(torch.randn)
units = draw(lambda shape: torch.rand(shape) * 1.98 - 0.99)
positives = draw(lambda shape: torch.rand(shape) * 3 + 0.01)
tiny = draw(lambda shape: torch.randn(shape) * 3e-3)
ints = draw(lambda shape: torch.randint(-(2**40), 2**40, shape))
counts = draw(lambda shape: torch.randint(1, 60, shape))
places = draw(lambda shape: torch.randint(0, 2, shape))
flags = draw(lambda shape: torch.rand(shape) < 0.5)
X, IMAGE, INTS, FLAGS = floats("n h"), floats("n 4 h w"), ints("n h"), flags("n h")


def seeded(layer, *args, **kwargs):
    torch.manual_seed(0)
    module = layer(*args, **kwargs).eval()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.data.uniform_(0.5, 1.5)
    return module


def in_place(name):
    return lambda a, b: getattr(a.clone(), name)(b)


def assign(x, y):
    x = x.clone()
    x[1, 1] = 1
    x[:, 1:3] = 5
    x[:, ::2] += y[:, ::2]
    x[x > 1.5] = 0
    return x


def write_through_views(x):
    y = x * 2
    row, flat = y[0], y.view(-1)
    y.t()[1].zero_()
    flat[-2:] = 7
    y.diagonal().mul_(3)
    return y, row + 0, flat.unsqueeze_(0)


def both(function, *others):
    return lambda *xs: tuple(function(*xs, **options) for options in others)


_UNARY = "abs asinh atan ceil cos cosh erf exp floor neg reciprocal relu sigmoid sign sin sinh square tanh t ones_like"
_BINARY = (
    "add sub rsub mul div atan2 maximum minimum max min remainder fmod floor_divide eq ne lt le gt ge less greater"
)
_ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu silu softplus mish relu6 selu logsigmoid"
_BITWISE = "__and__ __or__ __xor__"

CASES = {
    **{name: (getattr(torch, name), X) for name in f"{_UNARY} zeros_like sum mean prod".split()},
    **{name: (getattr(torch, name), units("n h")) for name in ["acos", "asin", "atanh", "erfinv", "tan"]},
    **{name: (getattr(torch, name), positives("n h")) for name in ["log", "log2", "sqrt", "rsqrt"]},
    **{name: (lambda x, name=name: getattr(F, name)(4 * x), X) for name in _ACTIVATIONS.split()},
    **{name: (getattr(torch, name), X, floats("h")) for name in _BINARY.split()},
    **{name: (getattr(torch.Tensor, name), INTS, INTS) for name in _BITWISE.split()},
    **{f"{name} of booleans": (getattr(torch.Tensor, name), FLAGS, FLAGS) for name in _BITWISE.split()},
    **{name: (in_place(name), INTS, INTS) for name in ["__iand__", "__ior__", "__ixor__"]},
    "clamp_min": (lambda a, b: (a.clamp_min(0), a.clamp_min(b)), X, X),
    "clamp_max": (lambda a, b: (a.clamp_max(0), a.clamp_max(b)), X, X),
    **{name: (both(getattr(torch, name), {}, {"dim": 1, "keepdim": True}), FLAGS) for name in ["all", "any"]},
    **{name: (both(getattr(torch, name), {"dim": (0, -1)}, {"dim": 1}), IMAGE) for name in ["amax", "amin"]},
    **{f"{name} along": (both(getattr(torch, name), {"dim": 1}), X) for name in ["max", "min", "sum", "mean", "prod"]},
    "max of all": (lambda x: (x.max(), x.min()), X),
    "acosh": (lambda x: torch.acosh(x + 1), positives("n h")),
    "erfc": (lambda x: (torch.erfc(x), torch.erfc(x.abs() + 4) * 1e9), X),
    "expm1": (lambda x, y: (torch.expm1(x), torch.expm1(y)), X, tiny("n h")),
    "log1p": (lambda x, y: (torch.log1p(x), torch.log1p(y)), positives("n h"), tiny("n h")),
    "round": (lambda x: torch.round((x * 4).floor() / 2), X),
    "pow": (lambda x, y, k: (x**2, x**y, 2**y, k**9), positives("n h"), X, counts("n h")),
    "integer division": (lambda a, b: (a // b, a.div(-b, rounding_mode="trunc"), a % -b, a / b), INTS, counts("n h")),
    "bitwise_not": (lambda a, b: (~a, ~b), INTS, FLAGS),
    "shifts": (lambda a, b: (a << 3, a >> b, a.int() << 7), INTS, counts("n h")),
    "logical_or": (lambda a, b: (torch.logical_or(a, b), torch.logical_and(a, b)), FLAGS, places("n h")),
    "promotion": (lambda x, k, b: (x + k, k / 2, b + b, b * 3, k.int() > 2.5), X, counts("n h"), FLAGS),
    "clamp": (lambda x: (x.clamp(-0.5, 0.5), x.clamp(1, -1)), X),
    "where": (lambda c, x: (torch.where(c, x, 0.5), torch.where(c, ~c, x > 0), x.masked_fill(c, -1)), FLAGS, X),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1)), IMAGE),
    "norm": (lambda x: (x.norm(), x.norm(1, 1), torch.ops.aten.norm(x, 3, [1], True), F.normalize(x)), X),
    "frobenius_norm": (lambda x: torch.ops.aten.frobenius_norm(x, [2, 3], True), IMAGE),
    "var": (lambda x: (x.var(1), x.std(), x.logsumexp(0)), X),
    "cumprod": (lambda x: (x.cumprod(1), x.cumsum(0)), X),
    "mode": (lambda x: torch.mode(x % 4, 1), counts("n h")),
    "topk": (lambda x: (x.topk(3), x.sort(0, descending=True), x.argmax(1)), X),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), floats("w"), X, floats("h w")),
    "bmm": (torch.bmm, floats("n h 4"), floats("n 4 w")),
    "matmul": (torch.matmul, IMAGE, floats("w 3")),
    "einsum": (lambda a, b: torch.einsum("nchw,nh->wcn", a, b), IMAGE, X),
    "linear": (seeded(nn.Linear, 4, 5), floats("n h 4")),
    "conv2d": (seeded(nn.Conv2d, 4, 6, 3, stride=2, padding=1, dilation=2, groups=2), IMAGE),
    "conv1d same": (seeded(nn.Conv1d, 4, 3, 4, padding="same"), floats("n 4 h")),
    "convolution": (seeded(nn.ConvTranspose2d, 4, 6, 3, 2, 1, output_padding=1, groups=2), IMAGE),
    "batch_norm": (seeded(nn.BatchNorm2d, 4), IMAGE),
    "group_norm": (seeded(nn.GroupNorm, 2, 4), IMAGE),
    "instance_norm": (seeded(nn.InstanceNorm2d, 4, affine=True), IMAGE),
    "layer_norm": (seeded(nn.LayerNorm, 4), floats("n h 4")),
    "prelu": (seeded(nn.PReLU, 4), IMAGE),
    "embedding": (seeded(nn.Embedding, 60, 3), counts("n h")),
    "gru": (seeded(nn.GRU, 4, 5, 2, bidirectional=True), floats("h n 4")),
    "lstm": (seeded(nn.LSTM, 4, 5, 2, batch_first=True, bidirectional=True), floats("n h 4")),
    "rnn": (seeded(nn.RNN, 4, 5, bias=False, nonlinearity="relu"), floats("h n 4")),
    "attention": (both(F.scaled_dot_product_attention, {}, {"is_causal": True, "scale": 2}), *[floats("n 2 h 4")] * 3),
    "attention with a hidden row": (
        lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask & (q[:, :1, :, :1] > 0), enable_gqa=True),
        *(floats("n 4 h 4"), floats("n 2 w 4"), flags("n 1 h w")),
    ),
    "attention viewed in its kernel's layout": (
        lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).view(x.size(0), -1, 8),
        floats("n h 2 4"),
    ),
    "encoder layer": (seeded(nn.TransformerEncoderLayer, 4, 2, 8, batch_first=True), floats("n h 4")),
    "adaptive_avg_pool2d": (both(F.adaptive_avg_pool2d, {"output_size": 3}, {"output_size": (1, 5)}), IMAGE),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(-x.abs() - 1, 3, return_indices=True), IMAGE),
    "avg_pool2d": (lambda x: (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False)), IMAGE),
    "max_pool2d": (lambda x: (F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 1, dilation=2)), IMAGE),
    "max_pool2d with indices": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), IMAGE),
    **{
        f"upsample_{mode}2d": (
            both(
                F.interpolate,
                *({"mode": mode} | size for size in ({"scale_factor": 2}, {"scale_factor": 1.7}, {"size": (9, 14)})),
            ),
            IMAGE,
        )
        for mode in ["nearest", "bilinear", "bicubic"]
    },
    "upsample back": (
        lambda x: x + F.interpolate(x[..., ::2, ::2], x.shape[2:], mode="bilinear", align_corners=True),
        IMAGE,
    ),
    "grid_sampler": (lambda x, grid: F.grid_sample(x, 1.2 * grid, align_corners=False), IMAGE, units("n w 3 2")),
    "im2col": (lambda x: F.unfold(x, (2, 3), padding=1, stride=2), IMAGE),
    "col2im": (lambda x: F.fold(x, (4, 5), 2), floats("n 8 12")),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "constant_pad_nd": (lambda x: torch.constant_pad_nd(x, (1, -2, 0, 3), 1.5), IMAGE),
    "pad": (both(F.pad, *({"pad": (1, 2, 2, 0), "mode": m} for m in ["constant", "replicate", "circular"])), IMAGE),
    "reflection_pad1d": (lambda x: torch.ops.aten.reflection_pad1d(x, (2, 1)), floats("n 4 h")),
    "reflection_pad2d": (lambda x: torch.ops.aten.reflection_pad2d(x, (2, 1, 0, 3)), IMAGE),
    "arange": (lambda x: (torch.arange(x.size(1)), torch.arange(1, x.size(0) * 2, 0.5)), X),
    "range": (lambda x: (x[..., None] + torch.range(1, 5, 0.7), torch.range(7, 0, -2, dtype=torch.int64)), X),
    "zeros": (lambda x: (torch.zeros(x.size(1), 2), torch.ones(x.shape, dtype=torch.int32)), X),
    "full_like": (lambda x: torch.full_like(x, 2.5), X),
    "to": (lambda x: ((4 * x).to(torch.int32), x.to(torch.float64), x.floor().to(torch.bool).float()), X),
    "type_as": (lambda k, x: k.type_as(x), counts("n h"), X),
    "view": (lambda x: (x.view(x.size(0), -1), x.reshape(-1, x.size(2) * x.size(3)), x.flatten(1, 2)), IMAGE),
    "view_as": (lambda x, y: (x.view_as(y), x.t().reshape_as(y)), X, floats("h n")),
    "expand": (
        lambda x, y: (x[:, :1].expand_as(y), x.expand(5, -1, -1), torch.ones(2, 2).expand(5, -1, -1)),
        X,
        floats("n w"),
    ),
    "repeat": (lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 1)), X),
    "permute": (lambda x: (x.permute(0, 2, 3, 1), x.transpose(1, -1), x[0, 0].T), IMAGE),
    "squeeze": (lambda x: (x.unsqueeze(1).squeeze(1), x.squeeze(0), x[:, None, :, None].squeeze()), X),
    "flip": (lambda x: (x.flip(0, -1), x.roll(3, 1), x.tril(1)), X),
    "cat": (lambda x, y: (torch.cat([x, y, x], 1), torch.stack([x, -x], -1)), X, floats("n w")),
    "chunk": (lambda x: (x.chunk(2, 1), x.chunk(2, -1)), IMAGE),
    "split": (lambda x: (x.split(3, 1), x.split([2, x.size(2) - 2], 2), x.unbind(1)), IMAGE),
    "slice": (lambda x: (x[1:, :, -3:, 1:-1:2], x[..., :9], x[:, -1], x.narrow(2, 1, 4)), IMAGE),
    "index": (lambda x, i: (x[i], x[:, i, i], x[i, :, -i], x[x > 0], x[:, :, [0, 2]]), IMAGE, places("h")),
    "index_put": (lambda x, i, y: x.index_put((i, i), y, accumulate=True), X, places("w"), floats("w")),
    "index_select": (lambda x, i: x.index_select(1, i), X, places("w")),
    "assignment": (assign, X, X),
    "writes through views": (write_through_views, floats("4 h")),
    "gather": (lambda x, i: x.gather(1, i), X, places("n w")),
    "scatter": (lambda x, y: (x.scatter(1, y.argsort(1)[:, :3], y), x.scatter(1, y.argmax(1, True), 2.0)), X, X),
    "scatter_add": (lambda x, i, y: x.scatter_add(1, i, y), X, places("n w"), floats("n w")),
    "one_hot": (lambda i: F.one_hot(i, 60), counts("n h")),
    "eye": (lambda x: (torch.eye(x.size(1), 3), torch.linspace(-1, 2, 7)), X),
    "affine_grid": (
        lambda x: tuple(F.affine_grid(x[:, 0, :2, :3], x.shape, corners) for corners in (False, True)),
        IMAGE,
    ),
    "median": (lambda x: (x.median(1), x.median(), x.kthvalue(2, 0, True)), X),
    "cdist": (lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1)), floats("n h 4"), floats("w 4")),
    "searchsorted": (
        lambda a, b: (torch.searchsorted(a.sort()[0], b), torch.bucketize(b, a[0].sort()[0], right=True)),
        counts("n h"),
        counts("n w"),
    ),
    "embedding_bag": (seeded(nn.EmbeddingBag, 60, 3, padding_idx=7), counts("n h")),
    "embedding_bag max": (
        lambda w, i: F.embedding_bag(i, w, torch.tensor([0, 2, 2, 5]), mode="max"),
        floats("60 3"),
        counts("h"),
    ),
    "nonzero": (lambda x: x.nonzero(), FLAGS),
}
