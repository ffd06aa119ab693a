"""Applies rules to every node of a graph and its subgraphs, in one pass from inputs to outputs."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import onnx_ir as ir

from graphferry.graph import RANDOM_OPS, constant, is_used, op_name, subgraphs
from graphferry.graph.contents import contents
from graphferry.graph.editing import remove, replace
from graphferry.graph.folding import fold
from graphferry.graph.shapes import infer_node
from graphferry.passes.matching import Rewriter, Rules

_RANDOM = (*RANDOM_OPS, "Dropout")
_SMALL = 64  # Constants of up to this many elements are compared by content.


def rewrite(graph: ir.Graph, rules: Rules, simplify: bool = True) -> bool:
    """Returns whether anything changed. With `simplify`, also folds constants and merges duplicate nodes."""
    seen: dict[Hashable, ir.Node] = {}
    pending, changed = list(reversed(graph)), False
    while pending:
        node = pending.pop()
        if node.graph is None:
            continue
        infer_node(node)
        if _is_alias(node):
            continue
        g = Rewriter(node)
        results: Any = (fold(g, node) or _duplicate(node, seen)) if simplify else None
        for rule in rules.get(op_name(node), ()):
            if results is None:
                # A node whose sizes don't fit may be in a branch that never runs. If not, the backend names it.
                with suppress(IndexError, ValueError):
                    results = rule(g, node)
        if results is not None:
            read = _values_read(node)
            replace(node, [results] if isinstance(results, ir.Value) else results)
            _release(read)
            pending += reversed(g.added)
            changed = True
        elif any([rewrite(inner, rules, simplify) for inner in subgraphs(node)]):
            infer_node(node)
            changed = True
    return changed


def prune(graph: ir.Graph) -> None:
    """Removes the nodes and constants that no output depends on."""
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for inner in subgraphs(node):
                prune(inner)
        else:
            remove(node)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def drop_aliases(graph: ir.Graph) -> None:
    """Where an Identity only gives an output its name, gives that name to the value it reads."""
    places: dict[ir.Value, list[int]] = {}
    for index, y in enumerate(graph.outputs):
        places.setdefault(y, []).append(index)
    for y, indices in places.items():
        alias = y.producer()
        if alias is None or not _is_alias(alias) or (x := alias.inputs[0]) is None:
            continue
        if x.producer() is not None and x.graph is graph and not x.is_graph_output():
            x.name, x.type = y.name, x.type or y.type
            for index in indices:
                graph.outputs[index] = x
            replace(alias, [x])


def _is_alias(node: ir.Node) -> bool:
    return op_name(node) == "Identity" and node.outputs[0].is_graph_output()


def _values_read(node: ir.Node) -> list[ir.Value]:
    readers = [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]
    return [x for reader in readers for x in reader.inputs if x is not None]


def _release(values: list[ir.Value]) -> None:
    """Removes at once what has just lost its last reader, so that later rules see true counts and memory stays low."""
    while values:
        value = values.pop()
        if (node := value.producer()) is not None:
            if node.graph is not None and not any(map(is_used, node.outputs)):
                values += _values_read(node)
                remove(node)
        elif value.is_initializer() and value.const_value.size > _SMALL and not is_used(value):  # type: ignore[union-attr]
            del value.graph.initializers[value.name]  # type: ignore[union-attr, arg-type]


def _duplicate(node: ir.Node, seen: dict[Hashable, ir.Node]) -> list[ir.Value] | None:
    """The outputs of an earlier node that computes the same. Otherwise, notes this one."""
    if node.domain or node.op_type.startswith(_RANDOM) or subgraphs(node) or not all(y.name for y in node.outputs):
        return None
    y = node.outputs[0]
    key: Hashable
    if len(node.outputs) == 1 and (known := contents(y)) is not None and None not in (elements := tuple(known.flat)):
        key = (y.dtype, known.shape, elements)
    else:
        options = frozenset((name, _attribute_key(a)) for name, a in node.attributes.items())
        key = (node.op_type, len(node.outputs), tuple(map(_value_key, node.inputs)), options)
    earlier = seen.get(key)
    if earlier is not None and earlier.graph is not None:
        return list(earlier.outputs)
    seen[key] = node
    return None


def _value_key(value: ir.Value | None) -> Hashable:
    if value is None or value.const_value is None:
        return value
    if value.const_value.size > _SMALL or value.dtype == ir.DataType.STRING or constant(value) is None:
        return value.name  # Not the value, which would keep its weights alive.
    return _tensor_key(value.const_value)


def _tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.dims, tensor.numpy().tobytes()


def _attribute_key(attribute: ir.Attr) -> Hashable:
    return _tensor_key(attribute.value) if attribute.type == ir.AttributeType.TENSOR else repr(attribute.value)
