"""Finds the weights of a TorchScript archive that are shorter than it declares. PyTorch would read past their ends."""

import pickletools
import zipfile
from collections import deque
from collections.abc import Iterator
from typing import Any


def short_records(archive: zipfile.ZipFile) -> Iterator[str]:
    from torch.storage import _storage_type_to_dtype_map

    sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    for name in sizes:
        if name.partition("/")[2] in ("data.pkl", "constants.pkl"):
            for kind, key, count in _declared(archive.read(name)):
                dtype = _storage_type_to_dtype_map().get(str(kind).rpartition(" ")[2])
                record = f"{name.removesuffix('.pkl')}/{key}"
                if dtype and record in sizes and sizes[record] < (needed := int(count) * dtype.itemsize):
                    yield f"{record} has {sizes[record]} of its {needed} bytes"


def _declared(pickled: bytes) -> Iterator[tuple[Any, Any, Any]]:
    """Reads the opcodes without running them. A storage is named by ("storage", type, key, device, count)."""
    recent: deque[Any] = deque([None] * 4, maxlen=4)
    memo = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name.endswith("PUT"):
            memo[argument] = recent[-1]
        elif opcode.name.endswith("GET"):
            recent.append(memo.get(argument))
        elif opcode.name == "BINPERSID":
            yield recent[0], recent[1], recent[3]
        elif argument is not None:
            recent.append(argument)
