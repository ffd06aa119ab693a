"""Composite ops: nodes in `DOMAIN`, each with one exact decomposition into standard ops.

A decomposition takes a Builder, the node's inputs by position and its attributes as keywords, and returns the outputs.
Its shape rule is registered in `shapes.RULES` under the same name.
"""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from graphferry.graph import DOMAIN, attributes, constant, op_name
from graphferry.graph.builder import Builder
from graphferry.graph.editing import replace
from graphferry.registry import Registry

DECOMPOSITIONS = Registry()
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def expand(model: ir.Model, keep: Collection[str] = ()) -> None:
    """Replaces composites by their decompositions, but for those in `keep`, named with or without their domain."""

    def pending() -> list[ir.Node]:
        nodes = model.graph.all_nodes()
        return [n for n in nodes if op_name(n) in DECOMPOSITIONS and n.op_type not in keep and op_name(n) not in keep]

    while nodes := pending():  # A decomposition may itself use composites.
        for node in nodes:
            assert node.graph is not None
            g = Builder(node.graph, node.name or "", before=node)
            results = DECOMPOSITIONS[op_name(node)](g, *node.inputs, **attributes(node))
            replace(node, [results] if isinstance(results, ir.Value) else results)


def _widened(g: Builder, x: ir.Value) -> ir.Value:
    return g.Cast(x, to=ir.DataType.FLOAT) if x.dtype in _NARROW else x


def _cast_like(g: Builder, x: ir.Value, like: ir.Value) -> ir.Value:
    if like.dtype is None:
        return g.CastLike(x, like)
    return x if x.dtype == like.dtype else g.Cast(x, to=like.dtype)


def _scalar_like(g: Builder, number: float, like: ir.Value) -> ir.Value:
    return _cast_like(g, g.constant(number, like.dtype), like)


@DECOMPOSITIONS(f"{DOMAIN}.Attention")
def attention(
    g: Builder, q: ir.Value, k: ir.Value, v: ir.Value, bias: ir.Value | None = None, *, scale: float, zero_nan: int = 0
) -> ir.Value:
    """softmax(scale * q @ k.T + bias) @ v. The scores are float32 even if q, k and v are narrower."""
    q, k = _widened(g, q), _widened(g, k)
    if k.shape is None:
        scores = g.Einsum(q, k, equation="...ld,...sd->...ls")
    else:
        *batch, rows, columns = range(len(k.shape))
        scores = g.MatMul(q, g.Transpose(k, perm=[*batch, columns, rows]))
    if scale != 1:
        scores = g.Mul(scores, _scalar_like(g, scale, scores))
    if bias is not None:
        scores = g.Add(scores, _cast_like(g, bias, scores))
    weights = g.Softmax(scores, axis=-1)
    if zero_nan:
        weights = g.Where(g.IsNaN(weights), _scalar_like(g, 0, weights), weights)
    return g.MatMul(_cast_like(g, weights, v), v)


@DECOMPOSITIONS(f"{DOMAIN}.Require")
def require(g: Builder, x: ir.Value, holds: ir.Value) -> ir.Value:
    """x, or an error if `holds` is false. ONNX has no assertion, so this asks for a shape that x can't take."""
    padded = g.Concat(g.Shape(x), [1], axis=0)
    return g.Squeeze(g.Reshape(x, g.Add(padded, g.Cast(g.Not(holds), to=ir.DataType.INT64)), allowzero=1), [-1])


@DECOMPOSITIONS(f"{DOMAIN}.AdaptiveAveragePool")
def adaptive_average_pool(
    g: Builder, x: ir.Value, sizes: ir.Value | None = None, *, output_size: Sequence[int] = ()
) -> ir.Value:
    return _adaptive_pool(g, x, sizes, output_size, "Average")


@DECOMPOSITIONS(f"{DOMAIN}.AdaptiveMaxPool")
def adaptive_max_pool(
    g: Builder, x: ir.Value, sizes: ir.Value | None = None, *, output_size: Sequence[int] = ()
) -> ir.Value:
    return _adaptive_pool(g, x, sizes, output_size, "Max")


def _adaptive_pool(g: Builder, x: ir.Value, sizes: ir.Value | None, output_size: Sequence[int], kind: str) -> ir.Value:
    """Bin i of n, over a length m, covers floor(i * m / n) up to ceil((i + 1) * m / n)."""
    if (known := constant(sizes)) is not None:
        sizes, output_size = None, known.tolist()
    if sizes is None:
        if x.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16):  # ONNX Runtime pools no other type.
            if all(n == 1 for n in output_size):
                return g.node(f"Global{kind}Pool", x)
            lengths = [] if x.shape is None else [m for m in x.shape[2:] if isinstance(m, int) and m > 0]
            pairs = list(zip(lengths, output_size, strict=False))
            if len(pairs) == len(output_size) and all(n > 0 and m % n == 0 for m, n in pairs):
                window = [m // n for m, n in pairs]
                return g.node(f"{kind}Pool", x, kernel_shape=window, strides=window)
        counts = [g.constant(n, ir.DataType.INT64) for n in output_size]
    else:
        rank = len(x.shape) - 2 if x.shape is not None else sizes.shape[0]  # type: ignore[index]
        sizes = g.Cast(sizes, to=ir.DataType.INT64)
        counts = [g.Gather(sizes, axis) for axis in range(int(rank))]  # type: ignore[arg-type]

    # Bins are boxes, so the axes can be pooled one after another.
    y, shape = _widened(g, x), g.Shape(x)
    for axis, count in enumerate(counts, start=2):
        length = g.Gather(shape, axis)
        edges = g.Mul(g.Unsqueeze(g.Range(0, count, 1), [1]), length)
        first, last = g.Div(edges, count), g.Div(g.Sub(g.Add(edges, length), 1), count)
        span = g.Add(g.Sub(last, first), 1)
        places = g.Add(first, g.Range(0, g.ReduceMax(span, keepdims=0), 1))
        bins = g.Gather(y, g.Min(places, last), axis=axis)  # A short bin repeats its last element.
        if kind == "Max":
            y = g.ReduceMax(bins, [axis + 1], keepdims=0)
            continue
        inside = g.LessOrEqual(places, last)
        if later := len(counts) + 1 - axis:
            inside = g.Unsqueeze(inside, np.arange(2, 2 + later))
        total = g.ReduceSum(g.Where(inside, bins, _scalar_like(g, 0, y)), [axis + 1], keepdims=0)
        y = g.Div(total, _cast_like(g, g.Reshape(span, [-1] + [1] * later), y))
    return _cast_like(g, y, x)
