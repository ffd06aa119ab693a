"""Folds constant scales and shifts, batch norms among them, into each other and into the weights around them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import attributes, constant
from graphferry.graph.dims import shape_of
from graphferry.passes.matching import (
    FLOATS,
    Rewriter,
    Rules,
    either_order,
    ints,
    keeps_shape,
    number,
    only_from,
    operands,
    scaled,
)
from graphferry.passes.noops import permutation

SCALES = Rules()  # Runs before patterns are recognised.
RULES = Rules()  # Runs after, as it would take their constants away.

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_STEPS = (*_ARITHMETIC, "BatchNormalization")
_LONGEST_CHAIN = 4
# (x - mean) * scale is accurate for any mean. As x * scale + shift, it loses the digits that the shift takes up.
_LARGEST_SHIFT = 32.0
_ROUNDING_SHIFT = 2.0**16  # Adding and taking away more than this is a way to round, and must stay as it is.
_LONGEST_FORMULA = 64  # Values that are searched for the sizes behind a number.
_LARGEST_COPY = 2**24  # Elements of a shared weight that is worth copying.


@dataclass(frozen=True)
class Affine:
    """x * scale + shift, as computed by `nodes`, first to last. The coefficients are float64."""

    x: ir.Value
    scale: np.ndarray
    shift: np.ndarray
    nodes: tuple[ir.Node, ...]
    largest_shift: float  # Of any one step, at the scale of the result.


def _step(node: ir.Node) -> Affine | None:
    if node.outputs[0].dtype not in FLOATS:
        return None
    found: Any = None
    if node.op_type == "BatchNormalization":
        x, *parameters = operands(node)
        known: list[Any] = [constant(p) for p in parameters]
        if (
            x.shape is None
            or len(x.shape) < 2
            or node.attributes.get_int("training_mode")
            or any(p is None for p in known)
        ):
            return None
        gamma, beta, mean, variance = (p.astype(np.float64).reshape(-1, *[1] * (len(x.shape) - 2)) for p in known)
        scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        found = x, scale, beta - mean * scale
    else:
        for position, (x, c) in enumerate(either_order(node)):
            if (fixed := constant(c)) is not None and fixed.size and keeps_shape(x, c):
                n = fixed.astype(np.float64)
                if node.op_type == "Div":
                    found = None if position else (x, 1 / n, 0.0)
                elif node.op_type == "Sub":
                    found = (x, -1.0, n) if position else (x, 1.0, -n)
                else:
                    found = (x, n, 0.0) if node.op_type == "Mul" else (x, 1.0, n)
    if found is None:
        return None
    x, scale, shift = found
    return Affine(x, np.asarray(scale), np.asarray(shift), (node,), float(np.abs(shift).max()))


def _chains(last: ir.Node | None, ops: tuple[str, ...]) -> list[Affine]:
    """The runs of affine nodes that end with `last` and whose inner values nothing else reads, longest first."""
    chains: list[Affine] = []
    while last is not None and len(chains) < _LONGEST_CHAIN and (step := _step(last)):
        if chains:
            later = chains[0]
            carried = step.shift * later.scale
            largest = max(later.largest_shift, float(np.abs(carried).max()))
            step = Affine(step.x, step.scale * later.scale, carried + later.shift, (last, *later.nodes), largest)
        chains.insert(0, step)
        last = only_from(step.x, last, *ops)
    return chains


def stored_like(like: ir.Value, *arrays: np.ndarray) -> list[np.ndarray] | None:
    """The arrays in the type of `like`, unless that loses more than float32's rounding would."""
    assert like.dtype is not None
    results = [np.asarray(array).astype(like.dtype.numpy()) for array in arrays]
    for array, result in zip(arrays, results, strict=True):
        largest = np.abs(array).max(initial=0)
        if not np.isfinite(result).all() or 0 < largest < 1e-30 or (result.itemsize < 4 and np.any(result != array)):
            return None
    return results


def along(coefficients: np.ndarray, rank: int, axis: int, length: int) -> np.ndarray | None:
    """One coefficient for each place along `axis`, if they vary along no other."""
    shape = (1,) * (rank - coefficients.ndim) + coefficients.shape
    return np.broadcast_to(coefficients.ravel(), length) if shape[axis] == coefficients.size else None


