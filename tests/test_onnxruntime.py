import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, stock

import graphferry as gf
from graphferry.backends.onnxruntime import Runner


def runner(proto):
    return Runner(gf.load(proto).graph, 1)


def test_outputs_share_memory_with_nothing():
    graph = """(float[3, 4] x) =>
        (float[3, 4] x, float[12] flat, float[3, 4] a, float[3, 4] b, float[3, 4] a, float[2000] w) {
        s = Constant<value_ints=[12]>() flat = Reshape(x, s) a = Neg(x) b = Identity(a) }"""
    run, x = runner(parse(graph, w=f32(2000))).run, f32(3, 4)
    first = run([x])
    for a, b in itertools.combinations([x, *first, *run([x])], 2):
        assert not np.shares_memory(a, b)
    for array in first:
        array[...] = 0
    assert_same(run([x]), [f32(3, 4), x.ravel(), -x, -x, -x, f32(2000)])


def test_strided_inputs():
    x = f32(4, 6)[::-1, ::2].T
    assert_same(runner(parse("(float[3, 4] x) => (float[3, 4] y) { y = Neg(x) }")).run([x]), [-x])


def test_large_weights_inside_branches():
    branches = """<then_branch = t () => (float[2000] p) { p = Add(x, w) },
        else_branch = e () => (float[2000] q) { q = Mul(x, w) }>"""
    proto = parse(f"(float[2000] x, bool flag) => (float[2000] y) {{ y = If(flag) {branches} }}")
    for seed, branch in enumerate(proto.graph.node[0].attribute):
        branch.g.initializer.extend(parse("() => () {}", w=f32(2000, seed=seed + 1)).graph.initializer)
    for flag in np.array(True), np.array(False):
        assert_same(runner(proto).run([f32(2000), flag]), stock(proto, f32(2000), flag))


def test_a_failure_names_the_node_and_prints_nothing(capfd):
    run = runner(parse("(float[4] x, int64[1] i) => (float[1] y) { [lookup] y = Gather(x, i) }")).run
    with pytest.raises(gf.BackendError, match=r"lookup.*out of data bounds") as caught:
        run([f32(4), np.int64([9])])
    assert ".cc" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_every_node_without_a_kernel_is_listed():
    graph = """(int16[4] x, float[4] f) => (int16[4] y, float[4] z) {
        [one] a = Max(x, x) [fine] b = Neg(x) [two] y = Min(a, b) [three] z = com.microsoft.Nonesuch(f) }"""
    with pytest.raises(gf.UnsupportedError, match="int16") as caught:
        runner(parse(graph.replace("Max(x, x)", "Max(x, b)"), 21, ', "com.microsoft": 1'))
    assert {name for name, _, _ in caught.value.nodes} == {"one", "two", "three"}


@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("", "1"), ("0", "0")])
def test_telemetry_is_off_unless_turned_on(given, seen, tmp_path):
    # A stand-in for the runtime, so that the real one never starts with its telemetry on.
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nprint(os.environ['ORT_DISABLE_TELEMETRY'])\ndef disable_telemetry_events(): pass"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {} if given is None else {"ORT_DISABLE_TELEMETRY": given}
    code = "from graphferry.backends.onnxruntime import _runtime; _runtime()"
    result = subprocess.run([sys.executable, "-c", code], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == seen, result.stderr
