"""Resize and GridSample: reading a tensor at computed coordinates, in float32 as ONNX Runtime does."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.movement import axis_of
from graphferry.backends.cuda.ops.registry import LIMITS, floats_only, op
from graphferry.backends.cuda.symbolic import scalars
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, FLOAT64, INT32, INT64, Scalar, call, masked, where
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor
from graphferry.registry import Decline

# An index along one axis, its weight (None for 1), and the conditions on which it counts.
Tap = tuple[Int, Scalar | None, Sequence[Scalar]]


def _float(size: Int) -> Scalar:
    return scalars.index(size, FLOAT32)


def _clamped(position: Scalar, size: Int) -> Scalar:
    return where(position > 0, call("min", position, _float(size - 1)), 0)  # NaN gives 0


def _spot(position: Scalar, size: Int) -> Int:
    return scalars.as_index(_clamped(position, size).to(INT32), size)


def _interpolated(x: Tensor, taps: Sequence[Sequence[Tap]]) -> Scalar:
    terms = []
    for corner in itertools.product(*taps):
        value = masked(x.at(tuple(spot for spot, _, _ in corner)), [test for *_, tests in corner for test in tests])
        terms.append(functools.reduce(Scalar.__mul__, (w for _, w, _ in corner if w is not None), value))
    return functools.reduce(Scalar.__add__, terms).to(x.dtype)


def _neighbours(position: Scalar, cubic: float | None) -> list[tuple[Scalar, Scalar]]:
    """The whole positions round a coordinate, with their linear or cubic weights."""
    base = call("floor", position)
    t = position - base
    if cubic is None:
        return [(base, 1 - t), (base + 1, t)]
    near = [(d * (cubic + 2) - (cubic + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((d * cubic - 5 * cubic) * d + 8 * cubic) * d - 4 * cubic for d in (t + 1, 2 - t)]
    return [(base - 1, far[0]), (base, near[0]), (base + 1, near[1]), (base + 2, far[1])]


def _coordinate(mode: str, output: Int, scale: Scalar, size: Int, resized: Int) -> Scalar:
    o, length, target = _float(output), _float(size), _float(resized)
    centred = (o + 0.5) / scale - 0.5
    # ONNX Runtime sums this one in float64, which decides the ties of a nearest resize.
    offset = length / 2 * (1 - target / (scale * length))
    symmetric = offset.to(FLOAT64) + (o.to(FLOAT64) + 0.5) / scale.to(FLOAT64) - 0.5
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": symmetric.to(FLOAT32),
        "pytorch_half_pixel": where(target > 1, centred, 0),
        "align_corners": where(target > 1, o * (length - 1) / (target - 1), 0),
        "asymmetric": o / scale,
        "tf_half_pixel_for_nn": (o + 0.5) / scale,
    }[mode]


_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "round_prefer_floor": lambda x: call("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: call("floor", x + 0.5),
    "floor": lambda x: call("floor", x),
    "ceil": lambda x: call("ceil", x),
}


@op("Resize", sizes=(2, 3))
def resize(
    lower: Lowering,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    axes: Sequence[int] = (),
    antialias: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    chosen, transform = [axis_of(axis, x.rank) for axis in axes] or range(x.rank), coordinate_transformation_mode
    shape, factors = list(x.shape), {}
    given = sizes if sizes is not None and sizes.size != 0 else scales
    assert given is not None
    lower.require(given.shape, [len(chosen)], "the counts of sizes and of axes")
    for n, axis in enumerate(chosen):
        value, size = given.at((n,)), x.shape[axis]
        (shape[axis],) = lower.shape([lower.sizes.on_host(value) if given is sizes else _scaled(lower, size, value)])
        if (
            value.number == 1
            if given is scales
            else shape[axis] == size or (axis < 2 and lower.sizes.equal(shape[axis], size))
        ):
            shape[axis] = size
        else:
            factors[axis] = _float(shape[axis]) / _float(size) if given is sizes else value
    source = lower.plain(x)

    def taps(axis: int, output: Int) -> list[Tap]:
        size = x.shape[axis]
        if axis not in factors:
            return [(output, None, ())]
        repeats = shape[axis] // size
        exact = (
            repeats in (2, 4, 8, 16, 32) and shape[axis] == size * repeats and factors[axis].number in (None, repeats)
        )
        centred = "half_pixel" in transform and transform != "tf_half_pixel_for_nn" and "round" in nearest_mode
        if mode == "nearest" and exact and (centred or (transform, nearest_mode) == ("asymmetric", "floor")):
            return [(output // repeats, None, ())]
        position = _coordinate(transform, output, factors[axis], size, shape[axis])
        if mode == "nearest":
            return [(_spot(_ROUNDINGS[nearest_mode](position), size), None, ())]
        if mode == "linear":
            return [(_spot(spot, size), weight, ()) for spot, weight in _neighbours(_clamped(position, size), None)]
        pairs = _neighbours(position, cubic_coeff_a)
        if exclude_outside:
            pairs = [(spot, where((spot > -1) & (spot < _float(size)), weight, 0)) for spot, weight in pairs]
            total = functools.reduce(Scalar.__add__, (weight for _, weight in pairs))
            pairs = [(spot, weight / total) for spot, weight in pairs]
        return [(_spot(spot, size), weight, ()) for spot, weight in pairs]

    return Tensor(shape, x.dtype, lambda index: _interpolated(source, [taps(*entry) for entry in enumerate(index)]))


def _scaled(lower: Lowering, size: Int, scale: Scalar) -> Int:
    whole = scale.op == "const" and scale.number == math.floor(scale.number)
    return size * int(scale.number) if whole else lower.sizes.on_host((_float(size) * scale).to(INT64))


@LIMITS("Resize")
def _plain_resizes(node: ir.Node) -> None:
    text = node.attributes.get_string
    if node.attributes.get_int("antialias") or text("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Decline("antialiasing and cropping are not supported")
    if text("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Decline("keeping the aspect ratio is not supported")
    if text("mode", "nearest") != "nearest":
        floats_only(node)


@op("GridSample")
def grid_sample(
    lower: Lowering,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    lower.require([x.shape[0], x.rank, x.rank - 2], [grid.shape[0], grid.rank, grid.shape[-1]], "input and grid")
    source, grid = lower.plain(x), lower.widened(lower.plain(grid))

    def reflected(position: Scalar, size: Int) -> Scalar:
        low, span = (0.0, _float(size - 1)) if align_corners else (-0.5, _float(size))
        folded = call("fmod", call("abs", position - low), span * 2)
        return where(span > 0, call("min", folded, span * 2 - folded) + low, 0)

    def taps(unit: Scalar, size: Int) -> list[Tap]:
        position = (unit + 1) / 2 * _float(size - 1) if align_corners else ((unit + 1) * _float(size) - 1) / 2
        pairs: Sequence[tuple[Scalar, Scalar | None]] = (
            [(call("rint", position), None)]
            if mode == "nearest"
            else _neighbours(position, -0.75 if mode == "cubic" else None)
        )
        if padding_mode == "zeros":
            return [(_spot(spot, size), weight, [(spot > -1) & (spot < _float(size))]) for spot, weight in pairs]
        return [(_spot(spot if padding_mode == "border" else reflected(spot, size), size), w, ()) for spot, w in pairs]

    def at(index: Index) -> Scalar:
        units = [grid.at((index[0], *index[2:], n)) for n in reversed(range(x.rank - 2))]
        return _interpolated(source, [[(index[0], None, ())], [(index[1], None, ())], *map(taps, units, x.shape[2:])])

    return Tensor((*x.shape[:2], *grid.shape[1:-1]), x.dtype, at)


LIMITS("GridSample")(floats_only)
