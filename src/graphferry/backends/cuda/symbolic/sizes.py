"""Sizes that are known only at run time: the host program that computes them, and the guards a plan relies on."""

from typing import Any

from graphferry.backends.cuda.runtime.plan import evaluate
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Atom, Expr, Int, lowest, opened
from graphferry.backends.cuda.symbolic.scalars import INT32, INT64, Scalar


class Sizes:
    """A question that ranges can't settle is answered for the sizes at hand (`symbols`), and becomes a guard."""

    def __init__(self, symbols: dict[str, Any]) -> None:
        self.symbols = symbols
        self.steps: list[list[Any]] = []
        self.values: list[Any] = []
        self.guards: dict[int, None] = {}
        self._known: dict[Any, int] = {}

    def step(self, value: "Int | float | Atom") -> int:
        """The position of the step that computes a value."""
        key = (type(value), value)
        if key not in self._known:
            step = self._spell(value)
            self.values.append(evaluate(step, self.values, self.symbols))
            self.steps.append(step)
            self._known[key] = len(self.steps) - 1
        return self._known[key]

    def _spell(self, value: "Int | float | Atom") -> list[Any]:
        if isinstance(value, Expr) and len(value.terms) > 1:
            return ["+", *(self.step(integers.from_terms({m: c})) for m, c in value.terms.items())]
        if isinstance(value, Expr):
            ((monomial, coefficient),) = value.terms.items()
            return ["*", *([] if coefficient == 1 else [self.step(coefficient)]), *map(self.step, monomial)]
        if not isinstance(value, Atom):
            return ["number", value]
        literal = {"symbol": 2, "call": 3}.get(value.op, 0)
        return ["+" if value.op == "size" else value.op, *value.args[:literal], *map(self.step, value.args[literal:])]

    def now(self, value: Int) -> int:
        """Its value for the sizes at hand. Only speed may depend on this."""
        return value if isinstance(value, int) else self.values[self.step(value)]

    def at_least(self, a: Int, b: Int) -> bool:
        holds = self.now(a) >= self.now(b)
        margin = a - b if holds else b - a - 1
        if lowest(margin) < 0 and lowest(opened(margin)) < 0:
            self.guards[self.step(margin)] = None
        return holds

    def equal(self, a: Int, b: Int) -> bool:
        """Only a yes is guarded: whatever follows a no must hold for equal sizes too, or raise."""
        return self.now(a) == self.now(b) and self.at_least(a, b) and self.at_least(b, a)

    def fixed(self, value: Int) -> int:
        """Ties the plan to the present value."""
        self.equal(value, self.now(value))
        return self.now(value)

    def extent(self, value: Int) -> Int:
        """A tensor's dimension. One that is empty becomes a constant, so every symbolic one is positive."""
        return integers.as_size(opened(value)) if self.at_least(value, 1) else 0

    def on_host(self, scalar: Scalar) -> Any:
        """A scalar of shape arithmetic as a number, or as an expression for the host."""
        if scalar.op == "const":
            return scalar.number
        if scalar.op == "index":
            return opened(scalar.args[0])
        if scalar.op == "load":
            buffer, place = scalar.args[0], self.fixed(scalar.args[1])
            if buffer.kind == "input":
                return Atom("symbol", (f"value{buffer.position}.{place}",)).expr
            return buffer.flat()[place].item() + 0
        if scalar.op == "masked":
            holds = all(self.at_least(test.args[1], test.args[0] + 1) for test in scalar.args[1])
            return self.on_host(scalar.args[0 if holds else 2])
        args = [self.on_host(arg) for arg in scalar.args]
        if all(arg.dtype in (INT32, INT64) for arg in scalar.args):
            a, b = args[0], args[-1]
            match scalar.op:
                case "cast" if scalar.dtype in (INT32, INT64):
                    return a
                case "add" | "sub" | "mul":
                    return {"add": a + b, "sub": a - b, "mul": a * b}[scalar.op]
                case "min" | "max":
                    return (integers.minimum if scalar.op == "min" else integers.maximum)(a, b)
                case "div" | "mod" | "fmod" if lowest(a) >= 0 and lowest(b) >= 1:
                    return a // b if scalar.op == "div" else a % b
                case "eq" if a == b or lowest(a - b) > 0 or lowest(b - a) > 0:
                    return int(a == b)
        if scalar.op == "where" and isinstance(args[0], int):
            return args[1 if args[0] else 2]
        head = (scalar.op, scalar.dtype.name, " ".join(arg.dtype.name for arg in scalar.args))
        if any(isinstance(arg, Expr) for arg in args):
            return Atom("call", (*head, *args)).expr
        return evaluate(["call", *head, *range(len(args))], args, {})
