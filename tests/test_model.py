import numpy as np
import pytest
from onnx_graphs import f32, parse

import graphferry as gf

PROTO = parse("(float[N, 3, H] x, int64[N] n) => (float[N, 3, H] y, int64[N] m) { y = Relu(x) m = Neg(n) }")
X, N = f32(2, 3, 5), np.int64([1, 2])


def test_a_single_size_is_fixed_and_a_range_is_kept():
    model = gf.load(PROTO, shapes={"x": "1:8x3x32"})
    assert model.shapes == {"x": ((1, 8), (3, 3), (32, 32))}
    assert model.inputs[0].shape == model.outputs[0].shape == ("N", 3, 32)


def test_shapes_leave_a_loaded_model_alone():
    model = gf.load(PROTO)
    assert gf.load(model) is model
    assert gf.load(model, shapes={"x": "2X3X4"}).outputs[0].shape == (2, 3, 4)
    assert model.graph.graph.inputs[0].shape == ["N", 3, "H"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": "1"}, "no input 'z'; its inputs are 'x', 'n'"),
        ({"x": "1x3"}, "doesn't fit"),
        ({"x": "1x4x5"}, "doesn't fit"),
        ({"x": "8:1x3x5"}, "min:max"),
        ({"x": "-1x3x5"}, "min:max"),
        ({"x": "1,3,5"}, "min:max"),
        ({"x": ""}, "min:max"),
        ({"x": (1, 3, 5)}, "min:max"),
        ("x=1x3x5", "dict"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(gf.InputError, match=message):
        gf.load(PROTO, shapes=shapes)


@pytest.mark.parametrize("example", [(X, N), {"n": N, "x": X}, (X.astype(">f4"), N)])
def test_an_example_is_kept_in_input_order(example):
    kept = gf.load(PROTO, example).example
    assert list(kept) == ["x", "n"]
    assert kept["x"].dtype == np.float32 and np.array_equal(kept["x"], X)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"x": X, "n": N, "z": N}, "'z'"),
        ({"x": X}, "'n'"),
        ((X,), "1 input"),
        ((X.astype(np.float64), N), "float32, not float64"),
        ((X[0], N), r"\[3, 5\]"),
        ((f32(2, 4, 5), N), r"\[2, 4, 5\]"),
        ((f32(9, 3, 5), N), "1:8"),
    ],
)
def test_bad_examples(example, message):
    with pytest.raises(gf.InputError, match=message):
        gf.load(PROTO, example, shapes={"x": "1:8x3x1:9"})


def test_a_source_of_another_type():
    with pytest.raises(gf.ModelError, match=r"cannot read a builtins\.dict"):
        gf.load({})
