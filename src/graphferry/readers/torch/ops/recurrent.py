"""Recurrent layers, which keep the sequence's length dynamic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import check_types, op
from graphferry.registry import Decline


def _recurrent(kind: str, gates: list[int], activation: str | None = None, **options: int) -> Callable[..., Any]:
    """`gates` gives, in ONNX's order, each gate's place in PyTorch's."""

    def reordered(weights: list[Tensor]) -> Tensor:
        return torch.stack([torch.cat([x.chunk(len(gates))[gate] for gate in gates]) for x in weights])

    def layers(
        g: Context,
        x: Tensor,
        start: Any,
        weights: list[Tensor],
        biased: bool,
        count: int,
        dropout: float,
        training: bool,
        both_ways: bool,
        batch_first: bool,
    ) -> Any:
        if training and dropout and count > 1:
            raise Decline("it applies dropout: call eval() before the model is traced or exported")
        starts, ways, each = start if kind == "LSTM" else [start], 1 + both_ways, 4 if biased else 2
        if len(weights) != count * ways * each:
            return NotImplemented  # An LSTM with projections, which is unrolled.
        x, width, finals = x.transpose(0, 1) if batch_first else x, weights[1].shape[1], []
        check_types(x, weights[0])
        torch._check(x.shape[2] == weights[0].shape[1])
        for state in starts:
            torch._check(state.shape[1] == x.shape[1])
        for layer in range(count):
            own = weights[layer * ways * each : (layer + 1) * ways * each]
            w, r, *biases = (reordered(own[part::each]) for part in range(each))
            y, *states = g.node(
                kind,
                *(x, w, r, torch.cat(biases, 1) if biased else None, None),
                *(state[layer * ways : (layer + 1) * ways] for state in starts),
                hidden_size=width,
                direction="bidirectional" if both_ways else "forward",
                activations=activation and [activation] * ways,
                outputs=1 + len(starts),
                **options,
            )
            x = g.tensor(y, [x.shape[0], ways, x.shape[1], width], x.dtype).transpose(1, 2).flatten(2)
            finals.append([g.tensor(state, [ways, x.shape[1], width], x.dtype) for state in states])
        return x.transpose(0, 1) if batch_first else x, *(torch.cat(states) for states in zip(*finals, strict=True))

    return layers


op("lstm.input")(_recurrent("LSTM", [0, 3, 1, 2]))
op("gru.input")(_recurrent("GRU", [1, 0, 2], linear_before_reset=1))
op("rnn_tanh.input")(_recurrent("RNN", [0], "Tanh"))
op("rnn_relu.input")(_recurrent("RNN", [0], "Relu"))
