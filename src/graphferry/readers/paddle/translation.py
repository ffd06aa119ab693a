"""Walks a program, hands each op to its converter, and gathers every refusal."""

from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphferry.errors import ModelError, UnsupportedError, printable
from graphferry.graph import IR_VERSION, OPSET_IMPORTS, custom
from graphferry.graph.builder import Builder, add_initializer, fresh_name
from graphferry.readers.paddle import inputs, ranks
from graphferry.readers.paddle.context import Context, RankUnknown
from graphferry.readers.paddle.converters import CONVERTERS, REFUSED, SIGNATURES
from graphferry.readers.paddle.ops.spectral import is_complex, on_complex
from graphferry.readers.paddle.program import Block, Declared, Name, Op, Program, assigned, flatten, walk
from graphferry.registry import Decline


class _StandIn(ir.Value):
    """The result of a refused op, so that the ops after it can still be checked."""


@dataclass
class Scope:
    """One ONNX graph being built, and what each of Paddle's variables holds at this point in it."""

    program: Program
    graph: ir.Graph
    used: set[Any]
    sizes_opened: bool
    values: ChainMap[Any, Any] = field(default_factory=ChainMap)
    refusals: list[tuple[str, str, str]] = field(default_factory=list)

    def get(self, name: Name | None) -> Any:
        return self.values.get(name, [] if name in self.program.lists else None)

    def declared(self, name: Any) -> Declared:
        return self.program.declared.get(name, Declared(None, None))

    def nested(self, name: str) -> "Scope":
        return replace(self, graph=ir.Graph([], [], nodes=[], name=name), values=self.values.new_child())

    def run(self, block: Block) -> None:
        for op in block.ops:
            opened = self.sizes_opened and self._any_opened(op.inputs)
            try:
                self._convert(op)
            except Decline as reason:
                self._refuse(op, str(reason))
            except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError) as error:
                self._refuse(op, f"its inputs or attributes are malformed ({error})")
            if opened and inputs.may_fix_sizes(op) and not self._any_opened(op.outputs):
                raise inputs.SizesFixed

    def _any_opened(self, slots: list[Any]) -> bool:
        held = ((self.get(name), self.declared(name)) for name in flatten(slots))
        return any(isinstance(x, list) or inputs.is_opened(x, declared) for x, declared in held)

    def _convert(self, op: Op) -> None:
        if fault := op.fault or REFUSED.get(op.type):
            raise Decline(fault)
        g = Context(self, op)
        try:
            results = _call(g, g.operands)
        except RankUnknown:
            for name in flatten(op.inputs):
                if isinstance(x := self.get(name), ir.Value) and isinstance(x.type, ir.TensorType):
                    self.values[name] = ranks.settle(g, x, self.declared(name))
            results = _call(g, g.operands)
        results = results if isinstance(results, tuple) else (results,)
        for index, target in enumerate(op.outputs):
            result = results[index] if index < len(results) else None
            if result is None:
                if g.uses(index) and not op.blocks and target not in op.inputs:
                    raise Decline(f"its output {index}, which only training needs, is used")
            elif isinstance(target, list):
                self.values.update({name: self._fit(g, name, x) for name, x in zip(target, result, strict=True)})
            elif target in self.program.weight_names and result is not self.get(target) and self._was_read(target):
                raise Decline("it changes a weight, so each run would depend on those before it")
            elif target is not None:
                self.values[target] = self._fit(g, target, result)

    def _was_read(self, name: Any) -> bool:
        weight = self.values.maps[-1][name]
        return weight.name == self.program.weight_names[name] and bool(weight.uses())

    def _fit(self, g: Context, name: Name, value: Any) -> Any:
        """Paddle had no 0-d tensors before 2.5, and gave [1] instead."""
        is_scalar = isinstance(value, ir.Value) and value.shape == ()
        return (
            g.reshape(value, [1])
            if is_scalar and not self.program.is_pir and self.declared(name).dims == (1,)
            else value
        )

    def _refuse(self, op: Op, reason: str) -> None:
        # An op that only fails for want of a refused op's result is not at fault itself.
        if op.type not in CONVERTERS or not any(isinstance(self.get(name), _StandIn) for name in flatten(op.inputs)):
            self.refusals.append((op.name, op.type, reason))
        for inner in (inner for block in op.blocks for nested in walk(block) for inner in nested.ops):
            if inner.type not in CONVERTERS and not any(inner.name == name for name, _, _ in self.refusals):
                self.refusals.append((inner.name, inner.type, REFUSED.get(inner.type, "this op is not supported")))
        for name in flatten(op.outputs):
            declared = self.declared(name)
            shape = None if declared.dims is None else ir.Shape([None if n < 0 else n for n in declared.dims])
            kind = None if declared.dtype is None else ir.TensorType(declared.dtype)
            self.values[name] = _StandIn(name=fresh_name("refused"), type=kind, shape=shape)


def _call(g: Context, operands: list[Any]) -> Any:
    if g.op.type not in CONVERTERS and (op := custom.find(g.op.type.removeprefix("custom_op."), any_domain=True)):
        # Paddle adds attributes of its own to every op.
        options = {name: value for name, value in g.op.attributes.items() if op.takes(name)}
        tensors = [x for operand in operands for x in (operand if isinstance(operand, list) else [operand])]
        return tuple(op.apply(g, tensors, options, len(g.op.outputs)))
    converter = CONVERTERS[g.op.type]

    def convert(*values: Any) -> Any:
        return converter(g, **SIGNATURES[g.op.type].bind(values, g.op.attributes))

    return on_complex(g, convert, operands) if any(map(is_complex, operands)) else convert(*operands)


def translate(program: Program, weights: dict[str, np.ndarray]) -> ir.Model:
    if open_axes := inputs.image_axes(program):
        with suppress(inputs.SizesFixed, UnsupportedError):
            return _translate(program, weights, open_axes)
    return _translate(program, weights, {})


def _translate(program: Program, weights: dict[str, np.ndarray], open_axes: dict[str, list[int]]) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(OPSET_IMPORTS), name="paddle")
    used = {name for _, name in program.outputs}
    for block in walk(program.block):
        used.update(block.results, *(flatten(op.inputs) for op in block.ops))
    scope = Scope(program, graph, used, bool(open_axes))
    rewritten = set() if program.is_pir else set(assigned(program.block))

    for name, variable in program.inputs:
        declared, opened = scope.declared(variable), open_axes.get(name, [])
        if declared.dtype is None or declared.dims is None or variable in program.lists:
            raise ModelError(printable(f"input '{name}' is not a plain tensor"))
        if variable in rewritten:  # Then the file declares the last thing assigned to it.
            opened = list(range(len(declared.dims)))
        shape = [f"{name}_{axis}" if n < 0 or axis in opened else n for axis, n in enumerate(declared.dims)]
        scope.values[variable] = ir.val(name, declared.dtype, shape)
        graph.inputs.append(scope.values[variable])
    for variable, name in program.weight_names.items():
        if variable not in scope.values:
            if name not in graph.initializers:
                add_initializer(graph, name, ir.Tensor(weights[name]))
            scope.values[variable] = graph.initializers[name]

    scope.run(program.block)
    for name, variable in program.outputs:
        if not isinstance(value := scope.get(variable), ir.Value) or isinstance(value.type, ir.SequenceType):
            scope.refusals.append((name, "fetch", "only a tensor of real numbers can be an output"))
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
        value = scope.get(variable)
        if value.producer() is None or value.is_graph_output():
            value = Builder(graph, name).Identity(value)
        while name in taken:
            name += "_"
        taken.add(name)
        value.name = name
        graph.outputs.append(value)
