"""Reads a model's weights, checking each against the graph: the records carry no names."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from graphferry.errors import ModelError, printable
from graphferry.readers.paddle.files import PaddleFiles, damaged
from graphferry.readers.paddle.program import DTYPES, Declared, Program, T, flatten, walk
from graphferry.readers.paddle.schema import TensorDesc


def load(files: PaddleFiles, program: Program) -> dict[str, np.ndarray]:
    wanted = _acceptable(program)
    if not wanted:
        return {}
    if files.weights:
        return _records(files.weights, dict(sorted(wanted.items())))
    paths = {name: files.split_weight(name) for name in wanted}
    if not any(paths.values()):
        expected = f"{files.graph.stem}.pdiparams" if files.graph.suffix else "__params__"
        raise ModelError(printable(f"the weights of {files.graph} are missing: {expected} should lie beside it"))
    arrays: dict[str, np.ndarray] = {}
    for name, path in paths.items():
        if path is None:
            raise ModelError(printable(f"the file of weight '{name}' is missing from {files.graph.parent}"))
        arrays |= _records(path, {name: wanted[name]})
    return arrays


def _acceptable(program: Program) -> dict[str, list[Declared]]:
    """Paddle's quantiser leaves int8 weights declared as floats, and gives some scales an undeclared leading axis."""
    wanted = {name: [declared] for name, declared in program.weights.items()}
    for op in (op for block in walk(program.block) for op in block.ops if "quantize" in op.type):
        for index, variable in enumerate(flatten(op.inputs)):
            if options := wanted.get(program.weight_names.get(variable, "")):
                dtype, dims = options[0].dtype, options[0].dims or ()
                options.append(Declared(dtype, (1, *dims)) if index else Declared(T.INT8, dims))
    return wanted


def _records(path: Path, wanted: dict[str, list[Declared]]) -> dict[str, np.ndarray]:
    """Each array has memory of its own, which is aligned, and is freed once the weight is folded into another."""
    try:
        with path.open("rb") as file:
            arrays = {}
            for name, dtype, dims, offset in list(_layout(path, file, wanted)):
                file.seek(offset)
                arrays[name] = np.empty(dims, dtype)
                if file.readinto(arrays[name].reshape(-1).view(np.uint8).data) != arrays[name].nbytes:
                    raise damaged(path, f"is cut off: it ends inside tensor '{name}'")
            return arrays
    except OSError as error:
        raise ModelError(printable(f"cannot read {path}: {error.strerror}")) from error


def _layout(path: Path, file: BinaryIO, wanted: dict[str, list[Declared]]) -> Iterator[tuple[str, Any, Any, int]]:
    """Each tensor's name, type and shape, and where its elements start."""
    size, offset = path.stat().st_size, 0
    for name, options in wanted.items():
        if offset == size:
            raise damaged(path, f"is cut off or belongs to another model: it ends before tensor '{name}'")
        try:
            stored, offset = _header(file, offset, size)
        except struct.error:
            raise damaged(path, f"is cut off: it ends inside tensor '{name}'") from None
        except (ValueError, KeyError, DecodeError):
            raise damaged(path, f"is damaged or not a Paddle weights file: tensor '{name}' is unreadable") from None
        if not any(_fits(stored, declared) for declared in options):
            raise damaged(path, f"doesn't fit the graph: tensor '{name}' should be {options[0]}, but is {stored}")
        assert stored.dtype is not None and stored.dims is not None
        yield name, stored.dtype.numpy(), stored.dims, offset
        offset += math.prod(stored.dims) * stored.dtype.numpy().itemsize
        if offset > size:
            raise damaged(path, f"is cut off: it ends inside tensor '{name}'")
    if offset != size:
        raise damaged(path, f"doesn't fit the graph: {size - offset} bytes follow the last tensor, '{name}'")


def _fits(stored: Declared, declared: Declared) -> bool:
    have, want = stored.dims or (1,), declared.dims or (1,)  # Old files store a scalar as [1].
    same_sizes = len(have) == len(want) and all(b in (a, -1) for a, b in zip(have, want, strict=True))
    return same_sizes and stored.dtype == declared.dtype


def _header(file: BinaryIO, offset: int, size: int) -> tuple[Declared, int]:
    """A record's type, and where its elements start."""

    def unpack(form: str, at: int) -> tuple[Any, ...]:
        file.seek(min(at, size))
        return struct.unpack(form, file.read(struct.calcsize(form)))

    version, levels = unpack("<IQ", offset)
    if version or levels > 64:
        raise ValueError
    offset += 12
    for _ in range(levels):
        offset += 8 + unpack("<Q", offset)[0]
    version, length = unpack("<II", offset)
    if version or length > 1024:
        raise ValueError
    desc = TensorDesc.FromString(unpack(f"{length}s", offset + 8)[0])
    if min(desc.dims, default=0) < 0:
        raise ValueError
    return Declared(DTYPES[desc.dtype], tuple(desc.dims)), offset + 8 + length
