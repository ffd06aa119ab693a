"""Rewrites that keep a model's results and make it simpler to run."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphferry.graph import shapes


def optimize(model: ir.Model) -> None:
    """Simplifies the model in place."""
    RemoveUnusedNodesPass()(model)
    shapes.infer(model)
