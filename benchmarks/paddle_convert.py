"""Time and peak memory of converting Paddle models to ONNX, each in a fresh process (Linux).

    python -m benchmarks.paddle_convert

GRAPHFERRY_TEST_DATA adds the PP-OCRv4 models, and `tests/paddle/setup_oracles.sh --peer` adds Paddle2ONNX's times.
The largest model needs 5 GB of temporary disk.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.paddle_coverage import PEERS, run_peer
from graphferry.readers.paddle import locate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "paddle"))
from paddle_files import perceptron, residual_blocks

PERCEPTRONS = (833, 8), (3333, 8), (6667, 8), (6667, 96), (6667, 256), (24, 1024), (36, 4096)
GENERATED = [(f"{5 * blocks:,} nodes, residual", residual_blocks, blocks, 8) for blocks in (500, 2000, 4000)]
GENERATED += [(f"{3 * layers:,} nodes, width {width}", perceptron, layers, width) for layers, width in PERCEPTRONS]

IN_PROCESS = """
import sys, time
from graphferry import load
start = time.perf_counter()
load(sys.argv[1]).save(sys.argv[2])
print(time.perf_counter() - start)
"""


def measure(*command):
    """Seconds, peak resident megabytes and what was printed."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    printed = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert not status, f"{command} failed"
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, printed


def peer_time(variable, files, target):
    target.unlink(missing_ok=True)
    seconds = min(timeit.repeat(lambda: run_peer(variable, [(files, target, 9)], target.parent), number=1, repeat=3))
    return f"{seconds:.1f} s" + ("" if target.exists() else ", no file")


def report(name, source, scratch, repeats=3, peers=False):
    files, target = locate(source), scratch / "out.onnx"
    weights = files.weights.stat().st_size / 1e6
    inside = min(float(measure(sys.executable, "-c", IN_PROCESS, source, target)[2]) for _ in range(repeats))
    command = Path(sys.executable).with_name("graphferry"), "convert", source, target
    runs = (min(measure(*command, *options) for _ in range(repeats)) for options in (["--no-check"], []))
    cells = [name, f"{weights:.0f} MB", f"{1.5 * weights + 200:.0f} MB", f"{inside:.2f} s"]
    cells += [f"{seconds:.2f} s, {peak:.0f} MB" for seconds, peak, _ in runs]
    cells += [peer_time(variable, files, target) if peers else "" for variable, _ in PEERS.values()]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    columns = ["Model", "Weights", "1.5 x weights + 200 MB", "In process", "`convert --no-check`", "`convert`"]
    columns += [f"Paddle2ONNX {release}" for release in PEERS]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if data := os.environ.get("GRAPHFERRY_TEST_DATA"):
            for model in sorted(Path(data).absolute().glob("models/paddle/ppocr*")):
                report(model.name, model, scratch, peers="GRAPHFERRY_PADDLE2ONNX_PYTHON" in os.environ)
        with ProcessPoolExecutor(1) as apart:  # A command's peak would start from this process's own.
            for name, write, *sizes in GENERATED:
                report(name, apart.submit(write, scratch, *sizes).result(), scratch, repeats=1)


if __name__ == "__main__":
    main()
