"""Finds, from the graph alone, the float32 values that float16 can't be trusted to hold."""

from enum import IntEnum

import numpy as np
import onnx_ir as ir

from graphferry.graph import DOMAIN, constant, op_name, subgraphs
from graphferry.graph.dims import shape_of
from graphferry.graph.shape_rules import ARITHMETIC, REDUCTIONS, UNARY
from graphferry.passes.matching import number
from graphferry.passes.norms import squared

LARGE = 2.0**13  # An eighth of float16's range, for a margin.
TINY = 2.0**-14  # Below this, float16 has fewer digits.

ATTENTION = f"{DOMAIN}.Attention"
PRODUCTS = frozenset(("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"))
NORMS = frozenset(("LayerNormalization", "InstanceNormalization", "GroupNormalization"))
POOLS = frozenset(("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")) | {
    f"{DOMAIN}.AdaptiveAveragePool",
    f"{DOMAIN}.AdaptiveMaxPool",
}
MOVES = frozenset(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice SpaceToDepth "  # noqa: SIM905
    "Split Squeeze Tile Transpose Trilu Unsqueeze Where".split()
)
_POINTWISE = UNARY | ARITHMETIC | MOVES | {"Cast"}
# Whatever goes in, what comes out is of a modest size.
_BOUNDED = NORMS | {"Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign", "Sin", "Cos", "Atan", "Sign", "Log"}
_BLENDS = {ATTENTION: 2, "Resize": 0, "GridSample": 0, "RoiAlign": 0}  # The input whose elements they average.
_GROWING = (REDUCTIONS - {"ReduceMean", "ReduceMax", "ReduceMin"}) | {"CumSum", "Exp", "Sinh", "Cosh", "Det"}
_SUMS = REDUCTIONS | {"Sqrt", "CumSum", "AveragePool", "GlobalAveragePool"}
# The inputs that are rounded, or used as places, so that a small error makes a large one.
_SENSITIVE = {
    "Floor": (0,), "Ceil": (0,), "Round": (0,), "Mod": (0, 1), "Range": (0, 1, 2), "OneHot": (0, 1), "Resize": (1, 2),
    "GridSample": (1,), "AffineGrid": (0,), "DeformConv": (2,), "RoiAlign": (1,), "MaxRoiPool": (1,),
    "NonMaxSuppression": (0, 1, 3, 4),
}  # fmt: skip


class Risk(IntEnum):
    """Why a value stays float32, in order of how far that spreads to what is computed from it."""

    NONE = 0
    INDEX = 1  # A count or a position. It ends where it meets other data.
    SMALL = 2  # The product of tiny weights. It ends where it is added to other data.
    STATISTIC = 3  # A sum or an epsilon. It ends where it has normalised something.
    HUGE = 4  # A mask, say. It ends only at a bounded op.


def risky_values(graph: ir.Graph) -> set[ir.Value]:
    nodes = list(graph.all_nodes())
    summed = _upstream([x for node in nodes if op_name(node) in _SUMS for x in node.inputs[:1]], _POINTWISE - _BOUNDED)
    risks: dict[ir.Value | None, Risk] = {}
    for each in (graph, *graph.subgraphs()):
        risks.update({x: _risk_of_constant(x) for x in each.initializers.values() if x.dtype == ir.DataType.FLOAT})
    _spread(graph, risks, summed)
    sensitive = [x for node in nodes for x in _sensitive_inputs(node)]
    risky = {x for x, risk in risks.items() if risk} | _upstream(sensitive, _POINTWISE | {"TopK", "ScatterND"})
    return {x for x in risky if x is not None and x.dtype == ir.DataType.FLOAT}


def _upstream(values: list[ir.Value | None], through: frozenset[str]) -> set[ir.Value]:
    """The float32 `values` and those they are computed from by the given ops. A layer's output is not among them."""
    found: set[ir.Value] = set()
    while values:
        value = values.pop()
        if value is None or value in found or value.dtype != ir.DataType.FLOAT:
            continue
        node = value.producer()
        if node is None or op_name(node) not in PRODUCTS | NORMS | POOLS | {ATTENTION}:
            found.add(value)
        if node is not None and op_name(node) in through:
            values += node.inputs
    return found


def _sensitive_inputs(node: ir.Node) -> list[ir.Value | None]:
    if op_name(node) == "Cast" and (dtype := node.outputs[0].dtype) is not None and not dtype.is_floating_point():
        return list(node.inputs)
    if node.domain == DOMAIN and "nms" in node.op_type.lower():
        return list(node.inputs)
    return [node.inputs[i] for i in _SENSITIVE.get(op_name(node), ()) if i < len(node.inputs)]


def _risk_of_data(data: np.ndarray | None) -> Risk:
    if data is None or data.size == 0:
        return Risk.NONE
    largest = max(data.max(), -data.min())
    return Risk.HUGE if not largest < LARGE else Risk.STATISTIC if 0 < largest < TINY else Risk.NONE


