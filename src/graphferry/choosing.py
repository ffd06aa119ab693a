"""Builds a program for the CPU. For `auto`, it times the installed backends and keeps the fastest."""

import math
import statistics
import time
import warnings
from typing import Any

from graphferry import assembling
from graphferry.accuracy import TOLERANCES, compare
from graphferry.backends.openvino import native
from graphferry.backends.openvino import runner as openvino
from graphferry.errors import Error
from graphferry.examples import run_on_generated
from graphferry.model import Model
from graphferry.program import Program

BUILDERS = {"onnxruntime": assembling.on_cpu, "openvino": assembling.on_openvino, "mnn": assembling.on_mnn}
SHORTEST_RACED = 3e-4  # seconds; on less, OpenVINO's cost for each call outweighs any gain
_MOST_SEGMENTS = 5
_CLEAR_LEADS = (0.7, 0.1, 0, 0, 0)  # After each round, the log of a ratio by which one side must have won them all.
_FEWEST_RUNS, _LEAST_SECONDS, _MOST_SECONDS = 10, 0.15, 0.5


def cpu_program(model: Model, backend: str, threads: int | None) -> tuple[str, Program]:
    """The backend's name, and its program."""
    if backend != "auto":
        return backend, BUILDERS[backend](model.graph, threads)
    program = assembling.on_cpu(model.graph, threads)
    rival = _faster_than(program, model, threads) if native.installed() else None
    return ("onnxruntime", program) if rival is None else ("openvino", rival)


def _faster_than(program: Program, model: Model, threads: int | None) -> Program | None:
    """OpenVINO's program, if it gives the same outputs in less time."""
    if model.example is None and any(node.op_type == "Loop" for node in model.graph.graph.all_nodes()):
        return None  # On made-up inputs it might never end.

    def run(example: Any) -> list[Any]:
        return program.run(list(example.values()))

    try:
        if model.example is None:
            example, wanted = run_on_generated(run, model.inputs, model.shapes)
        else:
            example, wanted = model.example, run(model.example)
        inputs = list(example.values())
        if _seconds(program, inputs) < SHORTEST_RACED:
            return None
        tuned, parts = assembling.openvino_parts(model.graph)
        if len(parts) > _MOST_SEGMENTS:
            return None
        rival = assembling.from_openvino_parts(tuned, parts, threads)
        if not any(step.segment.backend == "openvino" for step in rival.steps):
            return None
        with warnings.catch_warnings(action="error", category=openvino.Inexact):
            values = rival.values(inputs)
    except (Error, openvino.Inexact):
        return None
    pairs = zip([values[number] for number in rival.outputs], wanted, strict=True)
    if any(isinstance(want, list) or compare(got, want, TOLERANCES["fp32"]).status == "failed" for got, want in pairs):
        return None
    fix_sizes(rival, values)
    runners = [step.runner for step in rival.steps if step.segment.backend == "openvino"]
    for runner in runners:
        runner.checking = False  # On an input that says nothing, each timed call would run on both backends.
    faster = _wins(rival, program, inputs)
    for runner in runners:
        runner.checking = runner.adaptive = True
    return rival if faster else None


def fix_sizes(program: Program, values: dict[int, Any]) -> None:
    """Gives each OpenVINO segment a copy for the sizes of these values, as later calls on them would."""
    for step in program.steps:
        if step.segment.backend == "openvino":
            step.runner.fix_sizes([values[number] for number in step.inputs])


def _wins(rival: Program, program: Program, inputs: list[Any]) -> bool:
    """They take turns until one is clearly ahead, as a machine's speed drifts by more than they may differ."""
    leads = []
    for clear in _CLEAR_LEADS:
        leads.append(math.log(_seconds(program, inputs) / _seconds(rival, inputs)))
        if min(leads) > clear or max(leads) < -clear:
            break
    return statistics.median(leads) > 0


def _seconds(program: Program, inputs: list[Any]) -> float:
    """The least time of some runs, which other work disturbs least. They outlast the other side's spinning threads."""
    times: list[float] = []
    while sum(times) < (_MOST_SECONDS if len(times) < _FEWEST_RUNS else _LEAST_SECONDS):
        start = time.perf_counter()
        program.run(inputs)
        times.append(time.perf_counter() - start)
        if times[-1] < SHORTEST_RACED:
            break
    return min(times)
