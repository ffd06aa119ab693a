"""Branches and loops.

A block may assign to the variables of the blocks around it: every legacy op does, and so do PIR's in-place ops. Those
variables become further results of the If or Loop.
"""

from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, dtype_of, number
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.lists import as_value, is_list
from graphferry.readers.paddle.program import Block, Name, T, assigned

op("assert", "Cond")(lambda g: ())


def _values(g: Context, names: list[Name]) -> list[Value]:
    return [as_value(g, g.scope.get(name), g.scope.declared(name).dtype) for name in names]


def _changed(g: Context) -> list[Name]:
    """The variables that have a value now, and that the op's blocks assign to."""
    names = dict.fromkeys(name for block in g.op.blocks for name in assigned(block))
    return [name for name in names if g.scope.get(name) is not None]


def _run(g: Context, block: Block, names: list[Name]) -> list[Value]:
    g.scope.run(block)
    return _values(g, names)


def _blank(g: Context, like: Value) -> Value:
    """What a variable holds if the block that sets it never ran. Nothing may read it."""
    if is_list(like):
        return as_value(g, [], like.dtype)
    return g.full([n if isinstance(n, int) else 0 for n in like.shape or ()], 0, dtype_of(like))


@op("if")
def if_(g: Context, condition: Value) -> tuple[Any, ...]:
    (yes, no), changed = g.op.blocks, _changed(g)
    if (taken := number(condition)) is not None:
        g.scope.run(block := yes if taken else no)
        return tuple(map(g.scope.get, block.results))
    results = g.branch(
        condition, lambda h: _run(h, yes, yes.results + changed), lambda h: _run(h, no, no.results + changed)
    )
    g.scope.values.update(zip(changed, results[len(yes.results) :], strict=True))
    return tuple(results[: len(yes.results)])


@op("conditional_block conditional_block_infer", "Cond Input*", "Out*")
def conditional_block(g: Context, condition: Value, *, is_scalar_condition: bool = False) -> None:
    [block] = g.op.blocks
    if not is_scalar_condition:
        condition = g.Greater(g.Size(condition), 0)
    if (taken := number(condition)) is not None:
        return g.scope.run(block) if taken else None
    outputs = g.op.outputs[0] if isinstance(g.op.outputs[0], list) else []
    names = [name for name in dict.fromkeys(assigned(block)) if name in outputs or g.scope.get(name) is not None]
    made: list[Value] = []

    def yes(h: Context) -> list[Value]:
        made.extend(_run(h, block, names))
        return made

    def no(h: Context) -> list[Value]:
        return [
            _blank(h, x) if h.scope.get(n) is None else _values(h, [n])[0] for n, x in zip(names, made, strict=True)
        ]

    g.scope.values.update(zip(names, g.branch(condition, yes, no), strict=True))
    return None


@op("select_input", "Mask X*")
def select_input(g: Context, mask: Value, options: Any = None) -> Any:
    options = g.operands[1:] if g.scope.program.is_pir else options
    if (index := number(mask)) is not None:
        return options[index]

    def pick(h: Context, first: int) -> list[Value]:
        option = as_value(h, options[first], g.declared().dtype)
        if first == len(options) - 1:
            return [option]
        return h.branch(h.Equal(mask, h.like(mask, first)), lambda _: [option], lambda inner: pick(inner, first + 1))

    return pick(g, 0)[0]


@op("while", "Condition X*", "Out*")
def while_(g: Context, condition: Value) -> tuple[Value, ...]:
    [block], names = g.op.blocks, _changed(g)
    if g.scope.program.is_pir:
        starts = [
            as_value(g, x, g.scope.declared(n).dtype) for x, n in zip(g.operands[1:], block.arguments, strict=True)
        ]
        results = block.results
    else:
        starts, results = [], [g.op.inputs[0]]  # type: ignore[list-item]
        for name in set(assigned(block)) & set(g.op.outputs[0] or ()) - set(names):  # type: ignore[arg-type]
            declared = g.scope.declared(name)
            if name in g.scope.used and declared.dtype is not None:
                shape = ir.Shape([None if n < 0 else n for n in declared.dims or ()])
                g.scope.values[name] = _blank(g, ir.val("blank", declared.dtype, shape))
        names = _changed(g)

    def body(h: Context, _: Value, state: list[Value]) -> tuple[Value, list[Value]]:
        h.scope.values.update(zip(block.arguments + names, state, strict=True))
        again, *after = _run(h, block, results + names)
        return h.scalar(again, T.BOOL), after

    finals = g.loop(starts + _values(g, names), body, condition=g.scalar(condition, T.BOOL))
    g.scope.values.update(zip(names, finals[len(starts) :], strict=True))
    return tuple(finals[: len(starts)])
