"""MNN's own converter and runtime. They crash on some inputs, so each call runs in a forked child of one server.

Only `MNN` and the bare converter, `_tools`, are imported. MNN.tools would install a package and send usage data.
"""

import functools
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np


class Failed(Exception):
    """MNN refused or crashed."""


@functools.cache
def _server(python):
    return subprocess.Popen([python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _call(job, result, *arguments, python=sys.executable):
    Path(result).unlink(missing_ok=True)
    print(json.dumps([job, str(result), *arguments], default=str), file=_server(python).stdin, flush=True)
    if _server(python).stdout.readline() != "0\n" or not Path(result).exists():  # The converter exits 0 on failure.
        raise Failed(Path(f"{result}.log").read_text(errors="replace")[-600:])
    return result


def convert(source, target, *flags, kind="ONNX"):
    return _call("_convert", target, source, kind, flags)


def build(name, target):
    """Saves the graph of that name in mnn_expressions."""
    return _call("_build", target, name)


def run(path, feed, outputs, nhwc=(), python=sys.executable, low_precision=False):
    """The outputs as MNN's Module API gives them. `nhwc` names the inputs of that format."""
    narrow = {"f": np.float32, "b": np.int32, "i": np.int32, "u": np.uint8}
    np.savez(inputs := f"{path}.in.npz", *(x.astype(narrow[x.dtype.kind]) for x in feed.values()))
    arguments = path, inputs, list(feed), list(outputs), list(nhwc), low_precision
    with np.load(_call("_run", f"{path}.out.npz", *arguments, python=python)) as results:
        return list(results.values())


def _convert(target, source, kind, flags):
    import _tools

    _tools.mnnconvert(["mnnconvert", "-f", kind, "--modelFile", source, "--MNNModel", target, *flags])


def _build(target, name):
    import mnn_expressions

    mnn_expressions.save(name, target)


def _run(target, path, inputs, input_names, output_names, nhwc, low_precision):
    from MNN import expr, nn

    types = {"f": expr.float, "i": expr.int, "u": expr.uint8}
    arguments = [
        expr.const(x, list(x.shape), expr.NHWC if name in nhwc else expr.NCHW, types[x.dtype.kind])
        for name, x in zip(input_names, np.load(inputs).values(), strict=True)
    ]
    options = {"runtime_manager": nn.create_runtime_manager([{"precision": 2}])} if low_precision else {}
    results = nn.load_module_from_file(path, input_names, output_names, **options).forward(arguments)
    assert len(results) == len(output_names)
    plain = [expr.convert(y, expr.NCHW) if y.data_format == expr.NC4HW4 else y for y in results]
    kinds = {expr.float: np.float32, expr.int: np.int32, expr.uint8: np.uint8}
    np.savez(target, *(y.read() if y.size else np.zeros(y.shape, kinds[y.dtype]) for y in plain))


if __name__ == "__main__":
    for line in sys.stdin:
        job, result, *arguments = json.loads(line)
        if not (child := os.fork()):
            with open(f"{result}.log", "w") as log:
                os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
            signal.alarm(300)
            resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))  # From a bad graph, MNN may ask for any amount.
            globals()[job](result, *arguments)
            sys.exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
