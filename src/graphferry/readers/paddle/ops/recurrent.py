"""Recurrent layers."""

from typing import Any

from onnx_ir import Value

from graphferry.graph import constant
from graphferry.readers.paddle.context import Context
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.program import T

# Mode -> ONNX's op, the order in which it wants Paddle's gates, and its attributes.
_MODES: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "RNN_TANH": ("RNN", [0], {}),
    "RNN_RELU": ("RNN", [0], {}),
}


@op("rnn rnn_", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*")
def rnn(
    g: Context,
    x: Value,
    states: list[Value],
    weights: list[Value],
    lengths: Value | None = None,
    *,
    mode: str,
    hidden_size: int,
    num_layers: int = 1,
    is_bidirec: bool = False,
) -> tuple[Value, None, list[Value]]:
    """`weights` has an input and a hidden matrix for each layer and direction, and then their biases in that order."""
    (kind, gates, options), ways = _MODES[mode], 1 + is_bidirec
    options = options | {"hidden_size": hidden_size, "direction": "bidirectional" if is_bidirec else "forward"}
    if mode == "RNN_RELU":
        options["activations"] = ["Relu"] * ways
    rows = [gate * hidden_size + row for gate in gates for row in range(hidden_size)]

    def stacked(values: list[Value], first: int) -> Value:
        ordered = [g.Gather(w, rows) if (a := constant(w)) is None else g.constant(a[rows]) for w in values[first::2]]
        return g.concat([g.unsqueeze(w, 0) for w in ordered], 0)

    finals = []
    lengths = None if lengths is None else g.cast(lengths, T.INT32)
    for layer in range(num_layers):
        matrices, biases = (weights[2 * ways * n : 2 * ways * (n + 1)] for n in (layer, num_layers + layer))
        bias = g.Concat(stacked(biases, 0), stacked(biases, 1), axis=1) if biases else None
        starts = [g.slice(state, 0, layer * ways, (layer + 1) * ways) for state in states]
        operands = [x, stacked(matrices, 0), stacked(matrices, 1), bias, lengths, *starts]
        y, *ends = g.node(kind, *operands, outputs=1 + len(states), **options)
        if lengths is not None:  # An empty sequence keeps its state, where ONNX Runtime zeroes it.
            empty = g.unsqueeze(g.Equal(lengths, g.like(lengths, 0)), 1)
            ends = [g.Where(empty, start, end) for start, end in zip(starts, ends, strict=True)]
        x = g.reshape(g.transpose(y, [0, 2, 1, 3]), [*g.sizes(x, 0, 2), ways * hidden_size])
        finals.append(ends)
    return x, None, [g.concat(layers, 0) for layers in zip(*finals, strict=True)]
