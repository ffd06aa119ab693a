"""The one adapter for TensorRT 10, TensorRT 11 and TensorRT-RTX. It uses only what all three have."""

import functools
import importlib
import importlib.util
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphferry.errors import BackendError, InputError, printable
from graphferry.writers import onnx as onnx_writer
from graphferry.writers.tensorrt.profiles import Profile

PACKAGES = ("tensorrt", "tensorrt_rtx")
# Places in TensorRT's own source, and its complaint that there is no driver, which building for RTX doesn't need.
_NOISE = re.compile(r"\[\w+\.\w+:[^\]]*\] | In \w+ at \S+:\d+|Error Code 1: Cuda Runtime \(In catchCudaError.*|#\d+#")
Reasons = dict[str, tuple[str, str]]  # by the name of the source's node: the op at fault, and why


class Rejected(Exception):
    """`nodes` has TensorRT's reasons by the source's node name, as far as it names any."""

    def __init__(self, reason: str, nodes: Reasons) -> None:
        super().__init__(reason)
        self.nodes = nodes


def library() -> Any:
    """The package that GRAPHFERRY_TENSORRT names, or else the first that is installed."""
    chosen = os.environ.get("GRAPHFERRY_TENSORRT")
    if chosen and chosen not in PACKAGES:
        raise InputError(f"GRAPHFERRY_TENSORRT must be {' or '.join(PACKAGES)}, not {chosen!r}")
    for name in [chosen] if chosen else PACKAGES:
        if importlib.util.find_spec(name):
            try:
                return importlib.import_module(name)
            except (ImportError, OSError) as error:
                raise BackendError(f"{name} is installed, but doesn't load: {error}") from error
    raise BackendError(f"this needs NVIDIA's package: pip install {chosen or 'tensorrt, or pip install tensorrt-rtx'}")


def version() -> str:
    return f"{library().__name__} {library().__version__}"


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)

        def take(self) -> str:
            """The errors since the last call."""
            errors, self.errors = self.errors, []
            return "\n".join(dict.fromkeys(errors))

    return Logger()


def said() -> str:
    """The errors that TensorRT has logged since this was last asked."""
    return _tidy(logger(library()).take())


def _tidy(message: str) -> str:
    return printable(" ".join((_NOISE.sub("", message).strip() or message).split()))[:600] or "it gave no reason"


def build(model: ir.Model, profile: Profile | None, tf32: bool = False) -> bytes:
    """The plan for a model from `lower`. With no profile, it is only parsed."""
    trt, sources = library(), {}
    log = logger(trt)
    log.take()
    for number, node in enumerate((model := model.clone()).graph.all_nodes()):
        sources[f"#{number}#"] = node.name or "", node.op_type
        node.name = f"{node.name}#{number}#"  # Several nodes may come from one of the source's.
    try:
        builder = trt.Builder(log)
    except (TypeError, RuntimeError) as error:
        raise BackendError(f"{version()} cannot start; it needs a GPU that it supports: {said()}") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)

    def named(text: str, reason: str) -> Reasons:
        return {name: (op, reason) for name, op in filter(None, map(sources.get, re.findall(r"#\d+#", text)))}

    with tempfile.TemporaryDirectory(prefix="graphferry-") as folder:
        onnx_writer.write(onnx_writer.standardize(model), path := Path(folder, "model.onnx"))
        if not parser.parse_from_file(str(path)):
            nodes: Reasons = {}
            for fault in map(parser.get_error, range(parser.num_errors)):
                words = f"it has no {fault.node_operator()}" if fault.desc() == "false" else _tidy(fault.desc())
                nodes = named(fault.node_name(), f"TensorRT's parser: {words}") | nodes
            words = _tidy(parser.get_error(0).desc() if parser.num_errors else log.take())
            raise Rejected(f"TensorRT's parser: {words}", nodes)
        if profile is None:
            return b""
        config = builder.create_builder_config()
        if not tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        limits = builder.create_optimization_profile()
        for x in map(network.get_input, range(network.num_inputs)):
            if x.is_shape_tensor:
                limits.set_shape_input(x.name, *profile.values_of(x.name))
            elif -1 in tuple(x.shape):
                limits.set_shape(x.name, *profile.sizes[x.name])
        config.add_optimization_profile(limits)
        if (plan := builder.build_serialized_network(network, config)) is None:
            reason = f"TensorRT's builder: {_tidy(words := log.take())}"
            # A ForeignNode is a fused run of nodes, named after its first and last.
            raise Rejected(reason, {} if "ForeignNode" in words else named(words, reason))
        return bytes(plan)
