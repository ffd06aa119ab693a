"""Runs .mnn files on the CPU with MNN's own runtime. The only module that imports it.

It imports plain `MNN`, and never `MNN.tools`, which installs a package and sends usage data.
"""

import ctypes
import importlib.util
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphferry.errors import BackendError, InputError, printable
from graphferry.passes.cpu import tuned_for
from graphferry.writers import mnn as writer

_LOCK = threading.RLock()  # MNN's tensors and thread pool belong to the process.
_INT32 = np.iinfo(np.int32)


def is_installed() -> bool:
    return importlib.util.find_spec("MNN") is not None


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """MNN describes the CPU on the standard output, which may be a report."""
    with _LOCK:
        stdout = os.dup(1)
        os.dup2(2, 1)
        try:
            yield
        finally:
            ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
            os.dup2(stdout, 1)
            os.close(stdout)


class Module:
    """A file as MNN alone reads it. Takes and returns arrays of the given graph's names, order and types."""

    def __init__(self, path: Path, graph: ir.Graph, threads: int | None = None) -> None:
        self._inputs = [x.name or "" for x in graph.inputs]
        self._outputs = [(y.name, y.dtype.numpy()) for y in graph.outputs if y.dtype]
        with _printing_to_stderr():
            import MNN

            self._expr = MNN.expr
            self._runtime = MNN.nn.create_runtime_manager([{"numThread": threads or min(os.cpu_count() or 1, 4)}])
            self._runtime.set_external(f"{path}.weight")
            names = [name for name, _ in self._outputs]
            try:
                self._module = MNN.nn.load_module_from_file(
                    str(path), self._inputs, names, runtime_manager=self._runtime
                )
            except Exception as error:  # It raises no narrower class.
                raise BackendError(printable(f"MNN cannot load {path}")) from error
            declared = self._module.get_info()["inputs"]
        self._layouts = [MNN.expr.NHWC if x.data_format == MNN.expr.NHWC else MNN.expr.NCHW for x in declared]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        expr = self._expr
        types = {"float32": expr.float, "int32": expr.int, "uint8": expr.uint8}
        arrays = list(map(narrowed, self._inputs, inputs))
        with _LOCK:
            arguments = [
                expr.const(x, list(x.shape), layout, types[x.dtype.name])
                for x, layout in zip(arrays, self._layouts, strict=True)
            ]
            results = self._module.forward(arguments)
            if len(results) != len(self._outputs):
                raise BackendError("MNN failed: the inputs' sizes don't fit, or an integer overflowed or divided by 0")
            plain = [expr.convert(y, expr.NCHW) if y.data_format == expr.NC4HW4 else y for y in results]
            # What `read` returns is a view of memory that the next run reuses.
            return [
                y.read().astype(dtype) if y.size else np.zeros(y.shape, dtype)
                for y, (_, dtype) in zip(plain, self._outputs, strict=True)
            ]


def narrowed(name: str, x: np.ndarray) -> np.ndarray:
    """An input in the type that an .mnn file declares for it."""
    if x.dtype == np.int64 and not _INT32.min <= x.min(initial=0) <= x.max(initial=0) <= _INT32.max:
        raise InputError(f"{name!r} holds an integer that doesn't fit 32 bits, which is all that MNN has")
    return np.asarray(x, "float32" if x.dtype.kind == "f" else "uint8" if x.dtype == np.uint8 else "int32", order="C")


class Runner(Module):
    """A model, through a temporary file."""

    def __init__(self, model: ir.Model, threads: int | None = None) -> None:
        folder = tempfile.mkdtemp(prefix="graphferry-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        writer.write(tuned_for("mnn", model), path := Path(folder, "model.mnn"))
        super().__init__(path, model.graph, threads)
        path.unlink()  # Only a side file is read later.
