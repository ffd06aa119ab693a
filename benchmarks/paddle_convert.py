"""Time and peak memory of converting Paddle models to ONNX, each in a fresh process (Linux).

    python -m benchmarks.paddle_convert

GRAPHFERRY_TEST_DATA adds the PP-OCRv4 models, and GRAPHFERRY_PADDLE2ONNX_PYTHON adds Paddle2ONNX's time for them.
The largest model needs 5 GB of temporary disk.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.paddle_coverage import PEER_SETTINGS
from graphferry.readers.paddle import locate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "paddle"))
from paddle_files import perceptron

IN_PROCESS = """
import sys, time
from graphferry import load
start = time.perf_counter()
load(sys.argv[1]).save(sys.argv[2])
print(time.perf_counter() - start)
"""
PEER = "import sys, paddle2onnx; paddle2onnx.export(*sys.argv[1:], optimize_tool=None)"


def measure(*command, cwd, check=True):
    """Seconds, peak resident megabytes and what was printed."""
    start = time.perf_counter()
    child = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | PEER_SETTINGS, cwd=cwd
    )
    printed = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert not (check and status), f"{command} failed"
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, printed


def report(name, source, scratch, repeats=3, peer=None):
    files, target = locate(source), scratch / "out.onnx"
    weights = files.weights.stat().st_size / 1e6
    inside = min(
        float(measure(sys.executable, "-c", IN_PROCESS, source, target, cwd=scratch)[2]) for _ in range(repeats)
    )
    command = Path(sys.executable).with_name("graphferry"), "convert", source, target
    whole, peak, _ = min(measure(*command, cwd=scratch) for _ in range(repeats))
    other = ""
    if peer:
        target.unlink()
        seconds = min(
            measure(peer, "-c", PEER, *files.paths, target, cwd=scratch, check=False)[0] for _ in range(repeats)
        )
        other = f"{seconds:.1f} s" + ("" if target.exists() else ", no file")
    memory = f"{peak:.0f} MB | {1.5 * weights + 200:.0f} MB"
    print(f"| {name} | {weights:.0f} MB | {inside:.2f} s | {whole:.2f} s | {memory} | {other} |", flush=True)


def main():
    print(
        "| Model | Weights | In process | Whole command | Peak memory | 1.5 x weights + 200 MB | Paddle2ONNX |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if data := os.environ.get("GRAPHFERRY_TEST_DATA"):
            for model in sorted(Path(data).absolute().glob("models/paddle/ppocr*")):
                report(model.name, model, scratch, peer=os.environ.get("GRAPHFERRY_PADDLE2ONNX_PYTHON"))
        for layers, width in ((833, 8), (1667, 8), (3333, 8), (6667, 8), (8, 4096), (36, 4096)):
            report(f"{3 * layers:,} nodes, width {width}", perceptron(scratch, layers, width), scratch, repeats=1)


if __name__ == "__main__":
    main()
