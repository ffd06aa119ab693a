"""Walks a program, hands each op to its converter, and gathers every refusal."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphferry.errors import ModelError, UnsupportedError, printable
from graphferry.graph import IR_VERSION, OPSET_IMPORTS
from graphferry.graph.builder import Builder
from graphferry.readers.paddle.context import Context
from graphferry.readers.paddle.converters import CONVERTERS, REFUSED, SIGNATURES
from graphferry.readers.paddle.inputs import input_shapes
from graphferry.readers.paddle.program import Block, Declared, Name, Op, Program, flatten
from graphferry.registry import Decline


@dataclass
class Scope:
    """One ONNX graph being built, and what each of Paddle's variables holds at this point in it."""

    program: Program
    graph: ir.Graph
    used: set[Any]
    values: ChainMap[Name, Any] = field(default_factory=ChainMap)
    refusals: list[tuple[str, str, str]] = field(default_factory=list)

    def declared(self, name: Name | None) -> Declared:
        return self.program.declared.get(name or "", Declared(None, None))

    def nested(self, name: str) -> "Scope":
        return replace(self, graph=ir.Graph([], [], nodes=[], name=name), values=self.values.new_child())

    def run(self, block: Block) -> None:
        for op in block.ops:
            try:
                self._convert(op)
            except Decline as reason:
                self._refuse(op, str(reason))
            except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
                self._refuse(op, f"its inputs or attributes are malformed ({error})")

    def _convert(self, op: Op) -> None:
        if op.type in REFUSED:
            raise Decline(REFUSED[op.type])
        converter, g = CONVERTERS[op.type], Context(self, op)
        operands = [[*map(self.values.get, x)] if isinstance(x, list) else self.values.get(x or "") for x in op.inputs]
        results = converter(g, **SIGNATURES[op.type].bind(operands, op.attributes))
        results = results if isinstance(results, tuple) else (results,)
        for index, target in enumerate(op.outputs):
            result = results[index] if index < len(results) else None
            if result is None:
                if g.uses(index) and not op.blocks:
                    raise Decline(f"its output {index}, which only training needs, is used")
            elif isinstance(target, list):
                self.values.update({name: self._fit(g, name, x) for name, x in zip(target, result, strict=True)})
            elif target is not None:
                self.values[target] = self._fit(g, target, result)

    def _fit(self, g: Context, name: Name, value: Any) -> Any:
        """Takes from the file what inference couldn't tell, but no sizes: they may hold for one input size only."""
        declared = self.declared(name)
        if not isinstance(value, ir.Value) or declared.dims is None:
            return value
        if value.dtype is None and declared.dtype is not None:
            value.dtype = declared.dtype
        if value.shape is None:
            value.shape = ir.Shape([None] * len(declared.dims))
        elif not len(value.shape) and declared.dims == (1,) and not self.program.is_pir:
            return g.reshape(value, [1])  # Paddle had no 0-d tensors before 2.5.
        return value

    def _refuse(self, op: Op, reason: str) -> None:
        # An op that only fails for want of a refused op's result is not at fault itself.
        inputs = [self.values.get(name) for name in flatten(op.inputs)]
        if op.type not in CONVERTERS or not any(isinstance(x, _StandIn) for x in inputs):
            self.refusals.append((op.name, op.type, reason))
        for name in flatten(op.outputs):
            self.values[name] = stand_in = _StandIn(name=f"refused.{name}")
            self._fit(Context(self, op), name, stand_in)


class _StandIn(ir.Value):
    """The result of a refused op, so that the ops after it can still be checked."""


def walk(block: Block) -> Iterator[Block]:
    yield block
    for op in block.ops:
        for inner in op.blocks:
            yield from walk(inner)


def translate(program: Program, weights: dict[str, np.ndarray]) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(OPSET_IMPORTS), name="paddle")
    used = {name for _, name in program.outputs}
    for block in walk(program.block):
        used.update(block.results, *(flatten(op.inputs) for op in block.ops))
    scope = Scope(program, graph, used)

    for (name, variable), shape in zip(program.inputs, input_shapes(program), strict=True):
        if (dtype := scope.declared(variable).dtype) is None:
            raise ModelError(printable(f"input '{name}' is not a plain tensor"))
        scope.values[variable] = ir.Value(name=name, type=ir.TensorType(dtype), shape=shape)
        graph.inputs.append(scope.values[variable])
    for variable, name in program.weight_names.items():
        if variable not in scope.values:
            if name not in graph.initializers:
                tensor = ir.tensor(weights[name], name=name)
                graph.register_initializer(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
            scope.values[variable] = graph.initializers[name]

    scope.run(program.block)
    if scope.refusals:
        raise UnsupportedError("read this Paddle model", scope.refusals)
    _add_outputs(scope)
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="graphferry")
    RemoveUnusedNodesPass()(model)
    return model


def _add_outputs(scope: Scope) -> None:
    graph = scope.graph
    taken = {value.name for value in graph.inputs} | set(graph.initializers)
    for name, variable in scope.program.outputs:
        value = scope.values.get(variable)
        if not isinstance(value, ir.Value):
            raise ModelError(printable(f"output '{name}' is not a tensor that the model computes"))
        if value.producer() is None or value.is_graph_output():
            value = Builder(graph, name).Identity(value)
        while name in taken:
            name += "_"
        taken.add(name)
        value.name = name
        graph.outputs.append(value)
