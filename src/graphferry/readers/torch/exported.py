"""Programs from torch.export, live or from a .pt2 file: their inputs, and what they ask of the inputs' sizes."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind

from graphferry.errors import ModelError
from graphferry.readers.torch.program import Input, Program, by_position, is_array, paths, refilled

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
}
_OPERATORS |= {ast.Div: "truediv", ast.USub: "neg", ast.Not: "not_", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt"}
_OPERATORS |= {ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
# Functions of numbers that a program may name.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("not", "int", "float", "ite", "min", "max", "sum")
    },
    **{f"_operator.{name}": getattr(operator, name) for name in (*_OPERATORS.values(), "pow", "pos", "and_", "or_")},
    **{"torch._sym_sqrt": torch.sym_sqrt, "_operator.getitem": operator.getitem},
    **{"min": torch.sym_min, "max": torch.sym_max, "abs": abs, "round": round},
    **{"Add": sympy.Add, "Mul": sympy.Mul, "Integer": sympy.Integer, "Symbol": sympy.Symbol},
}


class Declared:
    """A tensor input. A dynamic size is an expression, with the size that the program was exported at."""

    def __init__(self, dtype: torch.dtype, sizes: list[int | tuple[Any, int]], is_number: bool = False) -> None:
        self.dtype, self.sizes, self.is_number = dtype, sizes, is_number


class _Arguments(dict[str, Any]):
    """The arguments as guards name them, which is by the one name of a `*args` or `**kwargs`."""

    def __missing__(self, name: str) -> Any:
        places = {key.removeprefix(f"{name}_"): x for key, x in self.items()}
        return {int(place): x for place, x in places.items() if place.isdigit()} | self


def evaluate(text: str, names: Mapping[str, Any]) -> Any:
    """Arithmetic on sizes, as PyTorch writes it. The text is never run as code."""

    def value(node: Any) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return names[node.id]
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(2 | 3 | 4)):
                return value(node.left) ** value(node.right)
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if not isinstance(left := value(a), str):
                return getattr(operator, _OPERATORS[type(op)])(left, value(b))
            case ast.Compare(a, [op, *ops], [b, *others]) if ops:
                return value(ast.Compare(a, [op], [b])) & value(ast.Compare(b, ops, others))
            case ast.UnaryOp():
                return getattr(operator, _OPERATORS[type(node.op)])(value(node.operand))
            case ast.BoolOp():
                return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
            case ast.Call(ast.Attribute(tensor, "size")):
                return value(tensor).shape
            case ast.Call():
                name, arguments = ast.unparse(node.func), [*map(value, node.args)]
                if name == "Symbol" or not any(isinstance(x, str) for x in arguments):  # sympy would run a string.
                    return FUNCTIONS[name](*arguments)
        raise ValueError(f"cannot read {text!r}")

    return value(ast.parse(text, mode="eval").body)


def assemble(
    arguments: dict[str, Any],
    ranges: Mapping[str, tuple[Any, Any]],
    guards: list[str],
    run: Callable[[Any, list[Any]], Any],
    weights: dict[str, Any],
    example: Any,
) -> Program:
    """`arguments` are forward's, with a Declared for each input. `run` takes a recorder, and all their leaves."""
    leaves = [leaf for name, tree in arguments.items() for leaf in paths(tree, name)]
    declared = {name: x for name, x in leaves if isinstance(x, Declared)}

    def call(recorder: Any, inputs: list[torch.Tensor]) -> Any:
        rest = (x.item() if own.is_number else x for x, own in zip(inputs, declared.values(), strict=True))
        flat = [next(rest) if isinstance(x, Declared) else x for _, x in leaves]
        if recorder is not None:
            _check_sizes(list(declared.values()), inputs, ranges)
            scope = _Arguments(refilled(arguments, iter(flat)), flat_args=flat)
            for guard in guards:
                try:
                    holds = evaluate(guard, {"L": scope})
                except (ValueError, LookupError, TypeError, AttributeError, SyntaxError):
                    holds = all(int(size) >= 0 for x in inputs for size in x.shape)  # This fixes every size.
                torch._check(holds)
        return run(recorder, flat)

    inputs = {
        name: Input(
            x.dtype,
            tuple(size if isinstance(size, int) else size[1] for size in x.sizes),
            frozenset(axis for axis, size in enumerate(x.sizes) if isinstance(size, int)),
        )
        for name, x in declared.items()
    }
    return Program(inputs, call, weights, None if example is None else _flattened(example, arguments, list(inputs)))


