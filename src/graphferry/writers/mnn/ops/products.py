"""Matrix products and attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph import DOMAIN, attributes, constant
from graphferry.graph.shorthand import is_float, rank, static_size
from graphferry.mnn_format.schema import Table
from graphferry.registry import Decline
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import IMAGE, NATIVE, Context

_ROWS = "mnn.rows"  # The same matrix as a batch of images of one pixel.
_ACTIVATIONS = ("Relu", "Gelu", "HardSwish", "Tanh", "Sigmoid", "LeakyRelu")


def _absorb_activation(g: Context) -> Callable[[Value], Value]:
    """A function that applies whatever activation followed the source."""
    if (node := g.next_node(*_ACTIVATIONS)) is not None:
        activation = partial(g.node, node.op_type, **attributes(node))
        g.absorb(node)
        return activation
    readers = {node.op_type: node for node in g.result.consumers()}
    if len(g.result.uses()) == 2 and "Sigmoid" in readers and not g.result.is_graph_output():
        product = g.next_node("Mul", of=readers["Sigmoid"].outputs[0])
        if product is not None and product is readers.get("Mul"):
            g.absorb(product)
            return lambda y: g.unary("SILU", y)
    return lambda y: y


def _linear(g: Context, x: Value, weights: np.ndarray) -> Value:
    """As a convolution, whose weights MNN packs once and can store compressed."""
    depth, columns = weights.shape
    bias = None
    if (after := g.next_constant("Add")) and after[1].shape[-1:] == (after[1].size,) == (columns,):
        bias = after[1].ravel()
        g.absorb(after[0])
    if _ROWS not in x.meta or x.meta[_ROWS].graph is not g.graph:
        x.meta[_ROWS] = g.reshape(x, [-1, depth, 1, 1])
    rows = g.Conv(x.meta[_ROWS], weights.T[:, :, None, None], bias)
    rows.meta[IMAGE] = True
    rows = _absorb_activation(g)(rows)
    y = g.reshape(rows, [*g.sizes(x, 0, -1), columns])
    y.meta[_ROWS] = rows
    return y


@op("MatMul")
def matmul(g: Context, a: Value, b: Value) -> Value:
    if is_float(a) and (weights := constant(b)) is not None and weights.ndim == 2 and weights.size:
        return _linear(g, a, weights)
    if rank(a) == 1:
        return g.squeeze(g.MatMul(g.unsqueeze(a, 0), b), -min(rank(b), 2))
    if rank(b) == 1:
        return g.squeeze(g.MatMul(a, g.unsqueeze(b, 1)), -1)
    if not is_float(a) or static_size(a, -1) == 0:
        return g.reduce("Sum", g.Mul(g.unsqueeze(a, -1), g.unsqueeze(b, -3)), [-2])
    main, operands = Table("MatMul"), [a, b]
    batch = list(g.result.shape or ())[:-2]
    for index, (x, other) in enumerate(((a, b), (b, a)) if not all(isinstance(n, int) for n in batch) else ()):
        # When sizes change, MNN keeps the way in which it broadcast the batch axes before.
        own = list(x.shape or ())[:-2]
        if own != batch and any(n != 1 for n in own):
            operands[index] = g.Expand(x, g.vector([*g.sizes(other, 0, -2), 1, 1]))
    (a, main.transpose_a), (b, main.transpose_b) = map(_untransposed, operands)
    return g.emit("MatMul", main, a, b)


def _untransposed(x: Value) -> tuple[Any, bool]:
    """What `x` is the transpose of, if that is how it was made, whether or not that node has been converted."""
    node, count = x.producer(), rank(x)
    if node is None or node.op_type not in ("Transpose", "Permute"):
        return x, False
    order = node.meta[NATIVE].main.order if node.domain else node.attributes.get_ints("perm", ())
    return (node.inputs[0], True) if list(order) == [*range(count - 2), count - 1, count - 2] else (x, False)


@op("Gemm")
def gemm(
    g: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if transB and (weights := constant(b)) is not None:
        b, transB = g.constant(weights.T), 0  # A view, which the convolution turns back.
    y = g.mul(g.MatMul(g.transpose(a, [transA, 1 - transA]), g.transpose(b, [transB, 1 - transB])), alpha)
    return y if c is None or not beta else g.Add(y, g.mul(c, beta))


@op(f"{DOMAIN}.Attention")
def attention(
    g: Context, q: Value, k: Value, v: Value, bias: Value | None = None, *, scale: float, zero_nan: int = 0
) -> Value:
    """MNN's softmax gives no NaN to look for, so the rows that are wholly masked are found in the bias."""
    scores = g.MatMul(g.mul(q, scale), g.move_axis(k, -1, -2))
    if bias is None:
        return g.MatMul(g.Softmax(scores), v)
    bias = g.cast(bias, q.dtype)
    if not zero_nan:
        return g.MatMul(g.Softmax(g.Add(scores, bias)), v)
    visible = g.Greater(g.reduce("Max", bias, [-1] if rank(bias) else [], keep=True), g.like(q, -np.inf))
    y = g.MatMul(g.Softmax(g.Add(scores, g.Where(visible, bias, g.like(q, 0)))), v)
    return g.Mul(y, g.cast(visible, y.dtype))


