"""ONNX's own node tests, through the whole pipeline. `-s` prints the counts that docs/usage.md gives."""

from collections import Counter

import onnx
import pytest
from conformance import agree, node_tests, passes_in_stock, run

import graphferry as gf

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SHARDS = [pytest.param(n, marks=[pytest.mark.slow] if n % 12 else []) for n in range(48)]


def test_all_that_stock_onnx_runtime_passes():
    tests, wrong, refused = list(filter(passes_in_stock, node_tests())), [], []
    for test in tests:
        try:
            if not agree(run(gf.compile(test.model, "onnxruntime", threads=1), test), test.outputs):
                wrong.append(test.name)
        except gf.Error:
            refused.append(test.name)
    print(f"{len(node_tests())} cases, of which stock ONNX Runtime passes {len(tests)}")
    assert (wrong, refused) == ([], []) and len(tests) > 1500


def test_written_for_older_opsets(tmp_path):
    """Each is written exactly, or refused."""
    counts, wrong = Counter(), []
    for test in (test for test in node_tests() if test.plain and "_expanded" not in test.name):
        for opset in 17, 11:
            try:
                gf.load(test.model).save(tmp_path / "m.onnx", opset=opset)
            except gf.Error:
                break
            onnx.checker.check_model(tmp_path / "m.onnx")
            if not passes_in_stock(test._replace(model=tmp_path / "m.onnx")):
                wrong += [(test.name, opset)] * passes_in_stock(test)
            else:
                counts[opset] += 1
    assert not wrong
    assert counts[17] > 900 and counts[11] > 700, counts


def check_shard(backend, shard):
    """Every case of which the backend takes a node, even if ONNX Runtime can't run it."""
    wrong, whole = [], 0
    for test in node_tests()[shard :: len(SHARDS)]:
        try:
            engine = gf.compile(test.model, backend, threads=1)
        except gf.Error as error:
            wrong += [(test.name, str(error))] * passes_in_stock(test)
            continue
        backends = {segment.backend for segment in engine.placement}
        if backends == {backend} or (backend in backends and passes_in_stock(test)):
            whole += backends == {backend}
            try:
                got = run(engine, test)
                # In a pool that overhangs, ONNX Runtime and PyTorch differ from ONNX's answer; then they are followed.
                if not agree(got, test.outputs) and not passes_in_stock(test._replace(outputs=got)):
                    wrong.append(test.name)
            except gf.Error as error:
                wrong.append((test.name, str(error)))
    print(f"{whole} cases wholly on {backend}")
    assert not wrong and whole > 5


@pytest.mark.parametrize("shard", SHARDS)
def test_on_cuda(shard, cuda):
    check_shard("cuda", shard)


@pytest.mark.filterwarnings("ignore:OpenVINO is not exact", "error:OpenVINO gets")
@pytest.mark.parametrize("shard", SHARDS)
def test_on_openvino(shard):
    check_shard("openvino", shard)
