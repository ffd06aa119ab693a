"""Convolutions. MNN's have two axes, and on some of its backends either one group or one for each channel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph import constant
from graphferry.graph.shorthand import END, Size, dtype_of, fixed_ints, known, number, rank
from graphferry.mnn_format.schema import Table
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import Context


@dataclass(frozen=True)
class Window:
    """`pads` has all the starts, then the ends."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[Any]

    @classmethod
    def of(cls, kernel: Sequence[int], strides: Any = (), dilations: Any = (), pads: Any = (), **_: Any) -> "Window":
        ones = [1] * len(kernel)
        return cls(list(kernel), list(strides or ones), list(dilations or ones), list(pads or [0] * 2 * len(kernel)))

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padded(self, g: Context, totals: Sequence[Size], upper: bool) -> "Window":
        """With each total split between the two ends. `upper` puts the odd one last."""
        less = [g.compute("Div", total, 2) for total in totals]
        more = [g.compute("Sub", total, half) for total, half in zip(totals, less, strict=True)]
        return replace(self, pads=less + more if upper else more + less)

    def for_input(self, g: Context, x: Value, auto_pad: str) -> "Window":
        if not auto_pad.startswith("SAME"):
            return self if auto_pad != "VALID" else replace(self, pads=[0] * len(self.pads))
        totals = []
        for size, span, stride in zip(g.sizes(x, 2), self.spans, self.strides, strict=True):
            last = 0 if stride == 1 else g.compute("Mod", g.compute("Sub", size, 1), stride)
            totals.append(g.compute("Max", g.compute("Sub", span - 1, last), 0))
        return self.padded(g, totals, auto_pad == "SAME_UPPER")

    def widened(self) -> "Window":
        """With a last axis of size 1."""
        return Window([*self.kernel, 1], [*self.strides, 1], [*self.dilations, 1], [self.pads[0], 0, self.pads[1], 0])

    @property
    def options(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}


def _emit(g: Context, kind: str, x: Value, w: Value, bias: Value | None, window: Window, **fields: Any) -> Value:
    """Takes a Relu or Relu6 that follows along."""
    if (after := g.next_node("Relu", "Clip")) is not None:
        limits = [None if end is None else number(end) for end in after.inputs[1:]]
        if after.op_type == "Relu" or limits == [0, 6]:
            fields["relu6" if limits else "relu"] = True
            g.absorb(after)
    for name, (vertical, horizontal) in (
        ("kernel", window.kernel),
        ("stride", window.strides),
        ("dilate", window.dilations),
    ):
        fields |= {f"{name}_y": vertical, f"{name}_x": horizontal}
    if "padding" not in fields:
        fields |= {"pads": window.pads, "pad_y": window.pads[0], "pad_x": window.pads[1]}
    main, bias = (
        Table("Convolution", window=Table("Window", **fields)),
        bias or g.constant(np.zeros(fields["outputs"], "f")),
    )
    if constant(w) is None or constant(bias) is None:
        return g.emit(kind, main, x, w, bias, layout="packed")
    main.weight, main.bias = (np.asarray(constant(each), np.float32) for each in (w, bias))
    return g.emit(kind, main, x, layout="packed")


