"""Maps a model's weights into memory, checking each against the graph: the records carry no names."""

import math
import mmap
import struct
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from graphferry.errors import ModelError, printable
from graphferry.readers.paddle.files import PaddleFiles, damaged
from graphferry.readers.paddle.program import DTYPES, Declared, Program, T, flatten, walk
from graphferry.readers.paddle.schema import TensorDesc

# A mapping keeps its file open, and a model split into a file per weight can have thousands of small ones.
_MAP_FROM_BYTES = 1 << 20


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
    data = _contents(path)
    arrays, offset = {}, 0
    for name, options in wanted.items():
        if offset == len(data):
            raise damaged(path, f"is cut off or belongs to another model: it ends before tensor '{name}'")
        try:
            stored, offset = _header(data, offset)
        except (struct.error, OverflowError):
            raise damaged(path, f"is cut off: it ends inside tensor '{name}'") from None
        except (ValueError, KeyError, DecodeError):
            raise damaged(path, f"is damaged or not a Paddle weights file: tensor '{name}' is unreadable") from None
        if not any(_fits(stored, declared) for declared in options):
            raise damaged(path, f"doesn't fit the graph: tensor '{name}' should be {options[0]}, but is {stored}")
        assert stored.dtype is not None and stored.dims is not None
        dtype, count = stored.dtype.numpy(), math.prod(stored.dims)
        if offset + count * dtype.itemsize > len(data):
            raise damaged(path, f"is cut off: it ends inside tensor '{name}'")
        arrays[name] = np.frombuffer(data, dtype, count, offset).reshape(stored.dims)
        offset += count * dtype.itemsize
    if offset != len(data):
        raise damaged(path, f"doesn't fit the graph: {len(data) - offset} bytes follow the last tensor, '{name}'")
    return arrays


def _fits(stored: Declared, declared: Declared) -> bool:
    have, want = stored.dims or (1,), declared.dims or (1,)  # Old files store a scalar as [1].
    same_sizes = len(have) == len(want) and all(b in (a, -1) for a, b in zip(have, want, strict=True))
    return same_sizes and stored.dtype == declared.dtype


def _contents(path: Path) -> bytes | mmap.mmap:
    try:
        with path.open("rb") as file:
            small = path.stat().st_size < _MAP_FROM_BYTES
            return file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(printable(f"cannot read {path}: {error.strerror}")) from error


def _header(data: bytes | mmap.mmap, offset: int) -> tuple[Declared, int]:
    """A record's type, and where its elements start."""
    version, levels = struct.unpack_from("<IQ", data, offset)
    if version or levels > 64:
        raise ValueError
    offset += 12
    for _ in range(levels):
        offset += 8 + struct.unpack_from("<Q", data, offset)[0]
    version, length = struct.unpack_from("<II", data, offset)
    if version or length > 1024:
        raise ValueError
    desc = TensorDesc.FromString(struct.unpack_from(f"{length}s", data, offset + 8)[0])
    if min(desc.dims, default=0) < 0:
        raise ValueError
    return Declared(DTYPES[desc.dtype], tuple(desc.dims)), offset + 8 + length
