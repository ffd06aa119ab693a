"""Reads .mnn files, without MNN."""

import struct
from pathlib import Path

import onnx_ir as ir

from graphferry.errors import ModelError, printable
from graphferry.mnn_format.codec import MOST_BYTES, Damaged, decode
from graphferry.readers.mnn import ops
from graphferry.readers.mnn.context import CONVERTERS
from graphferry.readers.mnn.translation import translate

__all__ = ["CONVERTERS", "ops", "read", "recognizes"]


def recognizes(path: Path) -> bool:
    """The format has no magic number, so this looks for a root table with slots for ops and tensor names."""
    with path.open("rb") as file:
        head = file.read(4096)
    try:
        [root] = struct.unpack_from("<I", head)
        directory = root - struct.unpack_from("<i", head, root)[0]
        size, extent, *slots = struct.unpack_from("<10H", head, directory)
    except struct.error:
        return False
    return root % 4 == 0 and directory >= 4 and 20 <= size <= 64 and 0 < slots[3] < extent and 0 < slots[7] < extent


def read(path: Path) -> ir.Model:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise Damaged("one holds under 2 GB, with larger weights in a side file")
        return translate(decode(path.read_bytes()), path)
    except Damaged as error:
        raise ModelError(printable(f"{path} is damaged, cut off, or not an MNN model: {error}")) from error
