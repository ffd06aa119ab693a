"""Reads .mnn files, and compares with what MNN computes from them."""

import contextlib
from collections import Counter

import mnn_expressions
import mnn_nets
import mnn_oracle
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx_graphs import f32, stock
from op_cases import CASES
from op_cases_base import Case, f, given
from test_ops import expected

import graphferry as gf
from graphferry.accuracy import compare
from graphferry.assembling import gpu_parts
from graphferry.readers.mnn import CONVERTERS

FLOAT_MODELS = ["hyperlpr_cls", "hyperlpr_head", "mobilefacenet", "ultraface_rfb320"]
TOLERANCES = dict.fromkeys(FLOAT_MODELS, 1e-4) | {"ultraface_slim320_int8": 5e-2}


def recorded(test_data, name):
    folder = test_data / "models/mnn" / name
    return folder, dict(np.load(folder / "inputs0.npz")), dict(np.load(folder / "expected0.npz"))


@pytest.mark.parametrize("name", TOLERANCES)
def test_real_model_matches_on_the_cpu_and_as_onnx(test_data, tmp_path, name):
    folder, inputs, want = recorded(test_data, name)
    model = gf.load(folder)
    model.save(tmp_path / "m.onnx")
    for other in (None, tmp_path / "m.onnx"):
        report = gf.verify(
            model, other, backend="onnxruntime", example=inputs, expected=want, tolerance=TOLERANCES[name]
        )
        assert report, str(report)


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_real_model_is_placed_wholly_on_cuda(test_data, name):
    [part] = gpu_parts(gf.load(test_data / "models/mnn" / name).graph, "fp32")[1]
    assert not part.reasons


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_real_model_matches_on_the_gpu(test_data, name, precision):
    folder, inputs, want = recorded(test_data, name)
    with gf.compile(folder, backend="cuda", precision=precision) as engine:
        print(report := gf.verify(engine, example=inputs, expected=want))
        assert report and {segment.backend for segment in engine.placement} == {"cuda"}


def test_every_op_of_mnns_tensorrt_backend_is_read(test_data):
    assert set((test_data / "ops/mnn_tensorrt.txt").read_text().split()) <= set(CONVERTERS)


def test_a_file_without_weights_is_refused(test_data):
    with pytest.raises(gf.ModelError, match="has no weights"):
        gf.load(test_data / "models/mnn/no_weights")


def assert_reads_as_mnn_runs(path, feeds, tolerance=1e-4, nhwc=(), otherwise=None):
    """`otherwise` gives the right outputs for a feed, which also pass: MNN is off on NaN, ties and negative indices."""
    with gf.compile(path, backend="onnxruntime", threads=1) as engine:
        for feed in feeds:
            got = engine.run({spec.name: feed[spec.name].astype(spec.dtype) for spec in engine.inputs})
            for index, (name, want) in enumerate(zip(got, mnn_oracle.run(path, feed, got, nhwc), strict=True)):
                result = compare(got[name], want, tolerance)
                if result.status == "failed" and otherwise:
                    result = compare(got[name], otherwise(feed)[index].astype(want.dtype), tolerance)
                assert result.status != "failed", f"{name}: {result.reason}"


def converted(case, folder, *flags):
    model = case.model()
    try:
        path = mnn_oracle.convert(saved(case, folder), folder / "m.mnn", *flags)
        for feed in case.feeds():
            mnn_oracle.run(path, feed, [y.name for y in model.graph.output])
    except mnn_oracle.Failed:
        pytest.skip("MNN can't convert or run it")
    return path


def layer(g, x):
    weights = g.w(16, 64, 3, 3)
    pruned = g.Conv(x, np.where(np.abs(weights) > 0.08, weights, np.float32(0)))
    norm = g.LayerNormalization(x, g.w(6), g.w(6))
    return [g.Conv(x, weights, g.w(16)), pruned, g.ConvTranspose(x, g.w(64, 4, 2, 2)), norm, g.Mul(x, g.w(64, 6, 6))]


def sequences(g, x):
    items = g.SequenceErase(g.SequenceInsert(g.SplitToSequence(x, axis=1), g.ReduceSum(x, [1]), 1), 0)
    pair = g.SequenceConstruct(x, g.Neg(x))
    return [g.Neg(g.ConcatFromSequence(items, axis=1)), g.Neg(g.SequenceAt(pair, 1))]


