"""Reads a model of any format into the one IR. The format is told from the content, not from the name."""

import os
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx import ModelProto

from graphferry.errors import ModelError
from graphferry.readers import foreign, mnn, onnx, paddle

_SUFFIXES = (".onnx", ".mnn")


def read(source: Any) -> ir.Model:
    """The model of a file, a folder, a Paddle prefix or a ModelProto. `meta["sources"]` lists its files."""
    if isinstance(source, ModelProto):
        return onnx.read_proto(source)
    if not isinstance(source, str | os.PathLike):
        kind = f"{type(source).__module__}.{type(source).__qualname__}"
        raise ModelError(f"cannot read a {kind}: give the path of a Paddle or ONNX model, or an onnx.ModelProto")
    try:
        return _read_path(Path(source))
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror or error}") from error


def _read_path(path: Path) -> ir.Model:
    if path.is_file() and not path.name.lower().endswith(".pdiparams.info"):  # A pickle, but part of a Paddle model.
        foreign.refuse(path)
        if mnn.recognizes(path) or (path.suffix.lower() == ".mnn" and not onnx.recognizes(path)):
            return mnn.read(path)
    if not (path.is_file() and onnx.recognizes(path)) and (files := paddle.locate(path)):
        model = paddle.read(files)
        model.meta["sources"] = list(files.paths)
        return model
    if path.is_dir():
        found = sorted(f for f in path.iterdir() if f.suffix.lower() in _SUFFIXES and not f.name.startswith("._"))
        if len(found) > 1:
            raise ModelError(f"{path} holds several models; name one of {', '.join(file.name for file in found)}")
        if not found:
            raise ModelError(f"{path} holds no Paddle, MNN or ONNX model")
        return _read_path(found[0])
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
    return onnx.read(path)