@op("Einsum")
def einsum(g: Context, *operands: Value, equation: str) -> Value:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = sources.split(",")
    hidden = [rank(x) - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    spare = "".join(map(chr, range(0x100, 0x100 + max(hidden))))  # Labels for the axes of an ellipsis.
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    if not arrow:
        target = "..." + "".join(sorted(label for label in sources if label.isalpha() and sources.count(label) == 1))
    target = target.replace("...", spare)
    result, labels = _summed(g, operands[0], terms[0], target + "".join(terms[1:]))
    for index, x in enumerate(operands[1:], 1):
        later = target + "".join(terms[index + 1 :])
        result, labels = _contracted(g, result, labels, *_summed(g, x, terms[index], labels + later), later)
    return g.transpose(result, [labels.index(label) for label in target])


def _summed(g: Context, x: Value, labels: str, needed: str) -> tuple[Value, str]:
    """Takes the diagonal for each repeated label, and sums over those that nothing else needs."""
    for label in labels:
        if (first := labels.find(label)) != (last := labels.rfind(label)):
            steps = g.arange(g.size(x, first))
            same = g.Equal(g.along(steps, first, rank(x)), g.along(steps, last, rank(x)))
            x, labels = g.reduce("Sum", g.Where(same, x, g.like(x, 0)), [last]), labels[:last] + labels[last + 1 :]
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return g.reduce("Sum", x, axes) if axes else x, "".join(label for label in labels if label in needed)


def _contracted(g: Context, a: Value, left: str, b: Value, right: str, needed: str) -> tuple[Value, str]:
    batch, depth = ([n for n in left if n in right and (n in needed) == kept] for kept in (True, False))
    rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]

    def sizes(x: Value, labels: str, chosen: list[str]) -> list:
        return [g.size(x, labels.index(label)) for label in chosen]

    def matrices(x: Value, labels: str, *groups: list[str]) -> Value:
        ordered = g.transpose(x, [labels.index(label) for label in (*batch, *groups[0], *groups[1])])
        return g.reshape(ordered, [*sizes(x, labels, batch), *(g.product(sizes(x, labels, each)) for each in groups)])

    if any((static_size(a, left.index(n)) == 1) != (static_size(b, right.index(n)) == 1) for n in depth):
        raise Decline("it broadcasts an axis that it sums over")
    y = g.MatMul(matrices(a, left, rows, depth), matrices(b, right, depth, columns))
    shape = [*g.sizes(y, 0, -2), *sizes(a, left, rows), *sizes(b, right, columns)]
    return g.reshape(y, shape), "".join(batch + rows + columns)
