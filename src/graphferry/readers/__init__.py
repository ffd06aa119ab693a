"""Reads a model of any format into the one IR. The format is told from the content, not from the name."""

import os
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx import ModelProto

from graphferry.errors import ModelError
from graphferry.readers import foreign, mnn, onnx, paddle, torch

_SUFFIXES = (".onnx", ".mnn")


def read(source: Any, example: Any = None, ranges: Any = None) -> ir.Model:
    """The model of a file, a folder, a Paddle prefix or a live object. `meta["sources"]` lists its files.

    A PyTorch model is traced for `example` and `ranges`; `meta["example"]` then holds that by input name.
    """
    if torch.is_model(source):
        return torch.read(source, example, ranges)
    if isinstance(source, ModelProto):
        return onnx.read_proto(source)
    if not isinstance(source, str | os.PathLike):
        kind = f"{type(source).__module__}.{type(source).__qualname__}"
        raise ModelError(f"cannot read a {kind}: give the path of a model, an onnx.ModelProto or a torch.nn.Module")
    try:
        return _read_path(Path(source), example, ranges)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror or error}") from error


def _read_path(path: Path, example: Any, ranges: Any) -> ir.Model:
    if path.is_file() and torch.recognizes(path):
        return torch.read(path, example, ranges)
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
        found = found or sorted(f for f in path.iterdir() if f.suffix.lower() in torch.SUFFIXES and torch.recognizes(f))
        if len(found) > 1:
            raise ModelError(f"{path} holds several models; name one of {', '.join(file.name for file in found)}")
        if not found:
            raise ModelError(f"{path} holds no Paddle, MNN or ONNX model, and no TorchScript or .pt2 file")
        return _read_path(found[0], example, ranges)
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
    return onnx.read(path)
