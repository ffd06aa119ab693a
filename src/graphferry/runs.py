"""The two runs that `verify` compares. Each holds its runtime only while it runs, so they never add up in memory."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

import graphferry as gf
from graphferry import memory, readers
from graphferry.backends import mnn
from graphferry.backends.onnxruntime import Runner, StockSession
from graphferry.errors import BackendError
from graphferry.examples import Arrays, check_example, run_on_generated
from graphferry.graph import RANDOM_OPS, subgraphs
from graphferry.model import Model
from graphferry.opening import is_engine_file, open_engine

Run = Callable[[Arrays], Arrays]
_LEAN_FROM_BYTES = 30_000_000
_NODE_BYTES = 6000  # About what a node takes, here and again in ONNX Runtime.
_LET_GO = "random_outputs"  # In the meta of a model that has given up its graph: all that a check needs of that.


@dataclass
class Reference:
    """The run that shares least with the one being checked."""

    source: Any
    model: Model
    threads: int | None
    description: str = field(init=False)

    def run(self, inputs: Arrays | None) -> tuple[Arrays, Arrays]:
        """The inputs, which are generated if there are none, and the outputs."""
        run, self.description = self._open()
        try:
            if inputs is None:
                return run_on_generated(run, self.model.inputs, self.model.shapes)
            return inputs, run(inputs)
        finally:
            del run
            if is_large(self.model):
                memory.give_back()

    def _open(self) -> tuple[Run, str]:
        model = self.model
        if is_torch(model):
            return model.graph.meta["eager"](), "the source in PyTorch"
        with suppress(BackendError):  # ONNX Runtime may not know the file's opset.
            if _is_onnx_file(path := origin(model)):
                run, where = _in_stock(path, model, self.threads)
                return run, f"the source file {where}"
        found = _readable(self.source, model)
        runner = Runner(model.graph if found is None else partial(readers.read, found), self.threads, is_large(model))
        state = "loaded model" if found is None else "source as graphferry reads it, unsimplified,"
        return _named(runner.run, model), f"the {state} on the CPU (not the source framework)"


@dataclass
class Candidate:
    """What is checked: `other` if there is one, else the source. A written file runs in its stock runtime."""

    source: Any
    other: Any
    backend: str
    precision: str
    shapes: Mapping[str, str] | None
    device: int
    threads: int | None
    where: str = field(init=False)
    how: tuple[str, str] = field(init=False)  # the backend and precision that it ran in

    @property
    def mnn_source(self) -> Model | None:
        """The model that `other` was made from, if that is an .mnn file."""
        found = isinstance(self.source, Model) and _is_file(self.other) and readers.mnn.recognizes(Path(self.other))
        return self.source if found else None

    def run(self, inputs: Arrays | None) -> tuple[Arrays, Arrays]:
        """The inputs, as arrays by name, and the outputs. With None, it is only loaded."""
        if run := self._stock():
            return ({}, {}) if inputs is None else (inputs, run(inputs))
        source = self.source if self.other is None else self.other
        shapes = None if self.other is None or is_engine_file(self.other) else self.shapes
        with open_engine(source, self.backend, self.precision, None, shapes, self.device, self.threads) as engine:
            if inputs is None:
                return {}, {}
            if model := self.mnn_source:
                run = partial(_run_retyped, engine, model)
            else:
                run, inputs = engine.run, check_example(engine.inputs, inputs, {})
            outputs = run(inputs)  # This may raise the engine's precision.
            self.where, self.how = f"on {engine.backend} in {engine.precision}", (engine.backend, engine.precision)
            return inputs, outputs

    def _stock(self) -> Run | None:
        if self.backend in ("auto", "onnxruntime") and _is_onnx_file(self.other):
            run, self.where = _in_stock(self.other, self.source, self.threads)
            self.how = "onnxruntime", "fp32"
            return run
        if (model := self.mnn_source) and self.backend in ("auto", "mnn") and mnn.is_installed():
            readers.read(self.other)  # MNN itself crashes on a damaged file.
            self.where, self.how = "in stock MNN", ("mnn", "fp32")
            return _named(mnn.Module(Path(self.other), model.graph.graph, self.threads).run, model)
        return None


def _in_stock(path: Any, source: Any, threads: int | None) -> tuple[Run, str]:
    """Runs an .onnx file, and says where. Pieces would save nothing while the source holds its graph."""
    lean = isinstance(source, Model) and is_large(source)
    session = StockSession(os.fspath(path), threads, lean, may_cut=lean and _LET_GO in source.graph.meta)
    return session.run, "in stock ONNX Runtime" + f", in {session.pieces} pieces" * (session.pieces > 1)


def is_large(model: Model) -> bool:
    stored = sum(file.stat().st_size for file in model.sources if file.is_file())
    return _LET_GO in model.graph.meta or stored + _NODE_BYTES * model.graph.graph.num_nodes() >= _LEAN_FROM_BYTES


def make_room(model: Model) -> None:
    """Leaves a large model good only for checking a file against, which reads its source again."""
    if is_large(model) and _readable(None, model):
        model.graph.meta[_LET_GO] = random_outputs(model)
        model.graph.graph = _ends_of(model.graph.graph)
        memory.give_back()


def _ends_of(graph: ir.Graph) -> ir.Graph:
    ends = [[ir.val(x.name, type=x.type, shape=x.shape) for x in side] for side in (graph.inputs, graph.outputs)]
    return ir.Graph(*ends, nodes=[])


def random_outputs(model: Model) -> list[str]:
    if _LET_GO in model.graph.meta:
        return model.graph.meta[_LET_GO]
    random: set[ir.Value | None] = set()
    for node in model.graph.graph:
        inner = [node, *(n for body in subgraphs(node) for n in body.all_nodes())]
        if any(n.op_type.startswith(RANDOM_OPS) or not random.isdisjoint(n.inputs) for n in inner):
            random.update(node.outputs)
    return [y.name or "" for y in model.graph.graph.outputs if y in random]


def is_torch(model: Model) -> bool:
    return "eager" in model.graph.meta


def origin(model: Model) -> Path | None:
    return model.sources[0] if model.sources and model.sources[0].is_file() else None


def unsimplified(source: Any, model: Model) -> ir.Model | None:
    """The source read again, if that can be done."""
    return None if (found := _readable(source, model)) is None else readers.read(found)


def _readable(source: Any, model: Model) -> Any:
    return None if is_torch(model) else source if isinstance(source, onnx.ModelProto) else origin(model)


def _is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).is_file()


def _is_onnx_file(source: Any) -> bool:
    return _is_file(source) and readers.onnx.recognizes(Path(source))


def _named(run: Callable[[list[np.ndarray]], list[np.ndarray]], model: Model) -> Run:
    def by_name(inputs: Arrays) -> Arrays:
        results = run([inputs[spec.name] for spec in model.inputs])
        return {spec.name: result for spec, result in zip(model.outputs, results, strict=True)}

    return by_name


def _run_retyped(engine: "gf.Engine", source: Model, inputs: Arrays) -> Arrays:
    """An .mnn file has int32 and float32 where its source may have other types."""
    types = {spec.name: spec.dtype for spec in source.outputs}
    results = engine.run({name: mnn.narrowed(name, x) for name, x in inputs.items()})
    return {name: y.astype(types.get(name, y.dtype)) for name, y in results.items()}
