"""Tensors whose rank depends on the input. They stay that way until an op has to know it."""

import numpy as np
from onnx_ir import Value

from graphferry.graph.shapes import infer_node
from graphferry.readers.paddle.context import Context, rank
from graphferry.readers.paddle.program import Declared

_AXES = "paddle.squeezed_axes"


def squeeze_if_one(g: Context, x: Value, axes: list[int]) -> Value:
    """Paddle's squeeze, which leaves an axis alone if its size turns out not to be 1."""
    shape = g.Shape(x)
    dropped = g.And(g.Equal(shape, 1), np.isin(np.arange(rank(x)), axes))
    y = g.Reshape(x, g.Compress(shape, g.Not(dropped), axis=0), allowzero=1)
    y.meta[_AXES] = g.vector(axes)
    return y


def settle(g: Context, x: Value, declared: Declared) -> Value:
    """Gives `x` the rank that the file declares."""
    _commit_squeezes(x)
    if x.shape is None and declared.dims in ((), (1,)):
        return g.reshape(x, declared.dims)
    return g.with_rank(x, None if declared.dims is None else len(declared.dims))


def _commit_squeezes(x: Value) -> None:
    """Paddle declares ranks as if every squeeze went through, and a plain Squeeze keeps all sizes known."""
    pending: list[tuple[Value | None, bool]] = [(x, False)]
    seen = set()
    while pending:
        value, ready = pending.pop()
        if value is None or value.shape is not None or (node := value.producer()) is None:
            continue
        if ready:
            if (axes := value.meta.get(_AXES)) is not None:
                node.op_type = "Squeeze"
                node.attributes.clear()
                node.replace_input_with(1, axes)
            infer_node(node)
        elif node not in seen:
            seen.add(node)
            pending += [(value, True), *((operand, False) for operand in node.inputs)]
