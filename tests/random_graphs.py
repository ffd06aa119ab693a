"""Seeded random ONNX models, each with inputs of several sizes: `model, feeds = random_graph(seed)`.

They are thick with broadcasts, views, shared values, shape arithmetic and constant affines, and have empty and 0-d
tensors. Every op is continuous, so that rounding can't change a result by much.
"""

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper
from op_cases_base import Writer

RUNS = 3
_MOST_ELEMENTS = 4000


@dataclass(frozen=True)
class Tensor:
    """A float32 value, and its shape in each run: `sizes` is [runs, rank]."""

    name: str
    sizes: np.ndarray

    @property
    def rank(self):
        return self.sizes.shape[1]

    def fixed(self, axis):
        """The size of an axis, if it is the same in every run."""
        return int(self.sizes[0, axis]) if len(set(self.sizes[:, axis])) == 1 else None


def _ints(*values):
    return np.array(values, np.int64)


class _Generator:
    """Each `step_` method adds nodes that read `x`, and returns the name and sizes of the result, or None."""

    def __init__(self, rng):
        self.rng, self.g, self.pool = rng, Writer(rng), []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(-x.rank, x.rank))

    def partner(self, fits):
        return self.pick([y for y in self.pool if fits(y)] or [None])

    def operand(self, x):
        """A constant that broadcasts with `x`: neutral, one number, or one for each place along some axes."""
        if self.rng.random() < 0.5:
            shape = [1] * int(self.rng.integers(0, min(x.rank + 2, 5)))
        else:
            shape = [(x.fixed(axis) or 1) if self.rng.random() < 0.4 else 1 for axis in range(x.rank)]
            shape = shape[self.rng.integers(0, x.rank + 1) :]
        data = self.g.positive(*shape) * self.pick([1, -1])
        return np.asarray(data if self.rng.random() < 0.8 else np.full(shape, self.pick([0, 1])), np.float32)

    def step_unary(self, x):
        op = self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "HardSwish", "Identity", "Dropout"])
        return self.g.node(op, x.name), x.sizes

    def step_cast(self, x):
        wide = self.g.Cast(x.name, to=self.pick([TensorProto.FLOAT, TensorProto.DOUBLE]))
        return self.g.Cast(wide, to=TensorProto.FLOAT), x.sizes

    def step_affine(self, x):
        for _ in range(self.rng.integers(1, 4)):
            c, op = self.operand(x), self.pick(["Add", "Sub", "Mul", "Div"])
            op = "Mul" if op == "Div" and not c.all() else op
            inputs = (c, x.name) if op != "Div" and self.rng.random() < 0.3 else (x.name, c)
            x = Tensor(
                self.g.node(op, *inputs), np.array([np.broadcast_shapes(tuple(s), c.shape) for s in x.sizes], int)
            )
        return x.name, x.sizes

    def step_binary(self, x):
        def joint(y):
            try:
                return [np.broadcast_shapes(tuple(a), tuple(b)) for a, b in zip(x.sizes, y.sizes, strict=True)]
            except ValueError:
                return None

        y = self.partner(joint)
        op = self.pick(["Add", "Sub", "Mul", "Max", "Where", "Expand"])
        if op == "Where":
            return self.g.Where(self.g.Less(x.name, y.name), x.name, y.name), joint(y)
        return self.g.node(op, x.name, self.g.Shape(y.name) if op == "Expand" else y.name), joint(y)

    def step_transpose(self, x):
        if x.rank:
            order = self.rng.permutation(x.rank)
            return self.g.Transpose(x.name, perm=order.tolist()), x.sizes[:, order]

    def step_unsqueeze(self, x):
        axis = int(self.rng.integers(0, x.rank + 1))
        return self.g.Unsqueeze(x.name, _ints(axis - self.pick([0, x.rank + 1]))), np.insert(x.sizes, axis, 1, 1)

    def step_squeeze(self, x):
        if ones := [axis for axis in range(x.rank) if x.fixed(axis) == 1]:
            axis = self.pick(ones)
            return self.g.Squeeze(x.name, _ints(axis)), np.delete(x.sizes, axis, 1)

    def step_flatten(self, x):
        axis = int(self.rng.integers(0, x.rank + 1))
        return self.g.Flatten(x.name, axis=axis), np.stack([x.sizes[:, :axis].prod(1), x.sizes[:, axis:].prod(1)], 1)

    def step_reshape(self, x):
        """To a target computed from the shape: its axes shuffled, and perhaps two of them merged."""
        if x.rank < 2:
            return None
        order = self.rng.permutation(x.rank) if self.rng.random() < 0.5 else np.arange(x.rank)
        shape = self.g.Shape(x.name)
        parts = [self.g.Unsqueeze(self.g.Gather(shape, np.int64(axis)), _ints(0)) for axis in order]
        sizes, at = x.sizes[:, order], int(self.rng.integers(x.rank - 1))
        if self.rng.random() < 0.7:
            parts[at : at + 2] = [self.g.Mul(*parts[at : at + 2])]
            sizes[:, at] *= sizes[:, at + 1]
            sizes = np.delete(sizes, at + 1, 1)
        allowzero = int(not sizes.all() or self.rng.random() < 0.3)
        if not allowzero and self.rng.random() < 0.4:
            parts[self.rng.integers(len(parts))] = _ints(-1)
        return self.g.Reshape(x.name, self.g.Concat(*parts, axis=0), allowzero=allowzero), sizes

    def step_reshape_like(self, x):
        y = self.partner(lambda y: np.array_equal(y.sizes.prod(1), x.sizes.prod(1)))
        return self.g.Reshape(x.name, self.g.Shape(y.name), allowzero=1), y.sizes

    def step_slice(self, x):
        if x.rank:
            axis, step = self.axis(x), self.pick([1, 1, 1, 2, -1])
            start, end = (
                (self.pick([0, 0, 1, -2]), self.pick([2**63 - 1, 2**63 - 1, 3, -1])) if step > 0 else (-1, -(2**63))
            )
            sizes = x.sizes.copy()
            sizes[:, axis] = [len(range(n)[start:end:step]) for n in sizes[:, axis]]
            return self.g.Slice(x.name, _ints(start), _ints(end), _ints(axis), _ints(step)), sizes

    def step_slice_by_shape(self, x):
        if x.rank:
            y, axis, sizes = self.partner(lambda y: y.rank), self.axis(x), x.sizes.copy()
            divisor, less = self.pick([1, 2]), self.pick([0, 0, 2])
            end = self.g.Sub(self.g.Div(self.g.Shape(y.name, start=-1), _ints(divisor)), _ints(less))
            sizes[:, axis] = [
                len(range(n)[: m // divisor - less]) for n, m in zip(sizes[:, axis], y.sizes[:, -1], strict=True)
            ]
            return self.g.Slice(x.name, _ints(0), end, _ints(axis)), sizes

    def step_concat(self, x):
        if x.rank:
            axis, sizes = self.axis(x), x.sizes.copy()
            y = self.partner(
                lambda y: y.rank == x.rank and np.array_equal(*(np.delete(t.sizes, axis, 1) for t in (x, y)))
            )
            sizes[:, axis] += y.sizes[:, axis]
            return self.g.Concat(x.name, y.name, axis=axis), sizes

    def step_gather(self, x):
        if x.rank and x.sizes[:, axis := self.axis(x) % x.rank].all():
            if self.rng.random() < 0.5:
                return self.g.Gather(x.name, np.int64(-1), axis=axis), np.delete(x.sizes, axis, 1)
            return self.g.Gather(x.name, _ints(0, -1), axis=axis), np.where(np.arange(x.rank) == axis, 2, x.sizes)

    def step_pad(self, x):
        if x.rank and x.sizes.all():
            pads = self.rng.integers(0, 2, (2, x.rank)) * (np.arange(x.rank) >= self.pick([0, 2]))
            return self.g.Pad(x.name, pads.ravel(), self.pick([None, 0.0, 0.5])), x.sizes + pads.sum(0)

    def step_reduce(self, x):
        if x.rank and x.sizes.all():
            axis, keep = self.axis(x), self.pick([0, 1])
            y = self.g.node(self.pick(["ReduceSum", "ReduceMean", "ReduceMax"]), x.name, _ints(axis), keepdims=keep)
            return y, np.where(np.arange(x.rank) == axis % x.rank, 1, x.sizes) if keep else np.delete(x.sizes, axis, 1)

    def step_softmax(self, x):
        return (self.g.Softmax(x.name, axis=self.axis(x)), x.sizes) if x.rank else None

    def step_linear(self, x):
        if x.rank and x.fixed(-1) and x.sizes.all():
            width, sizes = self.pick([1, 3, 4]), x.sizes.copy()
            sizes[:, -1] = width
            op = self.pick(["MatMul", "Gemm"]) if x.rank == 2 else "MatMul"
            return self.g.node(op, x.name, self.g.w(width, x.fixed(-1)).T), sizes

    def step_batch_norm(self, x):
        if x.rank > 1 and (c := x.fixed(1)) and x.sizes.all():
            return self.g.BatchNormalization(x.name, self.g.w(c), self.g.w(c), self.g.w(c), self.g.positive(c)), x.sizes

    def step_window(self, x):
        if x.rank not in (3, 4) or not (channels := x.fixed(1)) or not x.sizes.all():
            return None
        op, rank = self.pick(["Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"]), x.rank - 2
        kernel, stride, sizes = self.pick([1, 2, 3]), self.pick([1, 2]), x.sizes.copy()
        pad, groups = self.pick([0, kernel // 2]), self.pick([1, channels])
        options = {"strides": [stride] * rank, "pads": [pad] * 2 * rank}
        room = sizes[:, 2:] + 2 * pad - kernel
        sizes[:, 2:] = (sizes[:, 2:] - 1) * stride + kernel - 2 * pad if op == "ConvTranspose" else room // stride + 1
        if room.min() < 0 or sizes.min() < 1:
            return None
        if op.endswith("Pool"):
            return self.g.node(op, x.name, kernel_shape=[kernel] * rank, **options), sizes
        sizes[:, 1] = 2 * groups
        w = self.g.w(*((2 * groups, channels // groups) if op == "Conv" else (channels, 2)), *[kernel] * rank)
        return self.g.node(op, x.name, w, *self.pick([[], [self.g.w(2 * groups)]]), group=groups, **options), sizes

    def step_along_an_axis(self, x):
        if not x.rank or not x.sizes.all():
            return None
        g, axis, sizes = self.g, self.axis(x) % x.rank, x.sizes.copy()
        match self.pick(["scan", "tile", "split", "pad", "top", "roll", "range", "pick", "many"]):
            case "scan":
                return g.CumSum(x.name, axis, exclusive=self.pick([0, 1]), reverse=self.pick([0, 1])), sizes
            case "tile":
                repeats = np.where(np.arange(x.rank) == axis, self.pick([2, 3]), 1)
                return g.Tile(x.name, repeats), sizes * repeats
            case "split" if sizes[:, axis].min() > 1:
                part = self.pick([0, 1])
                sizes[:, axis] = (sizes[:, axis] + 1 - part) // 2
                return g.Split(x.name, axis=axis, num_outputs=2, outputs=2)[part], sizes
            case "pad" if sizes[:, axis].min() > 2:
                mode = self.pick(["reflect", "edge", "wrap", "constant"])
                pads = self.rng.integers(-(mode == "constant"), 3, 2)
                sizes[:, axis] += pads.sum()
                return g.Pad(x.name, pads, None, _ints(axis), mode=mode), sizes
            case "top":
                sizes[:, axis] = self.rng.integers(1, sizes[:, axis].min() + 1)
                return g.TopK(x.name, sizes[:1, axis], axis=axis, largest=self.pick([0, 1]), outputs=2)[0], sizes
            case "roll":
                halves = (g.Slice(x.name, _ints(a), _ints(b), _ints(axis)) for a, b in ((-1, 2**63 - 1), (0, -1)))
                return g.Concat(*halves, axis=axis), sizes
            case "range":
                places = g.Range(0, g.Gather(g.Shape(x.name), axis), 1)
                places = self.pick([g.Identity, g.Neg])(g.Div(places, self.pick([1, 2])))
                return g.Gather(x.name, places, axis=axis), sizes
            case "pick":
                sizes[:, axis] = 1
                return g.GatherElements(x.name, g.ArgMax(x.name, axis=axis), axis=axis), sizes
            case "many":
                sizes[:, axis] *= 3
                return g.Concat(g.Tanh(x.name), x.name, g.Neg(x.name), axis=axis), sizes

    def step_scatter(self, x):
        if x.rank and x.sizes.all():
            row = self.g.Tanh(self.g.Slice(x.name, _ints(0), _ints(1)))
            return self.g.ScatterND(x.name, _ints(-1)[None], row), x.sizes

    def step_triangle(self, x):
        if x.rank > 1:
            return self.g.Trilu(x.name, self.pick([-1, 0, 2]), upper=self.pick([0, 1])), x.sizes

    def step_norm(self, x):
        if x.rank and (width := x.fixed(-1)) and x.sizes.all():
            return self.g.LayerNormalization(x.name, self.g.w(width), self.g.w(width), epsilon=0.1), x.sizes

    def step_image(self, x):
        if x.rank != 4 or not (channels := x.fixed(1)) or not x.sizes.all():
            return None
        g, scales = self.g, [1, 1, self.pick([1, 2, 3]), self.pick([2, 4])]
        match self.pick(["norm", "pool", "resize", "resize"]):
            case "norm":
                return g.InstanceNormalization(x.name, g.w(channels), g.w(channels), epsilon=0.1), x.sizes
            case "pool":
                return g.GlobalAveragePool(x.name), np.where([1, 1, 0, 0], x.sizes, 1)
        return g.Resize(x.name, None, np.float32(scales), mode=self.pick(["nearest", "linear"])), x.sizes * scales

    def step_product(self, x):
        """With another tensor's transpose, and perhaps on to attention."""
        if x.rank < 2 or not x.sizes.all():
            return None
        g, others = self.g, [*range(x.rank - 2), x.rank - 1]
        y = self.partner(lambda y: y.rank == x.rank and y.sizes.all() and (y.sizes == x.sizes)[:, others].all())
        scores = g.MatMul(g.Tanh(x.name), g.Transpose(y.name, perm=[*others, x.rank - 2]))
        if self.rng.random() < 0.5:
            return g.MatMul(g.Softmax(g.Mul(scores, 0.3)), y.name), x.sizes
        return scores, np.concatenate([x.sizes[:, :-1], y.sizes[:, -2:-1]], 1)

    def step_constant(self, x):
        data = self.g.w(*self.rng.integers(1, 4, self.rng.integers(0, 4)))
        return self.g.value(data), [data.shape] * RUNS

    def grow(self):
        x = self.pool[-1] if self.rng.random() < 0.7 else self.pick(self.pool)
        steps = [name for name in dir(self) if name.startswith("step_")]
        steps += ["step_affine", "step_binary", "step_window", "step_along_an_axis"] * 3
        if result := getattr(self, self.pick(steps))(x):
            y = Tensor(result[0], np.array(result[1], np.int64).reshape(RUNS, -1 if len(result[1][0]) else 0))
            if y.rank <= 5 and max(map(math.prod, y.sizes)) <= _MOST_ELEMENTS:
                self.pool.append(y)


def random_graph(seed, steps=25, empty=True):
    """A model at opset 21 and `RUNS` dicts of inputs. With `empty`, some dynamic sizes are 0."""
    rng = np.random.default_rng(seed)
    generator = _Generator(rng)
    symbols = {name: rng.choice([1, 1, 2, 3, 5, 8], RUNS) for name in "abc"}
    symbols["a"][-1] *= not (empty and rng.random() < 0.2)
    inputs = []
    for index in range(rng.integers(1, 4)):
        shape = [
            generator.pick([1, 2, 3, 4, 6, 16, "a", "b", "c"]) for _ in range(generator.pick([0, 1, 2, 3, 3, 4, 4]))
        ]
        sizes = np.array([symbols.get(n, [n] * RUNS) for n in shape], np.int64).reshape(-1, RUNS).T
        shape = [generator.pick([n, n, None]) if n in symbols else n for n in shape]
        inputs.append(helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, shape))
        generator.pool.append(Tensor(f"x{index}", sizes))
    feeds = [{x.name: rng.normal(size=x.sizes[run]).astype(np.float32) for x in generator.pool} for run in range(RUNS)]
    for _ in range(steps):
        generator.grow()

    g, outputs = generator.g, []
    for y in (generator.pool[-1], *(generator.pick(generator.pool) for _ in range(3))):
        outputs.append(helper.make_tensor_value_info(g.Identity(y.name), TensorProto.FLOAT, [None] * y.rank))
    graph = helper.make_graph(g.nodes, f"random{seed}", inputs, outputs, g.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), feeds
