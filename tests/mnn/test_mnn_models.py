"""Whole models from each source, written as .mnn and run in MNN's stock runtime at two sizes."""

import mnn_networks
import mnn_oracle
import numpy as np
import pytest
import torch
from onnx_graphs import assert_same, f32, stock
from test_onnx_models import minilm, sentences  # noqa: F401

import graphferry as gf
from graphferry.accuracy import MNN_TOLERANCE, compare
from graphferry.backends.mnn import narrowed


def assert_written(model, folder, runs):
    """Read back, the file shows its own error. MNN's kernels add theirs."""
    model.save(path := folder / "m.mnn")
    engine = gf.compile(model, backend="mnn")  # This one is resized from run to run.
    assert [segment.backend for segment in engine.placement] == ["mnn"]
    read_back, tolerance = gf.compile(path, backend="onnxruntime"), MNN_TOLERANCE
    for inputs, want in runs:
        feed = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
        assert_same(got := mnn_oracle.run(path, feed, [spec.name for spec in model.outputs]), want, tolerance)
        assert_same(engine.run(feed).values(), want, tolerance)
        assert_same(read_back.run({name: narrowed(name, x) for name, x in feed.items()}).values(), want, 1e-4)
        print(f"{inputs[0].shape}: {compare(got[0], want[0], tolerance).error:.1e}")


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (mnn_networks.Likewise, [[(4, 6), (6, 4)], [(3, 5), (5, 3)]]),
        (mnn_networks.resnet18, [[(2, 3, 64, 96)], [(1, 3, 224, 224)]]),
        (mnn_networks.Tagger, [[(2, 7, 64)], [(3, 20, 64)]]),
    ],
    ids=["reshape_as", "resnet18", "lstm"],
)
def test_torchscript(make, shapes, tmp_path):
    torch.manual_seed(0)
    module, samples = make().eval(), [[f32(*shape) for shape in sample] for sample in shapes]
    torch.jit.script(module).save(tmp_path / "m.pt")
    with torch.no_grad():
        runs = [(inputs, [module(*map(torch.from_numpy, inputs)).numpy()]) for inputs in samples]
    assert_written(gf.load(tmp_path / "m.pt", tuple(samples[0])), tmp_path, runs)


@pytest.mark.parametrize("name", ["ppocrv4_det", "ppocrv4_rec"])
def test_paddle(name, test_data, tmp_path):
    folder = test_data / "models/paddle" / name
    runs = [[list(np.load(folder / f"{side}{i}.npz").values()) for side in ("inputs", "expected")] for i in (0, 1)]
    assert runs[0][0][0].shape != runs[1][0][0].shape
    assert_written(gf.load(folder), tmp_path, runs)


def test_minilm_with_a_mask(minilm, tmp_path):  # noqa: F811
    runs = [(inputs, stock(minilm, *inputs)) for inputs in (sentences(1, 7), sentences(3, 40))]
    assert_written(gf.load(minilm), tmp_path, runs)
