"""A very long model is checked in pieces, which must say what stock ONNX Runtime says of the whole."""

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, saved, stock
from pass_checks import assert_close, session
from random_graphs import random_graph

import graphferry as gf
from graphferry.backends import pieces
from graphferry.backends.onnxruntime import StockSession

X = f32(2, 64)
ENDS = "(float[N, 64] x) => (float[N, 64] y)"


@pytest.fixture
def cut(tmp_path, monkeypatch):
    def opened(model, nodes=1):
        monkeypatch.setattr(pieces, "_MOST_WHOLE_NODES", 0)
        monkeypatch.setattr(pieces, "_PIECE_NODES", nodes)
        return StockSession(str(saved(model, tmp_path / "m.onnx")), 1, lean=True, may_cut=True)

    return opened


@pytest.mark.parametrize("seed", range(20))
def test_random_graph(cut, seed):
    model, feeds = random_graph(seed, empty=False)
    checked = cut(model, nodes=7 + seed)
    assert (checked.pieces == 1) == any(node.op_type in ("If", "Loop") for node in model.graph.node)
    for feed in feeds:
        for got, want in zip(checked.run(feed).values(), session(model).run(None, feed), strict=True):
            assert_close(got, want, 1e-5)


def test_inputs_weights_and_outputs_reach_later_pieces(cut):
    graph = """(float[N, 64] x, float unread) => (float[N, 64] y, float[N, 64] early) {
        early = MatMul(x, w)  a = Clip(early, "", top)  b = Mul(a, x)  c = Sub(b, early)  y = MatMul(c, w) }"""
    checked = cut(model := parse(graph, w=f32(64, 64), top=np.float32(2)))
    got = checked.run({"x": X, "unread": f32()})
    assert checked.pieces == 5 and list(got) == ["y", "early"]
    assert_same(got.values(), stock(model, X, f32()))


@pytest.mark.parametrize(
    "graph",
    [
        f"{ENDS} {{ s = SequenceConstruct(x)  y = ConcatFromSequence <axis = 0> (s) }}",
        f"{ENDS} {{ b = Cast <to = 16> (x)  y = Cast <to = 1> (b) }}",
        f"{ENDS} {{ y = Tanh(a)  a = Sin(x) }}",
        f"{ENDS} {{ y = Tanh(x)  unread = Sin(x) }}",
        "(float[N, 64] x) => (float[N, 64] y, float[N, 64] x) { a = Sin(x)  y = Tanh(a) }",
        """(float[2, 64] x) => (float[M, 2, 64] y) { a = Sin(x)  never = Constant <value_int = 0> ()
            y = Loop(never, "") <body = b (int64 i, bool on) => (bool more, float[] each) {
                more = Identity(on)  each = Neg(a) }> }""",
    ],
    ids=["sequence", "bfloat16", "unsorted", "no output", "input as output", "loop"],
)
def test_what_cannot_be_cut_runs_whole(cut, graph):
    checked = cut(model := parse(graph))
    assert checked.pieces == 1
    assert_close(checked.run({"x": X})["y"], stock(model, X)[0], 1e-5)


def test_large_weights_keep_a_model_whole(cut):
    graph = f"{ENDS} {{ a = MatMul(x, w)  b = MatMul(a, v)  y = Tanh(b) }}"
    assert [cut(parse(graph, w=f32(64, n), v=f32(n, 64))).pieces for n in (32, 128)] == [3, 1]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("a = Sin(x)  b = Cos(a)  a = Tanh(b)  y = Neg(a)", "Duplicate definition"),
        ("[twin] a = Sin(x)  [twin] y = Neg(a)", "same node name"),
        ("a = Sin(x)  y = Add(a, absent)", "absent"),
        ("a = Sin(x)  y = Add(a, three)", "Incompatible dimensions"),
        ("a = Cast <to = 7> (x)  y = Add(x, a)", "Type Error"),
        (
            "a = Cast <to = 5> (x)  b = Neg(a)  c = Abs(b)  d = Where(yes, c, b)  y = Cast <to = 1> (d)",
            "implementation",
        ),
    ],
)
def test_a_file_that_does_not_load_whole_does_not_load_in_pieces(cut, nodes, words):
    with pytest.raises(gf.BackendError, match=f"cannot load.*{words}"):
        cut(parse(f"{ENDS} {{ {nodes} }}", three=f32(3), yes=np.array(True)))


def test_declared_sizes_are_enforced(cut):
    with pytest.raises(gf.BackendError, match="invalid dimensions for input: x"):
        cut(parse(f"{ENDS} {{ a = Sin(x)  y = Tanh(a) }}")).run({"x": f32(2, 3)})
