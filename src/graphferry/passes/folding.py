"""Computes now what doesn't depend on the inputs' values: constants, static sizes, and branches known in advance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import constant
from graphferry.graph.contents import contents
from graphferry.graph.dims import shape_of
from graphferry.passes.matching import Rewriter, Rules, made_by, number, operands

RULES = Rules()


@RULES("If")
def known_branch(g: Rewriter, node: ir.Node) -> list[ir.Value] | None:
    if (condition := number(node.inputs[0])) is None:
        return None
    branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
    results, nodes, constants = list(branch.outputs), list(branch), list(branch.initializers.values())
    branch.outputs.clear()
    branch.remove(nodes)
    for value in constants:
        del branch.initializers[value.name]  # type: ignore[arg-type]
        g.graph.register_initializer(value)
    g.graph.insert_before(node, nodes)
    g.added += nodes
    return results


def constant_target(source: Sequence[Any] | None, shape: Sequence[Any], free: int | None = None) -> list[int] | None:
    """A Reshape target, with 0 and -1, that turns `source` into `shape`. Axis `free` is allowed to be -1."""
    target: list[int] = []
    for axis, n in enumerate(shape):
        if source is not None and axis < len(source) and source[axis] == n and not (isinstance(n, int) and n):
            target.append(0)
        elif n == 0:
            return None
        else:
            target.append(n if isinstance(n, int) else -1)
    # Next to a copied size that turns out to be 0, -1 has no answer.
    if target.count(-1) > 1 or (-1 in target and 0 in target and target.index(-1) != free):
        return None
    return target


@RULES("Reshape")
def simpler_reshape(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Makes the target a constant, and reads through any views before."""
    x, target = operands(node)
    if (shape := shape_of(node.outputs[0])) is None or (elements := contents(target)) is None:
        return None
    free = next((axis for axis, n in enumerate(elements.flat) if n == -1), None)
    view = made_by(x, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
    if view is not None and (fixed := constant_target(shape_of(view.inputs[0]), shape, free)) is not None:
        return g.Reshape(view.inputs[0], np.array(fixed, np.int64))
    if constant(target) is None and (fixed := constant_target(shape_of(x), shape, free)) is not None:
        return g.Reshape(x, np.array(fixed, np.int64))
    return None
