"""Ops that read or write at places that a tensor names."""

from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from graphferry.graph.shorthand import END
from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import op
from graphferry.readers.torch.sizes import plain

_REDUCTIONS = {"add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


@op("embedding")
def embedding(g: Context, table: Tensor, index: Tensor) -> Value:
    return g.Gather(table, index)


@op("embedding_bag")
def embedding_bag(
    g: Context, table: Tensor, index: Tensor, offsets: Tensor, _: bool, mode: int, __: bool, weights: Any, *rest: Any
) -> Any:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum. The later results are only for gradients."""
    has_end, padding = (*rest, None)[:2]
    count, index = offsets.shape[0] - has_end, index.long()
    marks = torch.zeros(index.shape[0] + 1, dtype=torch.int64).index_add(0, offsets, torch.ones_like(offsets).long())
    bags = marks.cumsum(0)[:-1] - 1
    bags = bags if padding is None else bags.masked_fill(index == padding % table.shape[0], count)  # a spare bag
    rows = table[index] if weights is None else table[index] * weights[:, None]
    y, kind = table.new_zeros(count + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    y = y.scatter_reduce(0, bags[:, None].expand_as(rows), rows, kind, include_self=False)
    return y.narrow(0, 0, count), bags, bags.clone(), bags.clone()


@op("searchsorted.Tensor")
def search_sorted(g: Context, ordered: Tensor, x: Tensor, *, right: bool, side: Any) -> Tensor:
    ordered = ordered if ordered.ndim == 1 else ordered[..., None, :]  # A count doesn't need them in order.
    later = ordered > x[..., None] if right or side == "right" else ordered >= x[..., None]
    return (~later).sum(-1).to(g.out.dtype)


@op("bucketize.Tensor")
def bucketize(g: Context, x: Tensor, edges: Tensor, *, right: bool) -> Tensor:
    return search_sorted(g, edges, x, right=right, side=None)


@op("index_select")
def index_select(g: Context, x: Tensor, axis: int, index: Tensor) -> Value:
    return g.Gather(x, torch.atleast_1d(index), axis=axis) if x.ndim else g.value(x)


@op("gather")
def gather(g: Context, x: Tensor, axis: int, index: Tensor) -> Any:
    if _is_empty(index):
        return g.zeros()
    found = g.GatherElements(*torch.atleast_1d(x, index), axis=axis)
    return found if index.ndim else g.reshape(found, [])


def _is_empty(x: Tensor) -> bool:
    return isinstance(count := plain(x.numel()), int) and count == 0


@op("scatter")
def scatter(g: Context, x: Tensor, axis: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Value:
    if _is_empty(index):
        return g.value(x)
    target, index = torch.atleast_1d(x, index)
    if isinstance(source, Tensor) and source.ndim:
        updates = g.Slice(source, [0] * index.ndim, index.shape)
    else:
        updates = g.Expand(g.value(source, x.dtype), index.shape)
    result = g.ScatterElements(target, index, updates, axis=axis, reduction=_REDUCTIONS.get(reduce or ""))
    return result if x.ndim else g.reshape(result, [])


@op("scatter_add")
def scatter_add(g: Context, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Value:
    return scatter(g, x, axis, index, source, reduce="add")


@op("scatter_reduce")
def scatter_reduce(
    g: Context, x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Any:
    if not include_self:
        # Any one of the values that reach a place is a neutral start for their maximum or minimum.
        x = x.scatter(axis, index, source if reduce in ("amax", "amin") else int(reduce == "prod"))
    if reduce != "mean":
        return scatter(g, x, axis, index, source, reduce=reduce)
    counts = torch.full_like(x, include_self).scatter_add(axis, index, torch.ones_like(source)).clamp_min(1)
    return x.scatter_add(axis, index, source).div(counts, rounding_mode=None if x.is_floating_point() else "floor")


@op("nonzero")
def nonzero(g: Context, x: Tensor) -> Value:
    places = g.Transpose(g.NonZero(g.value(torch.atleast_1d(x), torch.bool)), perm=[1, 0])
    return places if x.ndim else g.Slice(places, [0], [0], [1])


@op("masked_select")
def masked_select(g: Context, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@op("masked_scatter")
def masked_scatter(g: Context, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) * mask.flatten()).view(mask.shape)
    return torch.where(mask, torch.cat([source.new_zeros(1), source.flatten()])[places], x)


def _by_axis(indices: list[Any]) -> dict[int, Tensor]:
    """The integer index of each axis that has one."""
    expanded: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        expanded += index.nonzero().unbind(1) if is_mask else [index]
    return {axis: index.long() for axis, index in enumerate(expanded) if index is not None}


def _places(x: Tensor, indices: dict[int, Tensor]) -> tuple[list[int], Tensor, int]:
    """An order of axes with the indexed ones first, the coordinates, and the axis at which PyTorch puts them."""
    axes = list(indices)
    order = axes + [axis for axis in range(x.ndim) if axis not in indices]
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    return order, torch.stack(torch.broadcast_tensors(*indices.values()), -1), axes[0] if adjacent else 0


@op("index.Tensor _unsafe_index")
def index(g: Context, x: Tensor, given: list[Any]) -> Tensor:
    indices = _by_axis(given)
    if len(indices) == 1:
        [(axis, places)] = indices.items()
        return g.tensor(g.Gather(x, places, axis=axis), [*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]], x.dtype)
    order, places, at = _places(x, indices)
    moved, count = x.permute(order), places.ndim - 1
    found = g.tensor(g.GatherND(moved, places), [*places.shape[:-1], *moved.shape[len(indices) :]], x.dtype)
    return found.movedim(list(range(count)), list(range(at, at + count)))


@op("index_put _unsafe_index_put")
def index_put(g: Context, x: Tensor, given: list[Any], values: Tensor, accumulate: bool) -> Any:
    *skipped, mask = given
    single = isinstance(count := plain(values.numel()), int) and count == 1
    if single and not accumulate and all(i is None for i in skipped) and mask is not None and mask.dtype == torch.bool:
        mask = mask[(..., *[None] * (x.ndim - len(skipped) - mask.ndim))]
        return torch.where(mask, values.reshape([]).to(x.dtype), x)
    order, places, at = _places(x, indices := _by_axis(given))
    moved, count = x.permute(order), places.ndim - 1
    rest = moved.shape[len(indices) :]
    sizes = [*rest[:at], *places.shape[:-1], *rest[at:]]
    values = values.reshape(values.shape[max(values.ndim - len(sizes), 0) :])
    updates = g.tensor(g.Expand(g.value(values, x.dtype), sizes), sizes, x.dtype)
    updates = updates.movedim(list(range(at, at + count)), list(range(count)))
    result = g.ScatterND(moved, places, updates, reduction="add" if accumulate else None)
    return g.Transpose(result, perm=[order.index(axis) for axis in range(x.ndim)])


@op("slice_scatter")
def slice_scatter(g: Context, x: Tensor, source: Tensor, axis: int, start: Any, end: Any, step: Any) -> Any:
    start, end = 0 if start is None else start, END if end is None else end
    if not g.recorder.sizes.settled(step == 1):
        places = torch.ops.aten.slice(torch.arange(x.shape[axis]), 0, start, end, step)
        return x.index_copy(axis, places, source.to(x.dtype))
    head = torch.ops.aten.slice(x, axis, 0, start)
    tail = g.Slice(x, [head.shape[axis] + source.shape[axis]], [END], [axis])
    parts = [] if g.recorder.sizes.settled(head.shape[axis] == 0) else [head]
    return g.Concat(
        *parts, g.value(source, x.dtype), *([] if isinstance(end, int) and end == END else [tail]), axis=axis
    )


@op("select_scatter")
def select_scatter(g: Context, x: Tensor, source: Tensor, axis: int, place: Any) -> Value:
    place = place if g.recorder.sizes.settled(place >= 0) else place % x.shape[axis]
    return slice_scatter(g, x, source.unsqueeze(axis), axis, place, place + 1, 1)


@op("one_hot")
def one_hot(g: Context, x: Tensor, classes: Any) -> Tensor:
    if isinstance(classes, int) and classes == -1:
        classes = torch.sym_max(x.max().item() + 1, 0)
    return (x[..., None] == torch.arange(classes)).long()


@op("repeat_interleave.Tensor")
def repeat_interleave(g: Context, counts: Tensor) -> Value:
    ends = counts.cumsum(0)
    total = torch.sym_max(counts.sum().item(), 0)
    starts = torch.zeros(total + 1, dtype=torch.int64).scatter_add(0, ends, torch.ones_like(ends))
    return g.Slice(starts.cumsum(0), [0], [-1])
