"""Spells out the two kinds of pooling on which runtimes disagree with each other, or with their own shape inference."""

from typing import Any

import onnx_ir as ir

from graphferry.graph import attributes, op_name
from graphferry.graph.builder import Builder
from graphferry.opsets import Refusal
from graphferry.opsets.upgrades import put, take


def spell_out(model: ir.Model) -> list[Refusal]:
    """Rewrites such nodes in place. Returns those that it can't."""
    refused = []
    for node in [n for n in model.graph.all_nodes() if op_name(n) in ("AveragePool", "LpPool", "MaxPool")]:
        options = attributes(node)
        kernel = list(options["kernel_shape"])
        strides, dilations = (options.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=False)]
        padding = options.get("auto_pad", "NOTSET")
        if padding.startswith("SAME") and spans != kernel and not _pad_same(node, spans, strides):
            reason = "SAME padding with dilations and strides needs fixed input sizes"
            refused.append((node.name or "", node.op_type, reason))
        elif padding == "NOTSET" and options.get("ceil_mode"):
            _round_down(node, kernel, spans, strides)
    return refused


def _pad_same(node: ir.Node, spans: list[int], strides: list[int]) -> bool:
    """ONNX Runtime leaves the dilations out when it works out SAME padding."""
    x: Any = node.inputs[0]
    totals = []
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=False)):
        size = 1 if stride == 1 else None if x.shape is None else x.shape[axis + 2]
        if not isinstance(size, int):
            return False
        totals.append(max(span - (size % stride or stride), 0))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    put(node, pads=less + more if take(node, "auto_pad") == "SAME_UPPER" else more + less)
    take(node, "ceil_mode")
    return True


def _round_down(node: ir.Node, kernel: list[int], spans: list[int], strides: list[int]) -> None:
    """With ceil_mode, no window starts in the end padding, yet shape inference counts one before opset 22."""
    pads = list(node.attributes.get_ints("pads") or [0] * 2 * len(kernel))
    begins, ends = pads[: len(kernel)], pads[len(kernel) :]
    axes = list(zip(ends, strides, spans, strict=False))
    reaches = [min(end + stride - 1, span - 1) for end, stride, span in axes]
    if all(end + stride <= span for end, stride, span in axes):
        return
    if any(reach >= k for reach, k in zip(reaches, kernel, strict=False)):  # No runtime takes so much padding.
        return
    take(node, "ceil_mode")
    if take(node, "count_include_pad"):  # The node's own padding counts, and what is added here doesn't.
        assert node.graph is not None
        ends = list(map(min, ends, reaches))
        padded = Builder(node.graph, node.name or "", before=node).Pad(node.inputs[0], [0, 0, *begins, 0, 0, *ends])
        node.replace_input_with(0, padded)
        begins, reaches = [0] * len(kernel), [reach - end for reach, end in zip(reaches, ends, strict=True)]
    put(node, pads=begins + reaches)
