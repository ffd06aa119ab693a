"""Runs a model that has custom ops on the CPU: their NumPy kernels, between segments of standard ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.errors import BackendError, UnsupportedError, printable
from graphferry.graph import clone, constant, custom, op_name
from graphferry.partition import as_model, partition
from graphferry.registry import Decline


class Segments:
    def __init__(self, model: ir.Model, make_runner: Callable[[ir.Model], Any]) -> None:
        if nested := [node for node in custom.uses(model) if node.graph is not model.graph]:
            reason = "in a branch or a loop, a custom op must be defined by a decomposition"
            raise UnsupportedError("run", [(node.name or "", custom.of(node)[0].name, reason) for node in nested])
        self._graph = (model := clone(model)).graph
        parts = partition(model.graph, _check)
        self._steps = [(part, None if part.reasons else make_runner(as_model(model, part))) for part in parts]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values: dict[Any, Any] = dict(zip(self._graph.inputs, inputs, strict=True))

        def read(names: Sequence[ir.Value | None]) -> list[Any]:
            return [values[x] if x in values else constant(x) for x in names]

        for part, runner in self._steps:
            if runner is not None:
                values.update(zip(part.outputs, runner.run(read(part.inputs)), strict=True))
            for node in part.reasons:
                values.update(zip(node.outputs, _call(node, read(node.inputs)), strict=True))
        ends = self._graph.outputs
        return [y if end.producer() else y.copy() for end, y in zip(ends, read(ends), strict=True)]


def _check(node: ir.Node) -> None:
    if op_name(node) == custom.NODE:
        raise Decline("it is a custom op")


def _call(node: ir.Node, arrays: list[Any]) -> list[np.ndarray]:
    """The kernel can't change its inputs, and what it returns is held to the shape rule."""
    op, options = custom.of(node)
    try:
        results = op.function(*(x if x is None else np.broadcast_to(x, x.shape) for x in arrays), **options)
        results = [*map(np.asarray, results if isinstance(results, tuple | list) else [results])]
        wanted = op.results([x if x is None else custom.Spec(x.dtype, x.shape) for x in arrays], options)
        if (got := [y.shape for y in results]) != [y.shape for y in wanted]:
            raise ValueError(f"its kernel gave the shapes {got}, and its shape rule {[y.shape for y in wanted]}")
        return [y.astype(spec.dtype, "C", "same_kind") for y, spec in zip(results, wanted, strict=True)]
    except Exception as error:
        raise BackendError(printable(f"node {node.name} ({op.name}): {type(error).__name__}: {error}")) from error
