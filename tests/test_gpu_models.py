"""Whole models on a real GPU: wholly on the cuda backend, and within the whole-model tolerances."""

import importlib

import numpy as np
import pytest

import graphferry as gf
from graphferry.accuracy import TOLERANCES, compare

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("precision", ["fp32", "fp16"])]

# Batch, height and width: square, wide, tall, the smallest that holds text, and larger than the first.
IMAGE_SIZES = [
    *((1, 96, 320), (1, 64, 64), (1, 640, 640), (2, 64, 160), (1, 320, 96)),
    *((1, 736, 1280), (3, 160, 224), (1, 32, 960), (1, 480, 352), (8, 128, 128)),
]


@pytest.fixture(autouse=True)
def real_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def models(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    return importlib.import_module("benchmarks.models")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


def assert_runs(engine, inputs, wanted):
    for got, want in zip(engine.run(inputs).values(), wanted, strict=True):
        comparison = compare(got, want, TOLERANCES[engine.precision])
        print(f"{engine.precision} {got.shape}: error {comparison.error}")
        assert comparison, f"{got.shape}: {comparison.reason}"
    assert {segment.backend for segment in engine.placement} == {"cuda"}, str(engine.placement)


@pytest.mark.parametrize("name", ["ppocrv4_det", "ppocrv4_rec"])
def test_paddle_model_matches_its_recorded_outputs(test_data, name, precision):
    folder = test_data / "models/paddle" / name
    with gf.compile(folder, backend="cuda", precision=precision) as engine:
        for i in range(2):
            assert_runs(engine, dict(np.load(folder / f"inputs{i}.npz")), np.load(folder / f"expected{i}.npz").values())


def test_one_detection_engine_serves_ten_sizes(test_data, models, precision):
    model = gf.load(test_data / "models/paddle/ppocrv4_det")
    cpu, compiles = gf.compile(model, backend="onnxruntime"), set()
    with cpu, gf.compile(model, backend="cuda", precision=precision) as engine:
        for batch, *size in IMAGE_SIZES:
            inputs = models.PaddleModel("ppocrv4_det", size).inputs(batch)
            assert_runs(engine, inputs, cpu.run(inputs).values())
            compiles.add(engine.compiles)
    assert len(compiles) == 1


@pytest.mark.parametrize(("name", "library"), [("resnet50", "timm"), ("minilm", "transformers")])
def test_onnx_export_matches_torch(models, exports, name, library, precision):
    pytest.importorskip(library)
    source, inputs, want = models.materialise(name, 1, exports)
    assert want.std() > 0.1
    with gf.compile(source, backend="cuda", precision=precision) as engine:
        assert_runs(engine, inputs, [want])
