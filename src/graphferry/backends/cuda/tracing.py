"""Takes a segment's nodes through their op functions, for inputs of given sizes, to a list of fused kernels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from graphferry.backends.cuda import ops  # noqa: F401
from graphferry.backends.cuda.fusion import fuse
from graphferry.backends.cuda.kernels.base import Kernel
from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.registry import OPS, host_work
from graphferry.backends.cuda.runtime.plan import describe, size_symbol, steps_of
from graphferry.backends.cuda.symbolic.integers import Atom, Int, row_major
from graphferry.backends.cuda.symbolic.sizes import Sizes
from graphferry.backends.cuda.symbolic.tensors import Buffer, Tensor
from graphferry.errors import InputError, printable
from graphferry.graph import attributes, op_name
from graphferry.partition import Part

# How often an op counts as reading its input. Those that pick from it couldn't hand their work back to its kernel.
READS = {"Shape": 0, "Size": 0} | dict.fromkeys(("Split", "Slice", "Gather", "Pad", "Tile", "Expand"), 2)


@dataclass
class Trace:
    form: str
    sizes: Sizes
    kernels: list[Kernel]
    outputs: list[Buffer]


def host_inputs(part: Part) -> list[int]:
    """The positions of the inputs whose values decide shapes."""
    needed = {value for values in host_work(part.nodes)[1].values() for value in values}
    return [position for position, value in enumerate(part.inputs) if value in needed]


def trace(part: Part, inputs: Sequence[Any], precision: str) -> Trace:
    """`inputs` are arrays, of which only the layouts count, and the values of those that decide shapes."""
    form, symbols = describe(inputs, host_inputs(part))
    lower = Lowering(Sizes(symbols), precision)
    named: dict[str, Int] = {}
    tensors = {
        value: _input(lower.sizes, position, value, array, named)
        for position, (value, array) in enumerate(zip(part.inputs, inputs, strict=True))
    }

    def tensor(value: ir.Value) -> Tensor:
        if value not in tensors:
            assert value.const_value is not None
            tensors[value] = Tensor.constant(value.const_value.numpy())
        return tensors[value]

    arithmetic, leaving = host_work(part.nodes)[0], set(part.outputs)
    for node in part.nodes:
        lower.on_host, lower.outputs = node in arithmetic, len(node.outputs)
        lower.before_norm = node.op_type in ("MatMul", "Gemm") and _leads_to_norm(node)
        lower.grows_to = _grows_to(node) if node.op_type == "Concat" and not lower.on_host else 0
        operands = [value and tensor(value) for value in node.inputs]
        behind = (name for operand in operands if operand for name in lower.credits.get(operand, ()))
        lower.pending = [*dict.fromkeys(behind), node.name or ""]
        try:
            results = OPS[op_name(node)](lower, *operands, **attributes(node))
        except InputError as error:
            raise InputError(printable(f"the inputs don't fit node {node.name} ({node.op_type}): {error}")) from None
        for value, result in zip(node.outputs, results if isinstance(results, list) else [results], strict=False):
            users = sum(READS.get(use.node.op_type, 1) for use in value.uses()) + (value in leaving)
            if not lower.on_host and result.expression.op != "load":
                lower.credits[result] = lower.pending
            tensors[value] = result if lower.on_host else lower.settled(result, users)

    outputs = []
    for position, result in enumerate(map(tensor, part.outputs)):
        outputs.append(Buffer("output", result.dtype, result.shape, row_major(result.shape), position))
        lower.copy(result, outputs[-1])
    kernels = fuse(lower.kernels)
    return Trace(form, lower.sizes, [*_relays(lower, kernels, part), *kernels], outputs)


def _relays(lower: Lowering, kernels: list[Kernel], part: Part) -> list[Kernel]:
    """Kernels that copy small inputs with many readers, such as a mask. A new address is patched into each reader."""
    lower.kernels = []
    for buffer, readers in Counter(x for kernel in kernels for x in dict.fromkeys(kernel.reads())).items():
        if buffer.kind == "input" and buffer.aligned and readers > 3 and lower.sizes.now(buffer.size) <= 1 << 16:
            lower.pending = [part.inputs[buffer.position].name or ""]
            lower.copy(Tensor.of(replace(buffer)), buffer)
            buffer.kind = "temporary"
    return lower.kernels


def _leads_to_norm(node: ir.Node, steps: int = 4) -> bool:
    users = node.successors()
    if any(user.op_type == "LayerNormalization" for user in users):
        return True
    passing = len(users) == 1 and users[0].op_type in ("Add", "Mul", "Cast", "Reshape")
    return passing and steps > 0 and _leads_to_norm(users[0], steps - 1)


def _grows_to(node: ir.Node) -> int:
    """The length of the last Concat that starts with this one's inputs or its result, if that is known."""
    axis = node.attributes.get_int("axis", 0)
    while True:
        inputs, (result,) = tuple(node.inputs), node.outputs
        readers = (use.node for value in (inputs[0], result) if value is not None for use in value.uses())
        longer = (
            other
            for other in readers
            if other.op_type == "Concat" and other.attributes.get_int("axis") == axis
            if other.inputs[0] is result or (tuple(other.inputs[: len(inputs)]) == inputs != tuple(other.inputs))
        )
        if (following := max(longer, key=lambda other: len(other.inputs), default=None)) is None:
            return size if result.shape is not None and isinstance(size := result.shape[axis], int) else 0
        node = following


def _input(sizes: Sizes, position: int, value: ir.Value, array: Any, named: dict[str, Int]) -> Tensor:
    shape: list[Int] = []
    for axis, now in enumerate(array.shape):
        symbol = size_symbol(position, axis)
        declared = value.shape[axis] if value.shape is not None and len(value.shape) == len(array.shape) else None
        given = Atom("symbol", (symbol,), 0).expr
        if now == 0 or (isinstance(declared, int) and declared == now):
            shape.append(sizes.fixed(given))
            continue
        sizes.at_least(given, 1)
        size: Int = Atom("symbol", (symbol, "positive"), 1).expr
        # Dimensions of one name share a symbol for as long as they really are equal.
        first = (
            named.setdefault(declared.value, size) if isinstance(declared, ir.SymbolicDim) and declared.value else size
        )
        shape.append(first if sizes.equal(first, size) else size)
    if steps_of(array) is None:
        return Tensor.of(Buffer("input", array.dtype, tuple(shape), row_major(shape), position))
    strides = tuple(Atom("symbol", (f"stride{position}.{axis}",), 0).expr for axis in range(len(shape)))
    return Tensor.of(Buffer("input", array.dtype, tuple(shape), strides, position, aligned=False))
