"""Protobuf's framing, for the weights of an ONNX file, which protobuf itself would hold twice."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import Message

SMALL_BYTES = 4096  # Shape inference reads small tensors, so they always stay in the model.
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def opening(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a field whose number is under 16."""
    digits = [length >> shift & 127 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | 2, *(digit | 128 for digit in digits[:-1]), digits[-1]])


def field(number: int, message: Message) -> bytes:
    return opening(number, message.ByteSize()) + message.SerializeToString()


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (digit,) = file.read(1)
        value |= (digit & 127) << shift
        if digit < 128:
            break
    return value


def _fields(file: BinaryIO, end: int, number: int, others: bytearray) -> Iterator[int]:
    """Stops at the content of each field of that number, and gives its end. Other fields are appended to `others`."""
    while (start := file.tell()) < end:
        tag = _varint(file)
        value = _FIXED_BYTES.get(tag & 7) or _varint(file)
        if (stop := file.tell() + value * (tag & 7 != 0)) > end:
            raise ValueError("a field runs past the end of its message")
        if tag == number << 3 | 2:
            yield stop
        else:
            file.seek(start)
            others += file.read(stop - start)


def _tensor(file: BinaryIO, end: int, weights: dict[str, Any]) -> onnx.TensorProto:
    head = bytearray()
    raw = [file.read(stop - file.tell()) for stop in _fields(file, end, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, head)]
    tensor = onnx.TensorProto.FromString(bytes(head))
    if tensor.external_data:
        raise ValueError("it has a side file")
    if raw and len(raw[-1]) > SMALL_BYTES:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=(location := f"weight{len(weights)}"))
        tensor.external_data.add(key="length", value=str(len(raw[-1])))
        weights[location] = tensor.name, ir.Tensor(np.frombuffer(raw[-1], np.uint8))
    elif raw:
        tensor.raw_data = raw[-1]
    return tensor


def weights_apart(path: Path) -> tuple[bytes, dict[str, Any]]:
    """The file's model with references in place of its large weights, and their (name, bytes) by location."""
    model, graph, weights = bytearray(), bytearray(), dict[str, Any]()
    number = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
    with path.open("rb") as file:
        for graph_end in _fields(file, path.stat().st_size, onnx.ModelProto.GRAPH_FIELD_NUMBER, model):
            for end in _fields(file, graph_end, number, graph):
                graph += field(number, _tensor(file, end, weights))
    return bytes(model + opening(onnx.ModelProto.GRAPH_FIELD_NUMBER, len(graph)) + graph), weights
