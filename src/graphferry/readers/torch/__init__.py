"""Reads PyTorch models: TorchScript and .pt2 files, and live modules and programs.

Each becomes a `Program`, a Python function that is run on fake tensors (`tracing`) while its ops are written down as
nodes (`recording`). Only reading a model imports torch.
"""

import contextlib
import functools
import importlib.util
import logging
import re
import sys
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphferry.errors import ModelError, printable
from graphferry.readers.torch.storages import short_records

SUFFIXES = (".pt", ".pt2", ".pth", ".ts", ".jit", ".torchscript")
_ARCHIVE = rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|\.data/|code/|models/|archive_format|extra/)"
_MOST_UNPACKED = 1 << 30
_OLD_PROGRAM = "serialized_exported_program.json"


def is_model(source: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or isinstance(source, str | Path):
        return False
    from graphferry.readers.torch.program import Program

    return isinstance(source, torch.nn.Module | torch.export.ExportedProgram | torch.jit.ScriptFunction | Program)


def recognizes(path: Path) -> bool:
    """Whether the file holds a program, unlike a checkpoint, which is an archive of the same kind."""
    return _format(path) is not None


def _format(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(512)
    if not head.startswith(b"PK\x03\x04"):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.split("/", 1)[-1] for name in archive.namelist()}
    except (zipfile.BadZipFile, UnicodeDecodeError, NotImplementedError):
        if re.match(_ARCHIVE, head, re.DOTALL):
            raise ModelError(f"{path} is a PyTorch archive that is cut off or damaged; fetch it again") from None
        return None
    if _OLD_PROGRAM in names:
        raise ModelError(f"{path} is in the .pt2 format of torch 2.7 or earlier; load it and save it again with 2.11+")
    return "pt2" if "archive_format" in names else "script" if "constants.pkl" in names else None


def translated_ops() -> list[str]:
    """The ops that have a translation, or none if PyTorch isn't installed. Others are read by their decompositions."""
    if importlib.util.find_spec("torch") is None:
        return []
    from graphferry.readers.torch import ops

    return sorted({name.partition(".")[0] for name in (*ops.TRANSLATIONS, *ops.borrowed.BORROWED)})


def read(source: Any, example: Any = None, ranges: Mapping[str, Any] | None = None) -> ir.Model:
    """`source` is a path that `recognizes` accepts, or an object that `is_model` does."""
    with _quietly():
        program = _program(source, example, ranges or {})
        from graphferry.readers.torch.tracing import trace

        model = trace(program, ranges or {})
    model.meta["sources"] = [source] if isinstance(source, Path) else []
    model.meta["example"] = program.example
    model.meta["eager"] = functools.partial(_eager, source, example, ranges or {})
    return model


def _eager(source: Any, example: Any, ranges: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function that runs the source in PyTorch itself, from arrays by name to arrays by name."""
    with _quietly():
        program = _program(source, example, ranges)
    return program.run


def _program(source: Any, example: Any, ranges: Mapping[str, Any]) -> Any:
    if missing := [name for name in ("torch", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise ModelError(f"reading a PyTorch model needs {' and '.join(missing)}: pip install '.[torch]' in a clone")
    import torch

    from graphferry.readers.torch import exported, modules, pt2

    if isinstance(source, Path):
        _look_through(source)
        if _format(source) == "pt2":
            return pt2.read(source, example)
        source = _load_script(source, with_shapes=example is None)
    if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return modules.from_script(source, example, ranges)
    if isinstance(source, torch.export.ExportedProgram):
        return exported.from_exported(source, example)
    return modules.from_module(source, example, ranges) if isinstance(source, torch.nn.Module) else source


def _look_through(path: Path) -> None:
    """Checks what PyTorch's loader doesn't: a changed weight would go unnoticed. Registers torchvision's ops."""
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries) > _MOST_UNPACKED + 100 * path.stat().st_size:
            raise ModelError(f"{path} would unpack to over 100 times its size, which no PyTorch model does")
        try:
            texts = [archive.read(entry) for entry in entries if entry.filename.endswith((".py", ".json"))]
            damaged = None if _format(path) == "pt2" else archive.testzip()  # Those are checked as they are read.
            damaged = damaged or next(short_records(archive), None)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, TypeError) as error:
            damaged = str(error)
    if damaged:
        raise ModelError(printable(f"{path} is damaged ({damaged}); fetch it again"))
    if any(b"ops.torchvision." in text for text in texts):
        try:
            importlib.import_module("torchvision")
        except (ImportError, RuntimeError) as error:
            raise ModelError(f"{path} uses torchvision's ops, but torchvision can't be imported: {error}") from error


def _load_script(path: Path, with_shapes: bool) -> Any:
    import torch

    for restore in dict.fromkeys((with_shapes, False)):
        try:
            with path.open("rb") as file:
                return torch.jit.load(file, map_location="cpu", _restore_shapes=restore)
        except (RuntimeError, ValueError, IndexError) as error:
            failure = error
    cause = printable(" ".join(str(failure).strip().splitlines()[:2]))
    raise ModelError(f"PyTorch cannot load {path}: {cause}") from failure


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs each failure of an attempt that is then made another way, and warns that TorchScript is old."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\b|onnxscript")
            warnings.filterwarnings("ignore", message=".*(torch.jit|buffer is not writable)")
            yield
    finally:
        logging.disable(before)
