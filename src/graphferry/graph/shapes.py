"""Types and symbolic shapes. The only module that knows onnx-shape-inference."""

import onnx_ir as ir
import onnx_shape_inference as inference

from graphferry.graph import OPSET, OPSET_IMPORTS

inference.registry.collect()
_context = inference.ShapeInferenceContext(OPSET_IMPORTS)


def infer_node(node: ir.Node) -> None:
    """Fills in what can be known of one node's outputs."""
    if rule := inference.registry.get(node.domain, node.op_type, OPSET):
        rule(_context, node)


def infer(model: ir.Model) -> None:
    """Fills in what can be known of every value."""
    inference.infer_symbolic_shapes(model, warn_on_missing=False)
