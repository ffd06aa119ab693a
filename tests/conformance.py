"""ONNX's own node tests, and what it takes to pass one."""

import functools
import re
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases
from onnx_graphs import stock

from graphferry.accuracy import compare

TOLERANCE = 1e-3  # ONNX's own: some expected outputs are printed to four digits.


class NodeTest(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list

    @property
    def plain(self):
        """Whether it takes and gives only arrays of NumPy's own types."""
        return all(isinstance(x, np.ndarray) and x.dtype.isbuiltin == 1 for x in self.inputs + self.outputs)


def _array(value):
    if isinstance(value, list):
        return [_array(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return ir.serde.deserialize_tensor(value).numpy()
    return None if value is None else np.asarray(value)


@functools.cache
def node_tests():
    """All but those of random ops, whose expected outputs are NumPy's draws."""
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case for case in collect_testcases() if not re.search("bernoulli|training_dropout(?!_zero)", case.name)
        ]
    return [NodeTest(case.name, case.model, *(_array(list(side)) for side in case.data_sets[0])) for case in cases]


def agree(got, want):
    if want is None or got is None:
        return got is want
    if isinstance(want, list):
        return len(got) == len(want) and all(map(agree, got, want))
    coarse = want.dtype.kind not in "biuOSU" and want.dtype.itemsize < 4
    return compare(got, want, 5e-3 if coarse else TOLERANCE).status != "failed"


def passes_in_stock(test):
    try:
        return agree(stock(test.model, *test.inputs), test.outputs)
    except Exception:
        return False


def run(engine, test):
    return list(engine.run(dict(zip((spec.name for spec in engine.inputs), test.inputs, strict=True))).values())
