"""The table of converters, and what they build with.

A converter takes a Context, the node's inputs by position and its attributes as keywords. It returns the outputs, made
of MNN's own ops (`emit`) or of simpler standard ones, which are converted in their turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph import constant, op_name
from graphferry.graph.editing import replace
from graphferry.graph.folding import Folding
from graphferry.graph.shorthand import Size, T, dtype_of
from graphferry.mnn_format.schema import Table
from graphferry.registry import Registry

CONVERTERS = Registry()
NATIVE = "mnn"  # The domain of MNN's own ops, and the key of their Native in a node's meta.
IMAGE = "mnn.image"  # Marks a value that is likely to be packed, as near a convolution. It only guides choices.
NATURAL = "mnn.natural"  # Marks indices that are never negative.
LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Native:
    """The first `data` inputs and the outputs share a layout: plain NCHW, packed NC4HW4, or either as the inputs come.

    With 'ignored', the inputs are taken as they come and the output is plain.
    """

    main: Table | None
    layout: Literal["plain", "packed", "either", "ignored"]
    data: int


class Context(Folding):
    """Builds ahead of `source`, the node being converted."""

    def __init__(self, source: ir.Node) -> None:
        assert source.graph is not None
        super().__init__(source.graph, source.name or "", before=source)
        self.source, self.result, self.refusals = source, source.outputs[0], []

    def emit(
        self, op: str, main: Table | None, *inputs: Any, like: Any = None, layout: Any = "plain", data: int = 1
    ) -> Any:
        """Adds an op of MNN's. Its outputs have the types and shapes of `like`, by default the source's outputs."""
        models = [like] if isinstance(like, Value) else like or self.source.outputs
        made = self.node(op, *inputs, outputs=len(models), domain=NATIVE)
        for y, model in zip([made] if len(models) == 1 else made, models, strict=True):
            y.type, y.shape = model.type, model.shape
            y.meta.update(model.meta if like is None else {IMAGE: True} if IMAGE in model.meta else {})
        y.producer().meta[NATIVE] = Native(main, layout, data)
        return made

    def binary(self, op: str, x: Any, y: Any, **options: Any) -> Value:
        return self.emit("BinaryOp", Table("BinaryOp", op=op), x, y, data=2, **options)

    def unary(self, op: str, x: Value) -> Value:
        return self.emit("UnaryOp", Table("UnaryOp", op=op), x, like=x, layout="either")

    def next_node(self, *ops: str, of: Value | None = None) -> ir.Node | None:
        """The only reader of a value, by default the source's result, if it is one of `ops`."""
        of = of or self.result
        readers = {use.node for use in of.uses()}
        node = readers.pop() if len(readers) == 1 and not of.is_graph_output() else None
        return node if node is not None and node.graph is self.graph and op_name(node) in ops else None

    def absorb(self, node: ir.Node) -> None:
        """Drops the reader of the source's result, whose work the caller takes on."""
        replace(node, [self.result])

    def next_constant(self, op: str) -> tuple[ir.Node, np.ndarray] | None:
        """The result's only reader and its other operand, if that is a constant that leaves the shape as it is."""
        if (node := self.next_node(op)) is None or node.outputs[0].shape != self.result.shape:
            return None
        return next(((node, fixed) for x in node.inputs if (fixed := constant(x)) is not None), None)

    def require(self, x: Value, condition: Value) -> Value:
        """`x`, but the run fails unless the condition holds throughout. MNN has no assertion, so a Reshape fails."""
        faults = self.reduce("Max", self.Pad(self.reshape(self.cast(self.Not(condition), T.INT32), [-1]), [0, 1]), [])
        zero = self.Reshape(np.zeros(1, np.int32), self.vector(self.add(faults, 1)))
        return self.Add(x, self.scalar(zero, dtype_of(x)))

    def wrapped(self, indices: Value, size: Size | Value) -> Value:
        """Indices that count from the end, made to count from the start."""
        if NATURAL in indices.meta or ((fixed := constant(indices)) is not None and fixed.min(initial=0) >= 0):
            return indices
        indices = self.cast(indices, T.INT64)
        extent = size if isinstance(size, int) or size.shape != (1,) else self.scalar(size, T.INT64)
        return self.Add(indices, self.Mul(self.cast(self.Less(indices, 0), T.INT64), extent))

    def broadcast(self, x: Value, like: Value) -> Value:
        """`x` at the shape that it has together with `like`, unless it is one number or has that shape already."""
        if x.shape is not None and (x.shape == self.result.shape or all(n == 1 for n in x.shape)):
            return x
        return self.Expand(x, self.Shape(like))

    def along(self, values: Value, axis: int, count: int) -> Value:
        """A vector, shaped to broadcast along one of `count` axes."""
        return self.unsqueeze(values, *range(1, count - axis % count))

    def stack(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return self.concat([self.unsqueeze(part, axis) for part in parts], axis)
