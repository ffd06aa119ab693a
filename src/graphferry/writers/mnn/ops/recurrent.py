"""LSTM, GRU and RNN: MNN's own op where it has the same meaning, and otherwise a loop."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from graphferry.graph.shorthand import END, T, dtype_of, fixed_int
from graphferry.mnn_format.schema import Table
from graphferry.registry import Decline
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import NATURAL, Context
from graphferry.writers.mnn.ops.control import RUNS

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@op(*_ACTIVATIONS)
def recurrent(g: Context, x: Value, w: Value, r: Value, *rest: Any, direction: str = "forward", **options: Any) -> Any:
    name, ways, units = g.source.op_type, 1 + (direction == "bidirectional"), fixed_int(g.size(r, 2), "width")
    bias, lengths, *state, peepholes = [*rest, *[None] * 5][:5]
    state, usual = state[: 1 + (name == "LSTM")], _ACTIVATIONS[name] * ways
    functions = list(options.get("activations") or usual)
    if options.get("input_forget") or not set(functions) <= {"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"}:
        raise Decline("coupled gates, and activations with parameters, are not supported")
    if options.pop("layout", 0):
        x, state = g.move_axis(x, 0, 1), [each and g.move_axis(each, 0, 1) for each in state]
        operands = [x, w, r, bias, lengths, *state, *filter(None, [peepholes])]
        steps, *last = g.node(name, *operands, outputs=1 + len(state), direction=direction, **options)
        return [g.move_axis(steps, 2, 0), *(g.move_axis(each, 1, 0) for each in last)]
    state = [each or g.full([ways, g.size(x, 1), units], 0, dtype_of(x)) for each in state]
    bias = bias or g.full([ways, g.compute("Mul", g.size(w, 1), 2)], 0, dtype_of(x))
    biases = g.slice(bias, 1, 0, g.size(w, 1)), g.slice(bias, 1, g.size(w, 1))
    # MNN's GRU is slower than the loop, and loses the last state of the backward direction.
    if lengths is None and peepholes is None and functions == usual and "clip" not in options and name != "GRU":
        like = [g.result, *state]
        x = g.slice(x, 0, -1, -END, -1) if direction == "reverse" else x
        steps, *last = g.emit(name, Table("LSTM", units=units), x, w, r, g.Add(*biases), *state, like=like)
        return [g.slice(steps, 0, -1, -END, -1) if direction == "reverse" else steps, *last]
    results = []
    for way in range(ways):
        own = [each and g.Gather(each, way) for each in (w, r, *biases, peepholes)]
        cell = _Cell(name, units, functions[way * len(usual) // ways :], options, *own)
        results.append(cell.run(g, x, [g.Gather(each, way) for each in state], lengths, way or direction == "reverse"))
    steps, *last = zip(*results, strict=True)
    return [g.stack(steps, 1), *map(g.stack, last)]


class _Cell:
    """One direction of a layer."""

    def __init__(self, op: str, units: int, functions: Sequence[str], options: dict[str, Any], *weights: Any) -> None:
        self.op, self.units, self.functions, self.options = op, units, functions, options
        self.w, self.r, self.input_bias, self.state_bias, self.peepholes = weights

    def run(self, g: Context, x: Value, starts: list[Value], lengths: Value | None, backward: Any) -> list[Value]:
        """The output of every step, then the last state."""
        driven = g.Add(g.MatMul(x, g.transpose(self.w, [1, 0])), self.input_bias)
        count = g.scalar(g.size(x, 0), T.INT64)
        ends = lengths and g.unsqueeze(g.cast(lengths, T.INT64), 1)

        def step(h: Context, number: Value, state: list[Value]) -> tuple[None, list[Value]]:
            h.graph.meta[RUNS], time = True, h.Sub(h.add(count, -1), number) if backward else number
            time.meta[NATURAL] = True
            after = self.step(h, h.Gather(driven, time), *state)
            if ends is None:
                return None, [*after, after[0]]
            kept = [h.Where(h.Less(time, ends), new, old) for new, old in zip(after, state, strict=True)]
            return None, [*kept, h.Where(h.Less(time, ends), after[0], h.like(x, 0))]

        *last, steps = g.loop(starts, step, count)
        last = [g.Where(g.Greater(ends, 0), each, g.like(x, 0)) for each in last] if ends else last
        return [g.slice(steps, 0, -1, -END, -1) if backward else steps, *last]

    def step(self, g: Context, driven: Value, hidden: Value, cell: Any = None) -> list[Value]:
        def part(of: Value, first: int, count: int = 1, axis: int = -1) -> Value:
            return g.slice(of, axis, first * self.units, (first + count) * self.units)

        def fed_back(x: Value, first: int, count: int) -> Value:
            weights = g.transpose(part(self.r, first, count, 0), [1, 0])
            return g.Add(g.MatMul(x, weights), part(self.state_bias, first, count))

        def apply(index: int, x: Value) -> Value:
            limit = self.options.get("clip") if index < 2 else None
            return g.node(self.functions[index], g.Clip(x, g.like(x, -limit), g.like(x, limit)) if limit else x)

        if self.op == "RNN":
            return [apply(0, g.Add(driven, fed_back(hidden, 0, 1)))]
        if self.op == "GRU":
            late = self.options.get("linear_before_reset")
            own = fed_back(hidden, 0, 3 if late else 2)
            gates = apply(0, g.Add(part(driven, 0, 2), part(own, 0, 2)))
            update, reset = part(gates, 0), part(gates, 1)
            kept = g.Mul(reset, part(own, 2)) if late else fed_back(g.Mul(reset, hidden), 2, 1)
            candidate = apply(1, g.Add(part(driven, 2), kept))
            return [g.Add(candidate, g.Mul(update, g.Sub(hidden, candidate)))]
        gates = g.Add(driven, fed_back(hidden, 0, 4))

        def gate(index: int, seen: Value) -> Value:
            x = part(gates, index)
            return apply(0, g.Add(x, g.Mul(seen, part(self.peepholes, index))) if self.peepholes else x)

        cell = g.Add(g.Mul(gate(2, cell), cell), g.Mul(gate(0, cell), apply(1, part(gates, 3))))
        return [g.Mul(gate(1, cell), apply(2, cell)), cell]