def _risk_of_constant(x: ir.Value) -> Risk:
    data = constant(x)
    if data is None or (risk := _risk_of_data(data)) == Risk.NONE:
        return Risk.NONE
    if risk == Risk.HUGE or data.size == 1:
        return risk
    # A tiny bias or token is lost in what it joins, in any precision.
    joins = (op_name(n) in ("Add", "Sub", "Concat", "Expand") or _is_bias(n, index) for n, index in x.uses())
    return Risk.NONE if all(joins) else Risk.SMALL


def _is_bias(node: ir.Node, index: int) -> bool:
    return index >= 2 and op_name(node) in PRODUCTS | NORMS | {"BatchNormalization"}


def _spread(graph: ir.Graph, risks: dict[ir.Value | None, Risk], summed: set[ir.Value]) -> None:
    def worst(values: list[ir.Value | None]) -> Risk:
        return max((risks.get(x, Risk.NONE) for x in values), default=Risk.NONE)

    for node in graph:
        if bodies := subgraphs(node):
            carried = list(zip(node.inputs[2:], bodies[0].inputs[2:], bodies[0].outputs[1:], strict=False))
            for _ in range(2 if node.op_type == "Loop" else 1):  # Once more for what the last iteration hands on.
                for body in bodies:
                    if node.op_type == "Loop":
                        risks.update({x: worst([initial, x, last]) for initial, x, last in carried})
                    else:
                        risks.update(dict.fromkeys(body.inputs, worst(list(node.inputs))))
                    _spread(body, risks, summed)
            for y, *sources in zip(node.outputs[::-1], *(body.outputs[::-1] for body in bodies), strict=False):
                risks[y] = worst(sources)
        elif floats := [y for y in node.outputs if y.dtype == ir.DataType.FLOAT]:
            inputs = [x for x in node.inputs if x is not None and x.dtype == ir.DataType.FLOAT]
            risk = max(_own_risk(node, summed), _inherited(node, {x: worst([x]) for x in inputs}))
            risks.update(dict.fromkeys(floats, risk))


def _own_risk(node: ir.Node, summed: set[ir.Value]) -> Risk:
    op, y = op_name(node), node.outputs[0]
    if op == "ConstantOfShape" and "value" in node.attributes:
        return _risk_of_data(node.attributes["value"].as_tensor().numpy())
    if op == "Cast" and (x := node.inputs[0]) is not None:
        narrow = (ir.DataType.BOOL, ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.FLOAT16, ir.DataType.FLOAT)
        return Risk.NONE if x.dtype in narrow else Risk.INDEX
    if op in _GROWING or ((op == "Pow" or squared(y)) and y in summed):
        return Risk.STATISTIC
    return Risk.INDEX if op == "Range" else Risk.NONE


def _inherited(node: ir.Node, inputs: dict[ir.Value, Risk]) -> Risk:
    op = op_name(node)
    if op in _BOUNDED:
        return Risk.NONE
    if op in _BLENDS:
        return inputs.get(node.inputs[_BLENDS[op]], Risk.NONE)  # type: ignore[arg-type]
    if op in ("Clip", "Min", "Max"):
        inputs = {x: risk for x, risk in inputs.items() if not _is_idle_bound(node, x)}
        if op == "Clip" and len(node.inputs) == 3 and all(abs(number(x) or 0) < LARGE and x for x in node.inputs[1:]):
            inputs = {x: min(risk, Risk.STATISTIC) for x, risk in inputs.items()}
    if Risk.HUGE in inputs.values():
        return Risk.HUGE
    computed = [risk for x, risk in inputs.items() if x.const_value is None]
    fixed = [risk for x, risk in inputs.items() if x.const_value is not None]
    if op in PRODUCTS | {"BatchNormalization"}:
        # An outer product of positions and frequencies is still positions.
        is_outer = op in ("MatMul", "Einsum") and (op == "Einsum" or (shape_of(node.inputs[0]) or [0])[-1] == 1)
        if is_outer and Risk.NONE not in computed:
            return max(inputs.values(), default=Risk.NONE)
        if len(computed) > 1 and Risk.STATISTIC in computed:
            return Risk.STATISTIC
        return Risk.SMALL if any(inputs.get(x) == Risk.SMALL for x in node.inputs[:2]) else Risk.NONE  # type: ignore[arg-type]
    if Risk.STATISTIC in fixed:
        return Risk.STATISTIC
    if Risk.STATISTIC in computed:
        divides = op == "Div" and len(computed) == 2 and inputs[node.inputs[1]] != Risk.NONE  # type: ignore[index]
        return Risk.NONE if divides or (op == "Mul" and Risk.NONE in computed) else Risk.STATISTIC
    if Risk.SMALL in inputs.values():
        return Risk.NONE if op in ("Add", "Sub", "Sum", "Concat") and Risk.NONE in computed else Risk.SMALL
    return Risk.INDEX if computed and Risk.NONE not in computed else Risk.NONE


def _is_idle_bound(node: ir.Node, x: ir.Value) -> bool:
    """Whether `x` is a limit too far out to show in the result."""
    is_upper = node.op_type == "Min" or (node.op_type == "Clip" and x is not node.inputs[min(1, len(node.inputs) - 1)])
    return (number(x) or 0) * (1 if is_upper else -1) >= LARGE
