"""Custom ops. A decomposition is expanded as the model is read. An op with kernels stays one node, `NODE`."""

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry import plugins
from graphferry.errors import InputError
from graphferry.graph import DOMAIN, op_name
from graphferry.graph.builder import Builder
from graphferry.graph.dims import shape_of
from graphferry.graph.shape_rules import RULES, Result
from graphferry.graph.shorthand import Shorthand, rank
from graphferry.registry import Decline, Function

NODE = f"{DOMAIN}.Custom"
UNWRITABLE = "a file holds a custom op only if it is defined by a decomposition"


@dataclass(eq=False)
class Spec:
    """A tensor without its data. A dynamic size is a symbol that takes +, -, * and //."""

    dtype: np.dtype[Any]
    shape: Any

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


@dataclass(frozen=True)
class CustomOp:
    name: str
    function: Callable[..., Any]
    shape: Callable[..., Any] | None
    triton: Callable[..., Any] | None
    slots: str | None

    def takes(self, attribute: str) -> bool:
        parameters = inspect.signature(self.function).parameters
        return attribute in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())

    def results(self, inputs: Sequence[Spec | None], options: Mapping[str, Any]) -> list[Spec]:
        assert self.shape is not None
        found = self.shape(*inputs, **options)
        pairs = ((x.dtype, x.shape) if isinstance(x, Spec) else x for x in _listed(found, list))
        return [Spec(np.dtype(dtype), None if shape is None else tuple(shape)) for dtype, shape in pairs]

    def apply(self, at: Builder, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int) -> list[ir.Value]:
        """Builds one use of the op, which must have `count` outputs."""
        g = Shorthand(at.graph, at.origin, at.before)
        g.refusals = []
        try:
            if self.shape is None:
                results = _listed(self.function(g, *inputs, **attributes), list | tuple)
            else:
                parameters = inspect.signature(self.function).parameters.values()
                options = {
                    p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is not p.empty
                }
                inspect.signature(self.function).bind(*inputs, **attributes)
                text = json.dumps(options | dict(attributes), default=lambda array: array.tolist())
                outputs = len(self.results([*map(_spec, inputs)], json.loads(text)))
                results = _listed(g.composite("Custom", *inputs, outputs=outputs, name=self.name, options=text), tuple)
        except Decline:
            raise
        except Exception as error:
            raise Decline(f"the custom op {self.name} raised {type(error).__name__}: {error}") from error
        if len(results) < count or not all(isinstance(y, ir.Value) for y in results):
            raise Decline(f"the custom op {self.name} must give {count} tensor(s)")
        return results[:count]


OPS: dict[str, CustomOp] = {}


def custom_op(
    *names: str,
    shape: Callable[..., Any] | None = None,
    triton: Callable[..., Any] | None = None,
    slots: str | None = None,
) -> Callable[[Function], Function]:
    """Defines an op for every reader and backend, under names such as 'domain::Op'.

    Without `shape`, the function is a decomposition: it takes a builder, the inputs and the attributes, and returns
    values. With it, the function is a NumPy kernel, `shape` gives each output's (dtype, sizes), and `triton` may give
    a GPU kernel's launch. `slots`, as in 'X W -> Out', orders the operands of a legacy Paddle file.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError("custom_op takes the op's name, as in @custom_op('domain::Op')")
    if triton is not None and shape is None:
        raise InputError("a custom op with a Triton kernel also needs shape=, and a NumPy kernel as its function")

    def register(function: Function) -> Function:
        OPS.update({name: CustomOp(name, function, shape, triton, slots) for name in names})
        return function

    return register


def find(name: str, any_domain: bool = False) -> CustomOp | None:
    """Paddle's and MNN's files have no domains, so there the rest of the name is enough if only one op has it."""
    plugins.load_installed()
    alike = {op.function: op for key, op in OPS.items() if any_domain and key.rpartition("::")[2] == name}
    return OPS.get(name) or (next(iter(alike.values())) if len(alike) == 1 else None)


def uses(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if op_name(node) == NODE]


def of(node: ir.Node) -> tuple[CustomOp, dict[str, Any]]:
    return OPS[node.attributes["name"].value], json.loads(node.attributes["options"].value)


def unwritable(model: ir.Model) -> list[tuple[str, str, str]]:
    return [(node.name or "", of(node)[0].name, UNWRITABLE) for node in uses(model)]


def _listed(results: Any, several: Any) -> list[Any]:
    return list(results) if isinstance(results, several) else [results]


def _spec(x: ir.Value | None) -> Spec | None:
    if x is None:
        return None
    if x.dtype is None:
        raise Decline("the type of its input is unknown")
    return Spec(x.dtype.numpy(), None if (sizes := shape_of(x)) is None else tuple(sizes))


@RULES(NODE)
def _shapes(*inputs: ir.Value | None, name: str, options: str) -> list[Result]:
    results = OPS[name].results([*map(_spec, inputs)], json.loads(options))
    return [(ir.DataType.from_numpy(y.dtype), y.shape) for y in results]


@custom_op("Paddle::AdaptivePool2d")
def adaptive_pool(g: Shorthand, x: ir.Value, *, output_size: Sequence[int], pooling_type: str) -> ir.Value:
    """FastDeploy's op. Its own max kernels are wrong, so this follows Paddle."""
    if pooling_type not in ("avg", "max"):
        raise Decline(f"its pooling_type must be avg or max, not {pooling_type!r}")
    if len(output_size) not in (2, 4) or min(output_size[-2:]) < 1 or rank(x := g.with_rank(x, 4)) != 4:
        raise Decline("it needs an NCHW input, and an output_size that ends in a positive height and width")
    kind = "AdaptiveAveragePool" if pooling_type == "avg" else "AdaptiveMaxPool"
    return g.composite(kind, x, output_size=list(output_size[-2:]))
