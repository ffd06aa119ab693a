"""What a converter builds with."""

from typing import TYPE_CHECKING, Any

from graphferry.graph.shorthand import (
    END,
    RankUnknown,
    Scalar,
    Shorthand,
    Size,
    Sizes,
    dtype_of,
    fixed_int,
    fixed_ints,
    is_float,
    known,
    number,
    rank,
    static_size,
)
from graphferry.readers.paddle.program import Declared, Op, T
from graphferry.registry import Registry

if TYPE_CHECKING:
    from graphferry.readers.paddle.translation import Scope

__all__ = [
    "END",
    "IN_FLOAT64",
    "Context",
    "RankUnknown",
    "Scalar",
    "Size",
    "Sizes",
    "dtype_of",
    "fixed_int",
    "fixed_ints",
    "is_float",
    "known",
    "number",
    "rank",
    "static_size",
]

IN_FLOAT64 = Registry()  # By ONNX op, what stands in for it on float64.


class Context(Shorthand):
    """A builder for one op of one block."""

    def __init__(self, scope: "Scope", op: Op) -> None:
        super().__init__(scope.graph, op.name)
        self.scope, self.op, self.refusals = scope, op, scope.refusals
        self.version = scope.program.version

    @property
    def operands(self) -> list[Any]:
        return [[*map(self.scope.get, x)] if isinstance(x, list) else self.scope.get(x) for x in self.op.inputs]

    def node(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        if inputs and inputs[0] is None and op != "Loop":
            raise ValueError("an input is missing")
        if op in IN_FLOAT64 and inputs[0].dtype == T.DOUBLE:
            return IN_FLOAT64[op](self, *inputs, **attributes)
        return super().node(op, *inputs, **attributes)

    def nested(self) -> "Context":
        return Context(self.scope.nested(self.op.name), self.op)

    def declared(self, output: int = 0) -> Declared:
        name = self.op.outputs[output]
        return self.scope.declared(name[0] if isinstance(name, list) else name)

    def uses(self, output: int) -> bool:
        name = self.op.outputs[output] if output < len(self.op.outputs) else None
        return not self.scope.used.isdisjoint(name if isinstance(name, list) else [name])
