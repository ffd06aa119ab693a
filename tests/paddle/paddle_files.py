"""Writes small Paddle files by hand, for what no Paddle release would save: damaged, huge or unsupported models."""

import json
import struct
from functools import partial

import numpy as np

from graphferry.readers.paddle.schema import TensorDesc


def header(dims):
    desc = TensorDesc(dtype=5, dims=dims).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc


def _attribute(name, value):
    kind = {str: "str", int: "i32", float: "f32", np.float64: "f64", bool: "bool"}[type(value)]
    return {"N": name, "AT": {"#": f"0.a_{kind}", "D": value}}


class Pir:
    """A float32 program. Each method returns the number of its result."""

    def __init__(self):
        self.ops, self.weights = [], {}

    def _result(self, dims):
        return {"%": len(self.ops) + 1, "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, dims, "NCHW", [], 0]}}

    def op(self, kind, *operands, dims=(-1,), **attributes):
        described = [_attribute(name, value) for name, value in attributes.items()]
        kind = kind if "." in kind else f"1.{kind}"
        self.ops.append({"#": kind, "I": [{"%": n} for n in operands], "O": [self._result(dims)], "A": described})
        return len(self.ops)

    def weight(self, *dims):
        self.weights[name := f"w{len(self.weights):06}"] = dims
        self.ops.append({"#": "p", "A": [0, 1, 1, name], "O": self._result(dims), "OA": [1, 0, 1]})
        return len(self.ops)

    def save(self, folder, *outputs):
        for column, output in enumerate(outputs):
            self.op("fetch", output, name=f"y{column}", col=column)
        program = {"regions": [{"blocks": [{"args": [], "ops": self.ops}]}]}
        (folder / "model.json").write_text(
            json.dumps({"base_code": {"magic": "pir", "version": 4}, "program": program})
        )
        if self.weights:
            random = np.random.default_rng(0)
            with (folder / "model.pdiparams").open("wb") as file:
                for dims in self.weights.values():
                    file.write(header(dims))
                    file.write((random.random(dims, np.float32) - 0.5).data)
        return folder / "model.json"


def residual_blocks(folder, blocks, width):
    """Five nodes to a block."""
    program, dims = Pir(), (-1, -1, width)
    op, x = partial(program.op, dims=dims), program.op("data", dims=dims, name="x")
    for _ in range(blocks):
        h = op("gelu", op("add", op("matmul", x, program.weight(width, width)), program.weight(width)))
        x = op("layer_norm", op("add", x, h), program.weight(width), program.weight(width), begin_norm_axis=2)
    return program.save(folder, x)


def perceptron(folder, layers, width):
    """Three nodes to a layer."""
    program = Pir()
    x = program.op("data", dims=(-1, width), name="x")
    for _ in range(layers):
        x = program.op("matmul", x, program.weight(width, width), dims=(-1, width))
        x = program.op("tanh", program.op("add", x, program.weight(width), dims=(-1, width)), dims=(-1, width))
    return program.save(folder, x)