def _flattened(example: Any, arguments: dict[str, Any], names: list[str]) -> Any:
    """An example may follow forward's arguments, or the model's inputs."""
    if not isinstance(example, Mapping):
        if len(example := by_position(example)) != len(arguments):
            return example
        example = dict(zip(arguments, example, strict=True))
    leaves = [leaf for name, tree in example.items() for leaf in paths(tree, name)]
    return {name: x for name, x in leaves if name in names or is_array(x)}


def _check_sizes(declared: list[Declared], inputs: list[torch.Tensor], ranges: Mapping[str, tuple[Any, Any]]) -> None:
    known: dict[Any, Any] = {}
    for own, x in zip(declared, inputs, strict=True):
        for wanted, size in zip(own.sizes, x.shape, strict=True):
            if isinstance(wanted, int):
                continue
            term = wanted[0]
            if term is None or len(term.free_symbols) != 1 or sympy.degree(term) != 1:
                torch._check(size == wanted[1])
                continue
            [symbol] = term.free_symbols
            factor, offset = int(term.coeff(symbol)), int(term.subs(symbol, 0))
            root = known.setdefault(symbol, (size - offset) // factor)
            torch._check(size == factor * root + offset)
            low, high = ranges.get(symbol.name, (None, None))
            if low is not None and low > 2:  # PyTorch writes 2 for no limit, and lets 0 and 1 through.
                torch._check(root >= low)
            if high is not None:
                torch._check(root <= high)


def named_arguments(args: Any, kwargs: Mapping[str, Any], names: list[str] | None) -> dict[str, Any]:
    positional = [name for name in names or () if name not in kwargs]
    if len(positional) != len(args):
        positional = [f"args_{index}" for index in range(len(args))]
    return dict(zip(positional, args, strict=True)) | dict(kwargs)


def stateful(name: str) -> ModelError:
    return ModelError(
        f"the program changes {name}, so each call depends on the last. Was it exported in training mode?"
    )


def from_exported(program: Any, example: Any) -> Program:
    specs, state = program.graph_signature.input_specs, program.constants | program.state_dict
    placeholders = program.graph.find_nodes(op="placeholder")
    users = [node.meta["val"] for node, s in zip(placeholders, specs, strict=True) if s.kind == InputKind.USER_INPUT]
    for spec in program.graph_signature.output_specs:
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            raise stateful(spec.target)

    def size(n: Any) -> Any:
        return n if isinstance(n, int) else (n.node.expr, n.node.hint) if n.node.expr.free_symbols else int(n)

    def declare(x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            return Declared(torch.int64, [], is_number=True)
        return Declared(x.dtype, [*map(size, x.shape)]) if isinstance(x, torch.Tensor) else x

    def run(_: Any, flat: list[Any]) -> Any:
        rest = iter(flat)
        results = program.graph_module(
            *(next(rest) if s.kind == InputKind.USER_INPUT else state[s.target] for s in specs)
        )
        pairs = zip(results, program.graph_signature.output_specs, strict=True)
        return program.call_spec.out_spec.unflatten([y for y, spec in pairs if spec.kind == OutputKind.USER_OUTPUT])

    args, kwargs = program.call_spec.in_spec.unflatten([*map(declare, users)])
    arguments = named_arguments(args, kwargs, program.module_call_graph[0].signature.forward_arg_names)
    ranges = {
        str(symbol): tuple(int(n) if isinstance(n, sympy.Integer) else None for n in (limits.lower, limits.upper))
        for symbol, limits in program.range_constraints.items()
    }
    return assemble(arguments, ranges, program._guards_code, run, state, example)  # type: ignore[arg-type]
