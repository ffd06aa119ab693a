"""Seeded random attributes for the ops that have the most of them."""

import random

from .case import both, f32, tensor


def _image(r, spatial):
    layout = r.choice([f"NC{'DHW'[-spatial:]}", f"N{'DHW'[-spatial:]}C"])
    sizes = [r.choice([name, name, r.randint(5, 9)]) for name in "dhw"[-spatial:]]
    return f32("n", *([*sizes, 4] if layout.endswith("C") else [4, *sizes])), layout


def _ints(r, count, low, high):
    return [r.randint(low, high) for _ in range(count)]


def _padding(r, spatial, most):
    return r.choice(
        ["SAME", "VALID", _ints(r, spatial, 0, most), _ints(r, spatial, 0, most), _ints(r, 2 * spatial, 0, most)]
    )


def pooling(r):
    spatial = r.choice([2, 2, 3])
    (x, layout), kernel, kind = (
        _image(r, spatial),
        _ints(r, spatial, 2, 4),
        r.choice(["max", "avg", "avg", "index", "adaptive"]),
    )
    padding = _padding(r, spatial, min(kernel) - 1)
    window = f"{kernel}, {_ints(r, spatial, 1, 3)}"
    if kind == "adaptive":
        return f"F.adaptive_{r.choice(['avg', 'max'])}_pool{spatial}d(x, {_ints(r, spatial, 1, 9)})", x
    if kind == "index":
        return f"F.max_pool{spatial}d(x, {window}, {_ints(r, spatial, 0, 1)}, True, {r.random() < 0.3})", f32(
            "n", 2, *"dhw"[-spatial:]
        )
    options = f"ceil_mode={padding != 'VALID' and r.random() < 0.5}" + f", exclusive={r.random() < 0.5}" * (
        kind == "avg"
    )
    return f"F.{kind}_pool{spatial}d(x, {window}, {padding!r}, {options}, data_format={layout!r})", x


def convolution(r):
    spatial, groups = r.choice([2, 2, 3]), r.choice([1, 2, 4])
    (x, layout), kernel, strides = _image(r, spatial), _ints(r, spatial, 1, 3), _ints(r, spatial, 1, 4)
    options = f"stride={strides}, groups={groups}, data_format={layout!r}"
    options += f", dilation={[1] * (spatial - 2) + _ints(r, 2, 1, 2)}"
    if r.random() < 0.5:
        return (
            f"F.conv{spatial}d(x, weight(8, {4 // groups}, *{kernel}), padding={_padding(r, spatial, 3)!r}, {options})",
            x,
        )
    options += f", output_padding={[r.randrange(stride) for stride in strides]}" * (r.random() < 0.5)
    return f"F.conv{spatial}d_transpose(x, weight(4, 2, *{kernel}), padding={_padding(r, spatial, 1)!r}, {options})", x


def interpolation(r):
    mode, spatial = r.choice(
        [
            ("nearest", 2),
            ("nearest", 3),
            ("linear", 1),
            ("bilinear", 2),
            ("bilinear", 2),
            ("bicubic", 2),
            ("trilinear", 3),
        ]
    )
    x, layout = _image(r, spatial)
    factors = [r.choice([0.3, 0.5, 1.0, 1.05, 1.3, 2.0, 2.0, 2.5, 3.0, 7.0]) for _ in range(spatial)]
    sizes = [r.choice([1, 2, 7, 14, r.randint(3, 47)]) for _ in range(spatial)]
    size = r.choice(
        [
            f"size={sizes}",
            f"scale_factor={factors}",
            f"scale_factor={factors[0]}",
            f"size=P.to_tensor({sizes}, 'int32')",
        ]
    )
    corners = mode != "nearest" and r.random() < 0.4
    options = f"align_corners={corners}, align_mode={r.randint(0, 1)}, data_format={layout!r}"
    return f"F.interpolate(x, {size}, mode={mode!r}, {options})", x


def padding(r):
    spatial = r.choice([2, 3])
    (x, layout), mode = _image(r, spatial), r.choice(["constant", "reflect", "replicate", "circular"])
    return f"F.pad(x, {_ints(r, 2 * spatial, 0, 3 if mode == 'reflect' else 9)}, {mode!r}, 1.5, {layout!r})", x


def slicing(r):
    def index():
        # Paddle 2 fails on most empty slices, and reads out of bounds on the rest.
        bounds = [r.choice([None, r.randint(-5, 4), r.randint(-14, 14)]) for _ in range(2)]
        cut = slice(*bounds, r.choice([None, None, 2, 3, -1, -2]))
        return r.choice([r.randint(-4, 3), cut, cut, cut]) if range(5)[cut] and range(13)[cut] else index()

    key = [index() for _ in range(r.randint(1, 3))]
    if r.random() < 0.2:
        key.insert(r.randrange(len(key)), None)
    forms = ["x[{0}]", "x[{0}]", "put(x + 0, {0}, 9.0)", "put(x + 0, {0}, x[{0}] * 2)"]
    return r.choice(forms).format(tuple(key)), f32("m", 6, "w")


def broadcasting(r):
    shape, dtype = ["n", 3, "w", 2][: r.randint(0, 4)], r.choice(["float32", "float64", "int32", "int64"])
    x, y = (
        [r.choice([size, size, 1]) for size in shape[r.randint(0, len(shape)) * cut :]] for cut in r.sample([0, 1], 2)
    )
    name = r.choice(
        [
            "add",
            "subtract",
            "multiply",
            "divide",
            "maximum",
            "minimum",
            "remainder",
            "floor_divide",
            "less_than",
            "equal",
        ]
    )
    return f"P.{name}(x, y)", tensor(dtype, *x, low=-9, high=9), tensor(dtype, *y, low=1, high=5)


FAMILIES = (pooling, convolution, interpolation, padding, slicing, broadcasting)


def cases(family, seeds):
    return [both(*family(random.Random(seed)), static=seed % 4 == 0) for seed in seeds]
