import numpy as np
import pytest
from onnx_graphs import dense, f32, parse, saved, stock

import graphferry as gf
from graphferry import passes

X = f32(3, 4)
CPU = {"backend": "onnxruntime", "threads": 1}


def test_recorded_outputs_by_name_or_position():
    (y,) = stock(dense(), X)
    for expected in {"y": y}, {"output0": y}, (y,), y:
        assert gf.verify(dense(), example=X, expected=expected, **CPU).status == "passed"
    report = gf.verify(dense(), example=X, expected=y * np.float32(1.001), **CPU)
    assert not report and report.outputs["y"].error == pytest.approx(1e-3, rel=0.01)
    assert gf.verify(dense(), example=X, expected=y * np.float32(1.001), tolerance=2e-3, **CPU)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expected": {"y": X}}, "need the inputs"),
        ({"expected": {"z": X}, "example": X}, r"\['z'\].*\['y'\]"),
        ({"tolerance": np.nan}, "tolerance"),
        ({"precision": "int8"}, "precision"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gf.InputError, match=message):
        gf.verify(dense(), **options, **CPU)


def test_another_file(tmp_path):
    source = saved(dense(), tmp_path / "a.onnx")
    assert gf.verify(source, saved(dense(), tmp_path / "b.onnx")).status == "passed"
    assert gf.verify(source, saved(dense(seed=1), tmp_path / "b.onnx")).status == "failed"
    assert "shape" in gf.verify(source, saved(dense(7), tmp_path / "b.onnx")).outputs["y"].reason


@pytest.mark.parametrize("as_file", [True, False])
def test_the_reference_does_not_share_the_passes(as_file, tmp_path, monkeypatch):
    def wrong(model):
        model.graph[-1].op_type = "Sigmoid"

    monkeypatch.setattr(passes, "optimize", wrong)
    assert gf.verify(saved(dense(), tmp_path / "m.onnx") if as_file else dense(), **CPU).status == "failed"


@pytest.mark.parametrize("body", ["y = Sub(x, x)", "a = Sub(x, x) y = Exp(a)", "a = Abs(x) b = Neg(a) y = Log(b)"])
def test_an_output_that_says_nothing_is_inconclusive(body):
    report = gf.verify(parse(f"(float[N, 32] x) => (float[N, 32] y) {{ {body} }}"), **CPU)
    assert report.status == "inconclusive" and not report


def test_a_random_output_is_inconclusive():
    ours, theirs = (parse(f"(float[64] x) => (float[64] y) {{ y = RandomNormalLike<seed={n}.0>(x) }}") for n in (1, 2))
    assert gf.verify(ours, theirs, **CPU).status == "inconclusive"


def test_an_ill_conditioned_output_is_inconclusive_but_a_wrong_one_fails():
    def waves(shift, scale):
        graph = "(float[64] x) => (float[64] y) { a = Mul(x, scale) b = Add(a, shift) y = Sin(b) }"
        return parse(graph, scale=np.float32(scale), shift=np.float32(shift))

    assert gf.verify(waves(0, 1e4), waves(0.002, 1e4), **CPU).status == "inconclusive"
    assert gf.verify(waves(0, 1e4), waves(0.5, 1e4), **CPU).status == "failed"
    assert gf.verify(waves(0, 1), waves(0.002, 1), **CPU).status == "failed"


def test_generated_inputs_suit_each_type_and_range():
    graph = """(uint8[N, 3, H, W] image, int64[N, L] ids, bool[4] flags, float16[2] half) =>
        (float[N, 3, H, W] a, float[N, L, 4] b, bool[4] c, float16[2] d) {
        a = Cast<to=1>(image) b = Gather(table, ids) c = Not(flags) d = Neg(half) }"""
    report = gf.verify(parse(graph, table=f32(12, 4)), shapes={"image": "2:4x3x8:40x8:400"}, **CPU)
    assert report and report.generated_inputs
    assert report.inputs["image"] == "uint8[2, 3, 40, 64]" and report.inputs["ids"] == "int64[2, 32]"


def test_benchmark_of_a_model_and_of_a_live_engine():
    report = gf.benchmark(dense(), runs=7, **CPU)
    assert (report.runs, report.backend, report.inputs) == (7, "onnxruntime", {"x": "float32[1, 4]"})
    assert 0 < report.min_ms <= report.median_ms <= report.p90_ms
    with gf.compile(dense(), **CPU) as engine:
        assert gf.benchmark(engine, example=f32(500, 4), runs=5).median_ms > report.median_ms
        assert gf.verify(dense(), engine)
        assert engine(X).shape == (3, 2000)