def _by_groups(g: Context, x: Value, w: Value, bias: Value | None, groups: int, outputs: int, **options: Any) -> Value:
    def part(of: Value, axis: int, total: int, index: int) -> Value:
        return g.slice(of, axis, index * total // groups, (index + 1) * total // groups)

    name, [rows, each] = g.source.op_type, fixed_ints(g.sizes(w, 0, 2), "weights' shape")
    inputs = rows if name == "ConvTranspose" else each * groups
    pieces = [(part(x, 1, inputs, i), part(w, 0, rows, i), bias and part(bias, 0, outputs, i)) for i in range(groups)]
    return g.concat([g.node(name, *piece, **options) for piece in pieces], 1)


@op("Conv")
def convolution(
    g: Context, x: Value, w: Value, bias: Value | None = None, group: int = 1, auto_pad: str = "", **options: Any
) -> Value:
    outputs, each, *kernel = fixed_ints(g.sizes(w), "weights' shape")
    window, fields = Window.of(kernel, **options).for_input(g, x, auto_pad), {}
    depthwise = each == 1 and outputs == group > 1
    if known(window.pads) is None or len(kernel) > 2:
        overlapping = all(span >= stride for span, stride in zip(window.spans, window.strides, strict=True))
        if auto_pad == "SAME_UPPER" and len(kernel) == 2 and overlapping and (depthwise or group == 1):
            fields["padding"] = "SAME"
        else:
            x, window = g.pad(x, window.pads, range(2, rank(x))), replace(window, pads=[0] * len(window.pads))
    if len(kernel) == 1:
        return g.squeeze(g.Conv(g.unsqueeze(x, 3), g.unsqueeze(w, 3), bias, group=group, **window.widened().options), 3)
    if len(kernel) > 2:
        return _by_planes(g, x, w, bias, group, window)
    if group > 1 and not depthwise:
        if each == 1:
            return g.Conv(
                g.Gather(x, np.arange(outputs) * group // outputs, axis=1), w, bias, group=outputs, **window.options
            )
        return _by_groups(g, x, w, bias, group, outputs, **window.options)
    kind = "ConvolutionDepthwise" if depthwise else "Convolution"
    return _emit(g, kind, x, w, bias, window, outputs=outputs, inputs=each * group, group=group, **fields)


def _by_planes(g: Context, x: Value, w: Value, bias: Value | None, group: int, window: Window) -> Value:
    """One convolution for each plane of the kernel, with the first spatial axis moved into the batch."""
    x, terms = g.move_axis(x, 2, 1), []
    options = {"strides": window.strides[1:], "dilations": window.dilations[1:], "group": group}
    for tap in range(window.kernel[0]):
        start = tap * window.dilations[0]
        planes = g.slice(x, 1, start, start + 1 - window.spans[0] or END, window.strides[0])
        batch = g.reshape(planes, [g.product(g.sizes(planes, 0, 2)), *g.sizes(planes, 2)])
        terms.append(g.Conv(batch, g.Gather(w, tap, axis=2), None if tap else bias, **options))
    total = reduce(g.Add, terms)
    return g.move_axis(g.reshape(total, [*g.sizes(planes, 0, 2), *g.sizes(total, 1)]), 1, 2)


@op("ConvTranspose")
def deconvolution(
    g: Context, x: Value, w: Value, bias: Value | None = None, group: int = 1, auto_pad: str = "", **options: Any
) -> Value:
    inputs, each, *kernel = fixed_ints(g.sizes(w), "weights' shape")
    window, count = Window.of(kernel, **options), len(kernel)
    extra, wanted = list(options.get("output_padding") or [0] * count), options.get("output_shape")
    if wanted or auto_pad.startswith("SAME"):
        totals: list[Size] = [n + span - s for n, span, s in zip(extra, window.spans, window.strides, strict=True)]
        for axis, size in enumerate((wanted or [])[-count:]):
            full = g.compute("Add", g.compute("Mul", g.size(x, axis + 2), window.strides[axis]), totals[axis])
            totals[axis] = g.compute("Sub", full, size)
        if wanted:  # A larger result grows at its end.
            extra = [g.compute("Sub", n, g.compute("Min", total, 0)) for n, total in zip(extra, totals, strict=True)]
        window = window.padded(g, [g.compute("Max", total, 0) for total in totals], auto_pad == "SAME_UPPER")
    if count > 2 or constant(w) is None or known(window.pads + extra) is None:
        return _as_convolution(g, x, w, bias, group, window, extra)
    if count == 1:
        options = window.widened().options | {"group": group, "output_padding": [*extra, 0]}
        return g.squeeze(g.ConvTranspose(g.unsqueeze(x, 3), g.unsqueeze(w, 3), bias, **options), 3)
    if group > 1 and (each, inputs) != (1, group):
        return _by_groups(g, x, w, bias, group, each * group, output_padding=extra, **window.options)
    kind = "DeconvolutionDepthwise" if group > 1 else "Deconvolution"
    return _emit(g, kind, x, w, bias, window, outputs=each * group, inputs=inputs, group=group, out_pads=extra)


def _as_convolution(g: Context, x: Value, w: Value, bias: Any, group: int, window: Window, extra: list[Any]) -> Value:
    """Zeros go between the input's elements, and the kernel is mirrored."""
    inputs, each, *kernel = fixed_ints(g.sizes(w), "weights' shape")
    w = g.move_axis(g.reshape(w, [group, inputs // group, each, *kernel]), 2, 1)
    w, count = g.reshape(w, [group * each, inputs // group, *kernel]), len(kernel)
    for index, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
        axis, sizes = index + 2, g.sizes(x)
        sizes[axis] = g.compute("Mul", sizes[axis], stride)
        x = g.reshape(g.pad(g.unsqueeze(x, axis + 1), [0, stride - 1], [axis + 1]), sizes)
        after = g.compute("Sub", g.compute("Add", extra[index], span - stride), window.pads[count + index])
        x, w = g.pad(x, [g.compute("Sub", span - 1, window.pads[index]), after], [axis]), g.slice(w, axis, -1, -END, -1)
    return g.Conv(x, g.cast(w, dtype_of(x)), bias, group=group, dilations=window.dilations)