BOXES = given([[0.5, 1, 4, 5], [2, 0, 3.5, 2]])
LAYERS = Case("layers", layer, f(2, 64, 6, 6))
# What MNN's converter takes and the op table lacks.
MORE = [
    Case("sequences", sequences, f(2, 3)),
    Case("determinant", lambda g, x: g.Det(x), f(2, 3, 3)),
    Case("reverse sequence", lambda g, x: g.ReverseSequence(x, [3, 1]), f(4, 2, 3)),
    Case("spectrogram", lambda g, x: g.STFT(x, 4, g.w(16)), f(1, 40, 1)),
    Case("roi align", lambda g, x, at: g.RoiAlign(x, at, [0, 0], output_height=2), f(1, 4, 6, 6), BOXES),
    Case("dynamic quantize", lambda g, x: g.DynamicQuantizeLinear(x, outputs=3)[1], f(2, 8)),
    Case("quantize and back", lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x, 0.1), 0.1), f(1, 4, 2, 3)),
    Case("unpool", lambda g, x: g.MaxUnpool(*g.MaxPool(x, outputs=2, **WINDOW), **WINDOW), f(1, 1, 4, 4)),
    Case("class loss", lambda g, x, y: g.NegativeLogLikelihoodLoss(x, y), f(3, 4), given([1, 0, 3])),
]
WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}
# MNN's converter writes an invalid graph for these, and MNN computes garbage from it.
MISCONVERTED = {"prelu", "variadic", "int64 past 32 bits", "quantize", "dequantize", "gather nd", "one hot"}
MISCONVERTED |= {"conv 3-d", "conv 3-d depthwise", "deconv 3-d"}
# Its file fixes a size that the row varies.
MISCONVERTED |= {"scatter nd adds", "one mean in three places"}
ROWS = [case for case in CASES if case.name not in MISCONVERTED]


def sampled(cases, every):
    return [pytest.param(c, id=c.name, marks=[pytest.mark.slow] * bool(i % every)) for i, c in enumerate(cases)]


@pytest.mark.parametrize("case", sampled(ROWS, 2) + sampled(MORE, 1))
def test_op_table_through_mnns_converter(case, tmp_path):
    right = lambda feed: expected(case, case.model(), feed)  # noqa: E731
    assert_reads_as_mnn_runs(converted(case, tmp_path), case.feeds(), otherwise=right)


def conformance_cases(ops):
    """ONNX's first five cases of each op. Integer vectors, such as axes, become constants, as in real models."""
    seen = Counter()
    for case in collect_testcases():
        graph, types = case.model.graph, ("float32", "int64", "int32", "bool", "uint8")
        inputs, wants = ([np.asarray(x) if isinstance(x, np.generic) else x for x in xs] for xs in case.data_sets[0])
        op, plain = graph.node[0].op_type, all(isinstance(x, np.ndarray) and x.dtype in types for x in inputs + wants)
        if plain and op in ops and "_expanded" not in case.name and seen[op] < 5:
            seen[op] += 1
            feed = dict(zip([x.name for x in graph.input], inputs, strict=True))
            for x in [x for x in graph.input[1:] if feed[x.name].dtype.kind == "i" and feed[x.name].ndim < 2]:
                graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(x.name), x.name))
                graph.input.remove(x)
            yield case.model, feed, wants


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_onnx_conformance_cases_through_mnns_converter(test_data, tmp_path):
    """Wherever MNN itself is right."""
    count = 0
    for model, feed, wants in conformance_cases((test_data / "ops/mnn_onnx.txt").read_text().split()):
        onnx.save(model, tmp_path / "m.onnx")
        with contextlib.suppress(mnn_oracle.Failed):
            path = mnn_oracle.convert(tmp_path / "m.onnx", tmp_path / "m.mnn")
            results = mnn_oracle.run(path, feed, [y.name for y in model.graph.output])
            if all(compare(a, b.astype(a.dtype), 2e-3).status != "failed" for a, b in zip(results, wants, strict=True)):
                assert_reads_as_mnn_runs(path, [feed], 2e-3)
                count += 1
    assert count > 350


STATIC = ("binary broadcasts both", "reduce split axes", "gather", "scatter nd", "attention plain", "resize linear")


@pytest.mark.parametrize("case", [c for c in CASES if c.name in (*STATIC, "chain convnext block")], ids=repr)
def test_file_saved_for_fixed_shapes(case, tmp_path):
    right = lambda feed: stock(case.model(), *feed.values())  # noqa: E731
    assert_reads_as_mnn_runs(converted(case, tmp_path, "--saveStaticModel"), case.feeds(), otherwise=right)


@pytest.mark.parametrize("external", ["", "--saveExternalData"])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--fp16",
        *(f"--weightQuantBits {bits}" for bits in range(2, 9)),
        "--weightQuantBits 4 --weightQuantBlock 32",
        "--weightQuantBits 8 --weightQuantAsymmetric=0",
        "--detectSparseSpeedUp",
    ],
)
def test_weight_storage(flags, external, tmp_path):
    path = mnn_oracle.convert(saved(LAYERS, tmp_path), tmp_path / "m.mnn", *f"{flags} {external}".split())
    assert len(gf.load(path).sources) == 1 + bool(external)
    assert_reads_as_mnn_runs(path, LAYERS.feeds())


def saved(case, folder):
    onnx.save(case.model(), folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize("name", mnn_expressions.GRAPHS)
def test_nhwc_expressions(name, tmp_path):
    path = mnn_oracle.build(name, tmp_path / "m.mnn")
    assert_reads_as_mnn_runs(path, [{"x": f32(*mnn_expressions.SHAPE)}], nhwc=["x"])


@pytest.mark.parametrize("write", mnn_nets.NETS, ids=lambda write: write.__name__)
def test_ops_from_other_converters(write, tmp_path):
    path = (net := mnn_nets.Net()).save(tmp_path / "m.mnn", *write(net))
    assert_reads_as_mnn_runs(path, [net.feed], 1e-2 if write is mnn_nets.calibrated else 1e-4)
