"""ONNX's own conformance cases: each is read, run and written, or else refused. None may give other numbers."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx_graphs import stock

import graphferry as gf
from graphferry.accuracy import compare
from graphferry.backends.onnxruntime import Runner

LEFT_OUT = re.compile("bernoulli|training_dropout|_expanded")  # Random ops, and ONNX's copies of function bodies.


def differ(gots, wants):
    return any(compare(got, want, 2e-3).status == "failed" for got, want in zip(gots, wants, strict=True))


def test_conformance_cases(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if not LEFT_OUT.search(case.name)]
    counts, wrong = Counter(), []
    for case in cases:
        inputs, wants = (
            [np.asarray(x) if isinstance(x, np.generic) else x for x in side] for side in case.data_sets[0]
        )
        if not all(isinstance(x, np.ndarray) and x.dtype.isbuiltin == 1 for x in inputs + wants):
            continue
        results = {}
        try:
            model = gf.load(case.model)
            results["run"] = Runner(model.graph, 1).run(inputs)
            for opset in 17, 11:
                model.save(tmp_path / "m.onnx", opset=opset)
                onnx.checker.check_model(tmp_path / "m.onnx")
                results[opset] = stock(tmp_path / "m.onnx", *inputs)
        except gf.Error:
            counts["refused"] += 1
        counts.update(results.keys())
        for step, gots in results.items():
            # In a few cases ONNX Runtime itself differs from ONNX's answer; then it is the oracle.
            if differ(gots, wants) and differ(gots, stock(case.model, *inputs)):
                wrong.append((case.name, step))
    assert not wrong
    assert counts["run"] > 1000 and counts[17] > 900 and counts[11] > 700, counts


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
