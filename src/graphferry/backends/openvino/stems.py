"""Spares a first convolution OpenVINO's slow move of an image's few channels to the last axis.

It adds taps of weight 0, so it is only for inputs that are checked to be finite.
"""

import numpy as np
import onnx_ir as ir

from graphferry.graph import attributes, constant
from graphferry.passes.matching import Rewriter, Rules, operands

RULES = Rules()
_MOST_ADDED = 160  # products for each pixel of the result; more cost what the move did


@RULES("Conv")
def rows_in_turns(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """The planes' rows take turns in one tall image, and the pixels of each stride serve as its channels."""
    (x, weight, bias), options = operands(node, 3), attributes(node)
    if not x.is_graph_input() or x.shape is None or not x.shape.is_static() or (w := constant(weight)) is None:
        return None
    plain = {options.get("group", 1), *options.get("dilations", ())} == {1}
    if w.ndim != 4 or not plain or options.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    (batch, planes, height, width), (outputs, _, rows, columns) = x.shape, w.shape
    (down, across), (top, left, bottom, right) = options.get("strides", (1, 1)), options.get("pads", (0, 0, 0, 0))
    before, after = -left % across, (left - columns) % across
    taps = (before + columns + after) // across
    if planes not in (2, 3) or across == 1 or width % across or taps > 2:
        return None
    if outputs * planes * rows * (before + after) > _MOST_ADDED:
        return None
    tall = g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [batch, height * planes, width // across, across])
    w = np.pad(w, [(0, 0), (0, 0), (0, 0), (before, after)]).reshape(outputs, planes, rows, taps, across)
    w = w.transpose(0, 4, 2, 1, 3).reshape(outputs, across, rows * planes, taps)
    pads = [top * planes, (left + before) // across, bottom * planes, (right + after) // across]
    return g.Conv(g.Transpose(tall, perm=[0, 3, 1, 2]), w, bias, pads=pads, strides=[down * planes, 1])