def _weights(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None or value.const_value.size == 0:
        return None
    return None if value.const_value.size > _LARGEST_COPY and len(value.uses()) > 1 else constant(value)


def _bias(value: ir.Value | None) -> np.ndarray | None:
    return np.zeros(()) if value is None else constant(value)


def _apply(g: Rewriter, x: ir.Value, scale: np.ndarray, shift: np.ndarray) -> ir.Value:
    x = g.Mul(x, scale) if np.any(scale != 1) else x
    return g.Add(x, shift) if np.any(shift) else x


def _follows_from_sizes(x: ir.Value) -> bool:
    """Arithmetic on sizes must keep its order: it ends in a rounding, and in floats 3 / 10 / 0.1 is under 3."""
    values = [x]
    for value in values:
        if (node := value.producer()) is None:
            if constant(value) is None:
                return False
        elif node.op_type not in ("Shape", "Size"):
            values += [y for y in node.inputs if y is not None and y not in values]
        if len(values) > _LONGEST_FORMULA:
            return len(x.shape or ()) < 2
    return True


@SCALES("Mul", "Div")
def merged_scales(g: Rewriter, node: ir.Node) -> ir.Value | None:
    if (outer := scaled(node)) and (inner := scaled(only_from(outer[0], node, "Mul", "Div"))):
        stored = stored_like(inner[0], np.asarray(outer[1] * inner[1]))
        return g.Mul(inner[0], stored[0]) if stored and not _follows_from_sizes(inner[0]) else None
    return None


@RULES(*_STEPS)
def into_producer(g: Rewriter, node: ir.Node) -> ir.Value | None:
    chains = _chains(node, _STEPS)
    if not chains or chains[0].x.shape is None:
        return None
    chain = chains[0]
    anchor = only_from(chain.x, chain.nodes[0], "Conv", "ConvTranspose", "Gemm", "MatMul", "LayerNormalization")
    if anchor is None or chain.largest_shift > _ROUNDING_SHIFT:
        return None
    x, weights, bias = operands(anchor, 3)
    if (w := _weights(weights)) is None or (b := _bias(bias)) is None:
        return None
    op, options, rank = anchor.op_type, attributes(anchor), len(chain.x.shape or ())
    if op == "MatMul" and (w.ndim != 2 or np.all(chain.scale == 1)):
        return None
    if op == "LayerNormalization":
        return _into_norm(g, anchor, chain, w, b)
    axis = 1 if op.startswith("Conv") else -1
    channels = chain.x.shape[axis] if chain.x.shape else None
    if not isinstance(channels, int):
        return None
    scale, shift = (along(c, rank, axis, channels) for c in (chain.scale, chain.shift))
    if scale is None or (shift is None and op != "MatMul"):
        return None

    if op == "ConvTranspose":  # Its weights are [inputs, outputs of one group, ...].
        groups = options.get("group", 1)
        factors = np.repeat(scale.reshape(groups, -1), len(w) // groups, axis=0)
    else:
        factors = scale if op == "Conv" or options.get("transB") else scale[None]
    factors = factors.reshape(factors.shape + (1,) * (w.ndim - factors.ndim))
    unchanged = np.all(scale == 1)
    offset = chain.shift if op == "MatMul" else b * options.get("beta", 1.0) * scale + shift
    if (stored := stored_like(chain.x, offset, *([] if unchanged else [w * factors]))) is None:
        return None
    weights = weights if unchanged else stored[1]
    if op == "MatMul":
        return _apply(g, g.like(anchor, x, weights), np.ones(()), stored[0])
    return g.like(anchor, x, weights, stored[0], **({"beta": None} if op == "Gemm" else {}))


def _into_norm(g: Rewriter, norm: ir.Node, chain: Affine, w: np.ndarray, b: np.ndarray) -> ir.Value | None:
    shape = (shape_of(chain.x) or [])[norm.attributes.get_int("axis", -1) :]
    scale, shift = w * chain.scale, b * chain.scale + chain.shift + np.zeros(w.shape)
    if list(w.shape) != shape or not scale.size == shift.size == w.size:
        return None
    stored = stored_like(chain.x, scale.reshape(w.shape), shift.reshape(w.shape))
    return g.like(norm, norm.inputs[0], *stored) if stored else None


@RULES("Add", "Mul")
def into_transposed_norm(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Moves a channel's scale or bias next to the LayerNormalization that it belongs to."""
    for x, c in either_order(node):
        swap = only_from(x, node, "Transpose")
        if swap is None or not only_from(swap.inputs[0], swap, "LayerNormalization") or not keeps_shape(x, c):
            continue
        if (fixed := constant(c)) is not None and (order := permutation(swap)):
            moved = fixed.reshape((1,) * (len(order) - fixed.ndim) + fixed.shape).transpose(np.argsort(order))
            if moved.size == moved.shape[-1]:
                return g.like(swap, g.like(node, swap.inputs[0], moved.ravel()))
    return None


@RULES(*_ARITHMETIC)
def merged_chain(g: Rewriter, node: ir.Node) -> ir.Value | None:
    for chain in _chains(node, _ARITHMETIC)[:-1]:
        if chain.largest_shift > _LARGEST_SHIFT or (stored := stored_like(chain.x, chain.scale, chain.shift)) is None:
            continue
        scale, shift = stored
        given = sum(x.const_value.size for n in chain.nodes for x in operands(n) if x.const_value is not None)
        if int(np.any(scale != 1)) + int(np.any(shift)) < len(chain.nodes) and max(scale.size, shift.size) <= given:
            return None if _follows_from_sizes(chain.x) else _apply(g, chain.x, scale, shift)
    return None


def _is_padded(conv: ir.Node, kernel: tuple[int, ...]) -> bool:
    same = conv.attributes.get_string("auto_pad", "").startswith("SAME")
    return max(kernel) > 1 if same else any(conv.attributes.get_ints("pads", ()))


@RULES("Conv")
def into_convolution(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """A shift can only be folded where there is no padding, which it would not reach."""
    x, weights, bias = operands(node, 3)
    chains = _chains(only_from(x, node, *_STEPS), _STEPS)
    if not chains or (w := _weights(weights)) is None or (b := _bias(bias)) is None:
        return None
    groups = node.attributes.get_int("group", 1)
    for chain in chains:
        scale, shift = (along(c, w.ndim, 1, groups * w.shape[1]) for c in (chain.scale, chain.shift))
        if scale is None or shift is None or chain.largest_shift > _LARGEST_SHIFT:
            continue
        if np.any(shift) and _is_padded(node, w.shape[2:]):
            continue
        grouped = w.reshape(groups, len(w) // groups, w.shape[1], -1)
        scale, shift = (c.reshape(groups, 1, -1, 1) for c in (scale, shift))
        if stored := stored_like(x, (grouped * scale).reshape(w.shape), b + (grouped * shift).sum((2, 3)).ravel()):
            return g.like(node, chain.x, *stored)
    return None


@RULES("Conv")
def zero_padding(g: Rewriter, node: ir.Node) -> ir.Value | None:
    pad = only_from(node.inputs[0], node, "Pad")
    if pad is None or pad.attributes.get_string("mode", "constant") != "constant":
        return None
    x, amounts, value, axes = operands(pad, 4)
    if (value is not None and number(value) != 0) or node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return None
    shape, given = shape_of(node.inputs[1]), ints(amounts)
    if shape is None or not given or (chosen := range(len(shape)) if axes is None else ints(axes)) is None:
        return None
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, list(chosen)] = np.reshape(given, (2, -1))
    if pads.min() < 0 or pads[:, :2].any():
        return None
    total = pads[:, 2:].ravel() + np.array(node.attributes.get_ints("pads", [0]))
    return g.like(node, x, *node.inputs[1:], pads=total.tolist(), auto_pad=None)


def per_channel(last: ir.Node) -> tuple[ir.Value, np.ndarray, np.ndarray] | None:
    """The x, scale and shift of the longest chain that ends here, if it treats each channel of x as a whole."""
    for chain in _chains(last, _ARITHMETIC):
        if not (shape := shape_of(chain.x)) or len(shape) < 2 or not isinstance(shape[1], int):
            continue
        scale, shift = (along(part, len(shape), 1, shape[1]) for part in (chain.scale, chain.shift))
        if scale is None or shift is None or chain.largest_shift > _LARGEST_SHIFT:
            continue
        if stored := stored_like(chain.x, scale, shift):
            return chain.x, stored[0], stored[1]
    return None
