"""Turns FlatBuffers bytes into tables and back, as the schema directs."""

import struct
from typing import Any

import flatbuffers
import numpy as np

from graphferry.mnn_format.schema import ENUMS, TABLES, Field, Table

MOST_BYTES = flatbuffers.Builder.MAX_BUFFER_SIZE - 1
_DEEPEST = 16


class Damaged(Exception):
    """The bytes are not a valid file. The message says what is wrong."""


def decode(data: bytes) -> Table:
    """The root table. Its arrays are views of `data`."""
    decoder = _Decoder(data)
    return decoder.table("Net", decoder.follow(0), 0)


class _Decoder:
    """Checks each offset and count before use, which the flatbuffers package doesn't do in Python."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # Offsets may share a target, so a small file could otherwise unfold into a huge one.
        self.budget = 2 * len(data) + 1024

    def spend(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.data):
            raise Damaged("part of it lies past its end")
        self.budget -= size
        if self.budget < 0:
            raise Damaged("its parts overlap")

    def read(self, code: str, position: int) -> tuple[Any, ...]:
        if not 0 <= position <= len(self.data) - struct.calcsize(code):
            raise Damaged("part of it lies past its end")
        return struct.unpack_from(code, self.data, position)

    def follow(self, position: int) -> int:
        return position + self.read("<I", position)[0]

    def table(self, kind: str, position: int, depth: int) -> Table:
        if depth > _DEEPEST:
            raise Damaged("its tables are nested too deeply")
        self.spend(position, 4)
        directory = position - self.read("<i", position)[0]
        fields, table = TABLES[kind], Table(kind)
        slots = min(max(self.read("<H", directory)[0] // 2 - 2, 0), fields[-1].slot + 1)
        offsets = self.read(f"<{slots}H", directory + 4)
        for field in fields:
            if field.slot < slots and offsets[field.slot]:
                inner = table.tag if field.type == "union" else field.type
                setattr(table, field.name, self.field(field, inner, position + offsets[field.slot], depth))
        return table

    def field(self, field: Field, kind: str, position: int, depth: int) -> Any:
        if field.form == "one" and field.dtype is not None:
            [number] = self.read("<" + field.dtype.char.replace("l", "q"), position)
            return ENUMS[kind].names.get(number, number) if kind in ENUMS else number
        if field.form == "one":
            return self.item(kind, self.follow(position), depth)
        start = self.follow(position) + 4
        [count] = self.read("<I", start - 4)
        self.spend(start, count * (4 if field.dtype is None else field.dtype.itemsize))
        if field.dtype is None:
            return [self.item(kind, self.follow(start + 4 * i), depth) for i in range(count)]
        array = np.frombuffer(self.data, field.dtype, count, start)
        return array if field.form == "array" else array.tolist()

    def item(self, kind: str, position: int, depth: int) -> Any:
        if kind != "str":
            return self.table(kind, position, depth + 1) if kind in TABLES else None
        [size] = self.read("<I", position)
        self.spend(position + 4, size)
        return self.data[position + 4 : position + 4 + size].decode(errors="backslashreplace")


def size_of(value: Any) -> int:
    """At least the bytes that a table takes in a file."""
    if isinstance(value, Table):
        return 16 + sum(map(size_of, vars(value).values()))
    if isinstance(value, list):
        return 16 + sum(map(size_of, value))
    if isinstance(value, np.ndarray):
        return 16 + value.nbytes
    return 16 + 4 * len(value) if isinstance(value, str) else 10


def encode(net: Table) -> memoryview:
    builder = flatbuffers.Builder(min(size_of(net), MOST_BYTES))  # Growing would copy the weights again and again.
    builder.Finish(_write(builder, net))
    return memoryview(builder.Bytes)[builder.Head() :]


_PREPEND = {"?": "Bool", "b": "Int8", "B": "Uint8", "i": "Int32", "I": "Uint32", "f": "Float32"}


def _write(builder: flatbuffers.Builder, table: Table | str) -> int:
    if isinstance(table, str):
        return builder.CreateString(table, errors="backslashreplace")
    values = vars(table) | ({"tag": table.main.kind} if getattr(table, "main", None) else {})
    slots = []
    for field in TABLES[table.kind]:
        value = values[field.name]
        if field.form == "one" and field.dtype is not None:
            if value != field.default:
                number = ENUMS[field.type].numbers.get(value, value) if field.type in ENUMS else value
                slots.append((_PREPEND[field.dtype.char], field.slot, field.dtype.type(number).item()))
        elif value is not field.default and (field.form != "one" or value):  # An empty list that was given is kept.
            offset = _write(builder, value) if field.form == "one" else _write_vector(builder, field, value)
            slots.append(("UOffsetTRelative", field.slot, offset))
    builder.StartObject(TABLES[table.kind][-1].slot + 1)
    for kind, slot, value in slots:
        getattr(builder, f"Prepend{kind}Slot")(slot, value, None)
    return builder.EndObject()


def _write_vector(builder: flatbuffers.Builder, field: Field, items: Any) -> int:
    if field.dtype is not None:
        return builder.CreateNumpyVector(np.ascontiguousarray(items, field.dtype).ravel())
    offsets = [_write(builder, item) for item in items]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
