"""Runs a model on the CPU with ONNX Runtime. The only module that imports it."""

import functools
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass, NameFixPass, OutputFixPass

from graphferry import memory, opsets
from graphferry.backends import pieces
from graphferry.backends.numpy_kernels import Segments
from graphferry.errors import BackendError, UnsupportedError, printable
from graphferry.graph import IR_VERSION, clone, composites, custom, nans, op_name, subgraphs
from graphferry.passes import axes
from graphferry.writers import wire
from graphferry.writers.onnx import large_weights, raw_bytes, refer_outside, standardize, stream

_MOST_BUFFER_BYTES = 2**31  # A larger tensor is taken only as an OrtValue, which can't hold packed types.
# One folds a Pad of zeros into a MaxPool, which pads with -inf. The other makes a node that is slower than its parts.
_UNWANTED = ["Pad_Fusion", "SkipLayerNormFusion"]
_COPYING = ["ConvAddFusion", "ConvBNFusion", "ConvMulFusion", "MatMul_BatchNormalization_Fusion", "NchwcTransformer"]
_NO_KERNEL = re.compile("Could not find an implementation|is not a registered function/op")


def _runtime() -> ModuleType:
    """Imports ONNX Runtime with its telemetry off, unless the user set ORT_DISABLE_TELEMETRY=0."""
    silent = os.environ.get("ORT_DISABLE_TELEMETRY") != "0"
    if silent:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    if silent:
        onnxruntime.disable_telemetry_events()  # For a runtime that was started before the variable was set.
    return onnxruntime


def open_session(
    model: bytes | str, threads: int | None = None, weights: Mapping[str, Any] | None = None, lean: bool = False
) -> Any:
    """A CPU session for a serialized model or a path. `weights` holds (name, tensor) by external location.

    A `lean` one is slower, as it reads the weights where they lie, and makes no folded or packed copies of them.
    """
    runtime = _runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Errors come back as exceptions.
    options.intra_op_num_threads = threads or 0
    if lean:
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    buffers, values = {}, {}
    for location, (name, tensor) in (weights or {}).items():
        if tensor.nbytes < _MOST_BUFFER_BYTES or tensor.dtype.bitwidth < 8:
            buffers[location] = raw_bytes(tensor)
        else:
            data = raw_bytes(tensor).view(f"u{tensor.dtype.bitwidth // 8}").reshape(tensor.shape.numpy())
            values[name] = runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(data, int(tensor.dtype))
    if buffers:
        sizes = [len(buffer) for buffer in buffers.values()]
        options.add_external_initializers_from_files_in_memory(list(buffers), list(buffers.values()), sizes)
    if values:
        options.add_external_initializers(list(values), list(values.values()))
    disabled = _UNWANTED + _COPYING * lean
    try:
        session = runtime.InferenceSession(
            model, options, ["CPUExecutionProvider"], enable_fallback=False, disabled_optimizers=disabled
        )
    except Exception as error:  # Its exception classes share no other base.
        raise BackendError(f"ONNX Runtime cannot load the model: {_explain(error)}") from error
    session.borrowed = (buffers, values) if lean else None  # They must outlive it.
    return session


