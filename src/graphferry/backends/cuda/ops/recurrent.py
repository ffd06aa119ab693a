"""LSTM, GRU and RNN: one product takes the inputs of all steps to the gates, and one kernel runs the time loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from graphferry.backends.cuda.kernels.base import Store
from graphferry.backends.cuda.kernels.recurrent import MOST_UNITS, Recurrent, Total
from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.products import matmul
from graphferry.backends.cuda.ops.registry import LIMITS, op
from graphferry.backends.cuda.symbolic import scalars
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, INT32, Scalar, below, call, masked, where
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor
from graphferry.registry import Decline

Activation = Callable[[Scalar], Scalar]
_ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": partial(call, "sigmoid"),
    "tanh": partial(call, "tanh"),
    "relu": lambda x: call("max", x, 0),
}


@dataclass
class _Unit:
    """One unit at one step. Gates are numbered in ONNX's order."""

    before: list[Scalar]  # its state
    fed: Callable[[int], Scalar]  # a gate's term from the input, with its bias
    recalled: Callable[[int], Scalar]  # a gate's term from the state, with its bias
    peephole: Callable[[int], Scalar]

    def gate(self, number: int) -> Scalar:
        return self.fed(number) + self.recalled(number)


def _rnn(unit: _Unit, f: Activation) -> list[Scalar]:
    return [f(unit.gate(0))]


def _gru(unit: _Unit, f: Activation, g: Activation) -> list[Scalar]:
    update, reset = f(unit.gate(0)), f(unit.gate(1))
    return [(1 - update) * g(unit.fed(2) + reset * unit.recalled(2)) + update * unit.before[0]]


def _gru_reset_first(unit: _Unit, f: Activation, g: Activation) -> list[Scalar]:
    """The last result is the reset state, which all units must have before gate 2 can recall it."""
    update, reset = f(unit.gate(0)), f(unit.gate(1))
    return [(1 - update) * g(unit.gate(2)) + update * unit.before[0], reset * unit.before[0]]


def _lstm(unit: _Unit, f: Activation, g: Activation, h: Activation) -> list[Scalar]:
    admit, keep = (f(unit.gate(n) + unit.peephole(n) * unit.before[1]) for n in (0, 2))
    memory = keep * unit.before[1] + admit * g(unit.gate(3))
    return [f(unit.gate(1) + unit.peephole(1) * memory) * h(memory), memory]


def _layer(
    update: Callable[..., list[Scalar]],
    gates: int,
    states: int,
    defaults: Sequence[str],
    lower: Lowering,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] = (),
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    update = _gru_reset_first if update is _gru and not linear_before_reset else update
    functions = [_ACTIVATIONS[name.lower()] for name in activations[: len(defaults)] or defaults]
    ways, units, phases = 1 + (direction == "bidirectional"), hidden_size, 1 + (update is _gru_reset_first)
    lower.require([x.rank], [3], "ranks")
    if layout:
        x, hidden, memory = x.permute([1, 0, 2]), *(t and t.permute([1, 0, 2]) for t in (hidden, memory))
    steps, rows, features = x.shape

    def checked(tensor: Tensor | None, *shape: Int) -> Tensor:
        if tensor is None:
            return Tensor.filled(shape, scalars.const(0, FLOAT32))
        lower.require(tensor.shape, shape)
        return lower.widened(lower.plain(tensor))

    lower.require(w.shape, (ways, gates * units, features))
    inputs = lower.widened(matmul(lower, x, w.reshape((ways * gates * units, w.shape[2])).permute([1, 0])))
    weights, biases = checked(r, ways, gates * units, units), checked(bias, ways, 2 * gates * units)
    starts = [checked(state, ways, rows, units) for state in (hidden, memory)[:states]]
    peeps, ends = checked(peepholes, ways, 3 * units), lengths and checked(lengths, rows)
    history = lower.buffer((states + phases - 1, ways, rows, steps, units), FLOAT32, range(5))
    past = Tensor.of(history)

    def turned(way: Int, step: Int) -> Int:
        """The time of a step, and the step of a time."""
        return step + (1 if direction == "reverse" else way) * (steps - 1 - 2 * step)

    def if_running(row: Int, time: Int, value: Scalar, otherwise: Scalar | int) -> Scalar:
        if ends is None:
            return value
        end = where(ends.at((row,)) < 0, scalars.index(steps + 1, INT32), ends.at((row,)))
        return where(scalars.index(time, INT32) < Scalar("checked", INT32, end, steps + 1), value, otherwise)

    def cell(index: Index, phase: Int, total: Total) -> list[tuple[Scalar, list[Scalar]]]:
        way, row, step, unit = index
        time, last = turned(way, step), [below(phases - 2, phase)]

        def before(part: int, other: Int) -> Scalar:
            return masked(
                past.at((part, way, row, step - 1, other)), [below(0, step)], starts[part].at((way, row, other))
            )

        def recalled(gate: int) -> Scalar:
            def term(other: Int) -> Scalar:
                reset = phases == 2 and gate == 2
                state = masked(past.at((1, way, row, step, other)), last) if reset else before(0, other)
                return weights.at((way, gate * units + unit, other)) * state

            return total(term) + biases.at((way, (gates + gate) * units + unit))

        def fed(gate: int) -> Scalar:
            place = gate * units + unit
            return inputs.at((time, row, way * gates * units + place)) + biases.at((way, place))

        own = [before(part, unit) for part in range(states)]
        after = update(_Unit(own, fed, recalled, lambda gate: peeps.at((way, gate * units + unit))), *functions)
        kept = [(if_running(row, time, new, old), last) for new, old in zip(after, own, strict=False)]
        return kept + [(value, [below(phase, 1)]) for value in after[states:]]

    store = Store(history, history.offset, lambda _: scalars.const(0, FLOAT32), whole=False, scatters=True)
    lower.launch(Recurrent(history, cell, gates, phases), store)

    def output(index: Index) -> Scalar:
        time, way, row, unit = index
        return if_running(row, time, past.at((0, way, row, turned(way, time), unit)), 0).to(x.dtype)

    def final(part: int, index: Index) -> Scalar:
        way, row, unit = index  # An empty sequence ends in zeros, as in ONNX Runtime.
        return if_running(row, 0, past.at((part, way, row, steps - 1, unit)), 0).to(x.dtype)

    y = Tensor((steps, ways, rows, units), x.dtype, output)
    finals = [Tensor((ways, rows, units), x.dtype, partial(final, part)) for part in range(states)]
    return [y.permute([2, 0, 1, 3]), *(t.permute([1, 0, 2]) for t in finals)] if layout else [y, *finals]


op("RNN")(partial(_layer, _rnn, 1, 1, ["tanh"]))
op("GRU")(partial(_layer, _gru, 3, 1, ["sigmoid", "tanh"]))
op("LSTM")(partial(_layer, _lstm, 4, 2, ["sigmoid", "tanh", "tanh"]))


@LIMITS("RNN", "GRU", "LSTM")
def _usual_cells(node: ir.Node) -> None:
    names = [name.lower() for name in node.attributes.get_strings("activations", ())]
    both = node.attributes.get_string("direction") == "bidirectional"
    if set(names) - set(_ACTIVATIONS) or (both and names[: len(names) // 2] != names[len(names) // 2 :]):
        raise Decline("its activations must be Sigmoid, Tanh or Relu, and the same in both directions")
    if node.attributes.get_int("input_forget"):
        raise Decline("coupled input and forget gates are not supported")
    if not 0 < node.attributes.get_int("hidden_size", 0) <= MOST_UNITS:
        raise Decline(f"its hidden size must be given, and at most {MOST_UNITS}")
