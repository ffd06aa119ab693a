"""Ops that make, copy or convert tensors, and that read a number from one."""

from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import op
from graphferry.readers.torch.sizes import expression
from graphferry.registry import Decline


def _filled(g: Context, fill: Any) -> Value:
    return g.Expand(*g.promoted(fill), g.out.shape)


@op("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def zeros(g: Context) -> Value:
    return _filled(g, 0)


@op("ones ones_like new_ones")
def ones(g: Context) -> Value:
    return _filled(g, 1)


@op("full full_like fill")
def full(g: Context, _: Any, fill: Any) -> Value:
    return _filled(g, fill)


@op("copy")
def copy(g: Context, x: Tensor, source: Tensor) -> Tensor:
    if (extra := source.ndim - x.ndim) > 0:
        source = source.reshape(source.shape[extra:])
    return g.tensor(g.Expand(g.value(source, x.dtype), x.shape), x.shape, x.dtype)


@op("new_full")
def new_full(g: Context, _: Tensor, sizes: Any, fill: Any) -> Value:
    return _filled(g, fill)


@op("scalar_tensor clone _to_copy contiguous alias detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")
def same(g: Context, x: Any) -> Value:
    return g.promoted(x)[0]


@op("arange")
def arange(g: Context, *bounds: Any) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    # The count comes from PyTorch: Range, in floats, may round it differently.
    places = g.Range(0, g.out.shape[0], 1)
    whole = all(isinstance(x, int | torch.SymInt) for x in (start, step)) or not g.out.is_floating_point()
    dtype = torch.int64 if whole else torch.float64 if isinstance(g.out.shape[0], int) else g.out.dtype
    if not (isinstance(step, int) and step == 1):
        places = g.Mul(g.value(places, dtype), g.value(step, dtype))
    return places if isinstance(start, int) and start == 0 else g.Add(g.value(places, dtype), g.value(start, dtype))


@op("range")
def inclusive_range(g: Context, start: Any, end: Any, step: Any = 1, *, dtype: torch.dtype | None = None) -> Tensor:
    """It counts for itself, as asking PyTorch would fix the sizes in the bounds."""
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        if not all(isinstance(x, int | torch.SymInt) for x in (start, end, step)):
            raise Decline("a range of integers needs integer bounds")
        return (start + torch.arange((end - start) // step + 1) * step).to(dtype)
    return (start + torch.arange(torch.sym_int((end - start) / step + 1)).double() * step).to(dtype)


@op("eye")
def eye(g: Context) -> Tensor:
    rows, columns = g.out.shape
    return (torch.arange(rows)[:, None] == torch.arange(columns)).to(g.out.dtype)


@op("linspace")
def linspace(g: Context, start: Any, end: Any, count: Any) -> Any:
    if not g.out.is_floating_point():
        return NotImplemented
    return (start + torch.arange(count).double() * (end - start) / torch.sym_max(count - 1, 1)).to(g.out.dtype)


@op("affine_grid_generator")
def affine_grid(g: Context, theta: Tensor, sizes: Any, align_corners: bool) -> Tensor:
    spatial = sizes[2:]
    grid = theta[..., -1].view(theta.shape[0], *[1] * len(spatial), len(spatial))
    for column, size in enumerate(reversed(spatial)):
        places = (2 * torch.arange(size) + 1 - size) / (torch.sym_max(size - 1, 1) if align_corners else size)
        factors = theta[..., column].view(theta.shape[0], *[1] * len(spatial), len(spatial))
        grid = grid + places.to(theta.dtype).view(size, *[1] * (column + 1)) * factors
    return grid


@op("_local_scalar_dense item")
def item(g: Context, x: Tensor) -> Any:
    if (known := g.recorder.number(x)) is not None:
        return known
    sizes, floating = g.recorder.sizes, x.is_floating_point()
    number = sizes.create_unbacked_symfloat() if floating else sizes.unknown(least=None)
    scalar = g.reshape(x, []) if x.ndim else x
    g.scope.numbers[expression(number)] = g.value(scalar, torch.float64 if floating else torch.int64)
    return number != 0 if x.dtype == torch.bool else number


@op("_assert_async _assert_scalar _assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size _print")
def nothing(g: Context) -> None:
    """Assertions on data are dropped."""


@op("sym_size sym_numel sym_stride sym_storage_offset size stride numel dim is_contiguous sym_is_contiguous")
def description(g: Context) -> Any:
    return g.out


def _noise(g: Context, kind: str = "Uniform") -> Tensor:
    zeros = g.Expand(g.value(0, torch.float32), g.out.shape)
    return g.tensor(g.node(f"Random{kind}Like", zeros), g.out.shape, torch.float32)


@op("rand rand_like")
def rand(g: Context) -> Tensor:
    return _noise(g).to(g.out.dtype)


@op("randn randn_like")
def randn(g: Context) -> Tensor:
    return _noise(g, "Normal").to(g.out.dtype)


@op("uniform")
def uniform(g: Context, _: Tensor, low: float, high: float) -> Tensor:
    return (_noise(g) * (high - low) + low).to(g.out.dtype)


@op("normal_functional")
def normal(g: Context, _: Tensor, mean: float, deviation: float) -> Tensor:
    return (_noise(g, "Normal") * deviation + mean).to(g.out.dtype)


@op("bernoulli")
def bernoulli(g: Context, x: Tensor, chance: Any = None) -> Tensor:
    return (_noise(g) < (x if chance is None else chance)).to(g.out.dtype)


@op("dropout")
def dropout(g: Context, x: Tensor, chance: float, training: bool) -> Tensor:
    if not training or chance == 0:
        return x
    return x * (torch.rand_like(x) >= chance) * (1 / (1 - chance) if chance < 1 else 0)


@op("as_strided")
def as_strided(g: Context, x: Tensor, sizes: Any, strides: Any, offset: Any) -> Value:
    if g.recorder.record(x).parent is not None or not x.is_contiguous():
        raise Decline("it reads the memory behind a view")
    places = torch.scalar_tensor(offset or 0, dtype=torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        places = places[..., None] + torch.arange(size) * stride
    return g.Gather(g.Reshape(x, [-1]), places)
