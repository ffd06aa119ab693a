"""Counts the ops of Paddle's and MNN's TensorRT converters that build as one plan. `-s` prints the counts.

The cases are files saved by Paddle and by MNN. An op counts if a case that holds it builds whole.
"""

import contextlib
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from tensorrt_checks import rewritten, spanning

import graphferry as gf
from graphferry.mnn_format.codec import decode
from graphferry.mnn_format.schema import Table

sys.path += [str(Path(__file__).parents[1] / name) for name in ("paddle", "mnn")]
pytest.importorskip("tensorrt_rtx")


def unbuilt(names, cases, folder):
    """`cases` are the ops that each holds, and its model."""
    built, reasons, outcomes, causes = set(), defaultdict(set), [], Counter()
    for ops, model in cases:
        try:
            model.save(folder / "m.plan")
            built |= ops
            outcomes.append(True)
        except gf.UnsupportedError as error:
            outcomes.append(False)
            causes.update({reason for _, _, reason in error.nodes})
            for op in ops:
                reasons[op].update(f"{kind}: {reason}" for _, kind, reason in error.nodes)
    print(f"\n{len(names & built)} of {len(names)} ops, {sum(outcomes)} of {len(outcomes)} cases")
    print(*(f"{count} cases: {reason[:120]}" for reason, count in causes.most_common()), sep="\n")
    for name in sorted(names - built):
        print(name, min(reasons[name], default="it is in no case"))
    assert len(names & built) >= 0.95 * len(names)
    return names - built


def test_paddle(test_data, tmp_path, request):
    from oracle import recording
    from oracle.case import FORMATS, both, f32, i64
    from oracle.tables import OPS

    if not all(map(recording.interpreter, FORMATS)):
        pytest.skip("needs Paddle: run tests/paddle/setup_oracles.sh")
    names, cache = (
        set((test_data / "ops/paddle_tensorrt.txt").read_text().split()),
        request.config.cache.mkdir("paddle"),
    )
    # The table has the first two only beside ops that don't build. The others are the names in Paddle 3.
    x, y = f32("n", 4, 3), i64("m", low=0, high=4)
    rows = {
        "legacy": [both("P.index_select(x, y, 1)", x, y), both("P.numel(x)", x)],
        "pir": [both("x.flatten(1)", x), both("F.one_hot(x, 4)", y)],
    }
    rows["legacy"] += [case for case in OPS if "legacy" in case.formats]

    for kind in rows:
        recording.record(rows[kind], kind, cache)

    def cases():
        for kind, case in [(form, row) for form in rows for row in rows[form]]:
            folder = recording.folder_of(case, kind, cache)
            if ops := recording.op_names(folder) & names:
                model = spanning(folder / "model", [inputs for inputs, _ in recording.runs(folder)])
                assert recording.differences(folder, rewritten(model), case.tolerance) == [], case
                yield ops, model

    assert unbuilt(names, cases(), tmp_path) == {"multiclass_nms", "multiclass_nms3", "roi_align"}


def batch_product(n):
    inputs = n.input(n.normal(2, 3, 4)), n.input(n.normal(2, 5, 4))
    return [n.BatchMatMul(*inputs, main=Table("BatchMatMul", transpose_b=True))]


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
        for write in (*mnn_nets.NETS, batch_product):
            (net := mnn_nets.Net()).save(path, *write(net))
            yield [net.feed]

    def cases():
        for feeds in files():
            if ops := {op.type for op in decode(path.read_bytes()).ops} & names:
                with contextlib.suppress(gf.UnsupportedError):  # MNN's converter left an op untranslated.
                    yield ops, spanning(path, feeds)

    assert unbuilt(names, cases(), tmp_path) == {"DetectionPostProcess"}
