"""If, Loop and Scan. The first two stay as nodes, which `emitting` turns into subgraphs."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph.builder import Builder
from graphferry.graph.shorthand import END, T, dtype_of, number, rank
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import LARGEST, Context

RUNS = "mnn.runs"  # Marks the body of a loop that takes at least one step.

op("If")(lambda g, condition, **branches: None)


@op("Loop")
def loop(g: Context, count: Value | None, condition: Value | None = None, *starts: Value, body: ir.Graph) -> Any:
    node, stacked = g.source, g.source.outputs[len(starts) :]
    if condition is None:  # Then the body's own is ignored.
        body.outputs[0] = Builder(body, g.origin).Identity(True)
    node.resize_inputs(2 + len(starts))
    node.replace_input_with(0, count := count or g.constant(LARGEST))
    node.replace_input_with(1, condition := condition or g.constant(True))
    runs = g.And(g.Greater(g.reshape(count, []), 0), g.reshape(condition, []))
    if not stacked or RUNS in body.meta or number(runs):
        return None

    # MNN crashes when it has no steps to stack.
    def run(h: Context) -> list[Value]:
        del node.attributes["body"]
        body.meta[RUNS] = True
        results = h.Loop(count, condition, *starts, body=body, outputs=len(node.outputs))
        return [results] if isinstance(results, Value) else list(results)

    def skip(h: Context) -> list[Value]:
        shapes = [[0, *(n if isinstance(n, int) else 0 for n in (y.shape or [0])[1:])] for y in stacked]
        return [*starts, *(h.full(shape, 0, dtype_of(y)) for shape, y in zip(shapes, stacked, strict=True))]

    return g.branch(runs, run, skip)


@op("Scan")
def scan(g: Context, *xs: Value, body: ir.Graph, num_scan_inputs: int, **options: Sequence[int]) -> list[Value]:
    def settings(side: str, count: int) -> Any:
        return zip(*(options.get(f"scan_{side}_{name}") or [0] * count for name in ("axes", "directions")), strict=True)

    def directed(x: Value, backward: int) -> Value:
        return g.slice(x, 0, -1, -END, -1) if backward else x

    count, outputs = len(xs) - num_scan_inputs, len(body.outputs)
    inputs = zip(xs[count:], settings("input", num_scan_inputs), strict=True)
    rows = [directed(g.move_axis(x, axis % rank(x), 0), backward) for x, (axis, backward) in inputs]
    del g.source.attributes["body"]
    h, arguments = Builder(body, g.origin, before=next(iter(body), None)), list(body.inputs)
    step, going = ir.val("step", T.INT64, []), ir.val("going", T.BOOL, [])
    for argument, x in zip(arguments[count:], rows, strict=True):
        argument.replace_all_uses_with(h.Gather(x, step), replace_graph_outputs=True)
    body.inputs[:] = [step, going, *arguments[:count]]
    body.outputs.insert(0, going)
    results = g.Loop(g.scalar(g.size(rows[0], 0), T.INT64), True, *xs[:count], body=body, outputs=outputs)
    results = [results] if outputs == 1 else list(results)
    stacked = zip(results[count:], settings("output", outputs - count), strict=True)
    return results[:count] + [g.move_axis(directed(y, backward), 0, axis) for y, (axis, backward) in stacked]