def _explain(error: Exception) -> str:
    """The message without its status code, and without the C++ file and function that raised it."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:[^\n(]*::[^\n]*?\)(?: const)?(?: \[with [^\]]*\])?|\w+) ", "", text)
    return printable(" ".join(text.split()))


def without_kernels(model: ir.Model) -> list[tuple[str, str, str]]:
    """ONNX Runtime stops at the first node that it has no kernel for, so each kind of node is tried alone."""
    composites.expand(model := clone(model))
    opsets.convert(model, opsets.least(model))
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]

    @functools.cache
    def lacks(graph: bytes) -> bool:
        alone = onnx.ModelProto(ir_version=IR_VERSION, opset_import=imports, graph=onnx.GraphProto.FromString(graph))
        try:
            open_session(alone.SerializeToString(), threads=1)
        except BackendError as error:
            return bool(_NO_KERNEL.search(str(error)))
        return False

    found = []
    for node in model.graph.all_nodes():
        if (
            subgraphs(node)
            or op_name(node) == custom.NODE
            or any(x is not None and x.type is None for x in node.inputs)
        ):
            continue
        inputs = [x and ir.Value(name=f"x{index}", type=x.type) for index, x in enumerate(node.inputs)]
        outputs = [ir.Value(name=f"y{index}") for index in range(len(node.outputs))]
        alone = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name="node")
        graph = ir.Graph(list(filter(None, inputs)), outputs, nodes=[alone], name="graph")
        if lacks(ir.to_proto(graph).SerializeToString()):
            types = ", ".join(str(x.dtype).lower() for x in node.inputs if x is not None)
            found.append((node.name or "", op_name(node), f"ONNX Runtime has no CPU kernel for it on ({types})"))
    return list(dict.fromkeys(found))


def _prepared(model: ir.Model) -> tuple[bytes, dict[str, Any], list[str | None], list[str | None]]:
    """What a session is opened with, and the names of its inputs and outputs."""
    model = standardize(axes.settled_at_run_time(nans.guard(model)))
    for fix in (LiftSubgraphInitializersToMainGraphPass(), OutputFixPass(), NameFixPass()):
        fix(model)
    inputs, outputs = ([value.name for value in side] for side in (model.graph.inputs, model.graph.outputs))
    for value in model.graph.outputs:
        value.shape = None
    # Weights go round protobuf, which would copy them twice and can't hold 2 GB.
    weights = {}
    for index, (value, tensor) in enumerate(large_weights([model.graph])):
        weights[f"weight{index}"] = value.name, tensor
        refer_outside(value, f"weight{index}", 0)
    stream(model, [], file := io.BytesIO())
    return file.getvalue(), weights, inputs, outputs


def _in_pieces(model: bytes, threads: int | None, weights: Mapping[str, Any]) -> pieces.Pieces | None:
    weight_bytes = sum(tensor.nbytes for _, tensor in weights.values())
    return pieces.cut(model, weight_bytes, lambda piece: open_session(piece, threads, weights, lean=True))


class Runner:
    """Takes and returns arrays in the graph's order. The model is left as it is.

    Given a function that reads the model, a `lean` one holds no graph of its own while ONNX Runtime builds another,
    and runs a very long one in pieces.
    """

    def __init__(
        self, source: ir.Model | Callable[[], ir.Model], threads: int | None = None, lean: bool = False
    ) -> None:
        model = source() if callable(source) else source
        self._segments = Segments(model, lambda part: Runner(part, threads, lean)) if custom.uses(model) else None
        if self._segments is not None:
            return
        serialized, weights, self._inputs, self._outputs = _prepared(model)
        del model
        self._session: Any = None
        if lean and callable(source):
            memory.give_back()
            self._session = _in_pieces(serialized, threads, weights)
        try:
            self._session = self._session or open_session(serialized, threads, weights, lean)
        except BackendError as error:
            if _NO_KERNEL.search(str(error)) and (nodes := without_kernels(source() if callable(source) else source)):
                raise UnsupportedError("run on onnxruntime", nodes) from error
            raise

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._segments is not None:
            return self._segments.run(inputs)
        if self._session is None:
            raise BackendError("the engine is closed")
        return _run(self._session, self._outputs, dict(zip(self._inputs, inputs, strict=True)))

    def close(self) -> None:
        self._session = self._segments = None


def run_once(model: ir.Model, inputs: Sequence[np.ndarray], threads: int | None = None) -> list[np.ndarray]:
    """Packing the weights would cost more than it saves in one run."""
    return Runner(model, threads, lean=True).run(inputs)


class StockSession:
    """An ONNX file as ONNX Runtime alone reads it, with none of graphferry's changes. Only a `lean` one `may_cut`."""

    def __init__(self, model: str, threads: int | None = None, lean: bool = False, may_cut: bool = False) -> None:
        light = lean and _without_copies(Path(model), threads, may_cut)
        self._session = light or open_session(model, threads, lean=lean)
        self.pieces = len(light.models) if isinstance(light, pieces.Pieces) else 1
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, _run(self._session, self._outputs, inputs), strict=True))


def _without_copies(path: Path, threads: int | None, may_cut: bool) -> Any:
    """ONNX Runtime would hold a file's own weights twice. None if that fails, so that it judges the file itself."""
    with suppress(ValueError, DecodeError, BackendError):
        model, weights = wire.weights_apart(path)
        cut = may_cut and _in_pieces(model, threads, weights)
        return cut or (weights and open_session(model, threads, weights, lean=True))
    return None


def _run(session: Any, outputs: Sequence[str | None], inputs: dict[Any, np.ndarray]) -> list[np.ndarray]:
    try:
        return session.run(outputs, inputs)
    except Exception as error:
        raise BackendError(f"ONNX Runtime failed: {_explain(error)}") from error
