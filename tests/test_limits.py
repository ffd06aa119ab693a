"""Small files that would unfold into huge models, and writes that are cut short. Each runs in a process of its own."""

import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_graphs import dense, f32, parse, saved

CAPPED = """
import resource, sys
import graphferry.cli, graphferry.commands, graphferry.inspection
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
sys.exit(graphferry.cli.main("convert m.onnx out.onnx --no-check".split()))
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def doubling_functions():
    head = '<domain: "f", opset_import: ["": 21, "f": 1]>'
    bodies = [f"{head} F{n} (x) => (y) {{ h = f.F{n + 1}(x) y = f.F{n + 1}(h) }}" for n in range(40)]
    last = f"{head} F40 (x) => (y) {{ y = Neg(x) }}"
    return parse(f"(float x) => (float y) {{ y = f.F0(x) }} {' '.join(bodies)} {last}", 21, ', "f": 1')


def nested_loops(depth):
    """Each changes the shape of what it carries."""

    def loop(n):
        inner = loop(n + 1) if n < depth else f"y{n + 1} = Identity(x{n})"
        return f"""y{n} = Loop(count, "", seed)
            <body = b (int64 i{n}, bool c{n}, float[] x{n}) => (bool d{n}, float[] z{n})
            {{ d{n} = Identity(c{n}) {inner} z{n} = Concat<axis=0>(y{n + 1}, x{n}) }}>"""

    return parse(f"(int64 count, float[1] seed) => (float[N] y1) {{ {loop(1)} }}")


def nested_branches():
    graph = (model := dense()).graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    return model


def huge_sparse_weight():
    model = parse("(float x) => (float[N] y) { y = Add(x, w) }")
    parts = (onnx.numpy_helper.from_array(part, "w") for part in (np.float32([1]), np.int64([0])))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2**33]))
    return model


def doubling_constant():
    steps = " ".join(f"n{n} = Neg(c{n}) c{n + 1} = Concat<axis=0>(c{n}, n{n})" for n in range(40))
    return parse(f"(float x) => (float[N] y) {{ {steps} y = Add(x, c40) }}", c0=f32(4))


def huge_fill():
    return parse("(float x) => (float[N, M] y) { c = ConstantOfShape(s) y = Add(x, c) }", s=np.int64([2**20] * 2))


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (doubling_functions, "over 1,000,000 nodes"),
        (lambda: nested_loops(9), "nested over 8 deep"),
        (lambda: nested_loops(8), None),
        (nested_branches, "nested deeper"),
        (huge_sparse_weight, "sparse tensors"),
        (doubling_constant, None),
        (huge_fill, None),
    ],
)
def test_in_a_gigabyte_and_seconds(make, refusal, tmp_path):
    saved(make(), tmp_path / "m.onnx")
    ended = subprocess.run([sys.executable, "-c", CAPPED], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == bool(refusal) and (refusal or "") in ended.stderr, ended.stderr
    assert (tmp_path / "out.onnx").exists() != bool(refusal)


@pytest.mark.parametrize(("handler", "status"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)], ids=["full", "killed"])
@pytest.mark.parametrize("name", ["out.onnx", "out.mnn", "out.gfe", "out.npz"])
def test_a_write_that_is_cut_short_leaves_the_old_file(name, handler, status, tmp_path):
    """Past the size limit, a write fails as on a full disk; or, by default, the kernel kills the process."""
    saved(dense(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=f32(3, 4))
    (tmp_path / name).write_bytes(b"old")
    line = f"run m.onnx --input in.npz --output {name}" if name == "out.npz" else f"convert m.onnx {name}"
    code = f"""
import resource, signal, sys, graphferry.cli
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.exit(graphferry.cli.main({line.split()}))
"""
    ended = subprocess.run([sys.executable, "-B", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == status and "Traceback" not in ended.stderr, ended.stderr
    assert (tmp_path / name).read_bytes() == b"old"
    assert status < 0 or {path.name for path in tmp_path.iterdir()} == {"m.onnx", "in.npz", name}
