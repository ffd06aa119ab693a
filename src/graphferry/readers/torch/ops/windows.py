"""Convolution, pooling and resampling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import check_types, op, spread
from graphferry.readers.torch.sizes import plain
from graphferry.registry import Decline


def _need_floats(x: Tensor) -> None:
    if not x.is_floating_point():
        raise Decline("it is supported only on floats")


def _batched(g: Context, x: Tensor, count: int, build: Callable[[Any], Value]) -> Value:
    """Runs a node with `count` spatial axes on an input that may lack the batch's."""
    return build(x) if x.ndim == count + 2 else g.Squeeze(build(g.Unsqueeze(x, [0])), [0])


@op("convolution _convolution")
def convolution(
    g: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Any,
    pads: Any,
    dilations: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Tensor:
    check_types(x, weight)
    _need_floats(x)
    count = weight.ndim - 2
    strides, pads, dilations, extra = (spread(each, count) for each in (strides, pads, dilations, extra))
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    torch._check(x.ndim == weight.ndim and x.shape[1] == channels, lambda: f"{weight.shape} can't convolve {x.shape}")
    sizes = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for size, window, stride, pad, dilation, more in zip(
        x.shape[2:], weight.shape[2:], strides, pads, dilations, extra, strict=True
    ):
        reach = dilation * (window - 1) + 1 - 2 * pad
        sizes.append((size - 1) * stride + reach + more if transposed else (size - reach) // stride + 1)
        torch._check(sizes[-1] > 0, lambda: f"{x.shape} is too small to convolve with {weight.shape}")
    options = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    if not transposed:
        return g.tensor(g.Conv(x, weight, bias, **options), sizes, x.dtype)
    if all(more < stride for more, stride in zip(extra, strides, strict=True)):
        return g.tensor(g.ConvTranspose(x, weight, bias, output_padding=extra, **options), sizes, x.dtype)
    # ONNX Runtime takes no more than that. Zeros after the input give a longer result, which is then cut.
    longer = g.Pad(x, [0] * (count + 4) + [more // stride + 1 for more, stride in zip(extra, strides, strict=True)])
    y = g.Slice(g.ConvTranspose(longer, weight, bias, **options), [0] * len(sizes), sizes)
    return g.tensor(y, sizes, x.dtype)


class _Window:
    """A pooling window, and the number of its steps along each of x's last `count` axes."""

    def __init__(self, x: Tensor, count: int, kernel: Any, strides: Any, pads: Any, dilations: Any, ceil: bool) -> None:
        self.kernel, self.strides = spread(kernel, count), spread(strides or kernel, count)
        self.pads, self.dilations, self.ceil = spread(pads, count), spread(dilations, count), ceil
        self.steps = []
        for size, window, stride, pad, dilation in zip(
            x.shape[-count:], self.kernel, self.strides, self.pads, self.dilations, strict=True
        ):
            # With `ceil`, the last window may stick out, but must start before the padding at the end.
            room = pad - dilation * (window - 1) - 1
            self.steps.append((size + pad + (min(room + stride - 1, -1) if ceil else room)) // stride + 1)
            torch._check(self.steps[-1] > 0, lambda: f"{x.shape} is too small for a window of {kernel}")

    def pool(self, g: Context, kind: str, x: Tensor, **more: Any) -> Tensor:
        options = {"kernel_shape": self.kernel, "strides": self.strides, "pads": self.pads * 2, "ceil_mode": self.ceil}
        y = _batched(g, x, len(self.kernel), lambda x: g.node(f"{kind}Pool", x, **options | more))
        return g.tensor(y, [*x.shape[: -len(self.steps)], *self.steps], x.dtype)


def _max_pool(count: int, with_indices: bool = False) -> Callable[..., Any]:
    def pool(g: Context, x: Tensor, kernel: Any, strides: Any, pads: Any, dilations: Any, ceil: bool) -> Any:
        window = _Window(x, count, kernel, strides, pads, dilations, ceil)
        y = window.pool(g, "Max", x if x.is_floating_point() else x.double(), dilations=window.dilations).to(x.dtype)
        if not with_indices:
            return y
        bins = []
        for axis, dilation in enumerate(window.dilations, -count):
            starts = torch.arange(window.steps[axis])[:, None] * window.strides[axis] - window.pads[axis]
            places = starts + torch.arange(window.kernel[axis]) * dilation
            first = torch.where(starts < 0, starts % dilation, starts)  # It stands in for the places in the padding.
            bins.append(torch.where((places < 0) | (places >= x.shape[axis]), first, places))
        return y, _places_of_maxima(x, bins)

    return pool


def _average_pool(count: int) -> Callable[..., Tensor]:
    def pool(
        g: Context, x: Tensor, kernel: Any, strides: Any, pads: Any, ceil: bool, padded: bool, divisor: Any
    ) -> Any:
        _need_floats(x)
        window = _Window(x, count, kernel, strides, pads, 1, ceil)
        if not divisor:
            return window.pool(g, "Average", x, count_include_pad=padded)
        amounts = []  # With zeros written out for all padding, each window has the kernel's size.
        for axis in range(-1, -count - 1, -1):
            reach = (window.steps[axis] - 1) * window.strides[axis] + window.kernel[axis]
            amounts += [window.pads[axis], reach - x.shape[axis] - window.pads[axis]]
        whole = torch.constant_pad_nd(x, amounts) * (math.prod(window.kernel) / divisor)
        return window.pool(g, "Average", whole, pads=None, ceil_mode=None)

    return pool


for _count in (1, 2, 3):
    op(f"max_pool{_count}d")(_max_pool(_count))
    op(f"max_pool{_count}d_with_indices")(_max_pool(_count, with_indices=True))
op("avg_pool2d")(_average_pool(2))
op("avg_pool3d")(_average_pool(3))


def _adaptive(g: Context, kind: str, x: Tensor, sizes: list[Any]) -> Tensor:
    has_global = x.dtype in (torch.float32, torch.float16)  # in ONNX Runtime

    def build(x: Any) -> Value:
        if has_global and all(isinstance(size, int) and size == 1 for size in sizes):
            return g.node(f"Global{kind}Pool", x)
        if all(isinstance(size, int) for size in sizes):
            return g.composite(f"Adaptive{kind}Pool", x, output_size=sizes)
        return g.composite(f"Adaptive{kind}Pool", x, sizes)

    return g.tensor(_batched(g, x, len(sizes), build), [*x.shape[: -len(sizes)], *sizes], x.dtype)


@op("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(g: Context, x: Tensor, sizes: list[Any]) -> Tensor:
    return _adaptive(g, "Average", x, sizes)


@op("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(g: Context, x: Tensor, sizes: list[Any]) -> tuple[Tensor, Tensor]:
    bins = []
    for length, count in zip(x.shape[-len(sizes) :], sizes, strict=True):
        edges = torch.arange(count)[:, None] * length
        bins.append(torch.minimum(edges // count + torch.arange(length // count + 2), (edges + length - 1) // count))
    return _adaptive(g, "Max", x, sizes), _places_of_maxima(x, bins)


def _places_of_maxima(x: Tensor, bins: list[Tensor]) -> Tensor:
    """`bins` has the places in each window, for each spatial axis. Going from the last finds the first maximum."""
    spatial = x.shape[-len(bins) :]
    flat = torch.arange(math.prod(spatial)).view(spatial).expand(x.shape)
    for axis, places in zip(range(x.ndim - 1, -1, -1), reversed(bins), strict=False):
        x, flat = (torch.ops.aten.index(y, [None] * axis + [places]) for y in (x, flat))
        best = x.argmax(axis + 1, keepdim=True)
        last_nan = torch.where(x.isnan(), flat, -1).amax(axis + 1)  # Unlike argmax, pooling takes the last one.
        x, flat = (y.gather(axis + 1, best).select(axis + 1, 0) for y in (x, flat))
        flat = torch.maximum(flat, last_nan)
    return flat


def _scales(x: Tensor, given: tuple[Any, ...]) -> list[Any]:
    """The `.vec` overloads take one list, and the others one argument for each axis."""
    return list(
        given[0] if isinstance(given[0], list) else given if len(given) == x.ndim - 2 else [None] * (x.ndim - 2)
    )


def _resized(x: Tensor, sizes: Any, scales: list[Any]) -> list[Any]:
    if sizes is not None:
        return list(sizes)
    pairs = zip(x.shape[2:], scales, strict=True)
    return [size * int(s) if isinstance(s, float) and s.is_integer() else torch.sym_int(size * s) for size, s in pairs]


def _whole_factors(g: Context, x: Tensor, sizes: list[Any], scales: list[Any]) -> list[float] | None:
    factors = [plain(new // old) for old, new in zip(x.shape[2:], sizes, strict=True)]
    exact = all(
        isinstance(factor, int) and g.recorder.sizes.settled(old * factor == new) and scale in (None, factor)
        for old, new, factor, scale in zip(x.shape[2:], sizes, factors, scales, strict=True)
    )
    return [1, 1, *factors] if exact else None


def _ratio(old: Any, new: Any, scale: Any) -> Any:
    """As PyTorch's kernels have it: in float32."""
    return torch.scalar_tensor(old) / torch.scalar_tensor(new) if scale is None else 1 / scale


def _nearest(offset: float) -> Callable[..., Tensor]:
    def upsample(g: Context, x: Tensor, sizes: Any, *given: Any) -> Tensor:
        sizes = _resized(x, sizes, scales := _scales(x, given))
        if (factors := _whole_factors(g, x, sizes, scales)) and x.dtype in (torch.float32, torch.float16):
            options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            y = g.Resize(x, None, g.value(factors, torch.float32), **options)
            return g.tensor(y, [*x.shape[:2], *sizes], x.dtype)
        # Resize divides where PyTorch multiplies, and so lands on the other side of some whole numbers.
        for axis, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True), 2):
            places = ((torch.arange(new).float() + offset) * _ratio(old, new, scale)).long()
            x = x.index_select(axis, places.clamp_max(old - 1))
        return x

    return upsample


def _interpolation(mode: str) -> Callable[..., Tensor]:
    def upsample(g: Context, x: Tensor, sizes: Any, align_corners: bool, *given: Any) -> Any:
        if not x.is_floating_point():
            return NotImplemented
        sizes = _resized(x, sizes, scales := _scales(x, given))
        factors = _whole_factors(g, x, sizes, scales)
        if not (factors or align_corners or all(scale is None for scale in scales)):
            return _sampled(x, sizes, scales, mode)
        target = [g.value(factors, torch.float32)] if factors else [None, [*x.shape[:2], *sizes]]
        rule = "align_corners" if align_corners else "half_pixel"
        y = g.Resize(x, None, *target, mode=mode, coordinate_transformation_mode=rule)
        return g.tensor(y, [*x.shape[:2], *sizes], x.dtype)

    return upsample


def _sampled(x: Tensor, sizes: list[Any], scales: list[Any], mode: str) -> Tensor:
    """For a factor that isn't the ratio of the sizes: Resize takes the one or the other."""
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True), 2):
        steps = torch.arange(new).float()
        places = (steps + 0.5) * _ratio(old, new, scale) - 0.5
        if mode == "linear":  # PyTorch copies an axis whose size stays.
            places = torch.where(torch.scalar_tensor(old) == new, steps, places.clamp_min(0))
        terms = []
        for shift in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
            d = (places - places.floor() - shift).abs()
            if mode == "linear":
                weight = 1 - d
            else:
                weight = (1.25 * d - 2.25) * d * d + 1 if shift in (0, 1) else ((3.75 - 0.75 * d) * d - 6) * d + 3
            taken = x.index_select(axis, (places.floor().long() + shift).clamp(0, old - 1))
            terms.append(taken * weight.to(x.dtype).view(-1, *[1] * (x.ndim - axis - 1)))
        x = sum(terms[1:], terms[0])
    return x


op("upsample_nearest1d upsample_nearest2d upsample_nearest3d")(_nearest(0))
op("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")(_nearest(0.5))
op("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(_interpolation("linear"))
op("upsample_bicubic2d")(_interpolation("cubic"))


@op("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(g: Context, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    torch._check(x.shape[0] == grid.shape[0])
    options = {"mode": ("linear", "nearest", "cubic")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    y = g.GridSample(x, grid, align_corners=align_corners, **options)
    return g.tensor(y, [*x.shape[:2], *grid.shape[1:-1]], x.dtype)


@op("torchvision::roi_pool")
def roi_pool(g: Context, x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    sizes = [boxes.shape[0], x.shape[1], rows, columns]
    y = g.MaxRoiPool(x, boxes, pooled_shape=[rows, columns], spatial_scale=float(scale))
    return g.tensor(y, sizes, x.dtype), torch.zeros(sizes, dtype=torch.int32)  # The second is only for gradients.
