"""The table of converters, and what they build with.

A converter takes a Context, the op's parameters and its inputs by position, and returns its outputs. Values have the
axes that MNN shows for them: NC4HW4 is only a packing of NCHW, while an NHWC value really has its channels last.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph.folding import Folding
from graphferry.graph.shorthand import T, rank
from graphferry.mnn_format.schema import Table
from graphferry.registry import Decline, Function, Registry

if TYPE_CHECKING:
    from graphferry.readers.mnn.translation import Scope

CONVERTERS = Registry()
PARAMETERS: dict[str, str] = {}

_TYPES = {"int8": T.INT8, "uint8": T.UINT8, "int16": T.INT16}
_TYPES |= dict.fromkeys(("float32", "float64", "float16", "bfloat16"), T.FLOAT)
_TYPES |= dict.fromkeys(("int32", "int64", "bool"), T.INT32)
_ORIGINAL = "mnn.original"


def op(names: str, parameters: str = "Axis") -> Callable[[Function], Function]:
    """Registers a converter. If an op has no table of the kind `parameters`, it gets that kind's defaults."""
    PARAMETERS.update(dict.fromkeys(names.split(), parameters))
    return CONVERTERS(*names.split())


def computed_type(name: str | int) -> ir.DataType:
    """The type that MNN holds a declared type in."""
    if name not in _TYPES:
        raise Decline(f"its type ({name}) is not supported")
    return _TYPES[str(name)]


class Context(Folding):
    """A builder for one op. Its outputs get `format`, which starts as that of its first input."""

    def __init__(self, scope: "Scope", op: Table, formats: list[str]) -> None:
        super().__init__(scope.graph, scope.name_of(op))
        self.scope, self.op, self.refusals, self.formats = scope, op, scope.refusals, formats
        self.format: str | list[str] = formats[0] if formats else "NCHW"

    def cast(self, x: Value, dtype: ir.DataType | None) -> Value:
        original = x.meta.get(_ORIGINAL)
        return original if original is not None and original.dtype == dtype else super().cast(x, dtype)

    def narrowed(self, x: Value) -> Value:
        """MNN holds truths and indices as int32. Casting one back costs no node."""
        if x.dtype not in (T.BOOL, T.INT64) or not isinstance(x.type, ir.TensorType):
            return x
        (result := self.cast(x, T.INT32)).meta[_ORIGINAL] = x
        return result

    def positive(self, x: Value) -> Value:
        """What MNN takes as true where it tests a condition."""
        original = x.meta.get(_ORIGINAL)
        return original if original is not None and original.dtype == T.BOOL else self.Greater(x, self.like(x, 0))

    def planar(self, x: Value) -> Value:
        """The first input, or a value laid out like it, with its channels second."""
        return self.move_axis(x, -1, 1) if self.formats[0] == "NHWC" and rank(x) > 2 else x

    def restored(self, y: Value) -> Value:
        return self.move_axis(y, 1, -1) if self.formats[0] == "NHWC" and rank(y) > 2 else y

    def per_channel(self, values: Any, x: Value) -> np.ndarray:
        """Shaped to broadcast along the second axis of `x`."""
        return np.asarray(values, np.float32).reshape(-1, *[1] * (rank(x) - 2))

    def round_away(self, x: Value) -> Value:
        """Halves go away from zero."""
        return self.Mul(self.Sign(x), self.Floor(self.add(self.Abs(x), 0.49999997)))

    def stored(self, p: Table, *names: str) -> list[np.ndarray]:
        """The float arrays of these names, which may lie in the side file."""
        if len(p.external) < 2:
            return [getattr(p, name) for name in names]
        return [piece.view("<f4") for piece in self.scope.pieces(self.op, p.external)[: len(names)]]
