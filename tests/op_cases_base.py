"""The notation of the op table: a row is a name, a function that writes nodes, and its inputs."""

import inspect
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Dim:
    """A dynamic dimension, and its size in each of a row's two runs."""

    name: str
    sizes: tuple[int, int]


N, H, W, L = Dim("n", (1, 3)), Dim("h", (8, 11)), Dim("w", (7, 18)), Dim("l", (5, 37))


@dataclass(frozen=True)
class Input:
    dtype: type
    shape: tuple
    draw: Callable

    def array(self, rng, run):
        shape = [size.sizes[run] if isinstance(size, Dim) else size for size in self.shape]
        return np.asarray(self.draw(rng, shape)).astype(self.dtype)


def f(*shape, mean=0.0, std=1.0, dtype=np.float32):
    return Input(dtype, shape, lambda rng, size: rng.normal(mean, std, size))


def uniform(low, high, *shape):
    return Input(np.float32, shape, lambda rng, size: rng.uniform(low, high, size))


def ints(low, high, *shape, dtype=np.int64):
    return Input(dtype, shape, lambda rng, size: rng.integers(low, high, size))


def bools(*shape):
    return ints(0, 2, *shape, dtype=np.bool_)


def padding_mask(*shape):
    """Ones, then at least one zero, along the last axis."""

    def draw(rng, size):
        return np.arange(size[-1]) < rng.integers(1, size[-1], (*size[:-1], 1))

    return Input(np.int64, shape, draw)


def array(data, dtype=None):
    """Python floats are float32 here."""
    if dtype is None and not isinstance(data, np.ndarray | np.generic) and np.asarray(data).dtype == np.float64:
        dtype = np.float32
    return np.asarray(data, dtype)


def given(data, dtype=None):
    values = array(data, dtype)
    return Input(values.dtype.type, values.shape, lambda rng, size: values)


class Writer:
    """Writes ONNX nodes as calls, `g.Add(x, 1.0)`. A string names a value, None is absent, the rest are constants."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], []

    def w(self, *shape):
        """Random weights, scaled so that a product with them stays near 1."""
        return (self.rng.normal(size=shape) / math.sqrt(math.prod(shape[1:]) or 1)).astype(np.float32)

    def positive(self, *shape):
        return self.rng.uniform(0.5, 2, shape).astype(np.float32)

    def value(self, data):
        if data is None or isinstance(data, str):
            return data or ""
        self.constants.append(numpy_helper.from_array(array(data), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op, *inputs, outputs=1, domain=None, **attributes):
        name = f"{op}_{len(self.nodes)}"
        results = [f"{name}_out{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, map(self.value, inputs), results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def composite(self, op, *inputs, **attributes):
        return self.node(op, *inputs, domain="graphferry", **attributes)

    def each(self, ops, *inputs, **attributes):
        """One node for each op in a space-separated list."""
        return [self.node(op, *inputs, **attributes) for op in ops.split()]

    def __getattr__(self, op):
        return partial(self.node, op)


class Case:
    """One row.

    `leaves` names the ops that the cuda backend hands to the CPU. `reference` computes the expected outputs from torch
    tensors, where ONNX Runtime doesn't know the op. `fp16=False` marks rows about float32's own range or last bits.
    """

    def __init__(self, name, write, *inputs, opset=21, leaves="", reference=None, fp16=True):
        self.name, self.write, self.opset = name, write, opset
        self.leaves, self.reference, self.fp16 = leaves.split(), reference, fp16
        self.inputs = dict(zip(list(inspect.signature(write).parameters)[1:], inputs, strict=True))

    def __repr__(self):
        return self.name

    def _rng(self, stream):
        return np.random.default_rng([zlib.crc32(self.name.encode()), stream])

    def feeds(self):
        """One set of inputs, or two of different sizes if any dimension is dynamic."""
        dynamic = any(isinstance(size, Dim) for spec in self.inputs.values() for size in spec.shape)
        rng = self._rng(0)
        return [{name: spec.array(rng, run) for name, spec in self.inputs.items()} for run in range(1 + dynamic)]

    def model(self):
        g = Writer(self._rng(1))
        results = self.write(g, *self.inputs)
        results = [results] if isinstance(results, str) else results
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)),
                [size.name if isinstance(size, Dim) else size for size in spec.shape],
            )
            for name, spec in self.inputs.items()
        ]
        graph = helper.make_graph(g.nodes, "case", inputs, [], g.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in g.nodes} - {""}]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        types = {value.name: value.type.tensor_type for value in [*inputs, *inferred]}
        for name in results:
            # Outputs declare a rank at most, which leaves their sizes for the product to work out.
            # The ops that ONNX infers nothing for, such as composites, keep their input's type and rank.
            known = types.get(name, types[inputs[0].name])
            shape = [None] * len(known.shape.dim) if known.HasField("shape") else None
            model.graph.output.append(helper.make_tensor_value_info(name, known.elem_type, shape))
        return model
