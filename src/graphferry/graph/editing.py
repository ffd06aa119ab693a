"""Edits that keep a graph's interface: the names, order and types of its outputs."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from graphferry.graph import subgraphs


def replace(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    """Removes `node`; whatever read its outputs reads `values` instead."""
    graph = node.graph
    assert graph is not None
    for old, new in zip(node.outputs, values, strict=False):
        if new is None:
            continue
        for user, index in tuple(old.uses()):
            user.replace_input_with(index, new)
        if old.is_graph_output():
            # `new` may be an input, a constant or another output, none of which can take this output's name.
            alias = ir.Node("", "Identity", [new], outputs=[ir.Value(name=old.name)], name=node.name)
            alias.outputs[0].type, alias.outputs[0].shape = old.type, old.shape
            graph.insert_before(node, alias)
            for index, output in enumerate(graph.outputs):
                if output is old:
                    graph.outputs[index] = alias.outputs[0]
    remove(node)


def remove(node: ir.Node) -> None:
    """Removes a node that nothing reads, and lets go of every value that it or its subgraphs read."""
    for graph in subgraphs(node):
        for inner in graph.all_nodes():
            _detach(inner)
    _detach(node)
    assert node.graph is not None
    node.graph.remove(node)


def _detach(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def make_names_unique(graph: ir.Graph) -> None:
    """Renames inner values so that none shares a name, in any subgraph, or has one that a Builder may yet give."""
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    repeats: Counter[str] = Counter()
    for each in (graph, *graph.subgraphs()):
        for value in dict.fromkeys((*each.inputs, *each.initializers.values(), *(y for n in each for y in n.outputs))):
            if not value.name or (each is graph and (value.is_graph_input() or value.is_graph_output())):
                continue
            name = stem = value.name.removeprefix("gf.") or "value"
            while name in taken or each.initializers.get(name, value) is not value:
                repeats[stem] += 1
                name = f"{stem}_{repeats[stem]}"
            value.name = name
            taken.add(name)
