"""Ops that move elements without reading them."""

from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from graphferry.graph.shorthand import END
from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import axes_of, op
from graphferry.readers.torch.sizes import Asker, plain


@op("view.default reshape _unsafe_view _reshape_alias")
def reshape(g: Context, x: Tensor, sizes: Any) -> Value:
    try:
        known = [plain(size) for size in g.out.shape]
    except (ValueError, RuntimeError):
        # A real kernel may lay its result out in another order than ours, and one that allows the view.
        flat = g.recorder.blank([x.numel()], x.dtype)
        with g.recorder.sizes.asked_by(Asker.KERNEL, [x]):
            known = [plain(size) for size in g.recorder.unrecorded(torch.ops.aten.view.default, flat, sizes).shape]
        g.out = g.recorder.fakes.make(known, x.dtype, base=x)
    # The program's own -1 makes the node fail where PyTorch would.
    open_ended = any(isinstance(size, int) and size == -1 for size in sizes)
    if open_ended and not all(isinstance(size, int) for size in known):
        return g.Reshape(x, sizes)
    return g.reshape(x, known if open_ended else sizes)


@op("flatten unflatten view_as reshape_as")
def reshape_to_result(g: Context, x: Tensor) -> Value:
    return g.reshape(x, g.out.shape)


@op("unsqueeze")
def unsqueeze(g: Context, x: Tensor, axis: int) -> Value:
    return g.Unsqueeze(x, [axis])


@op("squeeze")
def squeeze(g: Context, x: Tensor, axes: Any = None) -> Tensor:
    for axis in reversed([] if axes == [] else axes_of(x, axes)):
        x = x.select(axis, 0) if g.recorder.sizes.is_one(x.shape[axis]) else x
    return torch.ops.aten.alias(x)


@op("select")
def select(g: Context, x: Tensor, axis: int, index: Any) -> Value:
    if isinstance(size := plain(x.shape[axis]), int) and size == 1:
        return g.Squeeze(x, [axis])
    return g.Gather(x, index, axis=axis)


@op("permute")
def permute(g: Context, x: Tensor, order: list[int]) -> Value:
    return g.Transpose(x, perm=[axis % x.ndim for axis in order]) if x.ndim > 1 else g.value(x)


@op("transpose t")
def transpose(g: Context, x: Tensor, a: int = 0, b: int = -1) -> Value:
    order = list(range(x.ndim or 1))
    order[a], order[b] = order[b], order[a]
    return permute(g, x, order)


@op("expand")
def expand(g: Context, x: Tensor, sizes: Any) -> Value:
    return g.Expand(x, [1 if isinstance(size, int) and size == -1 else size for size in sizes])


@op("repeat")
def repeat(g: Context, x: Tensor, counts: Any) -> Value:
    extra = list(range(len(counts) - x.ndim))
    return g.Tile(g.Unsqueeze(x, extra) if extra else x, counts) if counts else g.value(x)


