"""The predictor for Ray Data, on batches as Ray hands them over. These tests need no Ray."""

import numpy as np
import pytest
from onnx_graphs import assert_same, dense, f32, parse, stock

import graphferry as gf
from graphferry.serving import cluster

SOFTMAX = parse("(float[N, L, 2] x) => (float[N, L, 2] y) { y = Softmax<axis = 1>(x) }")


def predictor_for(model, folder):
    gf.compile(model, "onnxruntime").save(folder / "m.gfe")
    return cluster.predictor(folder / "m.gfe")()


def lists(arrays):
    column = np.empty(len(arrays), object)
    for number, x in enumerate(arrays):
        column[number] = lists(x) if x.ndim > 1 else x
    return column


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("column", [f32(5, 3, 2), lists(f32(5, 3, 2)), lists([f32(n, 2) for n in (2, 4, 3)])])
def test_tensors_and_lists_of_any_length(column, tmp_path):
    batch = predictor_for(SOFTMAX, tmp_path)({"x": column, "id": np.arange(len(column))})
    assert list(batch) == ["x", "id", "y"]
    assert_same(batch["x"], [np.stack(list(x)) for x in column], 0)
    assert_same(batch["y"], [stock(SOFTMAX, np.stack(list(x))[None])[0][0] for x in column])


@pytest.mark.parametrize("size", ["1", "N"])
def test_rows_that_cannot_be_batched_run_alone(size, tmp_path):
    model, x = parse(f"(float[{size}, 4] x) => (float[{size}, 4] y) {{ m = ReduceMean(x) y = Sub(x, m) }}"), f32(5, 4)
    with pytest.warns(UserWarning, match="one at a time"):
        assert_same(predictor_for(model, tmp_path)({"x": x})["y"], x - x.mean(1, keepdims=True))


def test_mistakes_are_named(tmp_path):
    predict = predictor_for(dense(3), tmp_path)
    with pytest.raises(gf.InputError, match="no column is named after the input 'x'"):
        predict({"z": f32(2, 4)})
    with pytest.raises(gf.InputError, match="would replace"):
        predict({"x": f32(2, 4), "y": f32(2)})
    with pytest.raises(gf.InputError, match="must be float32"):
        predict({"x": np.ones((2, 4))})
    assert_same([predict({"x": f32(2, 4)})["y"]], stock(dense(3), f32(2, 4)))
    with pytest.raises(gf.InputError, match="graphferry convert"):
        cluster.predictor("m.onnx")
    with pytest.raises(gf.ModelError, match="absent"):
        cluster.predictor(tmp_path / "absent.gfe")
