"""Decides which of an input's declared sizes to keep.

Paddle's predictor enforces none, and many convolutional models declare one image size but run at any.
"""

from typing import Any

import onnx_ir as ir

from graphferry.readers.paddle.program import Declared, Op, Program

# Parts of the names of ops whose result may have one size for any size of input.
_SUMMARIES = ("pool", "reduce", "mean", "max", "min", "sum", "norm", "shape", "interp", "slice", "roi", "nms", "top")


class SizesFixed(Exception):
    """The graph works only at the sizes it declares."""


def image_axes(program: Program) -> dict[str, list[int]]:
    """By input, the declared image sizes to try leaving open. An input with no dynamic size was fixed on purpose."""
    if not any("conv" in op.type for op in program.block.ops):
        return {}
    found = {}
    for name, variable in program.inputs:
        dims = program.declared.get(variable, Declared(None, None)).dims or ()
        if len(dims) >= 4 and min(dims) < 0:
            channels_last = 0 < dims[-1] <= 4 and not 0 < dims[1] <= 4
            found[name] = [axis for axis in range(2 - channels_last, len(dims) - channels_last) if dims[axis] >= 0]
    return {name: axes for name, axes in found.items() if axes}


def is_opened(value: Any, declared: Declared) -> bool:
    if not isinstance(value, ir.Value) or declared.dims is None:
        return False
    sizes = zip(value.shape or (), declared.dims, strict=False)
    return value.shape is None or any(said >= 0 and not isinstance(size, int) for size, said in sizes)


def may_fix_sizes(op: Op) -> bool:
    """Whether an op that takes an opened size and returns none must rely on the size that was declared."""
    return "reshape" in op.type or not any(part in op.type for part in _SUMMARIES)
