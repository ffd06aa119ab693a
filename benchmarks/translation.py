"""Turns a graphferry graph with static shapes into the torch module that one would write by hand.

It knows the ops of the PP-OCR models. The peer so starts from the same folded graph as graphferry's own compiler.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from graphferry.graph import attributes, constant


def _padding(pads: Sequence[int]) -> Sequence[int]:
    if pads[:2] != pads[2:]:
        raise NotImplementedError(f"uneven padding {pads}")
    return pads[:2]


def _convolution(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x, weights, bias=None, *, strides=1, pads=(0,) * 4, dilations=1, group=1, **_):
        return function(x, weights, bias, stride=strides, padding=_padding(pads), dilation=dilations, groups=group)

    return rule


def _average_pool(x, *, kernel_shape, strides=1, pads=(0,) * 4, ceil_mode=0, count_include_pad=0, **_):
    return functional.avg_pool2d(x, kernel_shape, strides, _padding(pads), bool(ceil_mode), bool(count_include_pad))


def _slice(x, starts, ends, axes=None, steps=None, **_):
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        x = torch.ops.aten.slice(x, axes[i] if axes else i, start, end, steps[i] if steps else 1)
    return x


def _reshape(x, *_, shape, **__):
    return x.reshape(shape)


def _resize(x, *_, shape, mode="nearest", **__):
    return functional.interpolate(x, shape[2:], mode=mode)


def _batch_norm(x, scale, bias, mean, variance, *, epsilon=1e-5, **_):
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(x, scale, bias=None, *, shape, axis=-1, epsilon=1e-5, **_):
    return functional.layer_norm(x, shape[axis:], scale, bias, epsilon)


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs, shape: function(*inputs)


# A rule takes the node's inputs, its attributes, and the `shape` of its first output.
RULES: dict[str, Callable[..., Any]] = {
    "Add": _plain(operator.add),
    "AdaptiveAveragePool": lambda x, *_, shape, **__: functional.adaptive_avg_pool2d(x, shape[2:]),
    "Attention": lambda *inputs, scale, **_: functional.scaled_dot_product_attention(*inputs, scale=scale),
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Clip": _plain(torch.clamp),
    "Concat": lambda *inputs, axis, **_: torch.cat(inputs, axis),
    "Conv": _convolution(functional.conv2d),
    "ConvTranspose": _convolution(functional.conv_transpose2d),
    "Div": _plain(operator.truediv),
    "Flatten": _reshape,
    "Gather": lambda x, index, *, axis=0, **_: x.select(axis, index),
    "GlobalAveragePool": lambda x, **_: functional.adaptive_avg_pool2d(x, 1),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5, **_: (x * alpha + beta).clamp(0, 1),
    "HardSwish": _plain(functional.hardswish),
    "Identity": _plain(lambda x: x),
    "LayerNormalization": _layer_norm,
    "MatMul": _plain(torch.matmul),
    "Mul": _plain(operator.mul),
    "Relu": _plain(functional.relu),
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": _plain(torch.sigmoid),
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1, **_: x.softmax(axis),
    "Squeeze": _reshape,
    "Sub": _plain(operator.sub),
    "Transpose": lambda x, *, perm, **_: x.permute(perm),
    "Unsqueeze": _reshape,
}


def to_torch(model: ir.Model) -> nn.Module:
    graph, weights = fx.Graph(), nn.Module()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    values = {value: fx.Proxy(graph.placeholder(f"input{i}"), tracer) for i, value in enumerate(model.graph.inputs)}

    def read(value: ir.Value | None, node: ir.Node) -> Any:
        data = constant(value)
        if data is None:
            return value and values[value]
        if data.dtype.kind != "f" or node.op_type == "Resize":
            return data.tolist()
        if data.size == 1 and node.op_type in ("Add", "Sub", "Mul", "Div", "Clip"):
            return data.item()
        name = f"weight{len(graph.nodes)}"
        weights.register_parameter(name, nn.Parameter(torch.tensor(data), requires_grad=False))
        return fx.Proxy(graph.get_attr(name), tracer)

    for node in model.graph:
        (output,) = node.outputs
        inputs = [read(value, node) for value in node.inputs]
        values[output] = RULES[node.op_type](*inputs, shape=output.shape.numpy(), **attributes(node))
    (output,) = model.graph.outputs
    graph.output(values[output].node)
    return fx.GraphModule(weights, graph).eval()
