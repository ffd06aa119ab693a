"""Written files in MNN's ARM build, as on a phone, where low precision is float16. `setup_arm.sh` provides it."""

import os

import mnn_networks
import mnn_oracle
import numpy as np
import pytest
import torch
from onnx_graphs import f32, parse, stock
from op_cases import CASES
from op_cases_base import Case, f
from test_mnn_reader import sampled
from test_mnn_writer import LISTS, LOOP, MORE, weighty
from test_ops import LEAVE_MNN, WIDE_INPUTS, assert_matches, expected

import graphferry as gf

PYTHON = os.environ.get("GRAPHFERRY_ARM_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set GRAPHFERRY_ARM_PYTHON, as tests/mnn/setup_arm.sh does")
ROWS = [case for case in (*CASES, *MORE) if case.name not in (*LEAVE_MNN, *WIDE_INPUTS)]
SPELT_OUT = ("lstm", "gru", "rnn", "loop", "scan", "gelu everywhere", "cast float")
NESTED = """(int64 n, float[k] x) => (float[k] sum, float[m, m, k] all, int64[m] steps) {
    sum, all, steps = Loop(n, "", x) <body = a (int64 i, bool on, float[k] s) => (
            bool more, float[k] t, float[m, k] rows, int64 step) {
        more = Identity(on)  step = Identity(i)
        t, rows = Loop(n, "", s) <body = b (int64 j, bool go, float[k] u) => (bool again, float[k] v, float[k] old) {
            again = Identity(go)  p = Gather(x, i)  q = Gather(x, j)  r = Mul(p, q)  v = Add(u, r)  old = Identity(u)
        }> }> }"""

REDUCING = """(int64 n, float[k] x) => (float[k] sum) {
    sum = Loop(n, "", x) <body = a (int64 i, bool on, float[k] s) => (bool more, float[k] next) {
        more = Identity(on)  step = Cast <to = 1> (i)  t = Tanh(s)
        y, rows = Loop(n, "", t) <body = b (int64 j, bool go, float[k] u) => (bool again, float[k] v, float[k] row) {
            again = Identity(go)  mean = ReduceMean(t)  p = Mul(u, mean)  v = Add(p, step)  row = Sigmoid(v) }>
        waves = Sin(rows)  level = ReduceMean <keepdims = 0> (waves)  next = Add(y, level) }> }"""


def assert_on_arm(model, folder, runs, low_precision, tolerance, precision="fp32"):
    model.save(path := folder / "m.mnn", precision=precision)
    names = [spec.name for spec in model.outputs]
    for inputs, wanted in runs:
        feed = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
        results = mnn_oracle.run(path, feed, names, python=PYTHON, low_precision=low_precision)
        for name, got, want in zip(names, results, wanted, strict=True):
            assert_matches(name, got.astype(want.dtype), want, tolerance)
    return results


def assert_row(case, folder, low_precision, tolerance):
    model = case.model()
    runs = [(feed.values(), expected(case, model, feed)) for feed in case.feeds()]
    assert_on_arm(gf.load(model), folder, runs, low_precision, tolerance)


@pytest.mark.parametrize("case", sampled(ROWS, 12))
def test_the_op_table(case, tmp_path):
    assert_row(case, tmp_path, False, 1e-4)


@pytest.mark.parametrize("case", [case for case in ROWS if case.name.startswith(SPELT_OUT)], ids=repr)
def test_what_is_spelt_out_holds_in_float16(case, tmp_path):
    assert_row(case, tmp_path, True, 5e-3)


@pytest.mark.parametrize(
    ("graph", "paths"),
    [(LOOP, 24), (LISTS, 1), (NESTED, 1), (REDUCING, 1)],
    ids=["branches", "lists", "nested", "reducing"],
)
def test_control_flow_in_float16(graph, paths, tmp_path):
    """MNN's fault with a branch depends on the addresses that it is given, and so on the length of a path."""
    model = parse(graph, one=np.float32(1), end=np.int64(-1))
    runs = [(inputs, stock(model, *inputs)) for inputs in ((np.array(3), f32(3)), (np.array(4), f32(5)))]
    for length in range(1, 4 * paths, 4):
        (folder := tmp_path / ("a" * length)).mkdir()
        assert_on_arm(gf.load(model), folder, runs, True, 5e-3)


@pytest.mark.parametrize(
    ("make", "shape"), [(lambda: mnn_networks.Mixer(24), (1, 24, 6, 6)), (mnn_networks.gru_tagger, (2, 9, 64))]
)
def test_networks_in_float16(make, shape, tmp_path):
    torch.manual_seed(0)
    module, x = make().eval(), f32(*shape)
    want = module(torch.from_numpy(x)).detach().numpy()
    [got] = assert_on_arm(gf.load(torch.jit.script(module), (x,)), tmp_path, [([x], [want])], True, 1e-2)
    assert np.array_equal(got, got.astype(np.float16)), "MNN didn't compute in float16"


@pytest.mark.parametrize("low_precision", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_compressed_weights(precision, low_precision, tmp_path):
    model, x = Case("weighty", weighty, f(1, 32, 8, 8)).model(), f32(1, 32, 8, 8)
    assert_on_arm(gf.load(model), tmp_path, [([x], stock(model, x))], low_precision, 2e-2, precision)
