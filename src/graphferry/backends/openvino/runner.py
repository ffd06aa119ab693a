"""The only module that imports OpenVINO."""

import functools
import importlib.util
import math
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, OutputFixPass

from graphferry.accuracy import TOLERANCES, compare
from graphferry.backends import onnxruntime
from graphferry.backends.openvino.support import INT32, watch
from graphferry.errors import BackendError, printable
from graphferry.graph import clone, shapes
from graphferry.writers.onnx import MAX_INLINE_BYTES, large_weights, standardize

_CONVERTER = "openvino.tools.ovc"
_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    "EXECUTION_MODE_HINT": "ACCURACY",
    "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 where the CPU has it.
    "SNIPPETS_MODE": "DISABLE",  # Its generator of fused kernels crashes on some graphs, and gains little.
}
_MOST_CHECKS, _MOST_SIZES = 20, 4096


class Inexact(UserWarning):
    """OpenVINO would have got a call wrong, so ONNX Runtime ran it."""


def installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


@functools.cache
def core() -> Any:
    """Imports OpenVINO without its model converter, which sends a telemetry event as it loads."""
    if not installed():
        raise BackendError("the openvino backend needs the openvino extra: pip install '.[openvino]' in a clone")
    fresh = "openvino" not in sys.modules
    if fresh:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if fresh:
            del sys.modules[_CONVERTER]
    if fresh:
        openvino.__getattr__ = _converter_on_demand  # type: ignore[method-assign]
    return openvino.Core()


def _converter_on_demand(name: str) -> Any:
    """The caller's own use of openvino.convert_model still works."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


def _threading(threads: int | None) -> dict[str, Any]:
    """Threads that aren't pinned can wake on one core and stay there for 0.1 s.

    But processes that each take a share of the machine would all be pinned to the same cores.
    """
    if not threads:
        return {}
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else threads
    return {"INFERENCE_NUM_THREADS": threads} | ({"ENABLE_CPU_PINNING": False} if threads < cores else {})


def _fits(x: np.ndarray) -> bool:
    if x.dtype.itemsize < 4 or not x.size:
        return bool(x.size)
    low, high = (-math.inf, math.inf) if x.dtype.kind == "f" else (INT32.min - 1, INT32.max + 1)
    return low < np.minimum.reduce(x, None).item() and np.maximum.reduce(x, None).item() < high


class Runner:
    """Takes and returns arrays in the graph's order. A call that OpenVINO would get wrong runs on ONNX Runtime."""

    def __init__(self, model: ir.Model, threads: int | None = None) -> None:
        if sum(tensor.nbytes for _, tensor in large_weights(model.graphs())) > MAX_INLINE_BYTES:
            raise BackendError(f"the openvino backend takes up to {MAX_INLINE_BYTES / 1e9} GB of weights")
        self._source, self._threads, self._count = model, threads, len(model.graph.outputs)
        self._checks: dict[tuple[Any, ...], int] = {}  # by input sizes, how many calls may still be checked
        self._wrong = False
        self.checking = True
        self.skips_new_sizes = False  # A size that comes only once isn't worth running twice.
        shapes.infer(model := clone(model))
        self._watched = watch(model.graph)
        model = standardize(model)
        OutputFixPass()(model)
        NameFixPass()(model)
        for value in model.graph.outputs:
            value.shape = None
        for value in model.graph.inputs:  # Sizes of one name may differ.
            value.shape = value.shape and ir.Shape([n if isinstance(n, int) else None for n in value.shape])
        try:
            read = core().read_model(ir.to_proto(model).SerializeToString())
            self._compiled = core().compile_model(read, "CPU", _SETTINGS | _threading(threads))
        except BackendError:
            raise
        except Exception as error:  # Its exception classes share no other base.
            raise BackendError(f"OpenVINO cannot load the model: {printable(' '.join(str(error).split()))}") from error
        self._tensor = sys.modules["openvino"].Tensor
        self._one_thread = self._compiled.get_property("INFERENCE_NUM_THREADS") == 1
        self._idle = [self._compiled.create_infer_request()]  # A request serves one thread at a time.

    @functools.cached_property
    def _stand_in(self) -> onnxruntime.Runner:
        return onnxruntime.Runner(self._source, self._threads)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        sizes = tuple([x.shape for x in inputs])
        new = sizes not in self._checks
        if new and len(self._checks) >= _MOST_SIZES:
            self._checks.clear()
        checks = self._checks.setdefault(sizes, _MOST_CHECKS)
        if self._wrong or (new and self.skips_new_sizes):
            return self._stand_in.run(inputs)
        results = self._attempt(inputs)
        if results is None:
            results = self._stand_in.run(inputs)  # If the inputs are at fault, this says so by the node's name.
            warnings.warn("OpenVINO is not exact on these inputs, so ONNX Runtime ran them", Inexact, stacklevel=2)
        elif checks and self.checking:
            results, telling = self._checked(inputs, results)
            self._checks[sizes] = 0 if telling else checks - 1
            if telling and all(x.shape is not None and x.shape.is_static() for x in self._source.graph.inputs):
                self.__dict__.pop("_stand_in", None)  # It holds a copy of the weights.
        return results

    def _checked(self, inputs: Sequence[np.ndarray], results: list[np.ndarray]) -> tuple[list[np.ndarray], bool]:
        """OpenVINO gets a few graphs wrong, some only at some sizes. Also says if the input could have shown that."""
        wanted = self._stand_in.run(inputs)
        verdicts = [compare(got, want, TOLERANCES["fp32"]) for got, want in zip(results, wanted, strict=True)]
        if failed := [verdict.reason for verdict in verdicts if verdict.status == "failed"]:
            self._wrong = True
            warnings.warn(f"OpenVINO gets this model wrong ({failed[0]}); using ONNX Runtime", Inexact, stacklevel=3)
            return wanted, True
        return results, any(verdicts) and any(x.min() != x.max() for x in inputs)

    def _infer(self, request: Any, inputs: Sequence[np.ndarray]) -> Any:
        for number, x in enumerate(inputs):  # `infer` would take them too, but spends 0.1 ms finding out what they are.
            # NumPy has two int64 types, of which OpenVINO knows only the one that a name gives.
            shared, x = x.flags.carray and x.ndim > 0, x.view(x.dtype.str)
            request.set_input_tensor(number, self._tensor(x if shared else x.copy(), shared_memory=shared))
        if not self._one_thread:
            return request.infer()
        # With one thread, `infer` leaves a run that failed in a queue, and the next run of any model crashes on it.
        request.start_async()
        request.wait()
        return request.results

    def _attempt(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        if not all(map(_fits, inputs)):
            return None
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        try:
            results = self._infer(request, inputs).to_tuple()
        except RuntimeError:
            return None
        self._idle.append(request)
        return None if self._watched and not math.isfinite(results[-1]) else list(results[: self._count])
