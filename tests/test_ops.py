"""Runs the op table through the public interface, on every backend and at every precision."""

import numpy as np
import onnxruntime as ort
import pytest
from op_cases import CASES

import graphferry as gf

TOLERANCE = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 5e-3}
NEAR_ZERO = 1e-3  # An output whose root mean square is smaller is held to an absolute error.
PRODUCTS = ("conv", "deconv", "matmul", "gemm", "einsum", "attention", "chain", "lstm", "gru", "rnn")
FLOAT16_TRAPS = ("300", "float16", "large", "constant row", "masked", "loop")


def expected(case, model, feed):
    if case.reference:
        torch = pytest.importorskip("torch")
        return [result.numpy() for result in case.reference(*map(torch.from_numpy, feed.values()))]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)


def assert_matches(name, got, want, tolerance):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, err_msg=name)
        return
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite], err_msg=name)
    tolerance = max(tolerance, np.finfo(want.dtype).eps)
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    error = np.linalg.norm(got - want) / max(np.linalg.norm(want), NEAR_ZERO * max(want.size, 1) ** 0.5)
    assert error <= tolerance, f"{name}: error {error:.2e}"


def representable_in_float16(feed):
    """Otherwise rounding an input could rightly change a comparison or an argmax."""
    return {name: x.astype(np.float16).astype(x.dtype) if x.dtype == np.float32 else x for name, x in feed.items()}


def assert_placed(case, engine):
    left = [segment for segment in engine.placement if segment.backend != "cuda"]
    if not case.leaves:
        assert not left, str(engine.placement)
    for op in case.leaves:
        reasons = [why for segment in left for node, why in segment.reasons.items() if node.startswith(op)]
        assert reasons and all(reasons), str(engine.placement)


def check(case, backend, precision="fp32"):
    model = case.model()
    compiles = set()
    with gf.compile(model, backend=backend, precision=precision) as engine:
        for feed in case.feeds():
            feed = representable_in_float16(feed) if precision == "fp16" else feed
            wanted = expected(case, model, feed)
            results = engine.run(feed)
            assert list(results) == [output.name for output in model.graph.output]
            for (name, got), want in zip(results.items(), wanted, strict=True):
                assert_matches(name, got, want, 1e-4 if backend == "mnn" else TOLERANCE[precision])
            if backend == "cuda":
                compiles.add(engine.compiles)
        if backend == "mnn":
            assert any(s.backend != "mnn" for s in engine.placement) == (case.name in LEAVE_MNN), str(engine.placement)
        if backend == "cuda":
            assert_placed(case, engine)
            assert len(compiles) == 1, "a new size was compiled for"


def rows(precision, cases=CASES):
    return [
        pytest.param(case, precision, id=f"{precision}-{case.name.replace(' ', '_')}")
        for case in cases
        if case.fp16 or precision != "fp16"
    ]


# tf32 changes only the products. The interpreter is slow, so it takes a sample of the other rows in fp16.
PRODUCT_CASES = [case for case in CASES if case.name.startswith(PRODUCTS)]
FLOAT16_SAMPLE = [
    case
    for i, case in enumerate(CASES)
    if case in PRODUCT_CASES or i % 5 == 0 or any(word in case.name for word in FLOAT16_TRAPS)
]


def test_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.parametrize(("case", "precision"), rows("fp32"))
def test_onnxruntime(case, precision):
    check(case, "onnxruntime", precision)


# What MNN has no exact form of runs on ONNX Runtime. Its tanh, softmax and Winograd kernels are coarser.
LEAVE_MNN = {"int64 past 32 bits", "pow integer", "reduce integers", "matmul integer", "float64", "cast to float64"}
LEAVE_MNN |= {"resize cubic inside only", "resize antialiased", "grid sample cubic", "unique"}
LEAVE_MNN |= {"scatter elements with repeats", "resize nearest symmetric ties"}
WIDE_INPUTS = ("bitwise int64", "clip integer")


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_mnn(case):
    pytest.importorskip("MNN")
    if case.name in WIDE_INPUTS:
        with pytest.raises(gf.InputError, match="doesn't fit 32 bits"):
            check(case, "mnn")
    else:
        check(case, "mnn")


@pytest.mark.parametrize(
    ("case", "precision"), rows("fp32") + rows("tf32", PRODUCT_CASES) + rows("fp16", FLOAT16_SAMPLE)
)
def test_interpreter(case, precision, interpreter):
    check(case, "cuda", precision)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "precision"), rows("fp32") + rows("tf32", PRODUCT_CASES) + rows("fp16"))
def test_gpu(case, precision):
    check(case, "cuda", precision)
