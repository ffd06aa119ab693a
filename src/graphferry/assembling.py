"""Turns a model into a program: the precision's pass, the partition, and a runner for each part."""

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from graphferry.backends import onnxruntime
from graphferry.backends.openvino import runner as openvino
from graphferry.backends.openvino import support as openvino_support
from graphferry.errors import UnsupportedError
from graphferry.graph import clone, composites, subgraphs
from graphferry.partition import Part, as_model, operands, partition
from graphferry.passes.cpu import tuned_for
from graphferry.program import Program, Segment, Step
from graphferry.registry import Decline


def on_cpu(model: ir.Model, threads: int | None) -> Program:
    inputs, outputs = len(model.graph.inputs), len(model.graph.outputs)
    segment = Segment("onnxruntime", [node.name or "" for node in model.graph])
    runner = onnxruntime.Runner(tuned_for("onnxruntime", model), threads)
    results = list(range(inputs, inputs + outputs))
    return Program([Step(segment, runner, list(range(inputs)), results)], results)


def openvino_parts(model: ir.Model) -> tuple[ir.Model, list[Part]]:
    composites.expand(model := tuned_for("openvino", model))
    return model, partition(model.graph, openvino_support.check, lambda _: ((), {}))


def on_openvino(model: ir.Model, threads: int | None) -> Program:
    openvino.core()
    model, parts = openvino_parts(model)
    return Program(*_steps(model, parts, "openvino", lambda p: openvino.Runner(as_model(model, p), threads), threads))


def gpu_parts(model: ir.Model, precision: str, kept: Collection[str] = ()) -> tuple[ir.Model, list[Part]]:
    from graphferry.backends.cuda import ops  # noqa: F401
    from graphferry.backends.cuda.ops.registry import OPS, check, host_work
    from graphferry.backends.cuda.siblings import join_siblings
    from graphferry.passes.fp16 import to_float16

    model = clone(model)
    composites.expand(model, keep=OPS)
    if precision == "fp16":
        to_float16(model, kept)
    join_siblings(model.graph)
    return model, partition(model.graph, check, host_work)


def on_gpu(model: ir.Model, device: Any, threads: int | None, precision: str, kept: Collection[str] = ()) -> Program:
    from graphferry.backends.cuda.building import build
    from graphferry.backends.cuda.runtime.executor import Executor
    from graphferry.backends.cuda.runtime.plan import Plan
    from graphferry.backends.cuda.tracing import host_inputs, trace

    def plan(part: Part, inputs: Sequence[Any]) -> Plan:
        return build(trace(part, inputs, precision), device.target, device, inputs)

    def executor(part: Part) -> Executor:
        return Executor(device, partial(plan, part), host_inputs(part))

    steps, outputs = _steps(*gpu_parts(model, precision, kept), "cuda", executor, threads)
    return Program(steps, outputs, precision, sorted(kept))


def on_mnn(model: ir.Model, threads: int | None) -> Program:
    """The nodes that the writer refuses run on ONNX Runtime, and so do those that read an int64 from them."""
    from graphferry.backends import mnn

    refused: dict[str | None, str] = {}
    wide: set[ir.Value] = set()

    def check(node: ir.Node) -> None:
        reason = next((refused[n.name] for n in (node, *inner_nodes(node)) if n.name in refused), None)
        if reason or not wide.isdisjoint(operands(node)):
            wide.update(y for y in node.outputs if y.dtype == ir.DataType.INT64)
            raise Decline(reason or "it reads an int64 that may not fit MNN's 32 bits")

    def inner_nodes(node: ir.Node) -> list[ir.Node]:
        return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]

    while True:
        parts = partition(model.graph, check, lambda nodes: ((), {}))
        try:
            return Program(*_steps(model, parts, "mnn", lambda p: mnn.Runner(as_model(model, p), threads), threads))
        except UnsupportedError as error:
            if all(name in refused for name, _, _ in error.nodes):
                raise
            refused.update({name: reason for name, _, reason in reversed(error.nodes)})


def _steps(
    model: ir.Model, parts: list[Part], backend: str, make_runner: Callable[[Part], Any], threads: int | None
) -> tuple[list[Step], list[int]]:
    """The steps, and the numbers of the model's outputs."""
    numbers = {value: number for number, value in enumerate(model.graph.inputs)}
    fresh, steps = itertools.count(len(numbers)), []
    for part in parts:
        names = list(dict.fromkeys(node.name or "" for node in part.nodes))
        reasons = {node.name or "": f"{node.op_type}: {why}" for node, why in part.reasons.items()}
        runner: Any
        if reasons:
            segment, runner = Segment("onnxruntime", names, reasons), onnxruntime.Runner(as_model(model, part), threads)
        else:
            segment, runner = Segment(backend, names), make_runner(part)
        steps.append(Step(segment, runner, [numbers[v] for v in part.inputs], [next(fresh) for _ in part.outputs]))
        numbers.update(zip(part.outputs, steps[-1].outputs, strict=True))
    return steps, [numbers[value] for value in model.graph.outputs]
