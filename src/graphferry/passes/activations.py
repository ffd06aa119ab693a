"""Recognises activations that an exporter has spelled out.

A match may be off by a constant factor, which is put back as a Mul. So the order in which the source multiplies doesn't
matter: a later scale merges with that Mul and cancels it.
"""

import math

import onnx_ir as ir

from graphferry.passes.matching import (
    FUSIBLE,
    Rewriter,
    Rules,
    either_order,
    is_about,
    made_by,
    number,
    operands,
    scaled,
    times,
    unscaled,
    with_number,
)

RULES = Rules()


def _shifted(value: ir.Value) -> tuple[ir.Value, float, float]:
    """The x, a and b for which `value` is a * x + b."""
    inner, outer = unscaled(value)
    if found := with_number(made_by(inner, "Add")):
        x, factor = unscaled(found[0])
        return x, outer * factor, outer * found[1]
    return inner, outer, 0.0


def _is_multiple(value: ir.Value | None, x: ir.Value, wanted: float) -> bool:
    """Whether `value` is `wanted` * x."""
    if value is None:
        return False
    (a, m), (b, n) = unscaled(value), unscaled(x)
    return a is b and is_about(m / n, wanted, x)


def _polynomial(value: ir.Value, x: ir.Value, depth: int = 7) -> dict[int, float] | None:
    """Power of x -> coefficient, if `value` is computed from x alone by sums and products."""
    node = value.producer()
    if value is x:
        return {1: 1.0}
    if node is None or depth == 0:
        return None
    if found := scaled(node) or with_number(made_by(value, "Add", "Pow")):
        if (terms := _polynomial(found[0], x, depth - 1)) is None:
            return None
        if node.op_type == "Pow":
            return {int(found[1]): 1.0} if found[0] is x and found[1] in (2, 3) else None
        if node.op_type == "Add":
            return terms | {0: terms.get(0, 0) + found[1]}
        return {power: c * found[1] for power, c in terms.items()}
    if not made_by(value, "Add", "Mul"):
        return None
    left, right = (_polynomial(operand, x, depth - 1) for operand in operands(node))
    if left is None or right is None:
        return None
    if node.op_type == "Add":
        return {power: left.get(power, 0) + right.get(power, 0) for power in left | right}
    result: dict[int, float] = {}
    for p, c in left.items():
        for q, d in right.items():
            result[p + q] = result.get(p + q, 0) + c * d
    return result


def _is_gelu_argument(value: ir.Value, x: ir.Value) -> bool:
    terms, slope = _polynomial(value, x) or {}, math.sqrt(2 / math.pi)
    return set(terms) == {1, 3} and is_about(terms[1], slope, x) and is_about(terms[3], slope * 0.044715, x)


def _gated(g: Rewriter, x: ir.Value, gate: ir.Value) -> tuple[ir.Value, float] | None:
    """An activation and a factor whose product is x * gate."""
    core, a, b = _shifted(gate)
    if (node := made_by(core, "Erf", "Tanh", "HardSigmoid", "Clip")) is None:
        return None
    argument = operands(node)[0]
    if node.op_type == "Erf" and a == b and _is_multiple(argument, x, math.sqrt(0.5)):
        return g.Gelu(x), 2 * a
    if node.op_type == "Tanh" and a == b and _is_gelu_argument(argument, x):
        return g.Gelu(x, approximate="tanh"), 2 * a
    if b != 0:
        return None
    if node.op_type == "Tanh" and (softplus := made_by(argument, "Softplus")) and softplus.inputs[0] is x:
        return g.Mish(x), a
    if node.op_type == "HardSigmoid" and argument is x:
        alpha, beta = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
        return (g.HardSwish(x), a) if is_about(alpha, 1 / 6, x) and beta == 0.5 else None
    if (ramp := _ramp(node)) and _is_multiple(ramp[0], x, 1 / (6 * ramp[1])) and is_about(ramp[2], 0.5, x):
        return g.HardSwish(x), a * ramp[3]
    return None


def _ramp(clip: ir.Node) -> tuple[ir.Value, float, float, float] | None:
    """The x, alpha, beta and top for which the node computes top * HardSigmoid(x)."""
    if clip.op_type != "Clip":
        return None
    inner, low, high = operands(clip, 3)
    top = number(high)
    x, a, b = _shifted(inner)
    if number(low) != 0 or top is None or not 0 < top < math.inf or not 0 < b < top:
        return None
    return x, a / top, b / top, top


@RULES("Mul")
def gated_activation(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Gelu, HardSwish and Mish: x times a function of x."""
    if node.outputs[0].dtype in FUSIBLE:
        for value, gate in either_order(node):
            for x, factor in dict.fromkeys([unscaled(value), (value, 1.0)]):
                if found := _gated(g, x, gate):
                    return times(g, found[0], factor * found[1])
    return None


@RULES("Clip", "Mul", "Div")
def hard_sigmoid(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Only where the result runs from 0 to 1; any other would cost a Mul."""
    core, factor = unscaled(node.outputs[0])
    if core.dtype in FUSIBLE and (clip := made_by(core, "Clip")) and (ramp := _ramp(clip)):
        x, alpha, beta, top = ramp
        return g.HardSigmoid(x, alpha=alpha, beta=beta) if is_about(top * factor, 1, x) else None
    return None
