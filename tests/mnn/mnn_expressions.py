"""NHWC graphs made with MNN.expr. Each takes the module and x, which is float32 of shape SHAPE."""

import numpy as np

SHAPE = [2, 6, 8, 4]


def _weights(F, *shape, layout="NCHW"):
    values = np.random.default_rng(shape).normal(size=shape).astype(np.float32)
    return F.const(values, list(shape), getattr(F, layout))


def _ints(F, values):
    return F.const(np.array(values, np.int32), list(np.shape(values)), F.NHWC, F.int)


def _packed(function):
    return lambda F, x: [F.convert(y, F.NHWC) for y in function(F, F.convert(x, F.NC4HW4))]


def _convolutions(F, x):
    return [
        F.conv2d(x, _weights(F, 6, 4, 3, 2), _weights(F, 6), [2, 1], [0, 0], [1, 1], 1, F.SAME),
        F.conv2d(x, _weights(F, 5, 4, 3, 3), _weights(F, 5), [1, 1], [0, 0], [2, 1], 1, F.VALID),
        F.conv2d(x, _weights(F, 4, 1, 3, 3), _weights(F, 4), [2, 2], [0, 0], [1, 1], 4, F.SAME),
        F.conv2d_transpose(x, _weights(F, 4, 3, 3, 3), _weights(F, 3), [2, 2], [0, 0], [1, 1], 1, F.SAME),
    ]


def _pools(F, x):
    windows = [([3, 2], [2, 2], F.SAME), ([3, 3], [1, 2], F.VALID), ([2, 2], [4, 4], F.SAME)]
    return [pool(x, *window) for pool in (F.max_pool, F.avg_pool) for window in windows]


def _sliced(F, x):
    def cut(begin, end, step, *masks):
        return F.strided_slice(x, _ints(F, begin), _ints(F, end), _ints(F, step), *masks)

    return [
        cut([0, 1, 0, 1], [2, -1, 8, 4], [1, 2, 3, 1], 0, 0, 0, 0, 0),
        cut([1, 4, 2], [0, 0, 3], [1, 1, 1], 1, 3, 0, 0, 4),
        cut([0, 1], [0, 3], [1, 1], 0, 0, 1, 0, 0),
        cut([0, 1], [0, 2], [1, 1], 0, 0, 0, 1, 0),
        F.slice(x, _ints(F, [0, 1, 2, 0]), _ints(F, [-1, 3, -1, 2])),
        *F.split(x, [2], 3),
        *F.split(x, [1, -1, 2], 1),
        *F.unstack(x, 0),
    ]


def _one_hot(F, x):
    indices = F.cast(x * F.scalar(2.0), F.int)
    return [F.one_hot(indices, 3, 2.5, -1.0, axis) for axis in (-1, 0, 2)]


def _functions(F, x):
    small = F.tanh(x) * F.scalar(0.99)
    y = F.abs(F.reverse(x, _ints(F, 1))) + F.scalar(0.5)
    unary = [F.erfinv(small), F.erfc(x), F.expm1(x), F.log1p(y), F.rsqrt(y), F.square(x), F.round(x), F.softplus(x)]
    return [*unary, F.elu(x, 0.5), F.selu(x, 1.1, 1.7), F.relu(x, 0.1), F.atan2(x, small - y)]


def _division(F, x):
    whole, y = F.cast(x * F.scalar(9.0), F.int), F.abs(x) + F.scalar(0.5)
    return [op(a, b) for op in (F.floordiv, F.floormod, F.mod) for a, b in ((x, y), (whole, F.scalar(-3)))]


GRAPHS = {
    "convolutions": _packed(_convolutions),
    "pools": _packed(_pools),
    "channels": _packed(
        lambda F, x: [
            F.prelu(x, [0.1, 0.2, -1.0, 2.0]),
            F.scale(x, 4, [1.0, 2.0, 3.0, 4.0], [0.5] * 4),
            F.softmax(x, 1),
        ]
    ),
    "resize": _packed(lambda F, x: [F.resize(x, 1.5, 2.0)]),
    "slices": _sliced,
    "blocks": lambda F, x: [F.space_to_depth(x, 2), F.depth_to_space(x, 2)],
    "one hot": _one_hot,
    "functions": _functions,
    "division": _division,
    "reductions": lambda F, x: [F.reduce_mean(x, [1, 2], True), F.reduce_max(x, [-1]), F.argmax(x, 3), F.softmax(x, 3)],
    "shapes": lambda F, x: [
        F.shape(F.convert(x, F.NC4HW4)),
        F.reshape(x, [2, -1, 4]),
        F.transpose(x, [0, 3, 1, 2]),
        F.convert(x, F.NCHW),
        F.stack([x, -x], 2),
        F.concat([x, x * _weights(F, 4, layout="NHWC")], 3),
    ],
    "pads": lambda F, x: [
        F.pad(x, _ints(F, [[0, 0], [1, 2], [3, 0], [0, 1]]), mode) for mode in (F.CONSTANT, F.REFLECT, F.SYMMETRIC)
    ],
    "indexing": lambda F, x: [
        F.gather(x, _ints(F, [1, 0, 1])),
        F.gather_nd(x, _ints(F, [[1, 2], [0, 5]])),
        F.select(F.greater(x, F.scalar(0.0)), x, F.exp(x)),
        F.scatter_nd(_ints(F, [[3], [0]]), x, _ints(F, [4, *SHAPE[1:]])),
        F.matrix_band_part(x, F.scalar(1), F.scalar(-1)),
        F.matmul(x, x, False, True),
    ],
}


def save(name, path):
    from MNN import expr

    x = expr.placeholder(SHAPE, expr.NHWC)
    x.name = "x"
    outputs = GRAPHS[name](expr, x)
    for index, y in enumerate(outputs):
        y.name = f"y{index}"
    expr.save(outputs, path, False)
