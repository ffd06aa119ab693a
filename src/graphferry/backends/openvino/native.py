"""The only module that imports OpenVINO."""

import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry.errors import BackendError, printable

_CONVERTER = "openvino.tools.ovc"
_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    "EXECUTION_MODE_HINT": "ACCURACY",
    "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 where the CPU has it.
    "SNIPPETS_MODE": "DISABLE",  # Its generator of fused kernels crashes on some graphs, and gains little.
}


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


class Compiled:
    def __init__(self, onnx: bytes, threads: int | None) -> None:
        try:
            self._compiled = core().compile_model(core().read_model(onnx), "CPU", _SETTINGS | _threading(threads))
        except BackendError:
            raise
        except Exception as error:  # Its exception classes share no other base.
            raise BackendError(f"OpenVINO cannot load the model: {printable(' '.join(str(error).split()))}") from error
        self._tensor = sys.modules["openvino"].Tensor
        self._one_thread = self._compiled.get_property("INFERENCE_NUM_THREADS") == 1
        self._idle = [self._compiled.create_infer_request()]  # A request serves one thread at a time.

    def run(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...] | None:
        """None if it fails."""
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        try:
            results = self._infer(request, inputs).to_tuple()
        except RuntimeError:
            return None
        self._idle.append(request)
        return results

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
