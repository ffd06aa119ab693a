"""The one IR: an `onnx_ir.Model` at a single opset, plus composite ops in a domain of their own.

Constants are initializers, never Constant nodes. A node's name is the name of the source model's node.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph.copying import clone as clone

OPSET = 21
IR_VERSION = 10
DOMAIN = "graphferry"
OPSET_IMPORTS = {"": OPSET, DOMAIN: 1}
RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")  # how their names start


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The value's contents, if they are known when the model is built."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def attributes(node: ir.Node) -> dict[str, Any]:
    """The node's attributes as plain Python values, ready to pass as keywords."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def op_name(node: ir.Node) -> str:
    """The node's key in a registry: 'Conv' for a standard op, 'graphferry.Attention' for any other."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The node's branches or body."""
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
