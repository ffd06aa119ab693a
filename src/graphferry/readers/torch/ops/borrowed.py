"""onnxscript's translations, for the rarer ops where they agree with PyTorch. Importing them takes seconds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import Value
from torch.utils._pytree import tree_map

from graphferry.readers.torch.context import Context, onnx_type
from graphferry.readers.torch.ops.table import name_of
from graphferry.readers.torch.sizes import SYMBOLIC
from graphferry.registry import Decline

BORROWED = frozenset(
    "col2im _upsample_bilinear2d_aa _upsample_bicubic2d_aa _unique2 unique_dim unique_consecutive "  # noqa: SIM905
    "_linalg_det multinomial randint randint_like bincount histc logcumsumexp "
    "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
    "torchvision::nms torchvision::roi_align torchvision::deform_conv2d".split()
)


def translation(op: Any) -> Callable[..., Any] | None:
    if name_of(op) not in BORROWED:
        return None
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401

    if op.name() not in registration.default_registry:
        return None
    return functools.partial(_call, registration.default_registry[op.name()].overloads[0])


def _call(function: Callable[..., Any], g: Context, args: list[Any], kwargs: dict[str, Any]) -> Any:
    from onnxscript import evaluator

    def converted(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            value = g.Identity(x)
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in x.shape])
            return value
        return g.value(x) if isinstance(x, SYMBOLIC) else int(onnx_type(x)) if isinstance(x, torch.dtype) else x

    keywords = {name: converted(x) for name, x in kwargs.items() if name == "dtype" and isinstance(x, torch.dtype)}
    try:
        with evaluator.default_as(_Evaluator(g)):
            return function(*tree_map(converted, args), **keywords)
    except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
        raise Decline(f"these arguments are not supported: {error}") from error


class _Evaluator:
    """Takes onnxscript's calls to a Builder. A Python number gets the type of the operands that it goes with."""

    def __init__(self, g: Context) -> None:
        self.g = g

    def eval_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        schema, g = op.op_schema, self.g
        options = {name: x for name, x in kwargs.items() if x is not None}
        if schema.name == "Constant":
            [(name, data)] = options.items()
            return g.constant(data.numpy() if name == "value" else data, ir.DataType.FLOAT if "float" in name else None)
        kinds = [schema.inputs[min(index, len(schema.inputs) - 1)].type_str for index in range(len(args))]
        bound = {kind: x.dtype for kind, x in zip(kinds, args, strict=True) if isinstance(x, Value)}
        inputs = [self._operand(x, bound.get(kind)) for kind, x in zip(kinds, args, strict=True)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return g.node(schema.name, *inputs, outputs=options.get("num_outputs", len(schema.outputs)), **options)

    def _operand(self, x: Any, dtype: ir.DataType | None) -> Any:
        if x is None or isinstance(x, Value):
            return x
        if isinstance(x, list | tuple) and any(isinstance(item, Value) for item in x):
            return self.g.vector(x)
        floating = isinstance(x[0] if isinstance(x, list | tuple) and x else x, float)
        return self.g.constant(x, dtype or (ir.DataType.FLOAT if floating else None))

    def eval_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function.function(*args, **kwargs)
