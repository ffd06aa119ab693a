"""Moves standard nodes between ONNX opsets, exactly or not at all.

ONNX's own converter isn't used: it can't take a model past 2 GB, stops at the first node it refuses, and changes the
results of some ops. A node's `version` is the opset it is written in; None means `OPSET`.
"""

import onnx
import onnx_ir as ir

from graphferry.graph import OPSET, op_name
from graphferry.graph.builder import Builder
from graphferry.graph.editing import replace
from graphferry.opsets import functions, schemas
from graphferry.opsets.downgrades import DOWNGRADES
from graphferry.opsets.upgrades import UPGRADES
from graphferry.registry import Decline, Registry

OLDEST_READ = 7
OLDEST_WRITTEN = 11
# The rules cover every change of meaning up to opset 29.
NEWEST = min(29, onnx.defs.onnx_opset_version())

_LATER = {f"ai.onnx.{version}": version for version in range(OPSET + 1, NEWEST + 1)}

Refusal = tuple[str, str, str]


def least(model: ir.Model) -> int:
    """The first opset, from `OPSET` on, that has all of the model's ops."""
    return max([OPSET, *(_LATER[node.domain] for node in model.graph.all_nodes() if node.domain in _LATER)])


def convert(model: ir.Model, target: int, keep_later: bool = False) -> list[Refusal]:
    """Rewrites the model for opset `target`, in place. Returns the name, op and reason of each node it can't.

    With `keep_later`, a node that only a later opset has is set aside, in a domain that no pass or kernel knows.
    """
    refused: dict[ir.Node, Refusal] = {}
    for node in model.graph.all_nodes():
        if node.domain in _LATER and not keep_later:
            node.domain, node.version = "", _LATER[node.domain]

    def pending() -> list[ir.Node]:
        return [n for n in model.graph.all_nodes() if not n.domain and _version(n) != target and n not in refused]

    while nodes := pending():  # A rule or a function body may add nodes of another opset.
        for node in nodes:
            try:
                (_upgrade if _version(node) < target else _downgrade)(node, target)
            except Decline as reason:
                if keep_later and _version(node) > target:
                    node.domain = f"ai.onnx.{schemas.find(node.op_type, _version(node)).since_version}"
                else:
                    refused[node] = (node.name or "", op_name(node), str(reason))
    for node in model.graph.all_nodes():
        node.version = None
    model.opset_imports[""] = target
    return list(dict.fromkeys(refused.values()))


def _version(node: ir.Node) -> int:
    return node.version or OPSET


def _upgrade(node: ir.Node, target: int) -> None:
    for version in range(_version(node) + 1, target + 1):
        if _replaced(UPGRADES, node, version):
            return
    node.version = target


def _downgrade(node: ir.Node, target: int) -> None:
    while (schema := schemas.find(node.op_type, _version(node))).since_version > target:
        try:
            if _replaced(DOWNGRADES, node, schema.since_version):
                return
            schemas.fit_to_previous(node, schema, target)
        except Decline:
            if not functions.expand(node, schema, _version(node)):
                raise
            return
        node.version = schema.since_version - 1
    node.version = target


def _replaced(rules: Registry, node: ir.Node, version: int) -> bool:
    """Applies the rule for the op's change in `version`. A rule edits the node, or returns what replaces it."""
    rule = rules.get(f"{node.op_type}-{version}")
    assert node.graph is not None
    if rule is None or (result := rule(Builder(node.graph, node.name or "", before=node), node)) is None:
        return False
    replace(node, [result])
    return True
