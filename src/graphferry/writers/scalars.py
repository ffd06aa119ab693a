"""Python's arithmetic on sizes, such as `n ** 0.5` or `int(n * 0.7)`, arrives in float64, which some runtimes lack."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph import attributes, constant
from graphferry.graph.editing import replace
from graphferry.graph.evaluation import evaluate
from graphferry.graph.shorthand import T

_SMOOTH = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Min", "Max", "Reciprocal"}
_STEPPED = {"Floor", "Ceil", "Round"}
_LARGEST_SIZE = 2**14


def narrow(graph: ir.Graph, builder: Callable[[ir.Node], Any]) -> None:
    """A result that ends as a float is computed in float32. One that is rounded is looked up by its one size.

    `builder` makes a Shorthand that has the node's output as `result`, and the runtime's own `require`.
    """
    for cast in [n for n in graph.all_nodes() if n.op_type == "Cast" and n.inputs[0].dtype == T.DOUBLE]:  # type: ignore[union-attr]
        steps: dict[ir.Node, None] = {}
        sizes: dict[Value, Any] = {}
        if not _trace(cast.inputs[0], steps, sizes) or cast.outputs[0].dtype == T.DOUBLE:
            continue
        g = builder(cast)
        if g.result.dtype == T.FLOAT and all(node.op_type in _SMOOTH for node in steps):
            values = {wide: g.cast(size, T.FLOAT) for wide, size in sizes.items()}
            for node in steps:
                operands: Any = [values.get(x) or np.asarray(constant(x), np.float32) for x in node.inputs]  # type: ignore[arg-type]
                values[node.outputs[0]] = g.node(node.op_type, *operands, **attributes(node))
            replace(cast, [values[cast.inputs[0]]])  # type: ignore[index]
        elif len(set(sizes.values())) == 1:
            columns: Any = dict.fromkeys(sizes, np.arange(_LARGEST_SIZE + 1, dtype=np.float64))
            for node in (*steps, cast):
                results = evaluate(node, [columns[x] if x in columns else constant(x).ravel() for x in node.inputs])  # type: ignore[union-attr]
                if results is None:
                    break
                columns[node.outputs[0]] = results[0]
            else:
                size = next(iter(sizes.values()))
                size = g.require(size, g.Equal(size, g.Clip(size, 0, _LARGEST_SIZE)))
                replace(cast, [g.reshape(g.Gather(columns[g.result], size), [1] * len(g.result.shape or ()))])


def _trace(x: Any, steps: dict[ir.Node, None], sizes: dict[Value, Any]) -> bool:
    """Gathers, in order, the nodes that make a single number from constants and from int64s. False if others do."""
    node = x.producer()
    if x.shape is None or any(n != 1 for n in x.shape):
        return False
    if constant(x) is not None or node in steps:
        return True
    if node is not None and node.op_type == "Cast" and node.inputs[0].dtype == T.INT64:
        sizes[x] = node.inputs[0]
        return True
    if node is None or node.op_type not in _SMOOTH | _STEPPED or not all(_trace(y, steps, sizes) for y in node.inputs):
        return False
    steps[node] = None
    return True
