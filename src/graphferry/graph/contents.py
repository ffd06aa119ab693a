"""What is known of the elements of small integer tensors, such as shapes and the arithmetic done on them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import attributes, constant, dims
from graphferry.graph.dims import Size, is_natural, shape_of
from graphferry.graph.evaluation import evaluate

_KEY = "graphferry.contents"
_LONGEST = 64
_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_MOVES = ("Identity", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Expand", "Split")


def contents(value: ir.Value | None) -> np.ndarray | None:
    """An object array of the value's shape, holding an int, a Dim or None (not known) for each element."""
    if value is None or (shape := _tracked_shape(value)) is None:
        return None
    if (known := constant(value)) is not None:
        return known.astype(np.int64).astype(object)
    tracked = value.meta.get(_KEY)
    return np.full(shape, None) if tracked is None else tracked


def propagate(node: ir.Node) -> None:
    """Records what can be known of the elements of the node's outputs, whose shapes are already inferred."""
    results = None
    if not node.domain and all(_tracked_shape(y) is not None for y in node.outputs):
        results = _results(node)
    for index, y in enumerate(node.outputs):
        if results is not None and _fits(result := np.asarray(results[index], object), y):
            y.meta[_KEY] = result
        elif y.dtype in _TYPES:
            y.meta.pop(_KEY, None)


def _tracked_shape(value: ir.Value) -> tuple[int, ...] | None:
    if value.dtype not in _TYPES or (shape := shape_of(value)) is None:
        return None
    size = dims.product(shape)
    return tuple(shape) if all(isinstance(n, int) for n in (size, *shape)) and size <= _LONGEST else None  # type: ignore[arg-type, operator]


def _fits(result: np.ndarray, value: ir.Value) -> bool:
    bound = 2 ** (31 if value.dtype == ir.DataType.INT32 else 63)
    return value.shape == result.shape and all(-bound <= n < bound for n in result.flat if isinstance(n, int))


def _results(node: ir.Node) -> list[Any] | None:
    op, options = node.op_type, attributes(node)
    if op in ("Shape", "Size"):
        if (shape := shape_of(node.inputs[0])) is None:
            return None
        return [shape[options.get("start") : options.get("end")] if op == "Shape" else dims.product(shape)]
    inputs: list[Any] = [contents(x) for x in node.inputs]
    if any(x is not None and known is None for x, known in zip(node.inputs, inputs, strict=True)):
        return None
    if op == "Concat":
        return evaluate(node, inputs)
    if op == "Cast":
        return None if options["to"] == ir.DataType.BOOL else inputs
    if op == "ReduceProd" and inputs[0].ndim == 1 and not options.get("noop_with_empty_axes"):
        total = None if None in list(inputs[0]) else dims.product(inputs[0])
        return [[total] if options.get("keepdims", 1) else total]
    if op in (*_MOVES, "ConstantOfShape"):
        first = int(op in _MOVES)
        if not all(isinstance(n, int) for x in inputs[first:] if x is not None for n in x.flat):
            return None
        return evaluate(node, [*inputs[:first], *(x if x is None else x.astype(np.int64) for x in inputs[first:])])
    if op == "Where":
        return [np.frompyfunc(lambda c, a, b: None if c is None else a if c else b, 3, 1)(*inputs)]
    if (function := _ELEMENTWISE.get(op)) and len(inputs) == 1 + (op != "Neg"):

        def guarded(*xs: Any) -> Any:
            return None if None in xs else function(*xs)

        return [np.frompyfunc(guarded, len(inputs), 1)(*inputs)]
    return None


def _divide(a: Size, b: Size) -> "Size | None":
    return dims.quotient([a], [b]) if is_natural(a) and is_natural(b) and b != 0 else None


def _modulo(a: Size, b: Size) -> "Size | None":
    whole = _divide(a, b)
    return None if whole is None else dims.as_natural(a - whole * b)


def _less(a: Size, b: Size) -> int | None:
    if is_natural(b - a - 1) or (is_natural(b) and is_natural(-a - 1)):
        return 1
    return 0 if is_natural(a - b) or (is_natural(a) and is_natural(-b)) else None


def _minimum(a: Size, b: Size) -> "Size | None":
    return dims.minimum(a, b) if is_natural(a) and is_natural(b) else None


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _divide,
    "Mod": _modulo,
    "Min": _minimum,
    "Max": lambda a, b: a if _less(a, b) == 0 else b if _less(b, a) == 0 else None,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "Equal": lambda a, b: 1 if a == b else 0 if _less(a, b) or _less(b, a) else None,
}
