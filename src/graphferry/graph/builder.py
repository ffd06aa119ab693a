"""Writes nodes as function calls: `g.Add(x, g.Relu(y))`."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import DOMAIN
from graphferry.graph.shapes import infer_node

_serial = itertools.count()


def fresh_name(kind: str) -> str:
    return f"gf.{kind}.{next(_serial)}"


def add_initializer(graph: ir.Graph, name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
    tensor.name = name
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)  # type: ignore[arg-type]
    graph.register_initializer(value)
    return value


def _attribute(name: str, value: Any) -> ir.Attr:
    """The IR's own conversion tries lists against runtime protocols first, which takes longer than building a node."""
    if isinstance(value, list | tuple) and all(isinstance(n, int) for n in value):
        return ir.AttrInt64s(name, value)
    return ir.convenience.convert_attribute(name, value)


class Builder:
    """Appends nodes to `graph`, or inserts them ahead of `before`. Each is named after `origin`, the source's node.

    An input may be a Value, None (absent), or anything NumPy turns into an array, which becomes a constant.
    """

    def __init__(self, graph: ir.Graph, origin: str = "", before: ir.Node | None = None) -> None:
        self.graph, self.origin, self.before = graph, origin, before

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(data, None if dtype is None else dtype.numpy())
        return add_initializer(self.graph, fresh_name("constant"), ir.Tensor(array))

    def node(self, op: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
        """Adds a node and returns its output, or a tuple of them. Attributes that are None are left out."""
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        given = [_attribute(name, value) for name, value in attributes.items() if value is not None]
        results = [ir.Value(name=fresh_name(op)) for _ in range(outputs)]
        node = ir.Node(domain, op, values, given, outputs=results, name=self.origin or results[0].name)
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        infer_node(node)
        return results[0] if outputs == 1 else tuple(results)

    def composite(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        return self.node(op, *inputs, domain=DOMAIN, **attributes)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)
