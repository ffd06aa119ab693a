"""Seeded single layers with random attributes, types and sizes: `case = random_layer(seed)`.

The random graphs vary how ops are joined; these vary each op's own options. Some are invalid, which the oracle tells.
"""

import random

import numpy as np
from op_cases_base import Case, Dim, f, ints, uniform

INTEGERS = (np.int8, np.uint8, np.int32, np.int64)


def sizes(r, rank, low=1, high=9):
    """Each is fixed, or dynamic with two sizes."""
    drawn = [(r.randint(low, high), r.randint(low, high)) for _ in range(rank)]
    return [Dim(f"d{r.getrandbits(30)}", pair) if r.random() < 0.4 else pair[0] for pair in drawn]


def window(r, rank):
    def each(*choices):
        return [r.choice(choices) for _ in range(rank)]

    kernel = each(1, 2, 3, 3, 4)
    options = {"kernel_shape": kernel, "strides": each(1, 1, 2, 3)}
    if r.random() < 0.25:
        return options | {"auto_pad": r.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return options | {"dilations": each(1, 1, 1, 2), "pads": [r.randrange(k) * (r.random() < 0.7) for k in kernel * 2]}


def convolution(r):
    rank, group, each, outputs = (
        r.choice([1, 2, 2, 2, 3]),
        r.choice([1, 1, 2, 5]),
        r.choice([1, 3, 16]),
        r.randint(1, 3),
    )
    op, options = r.choice(["Conv", "ConvTranspose"]), window(r, rank) | {"group": group}
    shape = (group * outputs, each) if op == "Conv" else (group * each, outputs)
    if op == "ConvTranspose" and "pads" in options:
        options["output_padding"] = [r.randrange(stride) for stride in options["strides"]]
    x = f(*sizes(r, 1, 1, 2), group * each, *sizes(r, rank, 3, 12 - 2 * rank))
    return lambda g, x: g.node(op, x, g.w(*shape, *options["kernel_shape"]), g.w(group * outputs), **options), x


def pooling(r):
    op, rank = r.choice(["MaxPool", "AveragePool"]), r.choice([1, 2, 2, 3])
    options = window(r, rank) | ({"count_include_pad": r.randint(0, 1)} if op == "AveragePool" else {})
    options |= {"ceil_mode": r.randint(0, 1)} if "pads" in options else {}
    return lambda g, x: g.node(op, x, **options), f(2, 3, *sizes(r, rank, 7, 12), mean=-1)


def resizing(r):
    mode = r.choice(["nearest", "nearest", "linear", "cubic"])
    mappings = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    options = {"mode": mode, "coordinate_transformation_mode": r.choice(mappings)}
    options["nearest_mode"] = r.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    options["exclude_outside"] = r.randint(0, mode == "cubic")
    scales = np.float32([1, 1, *(r.choice([0.5, 0.6, 1, 1.5, 2, 2, 3, 4]) for _ in "hw")])
    given = [scales] if r.random() < 0.5 else [None, [1, 2, r.randint(1, 14), r.randint(1, 14)]]
    return lambda g, x: g.Resize(x, None, *given, **options), f(1, 2, *sizes(r, 2, 2, 12))


def sampling(r):
    options = {"mode": r.choice(["linear", "nearest", "cubic"]), "align_corners": r.randint(0, 1)}
    options["padding_mode"] = r.choice(["zeros", "border", "reflection"])
    x, grid = f(2, 2, *sizes(r, 2, 2)), uniform(-2.5, 2.5, 2, *sizes(r, 2), 2)
    return lambda g, x, grid: g.GridSample(x, grid, **options), x, grid


def slicing(r):
    axes, bounds = r.sample(range(3), r.randint(1, 3)), [*range(-9, 10), -(2**63), -1000, 1000]
    parts = [[r.choice(choices) for _ in axes] for choices in (bounds, bounds, [1, 1, 2, 3, -1, -2])]
    return lambda g, x: g.Slice(x, parts[0], parts[1], [a - 3 for a in axes], parts[2]), f(*sizes(r, 3))


def padding(r):
    mode = r.choice(["constant", "edge", "reflect", "wrap"])
    pads = [r.randint(-2 * (mode == "constant"), 3) for _ in range(6)]
    return lambda g, x: g.Pad(x, pads, 1.5, mode=mode), f(*sizes(r, 3, 5))


def reduction(r):
    op = "Reduce" + r.choice(["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"])
    shape = [*sizes(r, 2, 1, 4), *sizes(r, 1, 1, 1 if op == "ReduceProd" else 700)]
    r.shuffle(shape)
    whole = op != "ReduceLogSumExp" and r.random() < 0.3
    axes, keep = np.int64(r.sample(range(-3, 0), r.randint(0, 3))), r.randint(0, 1)
    x = ints(-3, 4, *shape, dtype=r.choice(INTEGERS[2:])) if whole else f(*shape, mean=0.5)
    return lambda g, x: g.node(op, x, axes, keepdims=keep), x


def along_rows(r):
    shape, axis, flag = [*sizes(r, 2, 1, 3), *sizes(r, 1, 1, 600)], r.randrange(-3, 3), r.randint(0, 1)
    r.shuffle(shape)
    write = r.choice(
        [
            lambda g, x: g.each("Softmax LogSoftmax Hardmax LpNormalization", x, axis=axis),
            lambda g, x: g.each("ArgMax ArgMin", g.Round(x), axis=axis, select_last_index=flag, keepdims=1 - flag),
            lambda g, x: [g.CumSum(x, axis, exclusive=flag, reverse=way) for way in (0, 1)],
            lambda g, x: g.TopK(g.Round(x), [1], axis=axis, largest=flag, outputs=2),
        ]
    )
    return write, f(*shape, std=3)


def product(r):
    (rows, columns), (depth,), batch = sizes(r, 2, 1, 40), sizes(r, 1, 1, 70), sizes(r, 2, 1, 3)
    left, right = ([r.choice([size, 1]) for size in batch][r.randint(0, 2) :] for _ in "ab")
    left = [*left, rows, depth] if r.random() < 0.8 else [depth]
    right = [*right, depth, columns] if r.random() < 0.8 else [depth]
    return lambda g, a, b: g.MatMul(a, b), f(*left, mean=0.3), f(*right, mean=0.3)


def integers(r):
    dtype, shape = r.choice(INTEGERS), sizes(r, 2)
    low, high = int(np.iinfo(dtype).min) + 1, int(np.iinfo(dtype).max)
    high = r.choice([high, min(high, 2**25), 9])
    divisor = np.array(r.choice([1, 2, 7, -3 if low < 0 else 3, 100]), dtype)
    to = r.choice([1, 2, 3, 6, 7, 9])

    def write(g, a, b):
        mixed = g.node(op, a, b)
        return [g.Div(mixed, divisor), g.Mod(mixed, divisor, fmod=fmod), g.Less(mixed, a), g.Cast(mixed, to=to)]

    op, fmod = r.choice(["Add", "Sub", "Mul", "Max", "BitwiseXor"]), r.randint(0, dtype is not np.int64)
    return write, *(ints(max(low, -high), high, *own, dtype=dtype) for own in (shape, shape[1:]))


def recurrence(r):
    (op, gates), units, width = r.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)]), r.randint(1, 20), r.randint(1, 5)
    direction = r.choice(["forward", "reverse", "bidirectional"])
    ways, options = 1 + (direction == "bidirectional"), {"linear_before_reset": r.randint(0, 1)} if op == "GRU" else {}

    def write(g, x):
        weights = (g.w(ways, gates * units, n) * 3 for n in (width, units))
        bias = g.w(ways, 2 * gates * units)
        return g.node(op, x, *weights, bias, hidden_size=units, direction=direction, outputs=2, **options)

    return write, f(*sizes(r, 2, 1, 3), width)


KINDS = [convolution, convolution, pooling, pooling, resizing, resizing, sampling, slicing, padding, reduction]
KINDS += [along_rows, product, integers, recurrence]


def random_layer(seed):
    kind = KINDS[seed % len(KINDS)]
    return Case(f"{kind.__name__} {seed}", *kind(random.Random(seed)))
