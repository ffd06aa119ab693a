"""Turns a model into a program: the precision's pass, the partition, and a runner for each part."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from graphferry.backends import onnxruntime
from graphferry.graph import clone, composites
from graphferry.partition import Part, as_model, partition
from graphferry.program import Program, Segment, Step


def on_cpu(model: ir.Model, threads: int | None) -> Program:
    inputs, outputs = len(model.graph.inputs), len(model.graph.outputs)
    segment = Segment("onnxruntime", [node.name or "" for node in model.graph])
    results = list(range(inputs, inputs + outputs))
    return Program([Step(segment, onnxruntime.Runner(model, threads), list(range(inputs)), results)], results)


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

    model, parts = gpu_parts(model, precision, kept)
    numbers = {value: number for number, value in enumerate(model.graph.inputs)}
    fresh, steps = itertools.count(len(numbers)), []
    for part in parts:
        names = list(dict.fromkeys(node.name or "" for node in part.nodes))
        reasons = {node.name or "": f"{node.op_type}: {why}" for node, why in part.reasons.items()}
        runner: Any
        if reasons:
            segment, runner = Segment("onnxruntime", names, reasons), onnxruntime.Runner(as_model(model, part), threads)
        else:
            segment, runner = Segment("cuda", names), Executor(device, partial(plan, part), host_inputs(part))
        steps.append(Step(segment, runner, [numbers[v] for v in part.inputs], [next(fresh) for _ in part.outputs]))
        numbers.update(zip(part.outputs, steps[-1].outputs, strict=True))
    return Program(steps, [numbers[value] for value in model.graph.outputs], precision, sorted(kept))
