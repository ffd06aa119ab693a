"""Puts custom ops in the place of an ONNX model's nodes of other domains."""

from typing import Any

import onnx_ir as ir

from graphferry.graph import DOMAIN, attributes, custom, op_name, shapes
from graphferry.graph.builder import Builder
from graphferry.graph.editing import replace
from graphferry.registry import Decline


def definition(node: ir.Node) -> custom.CustomOp | None:
    return custom.find(f"{node.domain}::{node.op_type}") if node.domain not in ("", DOMAIN) else None


def expand(model: ir.Model) -> list[tuple[str, str, str]]:
    """Returns the nodes that their definitions refuse. Each definition sees the types and shapes of its inputs."""
    nodes, refused = list(model.graph.all_nodes()), []
    if not any(map(definition, nodes)):
        return []
    shapes.infer(model)
    for node in nodes:
        if (op := definition(node)) is None:
            shapes.infer_node(node)
            continue
        assert node.graph is not None
        try:
            options = {name: _plain(value) for name, value in attributes(node).items()}
            replace(node, op.apply(Builder(node.graph, node.name or "", node), node.inputs, options, len(node.outputs)))
        except Decline as reason:
            refused.append((node.name or "", op_name(node), str(reason)))
    return refused


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value.numpy() if hasattr(value, "numpy") else value
