"""What a translation builds with: a Builder that also takes fake tensors and symbolic numbers as inputs."""

import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from onnx_ir import Value
from onnx_ir.tensor_adapters import from_torch_dtype

from graphferry.graph import constant
from graphferry.graph.builder import Builder
from graphferry.readers.torch.sizes import SYMBOLIC, expression, plain
from graphferry.registry import Decline

if TYPE_CHECKING:
    from graphferry.readers.torch.recording import Recorder

_COMPARISONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_REPEATED = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "And": "And", "Or": "Or", "Xor": "Xor"}
_REPEATED |= dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "Pow")
_REPEATED |= dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "Div") | {"Mod": "Mod", "PythonMod": "Mod"}
_ROUNDINGS = {"FloorToInt": "Floor", "floor": "Floor", "CeilToInt": "Ceil", "ceiling": "Ceil", "RoundToInt": "Round"}


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    if dtype.is_complex:
        raise Decline("complex tensors are not supported")
    try:
        return from_torch_dtype(dtype)
    except TypeError:
        raise Decline(f"{dtype} tensors are not supported") from None


@dataclass
class Scope:
    """A graph, and what is known in it. A branch or a loop's body sees, but doesn't change, what is known outside."""

    graph: ir.Graph
    values: ChainMap[Any, Any] = field(default_factory=ChainMap)  # tensor's record -> its value, and its memory's stamp
    stamps: ChainMap[Any, Any] = field(default_factory=ChainMap)  # root's record -> what was last written to it
    numbers: ChainMap[Any, Any] = field(default_factory=ChainMap)  # expression -> a scalar, or a tensor and an axis

    def nested(self) -> "Scope":
        graph = ir.Graph([], [], nodes=[], name="body")
        return Scope(graph, self.values.new_child(), self.stamps.new_child(), self.numbers.new_child())


class Context(Builder):
    """Builds for one op. `out` is the op's result as PyTorch describes it: fake tensors, with types and sizes."""

    def __init__(self, recorder: "Recorder", origin: str, describe: Callable[[], Any] = list) -> None:
        super().__init__(recorder.scope.graph, origin)
        self.recorder, self.scope, self._describe = recorder, recorder.scope, describe

    @functools.cached_property
    def out(self) -> Any:
        return self._describe()

    def node(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """A list stands for an int64 vector. A symbolic attribute fixes the sizes that it is made of."""
        values = [x if x is None else self.vector(x) if isinstance(x, list | tuple) else self.value(x) for x in inputs]
        return super().node(op, *values, **{name: fixed(x) for name, x in attributes.items()})

    def value(self, x: Any, dtype: torch.dtype | None = None) -> Any:
        """A tensor, a number or a symbolic number as a value, of the given type if there is one."""
        if isinstance(x := plain(x), torch.Tensor):
            x = self.recorder.value(x)
        elif isinstance(x, SYMBOLIC):
            x = self.formula(expression(x))
        if x is None:
            return None
        target = None if dtype is None else onnx_type(dtype)
        if isinstance(x, Value):
            if target is None or x.dtype == target:
                return x
            if x.const_value is None or x.const_value.size != 1:
                return self.Cast(x, to=target)
            x = constant(x)
        with np.errstate(all="ignore"):
            return self.constant(x if target is None else np.asarray(x).astype(target.numpy()))

    def promoted(self, *xs: Any) -> list[Value]:
        """The operands in the result's type."""
        return [self.value(x, self.out.dtype) for x in xs]

    def vector(self, sizes: Sequence[Any]) -> Value:
        sizes = [plain(size) for size in sizes]
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, ir.DataType.INT64)
        parts = [
            self.vector([n]) if isinstance(n, int) else self.Reshape(self.value(n, torch.int64), [1]) for n in sizes
        ]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def reshape(self, x: Any, sizes: Sequence[Any]) -> Value:
        """A size of 0 means empty, and one may be -1."""
        sizes = [plain(size) for size in sizes]
        may_be_empty = any(not isinstance(size, int) or size == 0 for size in sizes)
        return self.Reshape(x, sizes, allowzero=1 if may_be_empty else None)

    def where(self, condition: Any, x: Value, y: Value) -> Value:
        # ONNX Runtime has no Where for booleans and short integers.
        if x.dtype == ir.DataType.BOOL:
            return self.Or(self.And(condition, x), self.And(self.Not(condition), y))
        if x.dtype in (ir.DataType.INT8, ir.DataType.INT16):
            return self.Cast(self.Where(condition, self.value(x, torch.int32), self.value(y, torch.int32)), to=x.dtype)
        return self.Where(condition, x, y)

    def tensor(self, value: Value, sizes: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        """A fake tensor that stands for the value."""
        return self.recorder.define(self.recorder.blank(sizes, dtype), value)

    def zeros(self) -> torch.Tensor:
        """Of the result's sizes and type."""
        return torch.zeros(self.out.shape, dtype=self.out.dtype)

    def formula(self, term: Any) -> Value:
        """An expression in sizes as a scalar: int64, float64 or bool."""
        if not term.free_symbols:
            boolean = isinstance(term, sympy.logic.boolalg.BooleanAtom)
            return self.constant(bool(term) if boolean else int(term) if term.is_Integer else float(term))
        found = self.scope.numbers.get(term)
        if not isinstance(found, Value):
            found = self._spelled(term) if found is None else self.Gather(self.Shape(found[0]), found[1])
            self.scope.numbers[term] = found
        return found

    def _spelled(self, term: Any) -> Value:
        kind = type(term).__name__
        if term in self.recorder.sizes.derived:
            return self.formula(self.recorder.sizes.derived[term])
        if term.is_Symbol:
            raise Decline("it reads a size that isn't known at this point")
        parts = [self.formula(part) for part in term.args]
        if kind.endswith("TrueDiv") or any(part.dtype == ir.DataType.DOUBLE for part in parts):
            parts = [self.value(part, torch.float64) for part in parts]
        if kind in _REPEATED:
            return functools.reduce(functools.partial(self.node, _REPEATED[kind]), parts)
        if term.is_Relational:
            test = self.node(_COMPARISONS.get(term.rel_op, "Equal"), *parts)
            return self.Not(test) if term.rel_op == "!=" else test
        if kind in ("FloorDiv", "CleanDiv"):
            if parts[0].dtype == ir.DataType.DOUBLE:
                return self.Floor(self.Div(*parts))
            natural = all(self.recorder.sizes.settled(part >= 0) for part in term.args)
            return self.Div(parts[0] if natural else self.Sub(parts[0], self.Mod(*parts)), parts[1])
        if kind in _ROUNDINGS:
            return self.value(self.node(_ROUNDINGS[kind], self.value(parts[0], torch.float64)), torch.int64)
        if kind in ("TruncToInt", "ToFloat", "Identity"):
            return self.value(parts[0], {"TruncToInt": torch.int64, "ToFloat": torch.float64}.get(kind))
        if kind in ("Not", "Abs"):
            return self.node(kind, *parts)
        if (name := kind.removeprefix("OpaqueUnaryFn_")) in ("sqrt", "exp", "log", "sin", "cos", "tanh"):
            return self.node(name.capitalize(), self.value(parts[0], torch.float64))
        raise Decline(f"it computes {kind} of a size")


def fixed(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [*map(fixed, x)]
    return x.node.pytype(x) if isinstance(x, SYMBOLIC) else int(x) if isinstance(x, bool) else x
