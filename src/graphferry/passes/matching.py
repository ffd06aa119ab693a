"""What rewrite rules are made of: the index that holds them, and questions about a value's surroundings."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant, is_used, op_name
from graphferry.graph.builder import Builder
from graphferry.graph.dims import shape_of

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
# Runtimes lack float64 kernels for many of the ops that patterns are recognised as.
FUSIBLE = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class Rewriter(Builder):
    """Inserts nodes ahead of the one being replaced, and remembers them so that they are visited in turn."""

    def __init__(self, root: ir.Node) -> None:
        assert root.graph is not None
        super().__init__(root.graph, root.name or "", before=root)
        self.added: list[ir.Node] = []

    def node(self, op: str, *inputs: Any, **keywords: Any) -> Any:
        result = super().node(op, *inputs, **keywords)
        self.added.append((result if isinstance(result, ir.Value) else result[0]).producer())  # type: ignore[arg-type]
        return result

    def like(self, node: ir.Node, *inputs: Any, **changes: Any) -> Any:
        """A node with the op, name and attributes of `node`, on other inputs."""
        self.origin = node.name or ""
        return self.node(node.op_type, *inputs, **{**node.attributes, **changes})


# A rule is given the last node of its pattern. It returns what replaces that node's outputs, or None to decline.
Rule = Callable[[Rewriter, ir.Node], ir.Value | Sequence[ir.Value | None] | None]


class Rules(defaultdict[str, list[Rule]]):
    """Root op -> rules, tried in order. Call it with op names to get a decorator that adds a rule."""

    def __init__(self, *parts: "Rules") -> None:
        super().__init__(list)
        for part in parts:
            for op, rules in part.items():
                self[op] += rules

    def __call__(self, *ops: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op in ops:
                self[op].append(rule)
            return rule

        return register


def operands(node: ir.Node, count: int = 0) -> list[Any]:
    """The node's inputs, padded with None to at least `count`."""
    return [*node.inputs, *[None] * (count - len(node.inputs))]


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node whose first output is `value`, if it is one of `ops`."""
    node = None if value is None else value.producer()
    return node if node is not None and op_name(node) in ops and node.outputs[0] is value else None


def only_from(value: ir.Value | None, reader: ir.Node, *ops: str) -> ir.Node | None:
    """Like `made_by`, if nothing but `reader` needs that node, and it runs exactly as often as `reader` does."""
    node = made_by(value, *ops)
    if node is None or node.graph is not reader.graph or any(map(is_used, node.outputs[1:])):
        return None
    y = node.outputs[0]
    return None if y.is_graph_output() or any(use.node is not reader for use in y.uses()) else node


def either_order(node: ir.Node | None) -> list[tuple[Any, Any]]:
    return [] if node is None else [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]


def ints(value: ir.Value | None) -> list[int] | None:
    known = constant(value)
    return None if known is None else known.ravel().tolist()


def keeps_shape(x: ir.Value, operand: ir.Value) -> bool:
    """Whether broadcasting with `operand` is certain to leave the shape of `x` as it is."""
    shape, other = shape_of(x), shape_of(operand)
    if shape is None or other is None:
        return other == []
    return len(other) <= len(shape) and all(n in (1, m) for n, m in zip(other[::-1], shape[::-1], strict=False))


def number(value: ir.Value | None) -> float | None:
    """The only element of a constant."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    known = constant(value)
    return None if known is None else float(known.item())


def with_number(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """Splits `x op c`, or `c op x` if the order doesn't matter, where c is one number that keeps the shape of x."""
    if node is None:
        return None
    for x, c in either_order(node)[: 2 if node.op_type in ("Add", "Mul") else 1]:
        if (n := number(c)) is not None and keeps_shape(x, c):
            return x, n
    return None


def scaled(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The x and the finite, non-zero c of a node that computes x * c."""
    if node is None or op_name(node) not in ("Mul", "Div") or not (found := with_number(node)):
        return None
    x, n = found
    if n == 0 or not np.isfinite(n) or x.dtype not in FLOATS:
        return None
    return x, n if node.op_type == "Mul" else 1 / n


def unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """The x and c for which `value` is x * c."""
    factor = 1.0
    for _ in range(4):
        if not (found := scaled(value.producer())):
            break
        value, factor = found[0], factor * found[1]
    return value, factor


def is_about(n: float | None, wanted: float, like: ir.Value) -> bool:
    """Whether `n` is `wanted`, but for rounding to the type of `like`."""
    tolerance = 1e-3 if like.dtype == ir.DataType.FLOAT16 else 1e-6
    return n is not None and abs(n - wanted) <= tolerance * abs(wanted)


def times(g: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else g.Mul(x, g.constant(factor, x.dtype))
