"""A Paddle program, in terms that fit both of its file formats."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

T = ir.DataType

# Paddle's code for each element type, and the names PIR gives it in attributes and in types.
_TYPES = [
    (0, "bool", "bool", T.BOOL),
    (1, "int16", "i16", T.INT16),
    (2, "int32", "i32", T.INT32),
    (3, "int64", "i64", T.INT64),
    (4, "float16", "f16", T.FLOAT16),
    (5, "float32", "f32", T.FLOAT),
    (6, "float64", "f64", T.DOUBLE),
    (20, "uint8", "ui8", T.UINT8),
    (21, "int8", "i8", T.INT8),
    (22, "bfloat16", "bf16", T.BFLOAT16),
    (23, "complex64", "c64", T.COMPLEX64),
    (24, "complex128", "c128", T.COMPLEX128),
    (32, "float8_e4m3fn", "f8e4m3fn", T.FLOAT8E4M3FN),
    (33, "float8_e5m2", "f8e5m2", T.FLOAT8E5M2),
    (36, "uint16", "ui16", T.UINT16),
    (37, "uint32", "ui32", T.UINT32),
    (38, "uint64", "ui64", T.UINT64),
]
DTYPES: dict[int | str, ir.DataType] = {key: row[3] for row in _TYPES for key in row[:3]}

Name = str | int  # Legacy variables have names; PIR values have numbers.


@dataclass(frozen=True, slots=True)
class Declared:
    """What the file says of a variable. Paddle enforces none of it, and -1 is a dynamic size."""

    dtype: ir.DataType | None
    dims: tuple[int, ...] | None

    def __str__(self) -> str:
        return f"{self.dtype.numpy() if self.dtype else 'unknown'}{list(self.dims or ())}"


@dataclass(frozen=True, slots=True)
class Complex:
    """What a variable of complex numbers holds."""

    real: ir.Value
    imag: ir.Value


@dataclass(slots=True)
class Op:
    """Inputs and outputs are in the converter's order. Each is a variable, a list of them, or None if absent."""

    type: str
    name: str
    inputs: list[Name | list[Name] | None]
    outputs: list[Name | list[Name] | None]
    attributes: dict[str, Any]
    blocks: list["Block"] = field(default_factory=list)
    fault: str = ""  # Why no converter can take it, if the parser can already tell.


@dataclass(slots=True)
class Block:
    ops: list[Op]
    arguments: list[Name] = field(default_factory=list)
    results: list[Name] = field(default_factory=list)


@dataclass
class Program:
    block: Block
    declared: dict[Name, Declared]
    inputs: list[tuple[str, Name]]
    outputs: list[tuple[str, Name]]
    weights: dict[str, Declared]
    weight_names: dict[Name, str]
    version: tuple[int, int]  # Of the Paddle that wrote it, as (major, minor).
    is_pir: bool
    lists: set[Name] = field(default_factory=set)  # Legacy tensor lists, which start out empty.


def flatten(slots: list[Name | list[Name] | None]) -> list[Name]:
    return [name for slot in slots if slot is not None for name in (slot if isinstance(slot, list) else [slot])]


def walk(block: Block) -> Iterator[Block]:
    yield block
    for op in block.ops:
        for inner in op.blocks:
            yield from walk(inner)


def assigned(block: Block) -> list[Name]:
    return [name for inner in walk(block) for op in inner.ops for name in flatten(op.outputs)]
