"""Rewrites that keep a model's results and make it simpler to run."""

import numpy as np
import onnx_ir as ir

from graphferry.graph import DOMAIN, OPSET_IMPORTS, shapes
from graphferry.graph.editing import make_names_unique
from graphferry.passes import activations, affine, attention, axes, folding, noops, norms, picking
from graphferry.passes.matching import Rules
from graphferry.passes.rewriting import drop_aliases, prune, rewrite

_RECOGNITION = Rules(noops.RULES, folding.RULES, affine.SCALES, activations.RULES, norms.RULES)
_FOLDING = Rules(_RECOGNITION, affine.RULES, picking.RULES, axes.RULES)
_MOST_ROUNDS = 4


def optimize(model: ir.Model) -> None:
    """Simplifies the model in place. Its inputs and outputs keep their names, order and types."""
    graph = model.graph
    model.opset_imports.setdefault(DOMAIN, OPSET_IMPORTS[DOMAIN])
    make_names_unique(graph)
    prune(graph)
    shapes.name_input_dims(graph)
    with np.errstate(all="ignore"):
        _simplify(graph, _RECOGNITION, rounds=1)
        # This alone believes that sizes of one name are equal; if they are not, its decomposition is still exact.
        if any(node.op_type == "Softmax" for node in graph.all_nodes()):
            rewrite(graph, attention.RULES, simplify=False)
        _simplify(graph, _FOLDING, _MOST_ROUNDS)
    for each in model.graphs():
        drop_aliases(each)
    prune(graph)
    shapes.infer(model)


def _simplify(graph: ir.Graph, rules: Rules, rounds: int) -> None:
    """Takes dynamic sizes to be independent: exporters give one name to sizes that differ, and runtimes allow it."""
    declared = [x.shape for x in graph.inputs]
    for x in graph.inputs:
        x.shape = None if x.shape is None else ir.Shape([n if isinstance(n, int) else None for n in x.shape])
    shapes.name_input_dims(graph)
    for _ in range(rounds):
        if not rewrite(graph, rules):
            break
    for x, shape in zip(graph.inputs, declared, strict=True):
        x.shape = shape
