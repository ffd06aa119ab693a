"""Splits a graph between a backend and the next one, into as few segments as possible."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphferry.graph import subgraphs
from graphferry.registry import Decline

# Given a backend's nodes: those that the host evaluates, and for each node the inputs that the host must know.
HostWork = Callable[[Sequence[ir.Node]], tuple[Collection[ir.Node], Mapping[ir.Node, list[ir.Value]]]]


@dataclass
class Part:
    """Nodes that run together. `reasons` is empty unless the backend declined them."""

    nodes: list[ir.Node]
    reasons: dict[ir.Node, str] = field(default_factory=dict)
    inputs: list[ir.Value] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)


def operands(node: ir.Node) -> list[ir.Value]:
    """What a node reads from its own graph, in its subgraphs too."""
    inner = [value for graph in subgraphs(node) for child in graph.all_nodes() for value in child.inputs]
    inner += [value for graph in subgraphs(node) for body in (graph, *graph.subgraphs()) for value in body.outputs]
    return [value for value in (*node.inputs, *inner) if value is not None and value.graph is node.graph]


def partition(
    graph: ir.Graph, check: Callable[[ir.Node], None], host_work: HostWork = lambda _: ((), {})
) -> list[Part]:
    """`check` raises Decline for a node that the backend doesn't take. A size that depends on data ends a part."""
    reasons = {}
    for node in graph:
        try:
            check(node)
        except Decline as decline:
            reasons[node] = str(decline)
    arithmetic, needs = host_work([node for node in graph if node not in reasons])

    def staged(first: int) -> list[Part]:
        # Stages alternate between the backends, and each node takes the earliest one that it can.
        stages: dict[ir.Node | None, int] = {}
        parts: dict[int, Part] = {}
        for node in graph:
            after = [stages.get(value.producer(), 0) for value in operands(node)]
            for value in needs.get(node, ()):
                if value.producer() is not None and value.producer() not in arithmetic:
                    after.append(stages[value.producer()] + 1)
            earliest = max(after, default=0)
            stages[node] = earliest + (earliest + first + (node in reasons)) % 2
            parts.setdefault(stages[node], Part([])).nodes.append(node)
        return [parts[stage] for stage in sorted(parts)]

    parts = min(staged(0), staged(1), key=len) or [Part([])]
    for part in parts:
        part.reasons = {node: reasons[node] for node in part.nodes if node in reasons}
    _connect(graph, parts)
    return parts


def _connect(graph: ir.Graph, parts: list[Part]) -> None:
    if len(parts) == 1:
        parts[0].inputs, parts[0].outputs = list(graph.inputs), list(graph.outputs)
        return
    needed = set(graph.outputs)
    passed_on = [value for value in graph.outputs if value.producer() is None]  # The last part copies these.
    for part in reversed(parts):
        own = dict.fromkeys(value for node in part.nodes for value in node.outputs)
        read = dict.fromkeys([*(value for node in part.nodes for value in operands(node)), *passed_on])
        part.inputs = [value for value in read if value not in own and not value.is_initializer()]
        part.outputs = [*(value for value in own if value in needed), *passed_on]
        needed.update(part.inputs)
        passed_on = []


def as_model(model: ir.Model, part: Part) -> ir.Model:
    """A part as a model of its own, which shares the weights."""
    read = dict.fromkeys([*(value for node in part.nodes for value in operands(node)), *part.outputs])
    weights = [value for value in read if value.is_initializer()]
    view = ir.GraphView(
        part.inputs,
        part.outputs,
        nodes=part.nodes,
        initializers=weights,
        opset_imports=model.opset_imports,
        name="part",
    )
    return ir.Model(view.clone(), ir_version=model.ir_version, metadata_props=dict(model.metadata_props))
