"""Writes .mnn files, without MNN."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from graphferry import files
from graphferry.mnn_format import codec, packing
from graphferry.mnn_format.schema import Table
from graphferry.writers.mnn import ops
from graphferry.writers.mnn.context import CONVERTERS
from graphferry.writers.mnn.emitting import emit
from graphferry.writers.mnn.lowering import lower

__all__ = ["CONVERTERS", "PRECISIONS", "ops", "write"]

PRECISIONS = ("fp32", "fp16", "int8")
MAX_INLINE_BYTES = 1_800_000_000  # A FlatBuffer ends at 2 GB. Past this much, a side file takes the weights.
_FEWEST_COMPRESSED = 1024  # Elements. Smaller tensors save little, and are often the sensitive ones.


def write(model: ir.Model, path: Path, precision: str = "fp32", sources: Iterable[Path] = ()) -> None:
    """`precision` is how weights are stored. Large ones go to `path` + '.weight'."""
    net = emit(lower(model).graph)
    layers = [op for body in (net, *net.subgraphs) for op in body.ops if op.main]
    for op in layers if precision != "fp32" else ():
        _compress(op, precision)
    with files.replacing(path, sources) as temporary:
        if codec.size_of(net) > MAX_INLINE_BYTES:
            with temporary.with_name(f"{path.name}.weight").open("wb") as side:
                for op in layers:
                    _move_out(op.main, side)
        temporary.write_bytes(codec.encode(net))


def _compress(op: Table, precision: str) -> None:
    p = op.main
    weights = p.weight if p.kind == "Convolution" else p.float32 if p.kind == "Blob" else np.zeros(0)
    if weights.size < _FEWEST_COMPRESSED or not 2.0**-10 < max(weights.max(), -weights.min()) <= np.finfo("e").max:
        return  # Outside this range, float16 would lose more than its rounding.
    if p.kind == "Blob":
        op.main = Table("Blob", dims=p.dims, type="float16", uint8=packing.as_float16(weights).buffer)
    else:
        coarse = precision == "int8" and op.type == "Convolution"
        packed = packing.as_int8(weights.reshape(p.window.outputs, -1)) if coarse else packing.as_float16(weights)
        op.main = Table("Convolution", window=p.window, bias=p.bias, packed=packed)


def _move_out(p: Table, side: BinaryIO) -> None:
    """MNN reads 32-bit floats and compressed convolutions from a side file."""
    if p.kind == "Blob" and p.float32.size > _FEWEST_COMPRESSED:
        fields = [(p, "float32")]
    elif p.kind == "Convolution" and p.bias.size:
        fields = [(p.packed, "buffer"), (p.packed, "alpha"), (p, "bias")] if p.packed else [(p, "weight"), (p, "bias")]
    else:
        return
    p.external = [side.tell()]
    for table, name in fields:
        p.external.append(side.write(np.ascontiguousarray(getattr(table, name)).tobytes()))
        setattr(table, name, getattr(Table(table.kind), name))
