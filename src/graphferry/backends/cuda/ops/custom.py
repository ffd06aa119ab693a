"""Custom ops that have a Triton kernel."""

import json
from typing import Any

import onnx_ir as ir

from graphferry.backends.cuda.kernels.base import Store
from graphferry.backends.cuda.kernels.custom import Custom
from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.registry import LIMITS, op
from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.tensors import Buffer, Tensor, probe
from graphferry.errors import BackendError, printable
from graphferry.graph import custom
from graphferry.registry import Decline


@LIMITS(custom.NODE)
def _has_kernel(node: ir.Node) -> None:
    if (definition := custom.of(node)[0]).triton is None:
        raise Decline(f"{definition.name} has no Triton kernel, so its NumPy kernel runs")


def _contiguous(lower: Lowering, x: Tensor) -> Buffer:
    strides = integers.row_major(x.shape)
    if x.expression.op == "load" and x.expression.args[1] == integers.offset(probe(x.shape), strides):
        return x.expression.args[0]
    lower.copy(x, buffer := lower.buffer(x.shape, x.dtype, range(x.rank)))
    return buffer


@op(custom.NODE)
def launch(lower: Lowering, *inputs: Tensor | None, name: str, options: str) -> list[Tensor]:
    definition: Any = custom.OPS[name]
    specs = [x and custom.Spec(x.dtype, x.shape) for x in inputs]
    read = {spec: _contiguous(lower, x) for spec, x in zip(specs, inputs, strict=True) if x}
    try:
        results = definition.results(specs, json.loads(options))
        written = {y: lower.buffer(lower.shape(y.shape), y.dtype, range(len(y.shape))) for y in results}
        function, blocks, arguments = definition.triton(*specs, *results, **json.loads(options))
        arguments = [(read | written)[x] if isinstance(x, custom.Spec) else x for x in arguments]
        kernel = Custom(function, blocks, arguments, [*read.values()])
    except Exception as error:
        raise BackendError(printable(f"the launch of {name} raised {type(error).__name__}: {error}")) from error
    # Nothing is known of where it writes, so no other kernel joins it.
    nothing = scalars.const(0, scalars.INT32)
    first, *others = (Store(y, lambda _: 0, lambda _: nothing, whole=False, scatters=True) for y in written.values())
    lower.launch(kernel, first)
    kernel.stores += others
    return [*map(Tensor.of, written.values())]