@op("slice")
def slice_(g: Context, x: Tensor, axis: int, start: Any, end: Any, step: Any) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    if all(isinstance(n, int) for n in (start, end, step)) and (start, end, step) == (0, END, 1):
        return _part(g, x, axis, x.shape[axis], 1, g.value(x))
    sizes, length = g.recorder.sizes, x.shape[axis]

    def place(index: Any) -> Any:
        if isinstance(index, int) and index >= END:
            return length
        if not (sizes.follows_from_sizes(index) or sizes.settled(index >= 0) is not None):
            return None
        with sizes.asked_by(Asker.PROGRAM):
            negative = not sizes.settled(index >= 0) and bool(index < 0)
        return sizes.most(length + index, 0) if negative else sizes.least(index, length)

    first, last = place(start), place(end)
    count = sizes.unknown() if first is None or last is None else sizes.most((last - first + step - 1) // step, 0)
    return _part(g, x, axis, count, step, g.Slice(x, [start], [end], [axis], [step]))


def _part(g: Context, x: Tensor, axis: int, count: Any, step: Any, value: Value) -> Value:
    """Describes the result, which PyTorch would do only for the example's side of each limit."""
    sizes, strides = list(x.shape), list(x.stride())
    sizes[axis], strides[axis] = count, strides[axis] * step
    g.out = g.recorder.fakes.make(sizes, x.dtype, strides, base=x)
    return value


@op("narrow.default")
def narrow(g: Context, x: Tensor, axis: int, start: Any, length: Any) -> Value:
    if not g.recorder.sizes.settled(start >= 0):
        start = start + x.shape[axis] * torch.sym_min(torch.sym_max(-start, 0), 1)
    return _part(g, x, axis, length, 1, g.Slice(x, [start], [start + length], [axis]))


@op("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(g: Context, x: Tensor, sizes: Any, axis: int) -> Any:
    return g.Split(x, sizes, axis=axis, outputs=len(sizes)) if len(sizes) > 1 else g.value(x)


@op("split.Tensor unsafe_split")
def split(g: Context, x: Tensor, size: Any, axis: int) -> Any:
    with g.recorder.sizes.asked_by(Asker.PROGRAM):
        length = x.shape[axis]
        count = max(int((length + size - 1) // size), 1) if not isinstance(size, int) or size else 1
    return x.split_with_sizes([size] * (count - 1) + [length - size * (count - 1)], axis)


@op("chunk unsafe_chunk")
def chunk(g: Context, x: Tensor, count: int, axis: int) -> Any:
    if isinstance(length := plain(x.shape[axis]), int) and length == 0:
        return x.split_with_sizes([0] * count, axis)
    return split(g, x, (length + count - 1) // count, axis)


@op("unbind")
def unbind(g: Context, x: Tensor, axis: int) -> list[Tensor]:
    return [x.select(axis, index) for index in range(int(x.shape[axis]))]


@op("cat")
def cat(g: Context, parts: list[Tensor], axis: int) -> Value:
    parts = [x for x in parts if x.ndim == g.out.ndim]  # An empty vector goes with tensors of any rank.
    return g.Concat(*g.promoted(*parts), axis=axis if -g.out.ndim <= axis < g.out.ndim else 0)


@op("stack")
def stack(g: Context, parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat([x.unsqueeze(axis) for x in parts], axis)


@op("flip")
def flip(g: Context, x: Tensor, axes: list[int]) -> Value:
    count = len(axes)
    return g.Slice(x, [-1] * count, [-END] * count, axes, [-1] * count) if count and x.ndim else g.value(x)


@op("roll")
def roll(g: Context, x: Tensor, shifts: Any, axes: list[int]) -> Tensor:
    if not axes:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % torch.sym_max(x.shape[axis], 1)
        x = g.tensor(
            g.Concat(g.Slice(x, [cut], [END], [axis]), g.Slice(x, [0], [cut], [axis]), axis=axis), x.shape, x.dtype
        )
    return x


def _padded(g: Context, x: Tensor, amounts: Any, mode: str, fill: Any = None) -> Value:
    amounts = [*amounts, *[0] * (2 * x.ndim - len(amounts))]
    pads = [*amounts[-2::-2], *amounts[::-2]]
    if all(g.recorder.sizes.settled(amount >= 0) for amount in pads):
        return g.Pad(x, pads, g.value(fill, x.dtype), mode=mode) if x.ndim else g.value(x)
    # PyTorch pads first, and then cuts off what is negative.
    padded = g.Pad(x, [torch.sym_max(amount, 0) for amount in pads], g.value(fill, x.dtype), mode=mode)
    starts = [torch.sym_max(-amount, 0) for amount in pads[: x.ndim]]
    return g.Slice(padded, starts, [start + size for start, size in zip(starts, g.out.shape, strict=True)])


@op("constant_pad_nd")
def constant_pad(g: Context, x: Tensor, amounts: Any, fill: Any) -> Value:
    return _padded(g, x, amounts, "constant", fill)


@op("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(g: Context, x: Tensor, amounts: Any) -> Value:
    return _padded(g, x, amounts, "reflect")


@op("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(g: Context, x: Tensor, amounts: Any) -> Value:
    return _padded(g, x, amounts, "edge")


@op("tril")
def tril(g: Context, x: Tensor, diagonal: Any) -> Value:
    return _triangle(g, x, diagonal, upper=0)


@op("triu")
def triu(g: Context, x: Tensor, diagonal: Any) -> Value:
    return _triangle(g, x, diagonal, upper=1)


def _triangle(g: Context, x: Tensor, diagonal: Any, upper: int) -> Value:
    short = x.dtype in (torch.int8, torch.uint8, torch.int16)
    return g.Trilu(g.value(x, torch.int32 if short else None), diagonal, upper=upper)


@op("pixel_shuffle")
def pixel_shuffle(g: Context, x: Tensor, factor: int) -> Any:
    return g.DepthToSpace(x, blocksize=factor, mode="CRD") if x.ndim == 4 and x.is_floating_point() else NotImplemented


@op("unfold")
def unfold(g: Context, x: Tensor, axis: int, size: Any, step: Any) -> Value:
    if not x.ndim:
        return g.Expand(x, g.out.shape)
    axis %= x.ndim
    places = torch.arange(g.out.shape[axis])[:, None] * step + torch.arange(size)
    order = [*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1]
    return g.Transpose(g.Gather(x, places, axis=axis), perm=order)


@op("diagonal")
def diagonal(g: Context, x: Tensor, offset: int, rows: int, columns: int) -> Value:
    places, last = torch.arange(g.out.shape[-1]), x.movedim((rows, columns), (-2, -1))
    return g.value(last[..., places + max(-offset, 0), places + max(offset, 0)])


@op("prims::broadcast_in_dim")
def broadcast_in_dim(g: Context, x: Tensor, sizes: Any, axes: list[int]) -> Tensor:
    for axis in sorted(set(range(len(sizes))) - set(axes)):
        x = x.unsqueeze(axis)
    return x.expand(sizes)
