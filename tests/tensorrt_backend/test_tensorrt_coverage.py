"""Counts the ops of Paddle's and MNN's TensorRT converters that build as one plan. Run with `-s -m slow`.

The cases are files saved by Paddle and by MNN. An op counts if a case that holds it builds whole.
"""

import contextlib
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from tensorrt_checks import rewritten, spanning

import graphferry as gf
from graphferry.mnn_format.codec import decode

sys.path += [str(Path(__file__).parents[1] / name) for name in ("paddle", "mnn")]
pytest.importorskip("tensorrt_rtx")
pytestmark = pytest.mark.slow


def unbuilt(names, cases, folder):
    """`cases` are the ops that each holds, and its model."""
    built, reasons, outcomes = set(), defaultdict(set), []
    for ops, model in cases:
        try:
            model.save(folder / "m.plan")
            built |= ops
            outcomes.append(True)
        except gf.UnsupportedError as error:
            outcomes.append(False)
            for op in ops:
                reasons[op].update(f"{kind}: {reason}" for _, kind, reason in error.nodes)
    print(f"\n{len(names & built)} of {len(names)} ops, {sum(outcomes)} of {len(outcomes)} cases")
    for name in sorted(names - built):
        print(name, min(reasons[name], default="it is in no case"))
    assert len(names & built) >= 0.95 * len(names)
    return names - built


def test_paddle(test_data, tmp_path, request):
    from oracle import recording
    from oracle.tables import OPS

    if not recording.interpreter("legacy"):
        pytest.skip("needs Paddle: run tests/paddle/setup_oracles.sh")
    names, cache = (
        set((test_data / "ops/paddle_tensorrt.txt").read_text().split()),
        request.config.cache.mkdir("paddle"),
    )
    recording.record(rows := [case for case in OPS if "legacy" in case.formats], "legacy", cache)

    def cases():
        for case in rows:
            folder = recording.folder_of(case, "legacy", cache)
            if ops := recording.op_names(folder) & names:
                model = spanning(folder / "model", [inputs for inputs, _ in recording.runs(folder)])
                assert recording.differences(folder, rewritten(model), case.tolerance) == [], case
                yield ops, model

    assert unbuilt(names, cases(), tmp_path) == {"multiclass_nms", "multiclass_nms3", "roi_align"}


def test_mnn(test_data, tmp_path):
    import mnn_expressions
    import mnn_nets
    import mnn_oracle
    from onnx_graphs import f32, saved
    from test_mnn_reader import ROWS

    names, path = set((test_data / "ops/mnn_tensorrt.txt").read_text().split()), tmp_path / "m.mnn"

    def files():
        for case in ROWS:
            with contextlib.suppress(mnn_oracle.Failed):
                mnn_oracle.convert(saved(case.model(), tmp_path / "m.onnx"), path)
                yield case.feeds()
        for name in mnn_expressions.GRAPHS:
            mnn_oracle.build(name, path)
            yield [{"x": f32(*mnn_expressions.SHAPE)}]
        for write in mnn_nets.NETS:
            (net := mnn_nets.Net()).save(path, *write(net))
            yield [net.feed]

    def cases():
        for feeds in files():
            if ops := {op.type for op in decode(path.read_bytes()).ops} & names:
                with contextlib.suppress(gf.UnsupportedError):  # MNN's converter left an op untranslated.
                    yield ops, spanning(path, feeds)

    assert unbuilt(names, cases(), tmp_path) == {"DetectionPostProcess"}
