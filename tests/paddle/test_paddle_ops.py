"""Each form of each op, saved and run by real Paddle."""

import numpy as np
import pytest
from oracle import properties, table_layers, table_math, table_networks
from oracle.case import FORMATS
from oracle.recording import differences, failure, op_names, runs
from oracle.tables import OPS

import graphferry as gf
from graphferry.readers import paddle


def rows(cases, *marks):
    return [pytest.param(case, kind, id=f"{kind} {case}", marks=marks) for case in cases for kind in case.formats]


def runner(source, backend="onnxruntime"):
    engine = gf.compile(source, backend=backend, threads=1)
    return lambda inputs: list(engine.run({spec.name: inputs[spec.name] for spec in engine.inputs}).values())


@pytest.mark.parametrize(("case", "kind"), rows(OPS) + rows([case.fixed() for case in OPS], pytest.mark.slow))
def test_op_matches_paddle(case, kind, recorded, tmp_path):
    folder = recorded(case, kind)
    assert failure(folder) == ""
    model = gf.load(folder / "model")
    assert differences(folder, runner(model), case.tolerance) == []
    model.save(tmp_path / "model.onnx")
    assert differences(folder, runner(tmp_path / "model.onnx"), case.tolerance) == []


@pytest.mark.parametrize(("case", "kind"), rows(OPS, pytest.mark.slow))
def test_op_matches_paddle_on_cuda(case, kind, recorded, interpreter):
    folder = recorded(case, kind)
    assert differences(folder, runner(folder / "model", "cuda"), case.tolerance) == []


@pytest.mark.parametrize(("case", "kind"), rows(table_networks.QUICK) + rows(table_networks.SLOW, pytest.mark.slow))
def test_architecture_matches_paddle(case, kind, recorded, interpreter):
    folder = recorded(case, kind)
    if "No module named 'p" in failure(folder):
        pytest.skip("needs paddleseg and paddledet: run tests/paddle/setup_oracles.sh --zoo")
    assert failure(folder) == ""
    assert all(expected[0].std(axis=0).mean() > 1e-3 for _, expected in runs(folder)), "the outputs say nothing"
    model = gf.load(folder / "model")
    assert differences(folder, runner(model), case.tolerance) == []
    on_gpu, *rest = gf.compile(model, backend="cuda").placement
    assert on_gpu.backend == "cuda" and len(rest) == ("detector" in case.code)
    assert all("nms" in name for segment in rest for name in segment.reasons)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(properties.cases(family, seeds), id=f"{family.__name__} {seeds}", marks=marks)
        for family in properties.FAMILIES
        for seeds, marks in ((range(30), ()), (range(30, 150), pytest.mark.slow))
    ],
)
def test_random_attributes_match_paddle(cases, kind, recorded):
    accepted = {case: folder for case in cases if not failure(folder := recorded(case, kind))}
    assert len(accepted) >= 0.9 * len(cases), "Paddle itself rejects too many of these"
    found = {str(case): differences(path, runner(path / "model"), case.tolerance) for case, path in accepted.items()}
    assert {case: faults for case, faults in found.items() if faults} == {}


@pytest.mark.parametrize(("case", "kind"), rows(table_math.RANDOM))
def test_random_op_has_paddles_distribution(case, kind, recorded):
    folder = recorded(case, kind)
    run = runner(folder / "model")
    for inputs, [want] in runs(folder):
        [got], [again] = run(inputs), run(inputs)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert not np.array_equal(got, again)
        # Kolmogorov-Smirnov; equal distributions pass this bound in all but one run in 10^9.
        for a, b in zip(got.reshape(-1, 2).T, want.reshape(-1, 2).T, strict=True):
            below = [np.searchsorted(np.sort(sample), b, "right") / len(b) for sample in (a, b)]
            assert np.abs(below[0] - below[1]).max() < 3.3 * np.sqrt(2 / len(b))


@pytest.mark.parametrize(("case", "kind"), rows([case for case in OPS if case.code == "programs.nested_loops"]))
def test_loop_of_floats_runs_in_float16(case, kind, recorded, tmp_path):
    folder = recorded(case, kind)
    gf.load(folder / "model").save(tmp_path / "model.onnx", precision="fp16")
    assert differences(folder, runner(tmp_path / "model.onnx"), 5e-3) == []


@pytest.mark.parametrize(("case", "kind"), rows(table_layers.REFUSED))
def test_form_with_no_exact_translation_is_refused(case, kind, recorded):
    folder = recorded(case, kind)
    assert failure(folder) == ""
    with pytest.raises(gf.UnsupportedError, match=table_layers.REFUSED[case]):
        gf.load(folder / "model")


def test_every_op_of_the_peers_is_in_the_table(test_data, recorded):
    names = {name for path in test_data.glob("ops/paddle*.txt") for name in path.read_text().split()}
    saved = set().union(*(op_names(recorded(case, kind)) for case in OPS + table_math.RANDOM for kind in case.formats))
    assert len(names) == 251
    assert {name for name in names if paddle.support().get(name, "missing")} == set()
    # Paddle writes assign_out as assign_out_. No Python function of its own writes builtin_slice.
    assert names - saved - {name.removesuffix("_") for name in saved} == {"builtin_slice"}
