"""The cuda backend's op registry, and what the partitioner asks of it.

An op is a function of the Lowering, the node's inputs by position (None if absent) and its attributes as keywords.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant, is_used, op_name
from graphferry.registry import Decline, Registry

OPS = Registry()
LIMITS = Registry()  # op -> function of the node that raises Decline for the forms that its entry in OPS can't do
SIZE_INPUTS: dict[str, tuple[int, ...]] = {}  # the inputs whose values decide shapes, so the host must know them
HOST_OPS: set[str] = set()  # ops that the host can evaluate, if it knows all their inputs

_INTEGERS = {ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)}
_TYPES = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BOOL, *_INTEGERS}
MOST_HOST_ELEMENTS = 64


def op(*names: str, sizes: tuple[int, ...] = (), host: bool = False) -> Callable[..., Any]:
    SIZE_INPUTS.update(dict.fromkeys(names, sizes))
    HOST_OPS.update(names if host else ())
    return OPS(*names)


def _is_small(value: ir.Value) -> bool:
    shape = value.shape
    return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= MOST_HOST_ELEMENTS


def host_work(nodes: Sequence[ir.Node]) -> tuple[set[ir.Node], dict[ir.Node, list[ir.Value]]]:
    """The nodes that are shape arithmetic, and for each node the inputs whose values the host must know."""
    arithmetic: set[ir.Node] = set()
    needs: dict[ir.Node, list[ir.Value]] = {}
    wanted: set[ir.Value] = set()
    for node in reversed(nodes):
        name = op_name(node)
        inputs = [node.inputs[n] for n in SIZE_INPUTS.get(name, ()) if n < len(node.inputs)]
        if wanted.intersection(node.outputs):
            values = [value for value in (*node.inputs, *node.outputs) if value and value.const_value is None]
            if name in ("Shape", "Size") or (name in HOST_OPS and all(map(_is_small, values))):
                arithmetic.add(node)
                inputs = list(node.inputs) if name in HOST_OPS else []
        needs[node] = [value for value in inputs if value is not None and value.const_value is None]
        wanted.update(needs[node])
    return arithmetic, needs


@cache
def _keywords(function: Callable[..., Any]) -> set[str] | None:
    parameters = inspect.signature(function).parameters.values()
    return None if any(p.kind == p.VAR_KEYWORD for p in parameters) else {p.name for p in parameters}


def check(node: ir.Node) -> None:
    """Raises Decline, with the reason, unless the node can be compiled."""
    keywords = _keywords(OPS[op_name(node)])
    if keywords is not None and (unknown := set(node.attributes) - keywords):
        raise Decline(f"its attribute {min(unknown)} is not supported")
    for value in (*node.inputs, *node.outputs):
        if value is not None and is_used(value):
            if not isinstance(value.type, ir.TensorType):
                raise Decline("it handles sequences, or values of unknown type")
            if value.dtype not in _TYPES:
                raise Decline(f"{value.type.dtype.name.lower()} tensors are not supported")
    if op_name(node) in LIMITS:
        LIMITS[op_name(node)](node)


def floats_only(node: ir.Node) -> None:
    if node.inputs[0] is not None and node.inputs[0].dtype in _INTEGERS:
        raise Decline("only floating-point operands are supported")


def first_output_only(node: ir.Node) -> None:
    if any(map(is_used, node.outputs[1:])):
        raise Decline("only its first output is supported")


def constant_input(node: ir.Node, position: int) -> np.ndarray | None:
    return constant(node.inputs[position]) if position < len(node.inputs) else None
