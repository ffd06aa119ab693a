"""Whole ONNX models against stock ONNX Runtime."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_graphs import assert_same, parse, stock

import graphferry as gf
from graphferry.cli import main


@pytest.fixture(scope="module")
def minilm(test_data):
    """Like the other real models, it is left out, and nothing is downloaded, unless GRAPHFERRY_TEST_DATA is set."""
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def sentences(batch, length):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < np.linspace(length, 3, batch)[:, None]
    return ids * mask, mask.astype(np.int64), np.zeros_like(ids)


def test_minilm(minilm, tmp_path):
    model = gf.load(minilm)
    assert model.outputs[0].shape == ("batch_size", "sequence_length", 384)
    files = [({}, 1e-4), ({"opset": 11}, 1e-4), ({"precision": "fp16"}, 2e-2)]
    for index, (options, _) in enumerate(files):
        model.save(tmp_path / f"{index}.onnx", **options)
    with gf.compile(model, "onnxruntime") as engine:
        for inputs in sentences(1, 7), sentences(3, 40):
            want = stock(minilm, *inputs)
            assert want[0].std() > 0.1
            assert_same([engine(*inputs)], want, 1e-4)
            for index, (_, tolerance) in enumerate(files):
                assert_same(stock(tmp_path / f"{index}.onnx", *inputs), want, tolerance)


@pytest.mark.slow
def test_a_model_past_2_gb(tmp_path):
    """One weight is past 2 GB by itself, and another lies beyond it in the side file."""
    rows, width = 140_000, 4096
    graph = "(int64[N] ids) => (float[N, 4096] y) { e = Gather(table, ids) h = MatMul(e, w) y = Softmax(h) }"
    proto, random = parse(graph, 11), np.random.default_rng(0)
    with (tmp_path / "weights.bin").open("wb") as file:
        for name, count in ("table", rows), ("w", width):
            tensor = proto.graph.initializer.add(name=name, data_type=1, dims=[count, width], data_location=1)
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            (random.random((count, width), np.float32) / 2 - 0.25).tofile(file)
    source, output = tmp_path / "big.onnx", tmp_path / "out.onnx"
    source.write_bytes(proto.SerializeToString())
    ids = np.int64([0, 70_000, rows - 1])
    want = stock(source, ids)

    with gf.compile(source, "onnxruntime") as engine:
        assert_same([engine(ids)], want)
    assert main(["convert", str(source), str(output)]) == 0
    assert (tmp_path / "out.onnx.data").stat().st_size > 2**31
    onnx.checker.check_model(output)
    assert_same(stock(output, ids), want)
