"""Turns Constant nodes into initializers."""

import onnx_ir as ir

from graphferry.graph.builder import add_initializer
from graphferry.graph.editing import replace


def lift(model: ir.Model) -> None:
    for node in [n for n in model.graph.all_nodes() if n.op_type == "Constant" and not n.domain]:
        (old,) = node.outputs
        tensor = ir.convenience.get_const_tensor(old)
        assert node.graph is not None and tensor is not None
        name = f"{old.name}.constant" if old.is_graph_output() else old.name
        replace(node, [add_initializer(node.graph, name, tensor)])
