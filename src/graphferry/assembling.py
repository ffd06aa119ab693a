"""Turns a model into a program: the precision's pass, the partition, and a runner for each part."""

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from graphferry.backends import onnxruntime
from graphferry.backends.openvino import native as openvino_native
from graphferry.backends.openvino import runner as openvino
from graphferry.backends.openvino import support as openvino_support
from graphferry.errors import UnsupportedError
from graphferry.graph import clone, composites, is_used, subgraphs
from graphferry.partition import Part, as_model, operands, partition
from graphferry.passes.cpu import tuned_for
from graphferry.program import Program, Resident, Segment, Step
from graphferry.registry import Decline
from graphferry.writers.tensorrt import Profile, profiles


def on_cpu(model: ir.Model, threads: int | None) -> Program:
    segment = Segment("onnxruntime", [node.name or "" for node in model.graph])
    return _alone(segment, onnxruntime.Runner(tuned_for("onnxruntime", model), threads), model.graph)


def openvino_parts(model: ir.Model) -> tuple[ir.Model, list[Part]]:
    composites.expand(model := tuned_for("openvino", model))
    return model, partition(model.graph, openvino_support.check)


def on_openvino(model: ir.Model, threads: int | None) -> Program:
    openvino_native.core()
    return from_openvino_parts(*openvino_parts(model), threads)


def from_openvino_parts(model: ir.Model, parts: list[Part], threads: int | None) -> Program:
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
        reason = _refusal(node, refused)
        if reason or not wide.isdisjoint(operands(node)):
            wide.update(y for y in node.outputs if y.dtype == ir.DataType.INT64)
            raise Decline(reason or "it reads an int64 that may not fit MNN's 32 bits")

    def build() -> Program:
        parts = partition(model.graph, check)
        return Program(*_steps(model, parts, "mnn", lambda p: mnn.Runner(as_model(model, p), threads), threads))

    return _until_accepted(build, refused)


def on_tensorrt(
    model: ir.Model, profile: Profile, device: Any, threads: int | None, precision: str, kept: Collection[str] = ()
) -> Program:
    """What TensorRT refuses runs on the cuda backend, and so does what has sizes that no profile could give."""
    from graphferry.backends import tensorrt
    from graphferry.passes.fp16 import to_float16

    runtime, model = tensorrt.runtime(device), clone(model)
    if precision == "fp16":
        to_float16(model, kept)
    profile, refused = profiles.derive(model, profile), dict[str | None, str]()

    def check(node: ir.Node) -> None:
        values = [*operands(node), *filter(is_used, node.outputs)]
        if reason := _refusal(node, refused):
            raise Decline(reason)
        if not all(x.is_initializer() or x.name in profile.sizes for x in values):
            raise Decline("its sizes don't follow from those of the model's inputs")

    def program(part: Part) -> Program:
        if part.reasons:
            return on_gpu(as_model(model, part), device, threads, "tf32" if precision == "tf32" else "fp32")
        runner = tensorrt.Runner(as_model(model, part), profile, device, runtime, precision == "tf32")
        return _alone(_segment("tensorrt", part), runner, part)

    def build() -> Program:
        parts = partition(model.graph, check)
        return Resident(*_joined(model, parts, [*map(program, parts)]), precision, sorted(kept), device.ordinal)

    return _until_accepted(build, refused)


def _until_accepted(build: Callable[[], Program], refused: dict[str | None, str]) -> Program:
    """Builds again while a try adds nodes to `refused`, which `build` must leave to another backend."""
    while True:
        try:
            return build()
        except UnsupportedError as error:
            if all(name in refused for name, _, _ in error.nodes):
                raise
            refused.update({name: reason for name, _, reason in reversed(error.nodes)})


def _refusal(node: ir.Node, refused: dict[str | None, str]) -> str | None:
    nodes = [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]
    return next((refused[n.name] for n in nodes if n.name in refused), None)


def _segment(backend: str, part: Part) -> Segment:
    return Segment(backend, list(dict.fromkeys(node.name or "" for node in part.nodes)))


def _alone(segment: Segment, runner: Any, source: ir.Graph | Part) -> Program:
    """A program of one step."""
    results = [len(source.inputs) + n for n in range(len(source.outputs))]
    return Program([Step(segment, runner, list(range(len(source.inputs))), results)], results)


def _joined(model: ir.Model, parts: list[Part], programs: list[Program]) -> tuple[list[Step], list[int]]:
    """The steps of each part's own program, numbered as one."""
    numbers = {value: number for number, value in enumerate(model.graph.inputs)}
    fresh, steps = itertools.count(len(numbers)), []
    for part, program in zip(parts, programs, strict=True):
        local = {number: numbers[value] for number, value in enumerate(part.inputs)}
        reasons = {node.name or "": f"{node.op_type}: {why}" for node, why in part.reasons.items()}
        for step in program.steps:
            local |= {number: next(fresh) for number in step.outputs}
            own = {name: reasons[name] for name in step.segment.nodes if name in reasons} | step.segment.reasons
            segment = Segment(step.segment.backend, step.segment.nodes, own)
            steps.append(Step(segment, step.runner, [local[n] for n in step.inputs], [local[n] for n in step.outputs]))
        numbers.update(zip(part.outputs, [local[n] for n in program.outputs], strict=True))
    return steps, [numbers[value] for value in model.graph.outputs]


def _steps(
    model: ir.Model, parts: list[Part], backend: str, make_runner: Callable[[Part], Any], threads: int | None
) -> tuple[list[Step], list[int]]:
    """The steps, and the numbers of the model's outputs. What the backend declined runs on ONNX Runtime."""

    def program(part: Part) -> Program:
        if part.reasons:
            return _alone(_segment("onnxruntime", part), onnxruntime.Runner(as_model(model, part), threads), part)
        return _alone(_segment(backend, part), make_runner(part), part)

    return _joined(model, parts, [*map(program, parts)])
