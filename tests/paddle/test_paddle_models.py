"""Real models and recorded cases, which need no Paddle to check."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from oracle.recording import differences, runs

import graphferry as gf

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
MODELS = ["ppocrv4_det", "ppocrv4_rec", "mtcnn_rnet", "mtcnn_pnet_split"]


def check(folder, tolerance, scratch):
    model = gf.load(folder)
    engine = gf.compile(model, backend="onnxruntime")
    assert differences(folder, lambda inputs: engine.run(inputs).values(), tolerance) == [], folder
    model.save(scratch / "model.onnx")
    session = onnxruntime.InferenceSession(scratch / "model.onnx", providers=["CPUExecutionProvider"])
    assert differences(folder, lambda inputs: session.run(None, inputs), tolerance) == [], folder
    assert b".py" not in b"".join(node.name.encode() for node in model.graph.graph)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_real_model_matches_at_both_sizes(name, test_data, tmp_path):
    folder = test_data / "models" / "paddle" / name
    assert len(list(runs(folder))) == 2
    model = check(folder, 1e-4, tmp_path)
    assert [output.name for output in model.outputs] == np.load(folder / "expected0.npz").files


@pytest.mark.parametrize("kind", ["paddle-legacy", "paddle-pir"])
def test_recorded_cases_match(kind, test_data, tmp_path):
    folders = sorted((test_data / "cases" / kind).iterdir())
    assert folders
    for folder in folders:
        check(folder, 1e-5, tmp_path)


def test_digits_example_matches(tmp_path):
    model = check(DIGITS, 1e-5, tmp_path)
    assert model.inputs[0].shape[1:] == (1, 8, 8)  # Its linear layer fixes the size.


def test_convolutional_model_runs_at_a_size_it_does_not_declare(test_data):
    engine = gf.compile(test_data / "models" / "paddle" / "mtcnn_pnet_split", backend="onnxruntime")
    image = np.random.default_rng(0).uniform(-1, 1, (1, 3, 64, 48)).astype(np.float32)
    boxes = engine(image)[1]
    assert boxes.shape == (27, 19, 4)
    np.testing.assert_allclose(boxes[3, 5], engine(image[..., 6:18, 10:22].copy())[1], atol=1e-5)


def test_ocr_graphs_have_no_control_flow_or_data_dependent_sizes(test_data):
    for name in MODELS[:2]:
        ops = {node.op_type for node in gf.load(test_data / "models" / "paddle" / name).graph.graph}
        assert not ops & {"If", "Loop", "NonZero", "Compress"}


def test_reading_imports_no_paddle():
    code = f"import sys, graphferry; graphferry.load({str(DIGITS)!r}); assert 'paddle' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
