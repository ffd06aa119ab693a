"""A reduced precision is checked against the CPU before it is trusted, with or without an example."""

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, stock

import graphferry as gf
from graphferry.accuracy import TOLERANCES

pytestmark = pytest.mark.usefixtures("cuda")

# Nothing in the graph says that h is large: that depends on the input.
SWELLING = parse(
    "(float[N, 16] x) => (float[N, 8] y) { h = MatMul(x, up) s = MatMul(h, down) t = Tanh(s) y = MatMul(t, last) }",
    up=f32(16, 16) * 100,
    down=f32(16, 16, seed=1) / 4000,
    last=f32(16, 8),
)
MODEST, LARGE = f32(4, 16), f32(4, 16, seed=1) * 300


def cancelling(spread):
    """The difference of two products that are nearly equal."""
    graph = "(float[4, 16] x) => (float[4, 16] y) { a = MatMul(x, v) b = MatMul(x, w) y = Sub(a, b) }"
    return parse(graph, v=f32(16, 16), w=f32(16, 16) + spread * f32(16, 16, seed=1))


def assert_within(engine, model, x):
    assert_same([engine(x)], stock(model, x), TOLERANCES[engine.precision])


@pytest.mark.parametrize("example", [None, (LARGE,)], ids=["first input", "example"])
def test_tensors_that_overflow_stay_float32(example, tmp_path):
    engine = gf.compile(SWELLING, "cuda", "fp16", example)
    assert_within(engine, SWELLING, LARGE)
    assert engine.precision == "fp16" and "h" in engine.program.kept and "t" not in engine.program.kept
    engine.save(tmp_path / "m.gfe")
    assert_within(gf.load_engine(tmp_path / "m.gfe"), SWELLING, LARGE)


def test_tensors_that_fit_are_float16():
    engine = gf.compile(SWELLING, "cuda", "fp16", (MODEST,))
    assert not engine.program.kept
    (plan,) = engine.program.executors[0].plans
    assert {slot.dtype for slot in plan.memory if slot.kind == "constant"} == {"float16"}
    assert_within(engine, SWELLING, MODEST)


@pytest.mark.parametrize("fill", [0, 1])
def test_blank_inputs_leave_the_check_open(fill):
    engine = gf.compile(SWELLING, "cuda", "fp16")
    for _ in range(8):  # A server warms up.
        engine(np.full_like(LARGE, fill))
    assert_within(engine, SWELLING, LARGE)


@pytest.mark.parametrize("example", [None, (MODEST,)], ids=["first input", "example"])
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_precision_that_is_too_coarse_gives_way(precision, example, tmp_path):
    model = cancelling(0.005)
    with pytest.warns(UserWarning, match="too coarse"):
        engine = gf.compile(model, "cuda", precision, example)
        assert_same([engine(MODEST)], stock(model, MODEST), 1e-3)
    engine.save(tmp_path / "m.gfe")
    assert engine.precision == gf.load_engine(tmp_path / "m.gfe").precision == "fp32"


def test_a_model_that_returns_only_classes_is_checked_too():
    graph = """(float[64, 16] x) => (int64[64, 1] y) {
        a = MatMul(x, v) b = MatMul(x, w) d = Sub(a, b) y = ArgMax<axis=1>(d) }"""
    model = parse(graph, v=f32(16, 16), w=f32(16, 16) + 5e-4 * f32(16, 16, seed=1))
    with pytest.warns(UserWarning, match="too coarse"):
        assert_same([gf.compile(model, "cuda", "fp16")(f32(64, 16))], stock(model, f32(64, 16)))


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_an_engine_is_saved_only_once_checked(precision, tmp_path):
    engine, path = gf.compile(model := cancelling(1), "cuda", precision), tmp_path / "m.gfe"
    with pytest.raises(gf.InputError, match="saved once checked"):
        engine.save(path)
    assert not list(tmp_path.iterdir())
    result = engine(MODEST)
    engine.save(path)
    loaded = gf.load_engine(path)
    assert loaded.precision == precision and np.array_equal(loaded(MODEST), result)
    assert_within(loaded, model, MODEST)


def test_a_bad_first_input_is_no_check(tmp_path):
    engine = gf.compile(parse("(int64[2] i) => (float[2, 4] y) { y = Gather(w, i) }", w=f32(5, 4)), "cuda", "fp16")
    with pytest.raises(gf.InputError, match="out of range"):
        engine(np.array([0, 5]))
    with pytest.raises(gf.InputError, match="saved once checked"):
        engine.save(tmp_path / "m.gfe")


def test_the_cpu_computes_in_float32():
    assert gf.compile(SWELLING, "onnxruntime", "fp16").precision == "fp32"
